// Arithmetic on sizes and strides.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <cstdint>

namespace kiln {

using Dims = c10::SmallVector<int64_t, 6>;
using c10::IntArrayRef;

// One bit per dimension.
using DimMask = uint64_t;
inline constexpr size_t kMaxMaskedRank = 60;

inline bool has_dim(DimMask mask, size_t dim) { return ((mask >> dim) & 1U) != 0; }
inline DimMask dim_bit(size_t dim) { return DimMask{1} << dim; }
inline DimMask first_dims(size_t count) { return dim_bit(count) - 1; }

// For a `dim` argument that is known to be valid. A 0-d tensor accepts 0 and -1.
inline size_t wrap_dim(int64_t dim, size_t rank) {
  if (rank == 0) return 0;
  return static_cast<size_t>(dim < 0 ? dim + static_cast<int64_t>(rank) : dim);
}

inline int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
inline int64_t round_up(int64_t value, int64_t step) { return divide_up(value, step) * step; }

int64_t element_count(IntArrayRef sizes);
Dims row_major_strides(IntArrayRef sizes);
// For sizes [batch, channels, height, width] or [batch, channels, length].
Dims channels_last_strides(IntArrayRef sizes);

// Elements from the first to just past the last; 0 for an empty view.
int64_t element_span(IntArrayRef sizes, IntArrayRef strides);

// True when no two indices can name the same element.
bool has_distinct_elements(IntArrayRef sizes, IntArrayRef strides);

// Equality of strides where they matter: not in dimensions of size 1.
bool same_strides(IntArrayRef sizes, IntArrayRef left, IntArrayRef right);

// A view's place in its buffer.
struct StridedRange {
  IntArrayRef sizes;
  IntArrayRef strides;
  int64_t item_bytes;
  int64_t byte_offset;
};

// True when the views name the same elements in the same order, or provably none in common. Then an
// elementwise write of one from the other does not depend on the order of its loop.
bool same_or_disjoint(const StridedRange& left, const StridedRange& right);

}  // namespace kiln
