#include "compiler/blanks.h"

#include <memory>

#include "compiler/routine.h"

namespace kiln {

void Blanks::add(const Blank& blank) {
  blanks_.push_back(blank);
  if (blank.field >= Field::Columns &&
      (steps_with_routines_.empty() || steps_with_routines_.back() != blank.step)) {
    steps_with_routines_.push_back(blank.step);
  }
}

int64_t& Blanks::find(const Blank& blank, Plan& plan, Routine* routine) {
  const auto [field, array, step, index, formula] = blank;
  switch (field) {
    case Field::GuardDifference:
      return plan.guards[index].difference;
    case Field::LoopSize:
      return plan.steps[step].geometry.sizes[index];
    case Field::LoopStride:
      return plan.steps[step].geometry.strides[index];
    case Field::AddressBytes:
      return plan.steps[step].addresses[index].extra_bytes;
    case Field::ParamBits:
      return plan.steps[step].params[index].bits;
    case Field::Columns:
      return routine->columns;
    case Field::Position:
      return routine->window.positions[index];
    case Field::ArrayBytes:
      return routine->arrays[array].address.extra_bytes;
    case Field::ArraySize:
      return routine->arrays[array].sizes[index];
    case Field::ArrayStride:
      break;
  }
  return routine->arrays[array].strides[index];
}

void Blanks::fill(std::span<const int64_t> values, Plan& plan) const {
  const std::span<Routine> routines = copy_routines(steps_with_routines_, plan);
  size_t next = 0;
  for (const Blank& blank : blanks_) {
    const bool is_in_routine = blank.field >= Field::Columns;
    if (is_in_routine && steps_with_routines_[next] != blank.step) ++next;
    find(blank, plan, is_in_routine ? &routines[next] : nullptr) = values[blank.formula];
  }
}

std::span<Routine> copy_routines(std::span<const int32_t> steps, Plan& plan) {
  if (steps.empty()) return {};
  const auto block = std::make_shared<std::vector<Routine>>();
  block->reserve(steps.size());
  for (const int32_t step : steps) {
    std::shared_ptr<const Routine>& routine = plan.steps[step].routine;
    routine = {block, &block->emplace_back(*routine)};
  }
  return *block;
}

}  // namespace kiln
