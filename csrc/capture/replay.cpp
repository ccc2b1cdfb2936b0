#include "capture/replay.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <utility>

#include "capture/extent.h"
#include "compiler/lowering/lowering.h"
#include "graph/operator.h"
#include "record/shared_memory.h"
#include "record/transfer.h"
#include "runtime/native.h"
#include "support/prefetch.h"

namespace kiln {

using VariableKind = Script::Variable::Kind;

bool Replay::bind_windows() {
  for (const auto& [tensor, variable, byte_offset, takes_gradient] : script_.anchors) {
    const TensorView view = view_of(*tensors_[tensor]);
    Substitute& place = places_[variable];
    if (!place.buffer) {
      place = {BufferRef::reclaim_copy(view.buffer), view.byte_offset};
    } else if (place.buffer.get() != view.buffer ||
               place.byte_offset + byte_offset != view.byte_offset) {
      return false;
    }
  }
  return true;
}

bool Replay::bind() {
  places_.resize(script_.variables.size());
  if (!bind_windows()) return false;
  for (size_t index = 0; index < places_.size(); ++index) {
    const Script::Variable& variable = script_.variables[index];
    BufferRef& buffer = places_[index].buffer;
    if (variable.kind == VariableKind::Constant) {
      buffer = variable.constant;
    } else if (variable.kind == VariableKind::Upload) {
      const at::Tensor& source = *tensors_[variable.tensor];
      // The call could write it before the copy.
      if (is_shared_with_device(reinterpret_cast<uintptr_t>(source.const_data_ptr()))) return false;
      buffer = BufferRef::reclaim_copy(view_of(upload(source)).buffer);
    } else if (variable.kind == VariableKind::Hidden) {
      buffer = variable.hidden.lock();
      if (!buffer || !buffer->is_reachable()) return false;
    }
  }
  return are_writes_apart();
}

bool Replay::are_writes_apart() const {
  c10::SmallVector<Extent, 32> extents;
  const auto add = [&](size_t index, bool is_written) {
    const auto& [buffer, first] = places_[index];
    extents.push_back({buffer.get(), first, first + script_.variables[index].bytes, is_written});
  };
  int32_t last = -1;
  for (const Script::Anchor& anchor : script_.anchors) {
    if (std::exchange(last, anchor.variable) != anchor.variable)
      add(anchor.variable, script_.variables[anchor.variable].is_written);
    // Two inputs that now alias would share one gradient, so treat them as written.
    extents.back().is_written |= anchor.takes_gradient;
  }
  for (size_t index = 0; index < places_.size(); ++index) {
    const Script::Variable& variable = script_.variables[index];
    if (variable.kind == VariableKind::Hidden) add(index, variable.is_written);
  }
  return kiln::are_writes_apart(extents);
}

std::vector<c10::IValue>& Replay::own_values(size_t segment) {
  values_.resize(script_.segments.size());
  if (values_[segment].empty()) values_[segment] = script_.segments[segment].trace.bindings.values;
  return values_[segment];
}

bool Replay::set_scalar(size_t index, c10::IValue value) {
  const Script::Scalar& scalar = script_.scalars[index];
  c10::IValue& recorded = own_values(scalar.segment)[scalar.value];
  const double number = value.isInt() ? static_cast<double>(value.toInt()) : value.toDouble();
  const bool fits = number >= scalar.lowest && number <= scalar.highest;
  if (!fits || (recorded.isInt() && !value.isInt())) return false;
  if (recorded.isDouble()) value = number;
  if (scalar.is_baked) {
    const Graph& graph = script_.segments[scalar.segment].trace.graph;
    const Lowering& lowering = *graph.nodes[scalar.node].op->lowering;
    if (lowering.baked_case(value) != lowering.baked_case(recorded)) return false;
  }
  recorded = std::move(value);
  return true;
}

std::span<const c10::IValue> Replay::values_of(size_t segment) {
  if (script_.stream_count > 0 && !streams_) streams_ = take_streams(script_.stream_count);
  for (const auto& [value, stream] : script_.segments[segment].draws)
    own_values(segment)[value] = streams_.value_or(Streams())[stream];
  const bool has_own = !values_.empty() && !values_[segment].empty();
  return has_own ? values_[segment] : script_.segments[segment].trace.bindings.values;
}

Buffer& Replay::make_buffer(int32_t variable) {
  const int64_t bytes = script_.variables[variable].bytes;
  c10::DataPtr name = allocate_buffer(bytes);
  places_[variable].buffer = BufferRef::reclaim_copy(static_cast<Buffer*>(name.get_context()));
  storages_.emplace_back(variable, native_storage(std::move(name), bytes));
  return *places_[variable].buffer;
}

void Replay::execute(Script::Segment& segment, std::span<const c10::IValue> values) {
  const std::vector<BufferInfo>& buffers = segment.trace.graph.buffers;
  c10::SmallVector<Claim, 32> claims;
  for (size_t slot = 0; slot < buffers.size(); ++slot) {
    if (!buffers[slot].is_input) continue;
    claims.push_back({places_[segment.variables[slot]].buffer.get(),
                      buffers[slot].awaits_run() ? Use::ReadWrite : Use::Read});
    // After a large model's last run, none of its hundreds of buffers is in the cache.
    prefetch(claims.back().buffer, sizeof(Buffer));
  }
  std::vector<Slot> slots(buffers.size());
  Context& context = Context::instance();
  {
    const Context::Lock lock = context.lock();
    context.cut(lock, {Cause::Kind::Region});
    context.materialize(lock, claims, {Cause::Kind::Region});
    for (size_t index = 0; index < slots.size(); ++index) {
      Slot& slot = slots[index];
      slot.is_kept = segment.plan.kept[index];
      if (!buffers[index].is_input) continue;
      const auto& [buffer, byte_offset] = places_[segment.variables[index]];
      slot.address = buffer->data() + byte_offset;
      slot.is_lent = true;
      if (!buffers[index].awaits_run()) slot.source = buffer.get();
      if (slot.is_kept) slot.memory = buffer->lend(/*for_writing=*/true);
    }
    std::optional<size_t> update_start;
    if (retained_.empty()) update_start = segment.update_start.value_or(SIZE_MAX);
    context.rerun(lock, {segment.trace, segment.plan, values, slots, [](int64_t) {}, 1,
                         Cause::Kind::ReplayedCall, update_start});
    for (size_t index = 0; index < slots.size(); ++index) {
      if (!slots[index].is_kept || buffers[index].is_input) continue;
      Buffer& buffer = make_buffer(segment.variables[index]);
      if (slots[index].memory) buffer.fill(std::move(slots[index].memory));
      context.stamp(lock, buffer);
    }
  }
}

bool Replay::reads_the_same(const Script::Read& read) {
  const auto& [buffer, byte_offset] = places_[read.variable];
  Context& context = Context::instance();
  {
    const Context::Lock lock = context.lock();
    context.materialize(lock, std::array{Claim{buffer.get(), Use::Read}}, {Cause::Kind::Region});
    context.confirm(lock);
  }
  int64_t bits = 0;
  context.target().copy(&bits, buffer->data() + byte_offset + read.byte_offset, read.bytes,
                        Direction::ToHost);
  return bits == read.bits;
}

at::Tensor Replay::view_for_call(const Script::Result& result) {
  const auto& [variable, shape, byte_offset] = result;
  if (!places_[variable].buffer) make_buffer(variable);
  const auto& [buffer, first_byte] = places_[variable];
  TensorView view = shape.view();
  view.byte_offset = first_byte + byte_offset;
  return native_tensor(bytes_at(buffer->address(), buffer->bytes()).storage(), view);
}

void Replay::perform(const Script::Call& call) {
  const NativeScope scope;
  torch::jit::Stack stack;
  for (const auto& [value, host_tensor, on_device] : call.arguments) {
    if (on_device) {
      stack.emplace_back(view_for_call(*on_device));
    } else {
      stack.push_back(host_tensor >= 0 ? *tensors_[host_tensor] : value);
    }
  }
  call.op.callBoxed(stack);
  for (size_t at = 0; at < call.results.size(); ++at) {
    const at::Tensor& result = stack[at].toTensor();
    const int32_t variable = call.results[at];
    places_[variable].buffer = BufferRef::reclaim_copy(view_of(result).buffer);
    TORCH_INTERNAL_ASSERT(places_[variable].buffer->bytes() == script_.variables[variable].bytes);
    storages_.emplace_back(variable, result.storage());
  }
}

bool Replay::bind_again() {
  for (const Script::Anchor& anchor : script_.anchors) places_[anchor.variable] = {};
  return bind_windows() && are_writes_apart();
}

void Replay::rewind() {
  if (retained_.empty()) {
    for (const Script::Anchor& anchor : script_.anchors)
      retained_.push_back(tensors_[anchor.tensor]->storage());
  }
  for (const auto& [variable, storage] : storages_) places_[variable] = {};
  storages_.clear();
  streams_.reset();
}

bool Replay::run(size_t index) {
  Script::Segment& segment = script_.segments[index];
  const std::span<const c10::IValue> values = values_of(index);
  bool holds = true;
  Context::hooks().without_gil([&] {
    if (!segment.trace.empty()) execute(segment, values);
    if (segment.read) holds = reads_the_same(*segment.read);
    if (segment.call) perform(*segment.call);
  });
  if (!holds && streams_) give_back_streams(*streams_, script_.stream_count);
  return holds;
}

void Replay::splice_update(size_t index) {
  const Script::Segment& segment = script_.segments[index];
  std::vector<Substitute> substitutes;
  substitutes.reserve(segment.variables.size());
  for (const int32_t variable : segment.variables) {
    Substitute& place = places_[variable];
    if (!place.buffer && script_.variables[variable].is_kept) make_buffer(variable);
    if (!place.buffer) {
      place.buffer = c10::make_intrusive<Buffer>(script_.variables[variable].bytes);
      place.buffer->mark_unreachable();
    }
    substitutes.push_back(place);
  }
  for (const Script::Anchor& anchor : script_.anchors) {
    if (anchor.takes_gradient) places_[anchor.variable].buffer->is_state = true;
  }
  Context& context = Context::instance();
  context.begin_update();
  const auto end = c10::make_scope_exit([&] { context.end_update(); });
  append_nodes(context.lock(), segment.trace, substitutes, values_of(index));
}

at::Tensor Replay::make_result(size_t index) {
  const auto& [variable, shape, byte_offset] = script_.results[index];
  TensorView view = shape.view();
  view.byte_offset = byte_offset;
  if (script_.variables[variable].kind == VariableKind::Fresh) {
    if (!places_[variable].buffer) make_buffer(variable);
    const auto* kept =
        std::ranges::find(storages_, variable, [](const auto& it) { return it.first; });
    return native_tensor(kept->second, view);
  }
  const at::Tensor& base = *tensors_[script_.variables[variable].tensor];
  view.byte_offset += base.storage_offset() * base.element_size();
  TORCH_CHECK(view.byte_offset % item_bytes(view.dtype) == 0, "kiln: a ", view.dtype,
              " tensor cannot start at byte ", view.byte_offset, " of a storage");
  at::Tensor tensor = native_tensor(base.storage(), view);
  // Autograd then notices a write through either.
  if (!base.is_inference() && !tensor.is_inference())
    tensor.unsafeGetTensorImpl()->set_version_counter(
        base.unsafeGetTensorImpl()->version_counter());
  return tensor;
}

}  // namespace kiln
