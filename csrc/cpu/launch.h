// Runs a generated kernel over its whole geometry, on PyTorch's threads.
#pragma once

#include <string_view>

#include "compiler/ir.h"
#include "compiler/target.h"
#include "cpu/kernel_abi.h"
#include "cpu/kernel_summary.h"
#include "cpu/machine_code.h"

namespace kiln::cpu {

class CpuKernel final : public Kernel {
 public:
  CpuKernel(const KernelSpec& spec, Isa isa, std::string_view object);

  // Returns false if a Check failed.
  bool launch(const Geometry& geometry, std::span<const int64_t> addresses,
              std::span<const int64_t> params) const;
  bool allocates(const Geometry& geometry) const override;

  KernelEntry entry() const { return entry_; }
  const KernelSummary& summary() const { return summary_; }

  // Sets the sizes of the tile's scratch memory, and returns the bytes that it needs.
  int64_t lay_out_scratch(Tile& tile) const;

 private:
  LoadedCode code_;
  KernelEntry entry_;
  KernelSummary summary_;
};

}  // namespace kiln::cpu
