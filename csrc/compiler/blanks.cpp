#include "compiler/blanks.h"

#include <memory>

#include "compiler/handwritten.h"

namespace kiln {

void Blanks::add(const Blank& blank) {
  blanks_.push_back(blank);
  if (blank.field >= Field::Columns &&
      (handwritten_steps_.empty() || handwritten_steps_.back() != blank.step)) {
    handwritten_steps_.push_back(blank.step);
  }
}

int64_t& Blanks::find(const Blank& blank, Plan& plan, Handwritten* handwritten) {
  const auto [field, array, step, index, formula] = blank;
  switch (field) {
    case Field::OffsetDifference:
      return plan.offset_checks[index].difference;
    case Field::LoopSize:
      return plan.steps[step].geometry.sizes[index];
    case Field::LoopStride:
      return plan.steps[step].geometry.strides[index];
    case Field::AddressBytes:
      return plan.steps[step].addresses[index].extra_bytes;
    case Field::ParamBits:
      return plan.steps[step].params[index].bits;
    case Field::Columns:
      return handwritten->columns;
    case Field::Position:
      return handwritten->window.positions[index];
    case Field::ArrayBytes:
      return handwritten->arrays[array].address.extra_bytes;
    case Field::ArraySize:
      return handwritten->arrays[array].sizes[index];
    case Field::ArrayStride:
      break;
  }
  return handwritten->arrays[array].strides[index];
}

void Blanks::fill(std::span<const int64_t> values, Plan& plan) const {
  const std::span<Handwritten> handwritten_kernels = copy_handwritten(handwritten_steps_, plan);
  size_t next = 0;
  for (const Blank& blank : blanks_) {
    const bool is_in_handwritten = blank.field >= Field::Columns;
    if (is_in_handwritten && handwritten_steps_[next] != blank.step) ++next;
    find(blank, plan, is_in_handwritten ? &handwritten_kernels[next] : nullptr) =
        values[blank.formula];
  }
}

std::span<Handwritten> copy_handwritten(std::span<const int32_t> steps, Plan& plan) {
  if (steps.empty()) return {};
  const auto block = std::make_shared<std::vector<Handwritten>>();
  block->reserve(steps.size());
  for (const int32_t step : steps) {
    std::shared_ptr<const Handwritten>& handwritten = plan.steps[step].handwritten;
    handwritten = {block, &block->emplace_back(*handwritten)};
  }
  return *block;
}

}  // namespace kiln
