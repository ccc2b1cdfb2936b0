// The entry points of libcudart that PyTorch's allocator, streams, generators and graphs use. With
// these in front of the real library, that code of PyTorch's runs as it is.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "api.h"
#include "memory.h"

using namespace stand_in;

namespace {

thread_local cudaError_t last_error = cudaSuccess;

struct Event {
  Stream* stream = nullptr;
  uint64_t count = 0;

  void reach() const {
    if (stream != nullptr) stream->run_until(count);
  }
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

cudaError_t call(const auto& body) { return guarded<cudaError_t>(body); }

cudaError_t give(auto* place, auto value) {
  if (place != nullptr) *place = value;
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-named-parameter,
// readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDeviceCount(int* count) { return give(count, 1); }
cudaError_t cudaGetDevice(int* index) { return give(index, 0); }
cudaError_t cudaSetDevice(int index) { return index == 0 ? cudaSuccess : cudaErrorInvalidDevice; }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, kVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "an emulated GPU");
  properties->major = kCapabilityMajor;
  properties->totalGlobalMem = total_bytes();
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  give(least, 0);
  return give(greatest, -1);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    *free = free_bytes();
    *total = total_bytes();
  });
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  const cudaError_t result = call([&] { *address = allocate(bytes); });
  return *address == nullptr ? cudaErrorMemoryAllocation : result;
}

cudaError_t cudaFree(void* address) {
  return call([&] {
    wait_for_all();
    if (address != nullptr) release(address);
  });
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return give(address, std::malloc(bytes));
}

cudaError_t cudaFreeHost(void* address) {
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return call([&] {
    *attributes = {.type =
                       is_on_device(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return call([&] { enqueue_copy(to, from, bytes, stream); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return call([&] { *stream = static_cast<cudaStream_t>(create_stream()); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&] { stream_of(stream).wait(); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }
cudaError_t cudaDeviceSynchronize() { return call(wait_for_all); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return give(event, reinterpret_cast<cudaEvent_t>(new Event));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return call([&] {
    Stream& stream = stream_of(handle);
    event_of(event) = {&stream, stream.finished + stream.pending.size()};
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] { event_of(event).reach(); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return cudaEventSynchronize(event); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return call([&] { stream_of(stream).enqueue([awaited = event_of(event)] { awaited.reach(); }); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
  return call([&] {
    Stream& stream = stream_of(handle);
    if (stream.capture || &stream == &stream_of(nullptr))
      throw std::runtime_error("this stream cannot be captured");
    stream.capture =
        std::make_unique<Graph>(Graph{.id = static_cast<uint64_t>(++counter("captures"))});
    stream.is_invalidated = false;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return call([&] {
    std::unique_ptr<Graph> captured = std::move(stream_of(handle).capture);
    if (!captured || stream_of(handle).is_invalidated)
      throw std::runtime_error("the capture failed");
    *graph = reinterpret_cast<cudaGraph_t>(captured.release());
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id,
                                     cudaGraph_t* graph,  // NOLINT(google-runtime-int)
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* count) {
  return call([&] {
    Graph* capture = stream_of(handle).capture.get();
    *status = capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    give(id, capture != nullptr ? capture->id : 0);
    give(graph, reinterpret_cast<cudaGraph_t>(capture));
    give(count, 0);
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return give(count, reinterpret_cast<Graph*>(graph)->nodes.size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* handle, cudaGraph_t graph,
                                          unsigned long long) {  // NOLINT(google-runtime-int)
  auto* executable = new Executable;
  for (const std::shared_ptr<Work>& node : reinterpret_cast<Graph*>(graph)->nodes) {
    executable->positions[node.get()] = executable->steps.size();
    executable->steps.push_back(*node);
  }
  return give(handle, reinterpret_cast<cudaGraphExec_t>(executable));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call([&] { launch_graph(executable, stream); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call([&] { delete reinterpret_cast<Graph*>(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return call([&] {
    ++counter("destroyed_graphs");
    delete reinterpret_cast<Executable*>(executable);
  });
}

// PyTorch learns of a failed launch through this.
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

// PyTorch's own kernels are machine code.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return last_error = cudaErrorNoKernelImageForDevice;
}

// NOLINTNEXTLINE(bugprone-reserved-identifier): what <<<...>>> calls
extern "C" cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return last_error = cudaErrorNoKernelImageForDevice;
}
// NOLINTEND(readability-identifier-naming, readability-named-parameter,
// readability-inconsistent-declaration-parameter-name)
