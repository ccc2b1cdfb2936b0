// Passes finished blocks of a matmul to its generated epilogue kernel while they are still in the
// cache.
#pragma once

#include <atomic>

#include "cpu/handwritten/kernels.h"

namespace kiln::cpu {

// A block's position in the matmul's result. Rows are numbered across all batches.
struct Corner {
  int64_t row;
  int64_t column;
};

class Epilogue {
 public:
  explicit Epilogue(const HandwrittenCall& call);

  // The floats of spare memory that finish() needs for such a block.
  int64_t spare_floats(int64_t rows, int64_t columns, bool is_transposed) const {
    return needs_transposing(is_transposed) ? rows * columns * sum_floats_ : 0;
  }
  // With `is_transposed`, the block's rows are the matmul's columns.
  void finish(const Block& block, Corner corner, bool is_transposed, float* spare);
  Neighbours neighbours(Corner corner, bool is_transposed) const;
  bool passed_checks() const { return !has_failed_; }

 private:
  bool needs_transposing(bool is_transposed) const {
    return is_transposed != call_.geometry.has_rows_inside;
  }
  void run(const Block& block, int64_t first_outer, int64_t first_inner);

  const HandwrittenCall& call_;
  int64_t sum_floats_;
  size_t access_count_;
  c10::SmallVector<int64_t, 24> strides_;  // of the kernel's three loops
  c10::SmallVector<size_t, 2> streams_;    // the last accesses that have the result's layout
  std::atomic<bool> has_failed_{false};
};

}  // namespace kiln::cpu
