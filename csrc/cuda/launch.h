// Chooses the grids that run a step.
#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>

#include "compiler/target.h"
#include "cuda/kernel_abi.h"

namespace kiln::cuda {

// One launch of a kernel.
struct Grid {
  int64_t blocks = 1;
  int64_t splits = 1;
  int64_t threads = 1;
  c10::SmallVector<int64_t, 160> argument;

  bool operator==(const Grid&) const = default;
};

// The device memory that all kernels share.
struct Workspace {
  static constexpr int64_t kPartialBytes = int64_t{4} << 20;

  int64_t failure = 0;
  int64_t partials = 0;
};

// What the launcher needs to know of a kernel.
struct KernelSummary {
  explicit KernelSummary(const KernelSpec& spec);

  LoopKind kind;
  ArgumentLayout layout;
  int64_t lanes;
  // For each access: what a vector instruction needs of its addresses, or 1.
  c10::SmallVector<int64_t, 8> alignments;
  // The item size of each access that is plain, but not dense; otherwise 0.
  c10::SmallVector<int64_t, 8> strided_items;
  std::optional<size_t> scatter;
  int64_t reductions = 0;
  int64_t passes = 0;
  bool has_row_effects = false;
  bool has_checks = false;
};

// The number of grids depends only on the geometry.
void for_each_grid(const KernelSummary& kernel, const Launch& launch, const Workspace& workspace,
                   c10::function_ref<void(Grid&)> visit);

}  // namespace kiln::cuda
