#pragma once

#include "cuda/gpu.h"

namespace kiln::cuda {

// A generated kernel that the driver has loaded.
class CudaKernel final : public Kernel {
 public:
  CudaKernel(Gpu& gpu, const KernelSpec& spec, std::string_view ptx);
  ~CudaKernel() override;
  CudaKernel(const CudaKernel&) = delete;
  CudaKernel& operator=(const CudaKernel&) = delete;

  bool allocates(const Geometry& /*geometry*/) const override { return false; }

  // Gives each of the step's grids to `submit`, which must see that it runs.
  void for_each_node(const Launch& launch,
                     c10::function_ref<void(const KernelNode&, const Grid&)> submit) const;

 private:
  Gpu& gpu_;
  KernelSummary summary_;
  CUmod_st* module_ = nullptr;
  CUfunc_st* function_ = nullptr;
};

void launch_node(const KernelNode& node, CUstream_st* stream);

}  // namespace kiln::cuda
