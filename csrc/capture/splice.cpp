#include "capture/splice.h"

#include <algorithm>
#include <utility>

#include "record/recorder.h"
#include "record/shared_memory.h"
#include "runtime/native.h"

namespace kiln {
namespace {

KeyedBy keyed_by(const Arg& arg) {
  if (arg.is_structural) return KeyedBy::Graph;
  return arg.is_size ? KeyedBy::Plan : KeyedBy::Nothing;
}

}  // namespace

void copy_node(Trace& trace, const Trace& from, size_t index, std::span<const c10::IValue> values,
               SourceLine line, c10::function_ref<void(int32_t, TensorView&)> move) {
  const Graph& graph = from.graph;
  const auto append_operands = [&](uint32_t first, uint32_t end) {
    for (uint32_t at = first; at < end; ++at) {
      const Operand& operand = graph.operands[at];
      if (!operand.defined()) {
        trace.add_operand({}, operand.use);
        continue;
      }
      TensorView view{nullptr,
                      operand.dtype,
                      graph.sizes(operand),
                      graph.strides(operand),
                      from.bindings.byte_offsets[at],
                      operand.is_conj,
                      operand.is_neg};
      move(operand.buffer, view);
      trace.add_operand(view, operand.use);
    }
  };
  const Node& node = graph.nodes[index];
  const SourceLine own_line = line_of(from.lines, index);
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

void append_nodes(const Context::Lock& lock, const Trace& from,
                  std::span<const Substitute> substitutes, std::span<const c10::IValue> values) {
  Context& context = Context::instance();
  context.cut_if_too_large(lock, /*is_boundary=*/true);
  std::vector<Claim> claims;
  for (size_t slot = 0; slot < substitutes.size(); ++slot) {
    const BufferInfo& info = from.graph.buffers[slot];
    if (!info.is_input) continue;
    claims.push_back(
        {substitutes[slot].buffer.get(), info.awaits_run() ? Use::ReadWrite : Use::Read});
  }
  context.claim(lock, claims);
  const auto risks_new_state = [&](const Claim& claim) {
    return claim.use != Use::Read && claim.buffer->is_state &&
           context.trace(lock).endangers(*claim.buffer);
  };
  if (std::ranges::any_of(claims, risks_new_state)) context.settle_new_state(lock, claims);
  for (const Claim& claim : claims) claim.buffer->raise_if_failed();

  Trace& trace = context.trace(lock);
  for (size_t node = 0; node < from.graph.nodes.size(); ++node) {
    copy_node(trace, from, node, values, Context::line(lock), [&](int32_t slot, TensorView& view) {
      view.buffer = substitutes[slot].buffer.get();
      view.byte_offset += substitutes[slot].byte_offset;
    });
    Context::report_node(lock, trace);
  }
  cut_if_shared(lock, claims);
}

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

  std::vector<c10::IValue> values = from.bindings.values;
  for (const auto& [value, stream] : capture.draws()) values[value] = streams[stream];
  append_nodes(Context::instance().lock(), from, substitutes, values);
  return results;
}

}  // namespace kiln
