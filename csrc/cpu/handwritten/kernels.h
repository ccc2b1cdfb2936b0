// The CPU's implementation of each Handwritten::Kind.
#pragma once

#include <span>

#include "compiler/handwritten.h"
#include "cpu/census.h"
#include "cpu/handwritten/vector_loops.h"
#include "cpu/launch.h"

namespace kiln::cpu {

// Below this many multiplications of vectors, waking a thread costs more than it saves.
inline constexpr int64_t kParallelProducts = 100'000;
// Reading a float from memory takes as long as this many multiplications of floats.
inline constexpr int64_t kReadCost = 32;

struct HandwrittenCall {
  const Handwritten& handwritten;
  const CpuKernel* epilogue;
  const Geometry& geometry;
  std::span<const int64_t> addresses;
  std::span<const int64_t> params;
  const VectorLoops& loops;
  std::array<Buffer*, 2> sources{};  // as in Launch
  bool may_use_threads = true;

  bool is_worth_threads(int64_t products) const {
    return may_use_threads && products >= kParallelProducts * loops.lanes;
  }

  // The first element of one of the hand-written kernel's arrays.
  template <typename Type = float>
  Type* data(size_t array) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): kernels take addresses as words
    return reinterpret_cast<Type*>(addresses.last(handwritten.arrays.size())[array]);
  }
  // Two dimensions of an array. A dimension of size 1 counts as dense.
  TypedMatrix matrix(size_t array, size_t row_dim, size_t column_dim) const;
  Element element(size_t array) const;
  // For a kernel whose first two arrays are floating-point: whether both are float32.
  bool has_only_floats() const {
    return element(0) == Element::Float && element(1) == Element::Float;
  }

  // The kind of word that multiplies these operands fastest.
  Word word() const;
  Multiply multiply(Word word) const;
};

inline Matrix transposed(const Matrix& matrix) {
  return {matrix.data, matrix.column_stride, matrix.row_stride};
}

inline Matrix starting_at(const Matrix& matrix, int64_t row, int64_t column) {
  return {matrix.data + row * matrix.row_stride + column * matrix.column_stride, matrix.row_stride,
          matrix.column_stride};
}

inline TypedMatrix transposed(const TypedMatrix& matrix) {
  return {matrix.data, matrix.column_stride, matrix.row_stride, matrix.element};
}

inline TypedMatrix moved(TypedMatrix matrix, int64_t elements) {
  matrix.data += elements * bytes_of(matrix.element);
  return matrix;
}

inline TypedMatrix starting_at(const TypedMatrix& matrix, int64_t row, int64_t column) {
  return moved(matrix, row * matrix.row_stride + column * matrix.column_stride);
}

inline TypedMatrix typed(const Matrix& matrix, Element element = Element::Float) {
  return {reinterpret_cast<const std::byte*>(matrix.data), matrix.row_stride, matrix.column_stride,
          element};
}

inline Matrix matrix_of(const Block& block) { return {block.data, block.row_stride, 1}; }

inline Strips strips_of(const Matrix& matrix) {
  return {matrix.data, matrix.row_stride, matrix.column_stride, kStripRows * matrix.row_stride};
}

// The columns in a block of ATen's int4 weights, or 0 if their layout on this CPU is not known.
int64_t nibble_block_columns();

// Each returns false if a Check failed.
bool run_handwritten(const HandwrittenCall& call);

bool multiply_matrices(const HandwrittenCall& call);
bool multiply_groups(const HandwrittenCall& call);
bool convolve(const HandwrittenCall& call);
bool find_filter_gradient(const HandwrittenCall& call);
bool convolve_narrow(const HandwrittenCall& call);
bool find_narrow_gradient(const HandwrittenCall& call);
bool convolve_depthwise(const HandwrittenCall& call);
bool find_depthwise_gradient(const HandwrittenCall& call);
bool resample(const HandwrittenCall& call);
bool find_maxima(const HandwrittenCall& call);
bool find_maxima_gradient(const HandwrittenCall& call);
bool attend(const HandwrittenCall& call);
bool find_attention_gradients(const HandwrittenCall& call);
bool recur(const HandwrittenCall& call);
bool find_recurrence_gradients(const HandwrittenCall& call);
bool sum_rows(const HandwrittenCall& call);

}  // namespace kiln::cpu
