#include "graph/layout.h"

#include <algorithm>
#include <utility>

namespace kiln {
namespace {

// The bytes that a view covers within each period, provided that its larger strides are multiples
// of the period; otherwise the whole period.
int64_t bytes_within_period(const StridedRange& range, int64_t period) {
  int64_t bytes = range.item_bytes;
  for (size_t dim = 0; dim < range.sizes.size(); ++dim) {
    const int64_t stride = range.strides[dim] * range.item_bytes;
    if (stride % period != 0) bytes += (range.sizes[dim] - 1) * stride;
  }
  return std::min(bytes, period);
}

// Whether the views interleave: two columns of a matrix overlap in range but share no element.
bool interleaved(const StridedRange& left, const StridedRange& right) {
  return std::ranges::any_of(left.strides, [&](int64_t stride) {
    const int64_t period = stride * left.item_bytes;
    if (period == 0) return false;
    const int64_t gap = (((right.byte_offset - left.byte_offset) % period) + period) % period;
    return gap >= bytes_within_period(left, period) &&
           gap + bytes_within_period(right, period) <= period;
  });
}

// A fast path that most tensors take, which avoids sorting their dimensions.
bool are_nested_in_order(IntArrayRef sizes, IntArrayRef strides) {
  int64_t span = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] <= 1) continue;
    if (strides[dim] < span) return false;
    span += (sizes[dim] - 1) * strides[dim];
  }
  return true;
}

int64_t end_of(const StridedRange& range) {
  return range.byte_offset + element_span(range.sizes, range.strides) * range.item_bytes;
}

}  // namespace

int64_t element_count(IntArrayRef sizes) {
  int64_t count = 1;
  for (const int64_t size : sizes) count *= size;
  return count;
}

Dims row_major_strides(IntArrayRef sizes) {
  Dims strides(sizes.size());
  int64_t stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(sizes[dim], 1);
  }
  return strides;
}

Dims channels_last_strides(IntArrayRef sizes) {
  if (sizes.size() == 3) return {sizes[1] * sizes[2], 1, sizes[1]};
  return {sizes[1] * sizes[2] * sizes[3], 1, sizes[1] * sizes[3], sizes[1]};
}

int64_t element_span(IntArrayRef sizes, IntArrayRef strides) {
  int64_t span = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return 0;
    span += (sizes[dim] - 1) * strides[dim];
  }
  return span;
}

bool has_distinct_elements(IntArrayRef sizes, IntArrayRef strides) {
  if (are_nested_in_order(sizes, strides)) return true;
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dims;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] > 1) dims.emplace_back(strides[dim], sizes[dim]);
  }
  std::ranges::sort(dims);
  int64_t span = 1;
  for (const auto& [stride, size] : dims) {
    if (stride < span) return false;
    span += (size - 1) * stride;
  }
  return true;
}

bool same_strides(IntArrayRef sizes, IntArrayRef left, IntArrayRef right) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && left[dim] != right[dim]) return false;
  }
  return true;
}

bool same_or_disjoint(const StridedRange& left, const StridedRange& right) {
  if (left.byte_offset == right.byte_offset && left.item_bytes == right.item_bytes &&
      left.sizes == right.sizes && same_strides(left.sizes, left.strides, right.strides)) {
    return true;
  }
  return end_of(left) <= right.byte_offset || end_of(right) <= left.byte_offset ||
         interleaved(left, right);
}

}  // namespace kiln
