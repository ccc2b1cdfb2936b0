// CUDA graphs.
#pragma once

#include <c10/core/Allocator.h>

#include "compiler/accelerator.h"
#include "cuda/kernel.h"

namespace kiln::cuda {

// Room for an at::cuda::CUDAGraph, whose header needs the toolkit. tests/cuda/stand_in checks it.
inline constexpr size_t kTorchGraphBytes = 4096;

class Graphs {
 public:
  explicit Graphs(Gpu& gpu) : gpu_(gpu) {}

  std::unique_ptr<LaunchGraph> capture(c10::function_ref<void(Launcher&)> work);

 private:
  Gpu& gpu_;
  std::unique_ptr<CudaKernel> copy_kernel_;
  // Graphs run one at a time, and keep nothing between runs, so they share a pool of memory. It
  // ends with the last of them.
  std::weak_ptr<const c10::MempoolId_t> pool_;
};

}  // namespace kiln::cuda
