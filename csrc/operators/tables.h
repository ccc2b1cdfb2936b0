// What a file of entries works with, and the table of each such file.
#pragma once

#include "compiler/lowering/lowerer.h"
#include "compiler/lowering/lowering.h"
#include "operators/entry.h"
#include "operators/shape_call.h"

namespace kiln {

template <Value (*kElement)(Lowerer&)>
bool store_elements(Lowerer& lowerer) {
  lowerer.begin(lowerer.result().sizes);
  const Value element = kElement(lowerer);
  if (element) lowerer.store(lowerer.result(), element);
  return static_cast<bool>(element);
}

// The entry of an operator that only moves elements.
template <Value (*kElement)(Lowerer&)>
constexpr Entry moving(std::string_view name, bool (*rule)(ShapeCall&), int effects = 0) {
  return {.name = name,
          .rule = rule,
          .lower = store_elements<kElement>,
          .effects = effects,
          .element = kElement};
}

std::span<const Entry> attention_operators();
std::span<const Entry> convolution_operators();
std::span<const Entry> gating_operators();
std::span<const Entry> group_norm_operators();
std::span<const Entry> indexing_operators();
std::span<const Entry> loss_operators();
std::span<const Entry> normalization_operators();
std::span<const Entry> pooling_operators();
std::span<const Entry> matmul_operators();
std::span<const Entry> rearranging_operators();
std::span<const Entry> recurrence_operators();
std::span<const Entry> reduction_operators();
std::span<const Entry> scan_operators();
std::span<const Entry> scatter_operators();
std::span<const Entry> unlowered_operators();
std::span<const Entry> upsampling_operators();

}  // namespace kiln
