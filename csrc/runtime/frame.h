// One run of a trace: where each of its buffers is.
#pragma once

#include <cstddef>
#include <vector>

#include "compiler/target.h"
#include "graph/trace.h"

namespace kiln {

struct Frame {
  Trace& trace;
  Target& target;
  const std::vector<bool>& is_channels_last;  // by slot
  std::vector<std::byte*> addresses;          // by slot; null until the buffer has memory

  void give_memory(int32_t slot, c10::DataPtr memory) {
    addresses[slot] = static_cast<std::byte*>(memory.get());
    trace.bindings.buffers[slot]->memory = std::move(memory);
  }

  // A replay may have given a result its place already.
  void allocate(int32_t slot) {
    if (addresses[slot] != nullptr) return;
    give_memory(slot, target.allocate(trace.graph.buffers[slot].bytes));
  }
};

}  // namespace kiln
