// The entry points of libcuda that Kiln and PyTorch use.
#include "cuda/driver.h"

#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "api.h"
#include "grid.h"
#include "memory.h"

static_assert(sizeof(kiln::cuda::KernelNode) == sizeof(CUDA_KERNEL_NODE_PARAMS));
static_assert(kiln::cuda::kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);

namespace stand_in {
namespace {

thread_local int pushed_contexts = 0;

// Work may not outlive its module.
struct Module {
  std::shared_ptr<const Program> program;
};

CUresult in_context(const auto& body) {
  return pushed_contexts == 0 ? CUDA_ERROR_INVALID_CONTEXT : guarded<CUresult>(body);
}

Work make_launch(const CUDA_KERNEL_NODE_PARAMS& node) {
  const std::shared_ptr<const Program>& program = reinterpret_cast<Module*>(node.func)->program;
  constexpr unsigned kMaxGridY = 65535;
  if (node.gridDimX == 0 || node.gridDimY == 0 || node.gridDimY > kMaxGridY || node.gridDimZ != 1 ||
      node.blockDimX > program->max_threads || node.blockDimY * node.blockDimZ != 1)
    throw std::runtime_error("an invalid grid");
  const auto* first = static_cast<const std::byte*>(*node.kernelParams);
  return [loaded = std::weak_ptr(program),
          shape = GridShape{node.gridDimX, node.gridDimY, node.blockDimX},
          argument = std::vector(first, first + program->argument_bytes)]() mutable {
    const std::shared_ptr<const Program> kernel = loaded.lock();
    if (!kernel) throw std::runtime_error("a kernel was unloaded before it ran");
    if (!is_dry_run()) run_grid(*kernel, shape, argument);
  };
}

void keep_for_assembler(const std::string& ptx) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the lock is held
  if (const char* folder = std::getenv("STAND_IN_PTX_FOLDER")) {
    const std::string name = std::to_string(std::hash<std::string>()(ptx)) + ".ptx";
    std::ofstream(std::filesystem::path(folder) / name) << ptx;
  }
}

}  // namespace

void enqueue_copy(void* to, const void* from, size_t bytes, void* stream) {
  stream_of(stream).enqueue([=] {
    const auto seen = [&](const void* address) {
      return is_on_device(address) ? mirror_of(reinterpret_cast<uintptr_t>(address), bytes)
                                   : const_cast<void*>(address);
    };
    std::memcpy(seen(to), seen(from), bytes);
  });
}

void launch_graph(void* executable, void* stream) {
  ++counter("graph_launches");
  stream_of(stream).enqueue([steps = static_cast<Executable*>(executable)->steps] {
    for (const Work& step : steps) step();
  });
}

}  // namespace stand_in

using namespace stand_in;

// NOLINTBEGIN(readability-identifier-naming, readability-named-parameter,
// readability-inconsistent-declaration-parameter-name)
CUresult cuInit(unsigned) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets it meanwhile
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && *visible == '\0' ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text =
      error == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : "see standard error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return index == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = kCapabilityMajor;
  return attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? CUDA_SUCCESS
                                                                   : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  *context = reinterpret_cast<CUcontext>(&stream_of(nullptr));
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext) {
  ++pushed_contexts;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  return in_context([] { --pushed_contexts; });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return in_context([&] {
    const std::string ptx = static_cast<const char*>(image);
    keep_for_assembler(ptx);
    *module = reinterpret_cast<CUmodule>(new Module{std::make_shared<const Program>(parse(ptx))});
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return in_context([&] {
    ++counter("unloads");
    delete reinterpret_cast<Module*>(module);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(module);
  return reinterpret_cast<Module*>(module)->program->name == name ? CUDA_SUCCESS
                                                                  : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void** arguments, void**) {
  return in_context([&] {
    ++counter("launches");
    stream_of(stream).enqueue(make_launch(
        {function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, arguments}));
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return in_context(
      [&] { enqueue_copy(std::bit_cast<void*>(to), std::bit_cast<void*>(from), bytes, stream); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context([&] { stream_of(stream).wait(); });
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t*,
                                CUgraph*, const CUgraphNode** last, const CUgraphEdgeData**,
                                size_t* count) {
  return in_context([&] {
    Stream& stream = stream_of(handle);
    *status = stream.capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    *last = reinterpret_cast<CUgraphNode*>(&stream.last_node);
    *count = stream.capture && !stream.capture->nodes.empty() ? 1 : 0;
  });
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec handle, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* parameters) {
  return in_context([&] {
    ++counter("node_updates");
    Executable& executable = *reinterpret_cast<Executable*>(handle);
    executable.steps[executable.positions.at(node)] = make_launch(*parameters);
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return in_context([&] { launch_graph(executable, stream); });
}
// NOLINTEND(readability-identifier-naming, readability-named-parameter,
// readability-inconsistent-declaration-parameter-name)
