#include "capture/capture.h"

#include <utility>

namespace kiln {

Capture::Capture(Trace recorded, std::vector<Port> inputs, std::vector<Port> results,
                 std::vector<Draw> draws)
    : trace_(std::move(recorded)),
      constants_(std::exchange(trace_.bindings.buffers, {})),
      inputs_(std::move(inputs)),
      results_(std::move(results)),
      draws_(std::move(draws)) {
  plan_.kept.resize(constants_.size());
  for (size_t slot = 0; slot < constants_.size(); ++slot) {
    if (!trace_.graph.buffers[slot].is_input) constants_[slot].reset();
  }
  for (const Port& input : inputs_) {
    if (input.slot < 0) continue;
    constants_[input.slot].reset();
    plan_.kept[input.slot] = writes(input);
  }
  for (const Port& result : results_) {
    if (result.slot >= 0) plan_.kept[result.slot] = true;
  }
}

bool Capture::writes(const Port& input) const {
  return input.slot >= 0 && trace_.graph.buffers[input.slot].first_writer >= 0;
}

void Capture::bind(const Binding& binding, std::span<Slot> slots) const {
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    slots[slot] = {.address = constants_[slot] ? constants_[slot]->data() : nullptr};
  }
  for (size_t at = 0; at < inputs_.size(); ++at) {
    c10::DataPtr memory = std::exchange(binding.inputs[at], {});
    if (inputs_[at].slot < 0) continue;
    Slot& slot = slots[inputs_[at].slot];
    slot.source = Buffer::lender_of(memory);
    slot.give(std::move(memory));
    slot.is_lent = true;
  }
  for (size_t at = 0; at < results_.size(); ++at) {
    if (results_[at].slot < 0) continue;
    Slot& slot = slots[results_[at].slot];
    slot.give(std::move(binding.results[at]));
    slot.is_lent = slot.address != nullptr;
    slot.is_kept = true;
  }
}

void Capture::run(const Context::Lock& lock, const Binding& binding, int64_t iterations,
                  c10::function_ref<void(int64_t)> prepare) {
  Context& context = Context::instance();
  std::vector<Slot> slots(constants_.size());
  std::vector<c10::IValue> drawn;
  if (!draws_.empty()) drawn = trace_.bindings.values;
  const auto next = [&](int64_t iteration) {
    prepare(iteration);
    bind(binding, slots);
    for (const Draw& draw : draws_) drawn[draw.value] = binding.streams[draw.stream];
  };
  if (trace_.empty()) {
    next(0);
  } else {
    const auto& values = draws_.empty() ? trace_.bindings.values : drawn;
    context.rerun(lock, {trace_, plan_, values, slots, next, iterations});
  }
  for (size_t at = 0; at < results_.size(); ++at) {
    c10::DataPtr& memory = binding.results[at];
    if (results_[at].slot >= 0) memory = std::move(slots[results_[at].slot].memory);
    if (!memory) memory = context.target().allocate(results_[at].bytes);
  }
}

}  // namespace kiln
