#include "cpu/nest.h"

#include <algorithm>
#include <optional>

#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

// Below this many elements times instructions, a second thread costs more than it saves: it has to
// wake, and its inputs are in the first one's cache.
constexpr int64_t kParallelWork = 2'000'000;

}  // namespace

void for_parts(int64_t count, c10::function_ref<void(int64_t)> body, bool in_parallel) {
  if (count == 1) {
    body(0);
    return;
  }
  for_ranges(count, in_parallel, [&](int64_t part, int64_t end) {
    for (; part < end; ++part) body(part);
  });
}

Nest::Nest(const CpuKernel& kernel, const Geometry& geometry, std::span<const int64_t> addresses,
           std::span<const int64_t> params)
    : kernel_(kernel),
      geometry_(geometry),
      addresses_(addresses),
      params_(params),
      outer_dim_(geometry.sizes.size() - 3),
      whole_{.outer = size(outer_dim_), .middle = size(outer_dim_ + 1), .inner = size(inner_dim())},
      elements_(element_count(geometry.sizes)) {}

void Nest::advance(Addresses& addresses, size_t dim, int64_t steps) const {
  for (size_t access = 0; access < addresses.size(); ++access) {
    addresses[access] += steps * stride(dim, access);
  }
}

void Nest::advance_to_row(Addresses& addresses, int64_t row) const {
  for (size_t dim = row_dims(); row != 0 && dim-- > 0; row /= size(dim)) {
    advance(addresses, dim, row % size(dim));
  }
}

int64_t Nest::advance_to_block(Addresses& addresses, int64_t block, size_t dim,
                               int64_t length) const {
  int64_t first = 0;
  for (size_t at = row_dims(); block != 0 && at-- > 0;) {
    if (size(at) == 1) continue;
    const int64_t iterations = at == dim ? divide_up(size(at), length) : size(at);
    const int64_t steps = block % iterations * (at == dim ? length : 1);
    if (at == dim) first = steps;
    advance(addresses, at, steps);
    block /= iterations;
  }
  return std::min(length, size(dim) - first);
}

bool Nest::is_worth_threads() const { return elements_ * summary().work >= kParallelWork; }

void Nest::call(Tile tile, const Addresses& addresses) {
  std::optional<Scratch> scratch;
  if (const int64_t bytes = kernel_.lay_out_scratch(tile); bytes > 0 && tile.scratch == nullptr) {
    tile.scratch = scratch.emplace(bytes).data();
  }
  call(tile, addresses, kernel_strides().data());
}

void Nest::call(const Tile& tile, const Addresses& addresses, const int64_t* strides) {
  if (kernel_.entry()(&tile, addresses.data(), strides, params_.data()) != 0) failed_ = true;
}

}  // namespace kiln::cpu
