#include "graph/trace.h"

#include <algorithm>
#include <utility>

#include "graph/operator.h"

namespace kiln {
namespace {

// Packs several small fields into one word of a key. All but the first take one byte.
template <typename... Bytes>
int64_t pack(int64_t word, Bytes... bytes) {
  ((word = word * 256 + static_cast<uint8_t>(bytes)), ...);
  return word;
}

}  // namespace

bool TensorView::is_whole() const {
  return element_count(sizes) * item_bytes(dtype) == buffer->bytes() &&
         has_distinct_elements(sizes, strides);
}

const BufferInfo* Trace::find(const Buffer& buffer) const {
  for (const auto& [trace, slot] : buffer.pending) {
    if (trace == this) return &graph.buffers[slot];
  }
  return nullptr;
}

bool Trace::endangers(const Buffer& buffer) const {
  const BufferInfo* info = find(buffer);
  return info != nullptr && !info->is_input && info->first_writer < last_risky;
}

void Trace::begin_node(Node node, SourceLine line) {
  if (!line.empty()) {
    lines.resize(graph.nodes.size());
    lines.push_back(line);
  }
  if (node.can_fail || node.op->is_heavy()) last_risky = static_cast<int32_t>(graph.nodes.size());
  node.first_arg = graph.args.size();
  node.arg_count = 0;
  node.first_operand = node.first_result = node.end_operand = graph.operands.size();
  graph.nodes.push_back(node);
  graph.structure.push_back(reinterpret_cast<intptr_t>(node.op));
  graph.structure.push_back(pack(0, node.promoted, node.can_fail, node.is_order_dependent));
}

void Trace::add_arg(ArgKind kind, uint32_t operand_count) {
  graph.args.push_back({.kind = kind,
                        .index = static_cast<uint32_t>(graph.operands.size()),
                        .count = operand_count});
  graph.structure.push_back(pack(operand_count, kind));
  ++graph.nodes.back().arg_count;
}

void Trace::add_value_arg(ArgKind kind, c10::IValue value, DType dtype) {
  graph.args.push_back(
      {.kind = kind, .dtype = dtype, .index = static_cast<uint32_t>(bindings.values.size())});
  // Whether a Python number is 1 or 1.5 shows in the promoted dtype, where it matters at all.
  const DType keyed = kind == ArgKind::HostScalar ? dtype : DType::Undefined;
  graph.structure.push_back(pack(0, keyed, value.isNone(), kind));
  bindings.values.push_back(std::move(value));
  ++graph.nodes.back().arg_count;
}

void Trace::begin_results() { graph.nodes.back().first_result = graph.operands.size(); }

void Trace::add_operand(const TensorView& view, Use use) {
  Operand operand;
  if (view.buffer != nullptr) {
    operand = {.buffer = slot_of(*view.buffer),
               .first_dim = static_cast<uint32_t>(graph.shapes.size()),
               .rank = static_cast<uint16_t>(view.sizes.size()),
               .dtype = view.dtype,
               .use = use,
               .is_conj = view.is_conj,
               .is_neg = view.is_neg,
               .is_whole = view.is_whole()};
    for (const int64_t size : view.sizes) graph.shapes.push_back(size);
    for (const int64_t stride : view.strides) graph.shapes.push_back(stride);
    BufferInfo& info = graph.buffers[operand.buffer];
    if (operand.writes()) {
      info.previous_writer =
          std::exchange(info.last_writer, static_cast<int32_t>(graph.nodes.size() - 1));
      if (info.first_writer < 0) info.first_writer = info.last_writer;
    }
  }
  const bool is_input = operand.defined() && graph.buffers[operand.buffer].is_input;
  const int flags = int{operand.is_conj} + 2 * int{operand.is_neg} + 4 * int{is_input};
  graph.structure.push_back(
      pack(int64_t{operand.buffer} * 65536 + operand.rank, operand.dtype, operand.use, flags));
  graph.operands.push_back(operand);
  bindings.byte_offsets.push_back(view.byte_offset);
  graph.nodes.back().end_operand = graph.operands.size();
}

int32_t Trace::slot_of(Buffer& buffer) {
  for (const auto& [trace, slot] : buffer.pending) {
    if (trace == this) return slot;
  }
  const bool is_input = buffer.state() == Buffer::State::Ready;
  const auto slot = static_cast<int32_t>(graph.buffers.size());
  buffer.pending.push_back({this, slot});
  buffer.is_pending_input.store(is_input, std::memory_order_relaxed);
  graph.buffers.push_back({.bytes = buffer.bytes(), .is_input = is_input});
  graph.shapes.push_back(buffer.bytes());
  bindings.buffers.push_back(BufferRef::reclaim_copy(&buffer));
  return slot;
}

BufferRef Trace::take_buffer(int32_t slot) {
  BufferRef buffer = std::move(bindings.buffers[slot]);
  if (!buffer) return buffer;
  auto& pending = buffer->pending;
  pending.erase(std::ranges::remove(pending, this, &Buffer::PendingUse::trace).begin(),
                pending.end());
  if (pending.empty()) buffer->is_pending_input.store(false, std::memory_order_relaxed);
  return buffer;
}

void Trace::clear() {
  for (int32_t slot = 0; std::cmp_less(slot, bindings.buffers.size()); ++slot) take_buffer(slot);
  lines.clear();
  last_risky = -1;
  negative_zeros.clear();
  graph.nodes.clear();
  graph.args.clear();
  graph.operands.clear();
  graph.buffers.clear();
  graph.structure.clear();
  graph.shapes.clear();
  bindings.buffers.clear();
  bindings.byte_offsets.clear();
  bindings.values.clear();
}

}  // namespace kiln
