// The loops of one launch, which each launch strategy splits into kernel calls.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <span>

#include "cpu/launch.h"
#include "cpu/schedule.h"

namespace kiln::cpu {

using Addresses = c10::SmallVector<int64_t, 32>;

inline constexpr int64_t kCacheLine = 64;
// A reduction is split by its size alone, so its sum does not depend on the number of threads.
inline constexpr int64_t kReductionChunk = 32'768;
inline constexpr int64_t kMaxChunks = 32;

// A single part runs outside any parallel loop, so it may start one.
void for_parts(int64_t count, c10::function_ref<void(int64_t)> body, bool in_parallel = true);

class Nest {
 public:
  Nest(const CpuKernel& kernel, const Geometry& geometry, std::span<const int64_t> addresses,
       std::span<const int64_t> params);

  const CpuKernel& kernel() const { return kernel_; }
  const KernelSummary& summary() const { return kernel_.summary(); }
  size_t access_count() const { return addresses_.size(); }
  const Tile& whole() const { return whole_; }
  int64_t elements() const { return elements_; }

  size_t outer_dim() const { return outer_dim_; }
  size_t inner_dim() const { return outer_dim_ + 2; }
  // The loops outside the inner one that are not reduced come first. A row is one iteration of them
  // all.
  size_t row_dims() const { return outer_dim_ + free_loops(summary().kind); }
  int64_t rows() const { return element_count(IntArrayRef(geometry_.sizes).slice(0, row_dims())); }
  IntArrayRef sizes() const { return geometry_.sizes; }
  int64_t size(size_t dim) const { return geometry_.sizes[dim]; }
  int64_t stride(size_t dim, size_t access) const {
    return geometry_.strides[dim * access_count() + access];
  }
  // Of the kernel's three loops.
  std::span<const int64_t> kernel_strides() const {
    return std::span<const int64_t>(geometry_.strides).subspan(outer_dim_ * access_count());
  }

  Addresses start() const { return {addresses_.begin(), addresses_.end()}; }
  void advance(Addresses& addresses, size_t dim, int64_t steps) const;
  void advance_to_row(Addresses& addresses, int64_t row) const;
  // Blocks are runs of `length` rows along `dim`, and are counted in the order of the loops.
  int64_t block_count(size_t dim, int64_t length) const {
    return rows() / size(dim) * divide_up(size(dim), length);
  }
  // Returns the block's rows, which are fewer at the end of `dim`.
  int64_t advance_to_block(Addresses& addresses, int64_t block, size_t dim, int64_t length) const;

  bool is_worth_threads() const;

  // With the geometry's strides, and scratch memory unless the tile has some.
  void call(Tile tile, const Addresses& addresses);
  void call(const Tile& tile, const Addresses& addresses, const int64_t* strides);
  bool passed_checks() const { return !failed_; }

 private:
  const CpuKernel& kernel_;
  const Geometry& geometry_;
  std::span<const int64_t> addresses_;
  std::span<const int64_t> params_;
  size_t outer_dim_;
  Tile whole_;
  int64_t elements_;
  std::atomic<bool> failed_{false};
};

}  // namespace kiln::cpu
