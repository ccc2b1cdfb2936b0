// The gradient of an embedding table.
#include <algorithm>

#include "cpu/handwritten/kernels.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kParallelFloats = 65'536;

// Of the element at a row-major position among the first `rank` dimensions.
int64_t offset_of(const Array& array, size_t rank, int64_t position) {
  int64_t offset = 0;
  for (size_t dim = rank; dim-- > 0; position /= array.sizes[dim])
    offset += position % array.sizes[dim] * array.strides[dim];
  return offset;
}

}  // namespace

// Each thread owns some of the sums and looks at every index, so rows are added in their order.
bool sum_rows(const HandwrittenCall& call) {
  const Array& rows = call.handwritten.arrays[0];
  const Array& indices = call.handwritten.arrays[1];
  const Array& sums = call.handwritten.arrays[2];
  const size_t rank = indices.sizes.size();
  const int64_t count = element_count(indices.sizes);
  const int64_t width = sums.sizes[1];
  const int64_t stride = rows.strides.back();
  const int64_t skipped = call.params[0];
  for_ranges(sums.sizes[0], (sums.sizes[0] + count) * width >= kParallelFloats,
             [&](int64_t first, int64_t end) {
               std::fill(call.data(2) + first * width, call.data(2) + end * width, 0.0F);
               for (int64_t position = 0; position < count; ++position) {
                 const int64_t index = call.data<int64_t>(1)[offset_of(indices, rank, position)];
                 if (index < first || index >= end || index == skipped) continue;
                 const float* row = call.data(0) + offset_of(rows, rank, position);
                 float* sum = call.data(2) + index * width;
                 for (int64_t column = 0; column < width; ++column)
                   sum[column] += row[column * stride];
               }
             });
  return true;
}

}  // namespace kiln::cpu
