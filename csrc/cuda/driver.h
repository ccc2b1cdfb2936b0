// The part of CUDA's driver API that Kiln uses. The library is opened at run time, so building
// needs no toolkit. tests/cuda/stand_in checks these declarations against cuda.h.
#pragma once

#include <cstddef>

struct CUctx_st;
struct CUfunc_st;
struct CUgraph_st;
struct CUgraphExec_st;
struct CUgraphNode_st;
struct CUmod_st;
struct CUstream_st;

namespace kiln::cuda {

using Result = int;

// CUDA_KERNEL_NODE_PARAMS_v2
struct KernelNode {
  CUfunc_st* function = nullptr;
  unsigned grid_x = 1;
  unsigned grid_y = 1;
  unsigned grid_z = 1;
  unsigned block_x = 1;
  unsigned block_y = 1;
  unsigned block_z = 1;
  unsigned shared_bytes = 0;
  void** arguments = nullptr;
  void** extra = nullptr;
  void* kernel = nullptr;
  CUctx_st* context = nullptr;
};

inline constexpr int kCapabilityMajor = 75;  // a CUdevice_attribute

void* find_in_driver(const char* name);
void check(Result result, const char* name);

// A function of the driver's. A call throws if it fails.
template <typename... Arguments>
class Function {
 public:
  Function(const char* name)
      : name_(name), entry_(reinterpret_cast<Result (*)(Arguments...)>(find_in_driver(name))) {}

  void operator()(Arguments... arguments) const { check(try_call(arguments...), name_); }
  Result try_call(Arguments... arguments) const { return entry_(arguments...); }

 private:
  const char* name_;
  Result (*entry_)(Arguments...);
};

struct Driver {
  Function<unsigned> init{"cuInit"};
  Function<int*, int> get_device{"cuDeviceGet"};
  Function<int*, int, int> get_attribute{"cuDeviceGetAttribute"};
  Function<CUctx_st**, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Function<CUctx_st*> push_context{"cuCtxPushCurrent_v2"};
  Function<CUctx_st**> pop_context{"cuCtxPopCurrent_v2"};
  Function<CUmod_st**, const void*> load_module{"cuModuleLoadData"};
  Function<CUmod_st*> unload_module{"cuModuleUnload"};
  Function<CUfunc_st**, CUmod_st*, const char*> get_function{"cuModuleGetFunction"};
  Function<CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
           CUstream_st*, void**, void**>
      launch_kernel{"cuLaunchKernel"};
  Function<void*, const void*, size_t, CUstream_st*> copy{"cuMemcpyAsync"};
  Function<CUstream_st*> synchronize{"cuStreamSynchronize"};
  Function<CUstream_st*, int*, void*, CUgraph_st**, CUgraphNode_st* const**, const void**, size_t*>
      get_capture_info{"cuStreamGetCaptureInfo_v3"};
  Function<CUgraphExec_st*, CUgraphNode_st*, const KernelNode*> set_kernel_node{
      "cuGraphExecKernelNodeSetParams_v2"};
  Function<CUgraphExec_st*, CUstream_st*> launch_graph{"cuGraphLaunch"};
};

// Throws if there is no driver, or it is too old.
const Driver& driver();

}  // namespace kiln::cuda
