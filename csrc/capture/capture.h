// A recorded function, which can be run repeatedly on other memory.
#pragma once

#include <span>
#include <vector>

#include "runtime/context.h"

namespace kiln {

class Capture {
 public:
  // A buffer that the caller provides or receives.
  struct Port {
    int32_t slot = -1;  // none if no node uses it
    int64_t bytes = 0;
  };

  // A random operator's value in the bindings, and which of an iteration's streams it takes.
  struct Draw {
    uint32_t value = 0;
    uint32_t stream = 0;
  };

  // The memory of one iteration. A run takes the inputs, and frees each after its last use. A
  // result that is null gets new memory.
  struct Binding {
    std::span<c10::DataPtr> inputs;
    std::span<c10::DataPtr> results;
    std::span<const int64_t> streams;
  };

  // The inputs of `recorded` that are not ports are constants.
  Capture(Trace recorded, std::vector<Port> inputs, std::vector<Port> results,
          std::vector<Draw> draws);

  const Trace& trace() const { return trace_; }
  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& results() const { return results_; }
  const std::vector<Draw>& draws() const { return draws_; }
  // Null unless the slot holds a constant.
  Buffer* constant(int32_t slot) const { return constants_[slot].get(); }
  bool writes(const Port& input) const;

  // Runs `iterations` times, calling prepare(iteration) before each to fill in the binding. Several
  // threads may run one capture.
  void run(const Context::Lock& lock, const Binding& binding, int64_t iterations,
           c10::function_ref<void(int64_t)> prepare);

 private:
  void bind(const Binding& binding, std::span<Slot> slots) const;

  Trace trace_;                       // has no buffers
  std::vector<BufferRef> constants_;  // by slot
  std::vector<Port> inputs_;
  std::vector<Port> results_;
  std::vector<Draw> draws_;
  HeldPlan plan_;
};

}  // namespace kiln
