#include "cpu/handwritten/epilogue.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace kiln::cpu {
namespace {

using Words = c10::SmallVector<int64_t, 32>;

// Moves the addresses to `position`, a flat index over the dimensions from `first` to `end`.
// Returns how many steps the last of them has left.
int64_t advance(Words& addresses, const Geometry& geometry, size_t first, size_t end,
                int64_t position) {
  int64_t left = 0;
  for (size_t dim = end; dim-- > first;) {
    const int64_t size = geometry.sizes[dim];
    const int64_t steps = dim == first ? position : position % size;
    if (dim != first) position /= size;
    if (dim + 1 == end) left = size - steps;
    const int64_t* strides = geometry.strides.data() + dim * addresses.size();
    for (size_t access = 0; access < addresses.size(); ++access)
      addresses[access] += steps * strides[access];
  }
  return left;
}

}  // namespace

Epilogue::Epilogue(const HandwrittenCall& call)
    : call_(call),
      sum_floats_(floats_in(call.word())),
      access_count_(call.addresses.size() - call.handwritten.arrays.size()) {
  const Geometry& geometry = call.geometry;
  const std::span<const int64_t> strides(geometry.strides);
  const auto outer = strides.subspan((geometry.outer_dims - 1) * access_count_, access_count_);
  const auto inner = strides.last(access_count_);
  strides_.append(outer.begin(), outer.end());
  strides_.append(access_count_, 0);
  strides_.append(inner.begin(), inner.end());
  for (size_t access = access_count_; access-- > 0 && streams_.size() < 2;) {
    if (access != geometry.matmul_access && outer[access] != 0 &&
        inner[access] == sum_floats_ * int64_t{sizeof(float)})
      streams_.push_back(access);
  }
}

Neighbours Epilogue::neighbours(Corner corner, bool is_transposed) const {
  const Geometry& geometry = call_.geometry;
  if (is_transposed || geometry.has_rows_inside) return {};
  Words addresses(call_.addresses.begin(), call_.addresses.begin() + std::ssize(strides_) / 3);
  advance(addresses, geometry, 0, geometry.outer_dims, corner.row);
  advance(addresses, geometry, geometry.outer_dims, geometry.sizes.size(), corner.column);
  const auto stream = [&](size_t index) {
    if (index >= streams_.size()) return Matrix{};
    return Matrix{std::bit_cast<const float*>(addresses[streams_[index]]),
                  strides_[streams_[index]] / int64_t{sizeof(float)}, 1};
  };
  return {stream(0), stream(1)};
}

void Epilogue::finish(const Block& block, Corner corner, bool is_transposed, float* spare) {
  Block lines = block;
  if (needs_transposing(is_transposed)) {
    lines = {spare, block.rows * sum_floats_, block.columns, block.rows};
    const auto copy = sum_floats_ == 1 ? call_.loops.copy : call_.loops.copy_doubles;
    copy({block.data, sum_floats_, block.row_stride}, lines);
  }
  if (call_.geometry.has_rows_inside) std::swap(corner.row, corner.column);
  run(lines, corner.row, corner.column);
}

void Epilogue::run(const Block& block, int64_t first_outer, int64_t first_inner) {
  const Geometry& geometry = call_.geometry;
  c10::SmallVector<int64_t, 96> strides(strides_.begin(), strides_.end());
  strides[geometry.matmul_access] = block.row_stride * int64_t{sizeof(float)};
  const std::span<const int64_t> starts = call_.addresses.first(access_count_);
  Tile tile{.inner = block.columns};
  c10::SmallVector<std::byte, 8192> scratch;
  scratch.resize_for_overwrite(call_.epilogue->lay_out_scratch(tile));
  tile.scratch = scratch.data();
  for (int64_t outer = 0; outer < block.rows; outer += tile.outer) {
    Words line(starts.begin(), starts.end());
    tile.outer = std::min(block.rows - outer,
                          advance(line, geometry, 0, geometry.outer_dims, first_outer + outer));
    for (int64_t inner = 0; inner < block.columns; inner += tile.inner) {
      Words addresses = line;
      tile.inner =
          std::min(block.columns - inner, advance(addresses, geometry, geometry.outer_dims,
                                                  geometry.sizes.size(), first_inner + inner));
      addresses[geometry.matmul_access] =
          reinterpret_cast<intptr_t>(block.data + outer * block.row_stride + inner * sum_floats_);
      if (call_.epilogue->entry()(&tile, addresses.data(), strides.data(), call_.params.data()) !=
          0)
        has_failed_ = true;
    }
  }
}

}  // namespace kiln::cpu
