// Operators for torch_kiln/_generation/. Each does little work, for which ATen's general kernels
// would take many times as long.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <vector>

#include "device/kernels.h"

namespace kiln {
namespace {

constexpr float kRuledOut = -std::numeric_limits<float>::infinity();

// Both are (batch, heads, positions, width).
void write_slot(const at::Tensor& cache, const at::Tensor& states, int64_t position) {
  TORCH_CHECK(cache.dim() == 4 && cache.is_contiguous() && cache.dtype() == states.dtype() &&
                  states.sizes().equals({cache.size(0), cache.size(1), 1, cache.size(3)}),
              "kiln: ", states.scalar_type(), " states of the sizes ", states.sizes(),
              " are not one position of a contiguous ", cache.scalar_type(), " cache of the sizes ",
              cache.sizes());
  TORCH_CHECK_INDEX(position >= 0 && position < cache.size(2), "kiln: position ", position,
                    " lies outside a cache of ", cache.size(2));
  const at::Tensor source = states.stride(3) == 1 ? states : states.contiguous();
  const int64_t item = cache.element_size();
  const int64_t bytes = cache.size(3) * item;
  const auto* from = static_cast<const std::byte*>(source.const_data_ptr());
  auto* to = static_cast<std::byte*>(cache.mutable_data_ptr());
  for (int64_t row = 0; row < cache.size(0); ++row) {
    for (int64_t head = 0; head < cache.size(1); ++head) {
      std::memcpy(to + ((row * cache.size(1) + head) * cache.size(2) + position) * bytes,
                  from + (row * source.stride(0) + head * source.stride(1)) * item, bytes);
    }
  }
}

void write_position(const at::Tensor& keys, const at::Tensor& values, const at::Tensor& new_keys,
                    const at::Tensor& new_values, const at::Tensor& position) {
  TORCH_CHECK(position.numel() == 1, "kiln: expected one position, got ", position.numel());
  const int64_t at = *position.const_data_ptr<int64_t>();
  write_slot(keys, new_keys, at);
  write_slot(values, new_values, at);
}

std::span<const float> row_of(const at::Tensor& matrix, int64_t row) {
  return {matrix.const_data_ptr<float>() + row * matrix.size(1),
          static_cast<size_t>(matrix.size(1))};
}

// As in ATen's sort, NaN is the largest.
bool ranks_below(float left, float right) {
  return left < right || (std::isnan(right) && !std::isnan(left));
}

// Visits the positions of all that are not at most `bound`, which `visit` may raise. Most blocks
// have none, and their test is vectorized.
template <typename Visit>
void for_each_above(std::span<const float> row, const float& bound, Visit visit) {
  constexpr size_t kBlock = 64;
  for (size_t first = 0; first < row.size(); first += kBlock) {
    const size_t end = std::min(first + kBlock, row.size());
    const float fixed = bound;
    int count = 0;
    for (size_t at = first; at < end; ++at) count += int{!(row[at] <= fixed)};
    for (size_t at = first; count > 0 && at < end; ++at) {
      if (!(row[at] <= fixed)) visit(at);
    }
  }
}

at::Tensor kth_largest(const at::Tensor& given, int64_t k) {
  TORCH_CHECK(given.dim() == 2 && k >= 1 && k <= given.size(1), "kiln: scores of the sizes ",
              given.sizes(), " have no rows of at least ", k);
  const at::Tensor scores = given.contiguous();
  at::Tensor result = at::empty({scores.size(0), 1}, scores.options());
  for (int64_t row = 0; row < scores.size(0); ++row) {
    const std::span<const float> all = row_of(scores, row);
    std::vector<float> best(k, kRuledOut);
    float bound = kRuledOut;
    const auto thin_out = [&] {
      std::ranges::nth_element(best, best.begin() + k - 1,
                               [](float left, float right) { return ranks_below(right, left); });
      best.resize(k);
      bound = best.back();
    };
    for_each_above(all, bound, [&](size_t at) {
      best.push_back(all[at]);
      if (std::ssize(best) == 3 * k) thin_out();
    });
    thin_out();
    result.mutable_data_ptr<float>()[row] = bound;
  }
  return result;
}

// Rules out the lowest scores, the first of equal ones first, for as long as their chances add up
// to at most `mass`. The best `min_kept` stay.
at::Tensor keep_nucleus(const at::Tensor& given_scores, const at::Tensor& given_chances,
                        double mass, int64_t min_kept) {
  TORCH_CHECK(given_scores.dim() == 2 && given_scores.sizes() == given_chances.sizes(),
              "kiln: expected two matrices of one size, got ", given_scores.sizes(), " and ",
              given_chances.sizes());
  const at::Tensor scores = given_scores.contiguous();
  const at::Tensor chances = given_chances.contiguous();
  const int64_t width = scores.size(1);
  at::Tensor result = at::empty(scores.sizes(), scores.options());
  std::fill_n(result.mutable_data_ptr<float>(), result.numel(), kRuledOut);
  // Even a row full of such chances would not reach the mass, so they need no order.
  const auto negligible = static_cast<float>(mass / 2 / static_cast<double>(width));
  for (int64_t row = 0; row < scores.size(0); ++row) {
    const std::span<const float> score = row_of(scores, row);
    const std::span<const float> chance = row_of(chances, row);
    std::vector<size_t> order;
    double sum = 0;
    for_each_above(chance, 0, [&](size_t at) {
      if (chance[at] <= negligible) {
        sum += chance[at];
      } else {
        order.push_back(at);
      }
    });
    if (std::ssize(order) < min_kept) {
      order.clear();
      sum = 0;
      for_each_above(chance, -1, [&](size_t at) { order.push_back(at); });
    }
    std::ranges::stable_sort(order, ranks_below, [&](size_t at) { return score[at]; });
    for (int64_t left = std::ssize(order); const size_t at : order) {
      sum += chance[at];
      const bool is_out = left-- > min_kept && static_cast<float>(sum) <= static_cast<float>(mass);
      if (!is_out) result.mutable_data_ptr<float>()[row * width + at] = score[at];
    }
  }
  return result;
}

}  // namespace

void define_decoding_operators() {
  static auto* const own =
      new torch::Library(torch::Library::FRAGMENT, "_kiln", std::nullopt, __FILE__, __LINE__);
  own->def(
      "_write_position_(Tensor(a!) keys, Tensor(b!) values, Tensor new_keys, Tensor new_values, "
      "Tensor position) -> ()",
      torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(write_position)));
  own->def("_kth_largest(Tensor scores, int k) -> Tensor",
           torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(kth_largest)));
  own->def("_keep_nucleus(Tensor scores, Tensor chances, float mass, int min_kept) -> Tensor",
           torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(keep_nucleus)));
}

}  // namespace kiln
