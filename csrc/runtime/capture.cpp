#include "runtime/capture.h"

#include <c10/util/ScopeExit.h>

#include <utility>

namespace kiln {

Capture::Capture(Trace recorded, std::vector<Port> inputs, std::vector<Port> results,
                 std::vector<Draw> draws)
    : trace_(std::move(recorded)),
      buffers_(std::exchange(trace_.bindings.buffers, {})),
      inputs_(std::move(inputs)),
      results_(std::move(results)),
      draws_(std::move(draws)) {
  plan_.kept.resize(buffers_.size());
  const auto renew = [&](size_t slot) {
    buffers_[slot] = c10::make_intrusive<Buffer>(trace_.graph.buffers[slot].bytes);
    buffers_[slot]->is_scratch = true;
  };
  for (size_t slot = 0; slot < buffers_.size(); ++slot) {
    if (!trace_.graph.buffers[slot].is_input) renew(slot);
  }
  for (const Port& input : inputs_) {
    if (input.slot < 0) continue;
    renew(input.slot);
    buffers_[input.slot]->is_lent = true;
    plan_.kept[input.slot] = writes(input);
  }
  for (const Port& result : results_) {
    if (result.slot < 0) continue;
    buffers_[result.slot]->is_scratch = false;
    plan_.kept[result.slot] = true;
  }
}

Buffer* Capture::constant(int32_t slot) const {
  const bool is_constant = trace_.graph.buffers[slot].is_input && !buffers_[slot]->is_scratch;
  return is_constant ? buffers_[slot].get() : nullptr;
}

bool Capture::writes(const Port& input) const {
  return input.slot >= 0 && trace_.graph.buffers[input.slot].first_writer >= 0;
}

void Capture::bind(const Binding& binding) {
  for (size_t at = 0; at < inputs_.size(); ++at) {
    if (inputs_[at].slot >= 0) buffers_[inputs_[at].slot]->memory = std::move(binding.inputs[at]);
    binding.inputs[at].clear();
  }
  for (size_t at = 0; at < results_.size(); ++at) {
    if (results_[at].slot < 0) continue;
    Buffer& buffer = *buffers_[results_[at].slot];
    buffer.memory = std::move(binding.results[at]);
    buffer.is_lent = static_cast<bool>(buffer.memory);
  }
  for (const Draw& draw : draws_) trace_.bindings.values[draw.value] = binding.streams[draw.stream];

  // The last run has released some, and the others cost nothing this way.
  std::vector<BufferRef>& bound = trace_.bindings.buffers;
  bound.resize(buffers_.size());
  for (size_t slot = 0; slot < bound.size(); ++slot) {
    if (bound[slot] != buffers_[slot]) bound[slot] = buffers_[slot];
  }
}

void Capture::forget_run() {
  for (int32_t slot = 0; std::cmp_less(slot, buffers_.size()); ++slot) {
    if (constant(slot) != nullptr) continue;
    buffers_[slot]->memory.clear();
    buffers_[slot]->error = nullptr;
  }
}

void Capture::run(const Context::Lock& lock, const Binding& binding, int64_t turns,
                  c10::function_ref<void(int64_t)> prepare) {
  Context& context = Context::instance();
  auto on_failure = c10::make_scope_exit([&] {
    trace_.bindings.buffers.clear();
    forget_run();
  });
  const auto next = [&](int64_t turn) {
    prepare(turn);
    bind(binding);
  };
  if (trace_.empty()) {
    next(0);
  } else {
    context.replay(lock, trace_, plan_, turns, next);
  }
  for (size_t at = 0; at < results_.size(); ++at) {
    c10::DataPtr& memory = binding.results[at];
    if (results_[at].slot >= 0) memory = std::exchange(buffers_[results_[at].slot]->memory, {});
    if (!memory) memory = context.target().allocate(results_[at].bytes);
  }
  // The plan releases only those that it uses.
  for (const Port& input : inputs_) {
    if (input.slot >= 0) buffers_[input.slot]->memory.clear();
  }
  on_failure.release();
}

}  // namespace kiln
