#include "cuda/kernel.h"

#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln::cuda {

CudaKernel::CudaKernel(Gpu& gpu, const KernelSpec& spec, std::string_view ptx)
    : gpu_(gpu), summary_(spec) {
  const Gpu::Scope scope(gpu);
  driver().load_module(&module_, std::string(ptx).c_str());
  driver().get_function(&function_, module_, kKernelSymbol);
}

CudaKernel::~CudaKernel() {
  gpu_.retire([module = module_] { driver().unload_module(module); });
}

void CudaKernel::for_each_node(
    const Launch& launch, c10::function_ref<void(const KernelNode&, const Grid&)> submit) const {
  if (summary_.has_checks) gpu_.note_check();
  if (summary_.scatter) made_once([] { return &counter("ScatterLaunch"); })->add();
  for_each_grid(summary_, launch, gpu_.workspace(), [&](Grid& grid) {
    TORCH_CHECK(grid.blocks <= INT32_MAX, "kiln: a kernel of ", grid.blocks,
                " blocks is past CUDA's limit");
    if (grid.splits > 1) made_once([] { return &counter("SplitReductionLaunch"); })->add();
    void* argument = grid.argument.data();
    submit({.function = function_,
            .grid_x = static_cast<unsigned>(grid.blocks),
            .grid_y = static_cast<unsigned>(grid.splits),
            .block_x = static_cast<unsigned>(grid.threads),
            .arguments = &argument},
           grid);
  });
}

void launch_node(const KernelNode& node, CUstream_st* stream) {
  driver().launch_kernel(node.function, node.grid_x, node.grid_y, node.grid_z, node.block_x,
                         node.block_y, node.block_z, node.shared_bytes, stream, node.arguments,
                         node.extra);
}

}  // namespace kiln::cuda
