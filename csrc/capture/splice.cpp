#include "capture/splice.h"

#include <algorithm>
#include <utility>

#include "record/recorder.h"
#include "runtime/native.h"

namespace kiln {
namespace {

// What takes the place of one of the capture's buffers.
struct Substitute {
  BufferRef buffer;
  int64_t byte_offset = 0;
};

KeyedBy keyed_by(const Arg& arg) {
  if (arg.is_structural) return KeyedBy::Graph;
  return arg.is_size ? KeyedBy::Plan : KeyedBy::Nothing;
}

void append_nodes(Trace& trace, const Trace& from, std::span<const Substitute> substitutes,
                  std::span<const c10::IValue> values, SourceLine line) {
  const Graph& graph = from.graph;
  const auto append_operands = [&](uint32_t first, uint32_t end) {
    for (uint32_t index = first; index < end; ++index) {
      const Operand& operand = graph.operands[index];
      if (!operand.defined()) {
        trace.add_operand({}, operand.use);
        continue;
      }
      const auto& [buffer, byte_offset] = substitutes[operand.buffer];
      trace.add_operand(
          {buffer.get(), operand.dtype, graph.sizes(operand), graph.strides(operand),
           byte_offset + from.bindings.byte_offsets[index], operand.is_conj, operand.is_neg},
          operand.use);
    }
  };
  for (size_t at = 0; at < graph.nodes.size(); ++at) {
    const Node& node = graph.nodes[at];
    const SourceLine own_line = line_of(from.lines, at);
    trace.begin_node(node, own_line.empty() ? line : own_line);
    for (const Arg& arg : graph.args_of(node)) {
      switch (arg.kind) {
        case ArgKind::Tensor:
        case ArgKind::Tensors:
        case ArgKind::OptionalTensors:
          trace.add_arg(arg.kind, arg.count);
          append_operands(arg.index, arg.index + arg.count);
          break;
        case ArgKind::Value:
          append_value(trace, values[arg.index], keyed_by(arg));
          break;
        default:
          trace.add_value_arg(arg.kind, values[arg.index], arg.dtype);
      }
    }
    trace.begin_results();
    append_operands(node.first_result, node.end_operand);
  }
}

}  // namespace

std::vector<c10::Storage> splice(const Capture& capture, std::span<const at::Tensor> inputs,
                                 std::span<const int64_t> streams) {
  const Trace& from = capture.trace();
  std::vector<Substitute> substitutes(from.graph.buffers.size());
  for (size_t at = 0; at < inputs.size(); ++at) {
    const int32_t slot = capture.inputs()[at].slot;
    if (slot < 0) continue;
    const TensorView view = view_of(inputs[at]);
    substitutes[slot] = {BufferRef::reclaim_copy(view.buffer), view.byte_offset};
  }
  std::vector<c10::Storage> results;
  for (const auto& [slot, bytes] : capture.results()) {
    c10::DataPtr name = allocate_buffer(bytes);
    if (slot >= 0) {
      substitutes[slot].buffer = BufferRef::reclaim_copy(static_cast<Buffer*>(name.get_context()));
    }
    results.push_back(native_storage(std::move(name), bytes));
  }
  for (int32_t slot = 0; std::cmp_less(slot, substitutes.size()); ++slot) {
    BufferRef& buffer = substitutes[slot].buffer;
    if (buffer) continue;
    buffer = BufferRef::reclaim_copy(capture.constant(slot));
    if (buffer) continue;
    buffer = c10::make_intrusive<Buffer>(from.graph.buffers[slot].bytes);
    buffer->mark_unreachable();
  }

  Context& context = Context::instance();
  const Context::Lock lock = context.lock();
  context.cut_if_too_large(lock, /*is_boundary=*/true);
  std::vector<Claim> claims;
  for (const Capture::Port& input : capture.inputs()) {
    if (input.slot < 0) continue;
    claims.push_back(
        {substitutes[input.slot].buffer.get(), capture.writes(input) ? Use::ReadWrite : Use::Read});
  }
  context.claim(lock, claims);
  const auto risks_new_state = [&](const Claim& claim) {
    return claim.use != Use::Read && claim.buffer->is_state &&
           context.trace(lock).endangers(*claim.buffer);
  };
  if (std::ranges::any_of(claims, risks_new_state)) context.settle_new_state(lock, claims);
  for (const Claim& claim : claims) claim.buffer->raise_if_failed();
  std::vector<c10::IValue> values = from.bindings.values;
  for (const auto& [value, stream] : capture.draws()) values[value] = streams[stream];
  append_nodes(context.trace(lock), from, substitutes, values, Context::line(lock));
  return results;
}

}  // namespace kiln
