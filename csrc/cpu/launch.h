// Runs a generated kernel over its whole geometry, on PyTorch's threads.
#pragma once

#include <string_view>

#include "compiler/ir.h"
#include "compiler/target.h"
#include "cpu/kernel_abi.h"
#include "cpu/machine_code.h"

namespace kiln::cpu {

class CpuKernel final : public Kernel {
 public:
  CpuKernel(const KernelSpec& spec, std::string_view object);

  // Returns false if a Check failed.
  bool launch(const Geometry& geometry, std::span<const int64_t> addresses,
              std::span<const int64_t> params) const;
  bool allocates(const Geometry& geometry) const override;

  KernelEntry entry() const { return entry_; }

  // Sets the sizes of the tile's scratch memory, and returns the bytes that it needs.
  int64_t lay_out_scratch(Tile& tile) const;

 private:
  class Launch;

  LoadedCode code_;
  KernelEntry entry_;
  LoopKind kind_;
  int64_t work_;  // for each element
  int64_t reduction_count_;
  int64_t slot_count_ = 0;
  int64_t pass_count_ = 0;
};

}  // namespace kiln::cpu
