// What a stream runs, and the memory of one run of it.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "compiler/plan.h"
#include "graph/trace.h"

namespace kiln {

// Nothing in it changes while it runs, so several threads may run one.
struct Job {
  const Graph& graph;
  const Plan& plan;
  std::span<const int64_t> byte_offsets;
  std::span<const c10::IValue> values;

  // The view has no buffer.
  TensorView view_of(uint32_t index) const {
    const Operand& operand = graph.operands[index];
    if (!operand.defined()) return {};
    return {.dtype = operand.dtype,
            .sizes = graph.sizes(operand),
            .strides = graph.strides(operand),
            .byte_offset = byte_offsets[index],
            .is_conj = operand.is_conj,
            .is_neg = operand.is_neg};
  }
};

// The place of one of a graph's buffers during a run.
struct Slot {
  std::byte* address = nullptr;
  c10::DataPtr memory;  // unless it is the arena's, or the held buffer's
  Hold hold;
  Buffer* source = nullptr;  // of an input whose every write Kiln sees
  bool is_kept = false;      // its contents are wanted after the run
  bool is_lent = false;      // it is part of something else, so the bytes around it are not Kiln's
  bool is_done = false;      // no later step uses it
  bool is_lost = false;      // its contents were lost to a failure

  void give(c10::DataPtr given) {
    address = static_cast<std::byte*>(given.get());
    memory = std::move(given);
  }

  void release() {
    address = nullptr;
    source = nullptr;
    is_done = true;
    if (is_kept) return;
    memory.clear();
    hold.end();
  }
};

struct Frame {
  const Job& job;
  Target& target;
  std::span<Slot> slots;
  // After a failure, ATen may ask for a tensor that the plan is done with. It gets one of these.
  std::vector<c10::DataPtr> stand_ins;

  void give_memory(int32_t slot, c10::DataPtr memory) {
    slots[slot].address = static_cast<std::byte*>(memory.get());
    (slots[slot].is_done ? stand_ins.emplace_back() : slots[slot].memory) = std::move(memory);
  }

  // A replay may have given a result its place already.
  void allocate(int32_t slot) {
    if (slots[slot].address != nullptr) return;
    give_memory(slot, target.allocate(job.graph.buffers[slot].bytes));
  }
};

}  // namespace kiln
