// Adds a capture's nodes to the thread's trace, as if its function had been called.
#pragma once

#include <span>
#include <vector>

#include "capture/capture.h"
#include "record/tensor.h"

namespace kiln {

// What takes the place of one of a recorded trace's buffers.
struct Substitute {
  BufferRef buffer;
  int64_t byte_offset = 0;
};

// move(slot, view) gives each operand its buffer in `trace`, and may change its offset.
void copy_node(Trace& trace, const Trace& from, size_t index, std::span<const c10::IValue> values,
               SourceLine line, c10::function_ref<void(int32_t, TensorView&)> move);

// Adds all of them to the thread's trace.
void append_nodes(const Context::Lock& lock, const Trace& from,
                  std::span<const Substitute> substitutes, std::span<const c10::IValue> values);

// The inputs are kiln tensors. Returns the results' storages.
std::vector<c10::Storage> splice(const Capture& capture, std::span<const at::Tensor> inputs,
                                 std::span<const int64_t> streams);

}  // namespace kiln
