// Reads an operand back from a pending trace.
#pragma once

#include "graph/trace.h"

namespace kiln {

// The operand must be defined. The view is valid until the trace grows.
inline TensorView recorded_view(const Trace& trace, uint32_t index) {
  const Operand& operand = trace.graph.operands[index];
  return {trace.bindings.buffers[operand.buffer].get(),
          operand.dtype,
          trace.graph.sizes(operand),
          trace.graph.strides(operand),
          trace.bindings.byte_offsets[index],
          operand.is_conj,
          operand.is_neg};
}

}  // namespace kiln
