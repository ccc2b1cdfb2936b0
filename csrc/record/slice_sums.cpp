#include "record/slice_sums.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "record/recorded_view.h"
#include "record/recorder.h"
#include "runtime/listener.h"
#include "support/made_once.h"

namespace kiln {
namespace {

BufferPart part_of(const TensorView& view) {
  return {Dims(view.sizes), Dims(view.strides), view.byte_offset};
}

// A part of `whole`, which is dense, as the same elements of a `target` that has whole's sizes.
std::optional<BufferPart> same_part_in(const BufferPart& target, const TensorView& whole,
                                       BufferPart part) {
  if (same_strides(whole.sizes, whole.strides, target.strides)) {
    part.byte_offset += target.byte_offset;
    return part;
  }
  const int64_t item = item_bytes(whole.dtype);
  const int64_t first = std::exchange(part.byte_offset, target.byte_offset) / item;
  const Dims strides = part.strides;
  auto unmatched = std::ranges::count_if(part.sizes, [](int64_t size) { return size > 1; });
  for (size_t dim = 0; dim < whole.sizes.size(); ++dim) {
    if (whole.sizes[dim] == 1) continue;
    int64_t index = first / whole.strides[dim] % whole.sizes[dim];
    part.byte_offset += index * target.strides[dim] * item;
    for (size_t own = 0; own < strides.size(); ++own) {
      const int64_t step = strides[own] / whole.strides[dim];
      if (part.sizes[own] == 1 || strides[own] % whole.strides[dim] != 0 ||
          step >= whole.sizes[dim])
        continue;
      part.strides[own] = step * target.strides[dim];
      index += step * (part.sizes[own] - 1);
      --unmatched;
    }
    if (index >= whole.sizes[dim]) return std::nullopt;
  }
  return unmatched == 0 ? std::optional(std::move(part)) : std::nullopt;
}

class SliceSum {
 public:
  SliceSum(const Context::Lock& lock, Trace& trace, const TensorView& result)
      : lock_(lock), trace_(trace), graph_(trace.graph), result_(result) {}

  bool append(const TensorView& total, const TensorView& addend) {
    const std::optional<Slice> slice = find_slice(addend);
    if (!slice || slice->source == nullptr || slice->source == result_.buffer ||
        !is_like_result(total) || !result_.is_whole())
      return false;
    std::optional<BufferPart> doubtful = find_negative_zeros(total);
    if (!doubtful ||
        (doubtful->exists() && !same_or_disjoint(range_of(*doubtful), range_of(slice->to)))) {
      const bool keeps =
          doubtful && element_count(doubtful->sizes) <= element_count(slice->to.sizes);
      trace_.negative_zeros[next_node()] = keeps ? *doubtful : slice->to;
      return false;
    }
    if (total.buffer != result_.buffer) append_copy(total);
    if (doubtful->exists() && doubtful->byte_offset != slice->to.byte_offset)
      append_add(std::exchange(*doubtful, {}), std::nullopt);
    trace_.negative_zeros[next_node()] = *doubtful;
    append_add(slice->to, view_in(slice->source, slice->from));
    return true;
  }

 private:
  // The nonzero part of a tensor.
  struct Slice {
    BufferPart to;  // in the result
    BufferPart from;
    Buffer* source;  // null if it has been written since
  };

  int32_t next_node() const { return static_cast<int32_t>(graph_.nodes.size()); }

  TensorView view_in(Buffer* buffer, const BufferPart& part) const {
    return {buffer, result_.dtype, part.sizes, part.strides, part.byte_offset};
  }
  StridedRange range_of(const BufferPart& part) const {
    return view_in(result_.buffer, part).range();
  }

  TensorView view_at(uint32_t index) const { return recorded_view(trace_, index); }

  bool has_plain_elements(const TensorView& view) const {
    return view.dtype == result_.dtype && !view.is_conj && !view.is_neg;
  }
  bool is_like_result(const TensorView& view) const {
    return has_plain_elements(view) && view.sizes == result_.sizes;
  }

  // A recording of a call must not rely on what came before the call.
  bool is_known(int32_t node) const {
    const Listener* listener = Context::Diversion::is_active() ? nullptr : Listener::current();
    return node >= 0 && (listener == nullptr || next_node() - node <= listener->recent_nodes());
  }

  // The copy that has written a slice of the view, if all the rest is zero.
  const Node* find_filling(const TensorView& view) const {
    const BufferInfo* info = trace_.find(*view.buffer);
    if (info == nullptr || !is_known(info->previous_writer)) return nullptr;
    const Node& zero = graph_.nodes[info->previous_writer];
    const Node& copy = graph_.nodes[info->last_writer];
    if (zero.op->name != "aten::zero_" || copy.op->name != "aten::copy_" ||
        copy.is_order_dependent || graph_.operands_of(copy).size() != 2 ||
        !graph_.operands[zero.first_operand].is_whole || !view.is_whole())
      return nullptr;
    const TensorView to = view_at(copy.first_operand);
    const TensorView from = view_at(copy.first_operand + 1);
    const bool is_plain = has_plain_elements(view) && has_plain_elements(to) &&
                          has_plain_elements(from) && to.sizes == from.sizes &&
                          has_plain_elements(view_at(zero.first_operand));
    return is_plain && element_count(to.sizes) > 0 ? &copy : nullptr;
  }

  // What was copied may be such a tensor again, as in the gradient of `x[:, :n, t]`.
  std::optional<Slice> find_slice(TensorView view) const {
    std::optional<Slice> slice;
    if (view.sizes != result_.sizes) return slice;
    while (const Node* copy = find_filling(view)) {
      std::optional<BufferPart> to = same_part_in(slice ? slice->to : part_of(result_), view,
                                                  part_of(view_at(copy->first_operand)));
      if (!to) break;
      view = view_at(copy->first_operand + 1);
      const bool is_unchanged = trace_.find(*view.buffer)->last_writer < copy - graph_.nodes.data();
      slice = {std::move(*to), part_of(view), is_unchanged ? view.buffer : nullptr};
      if (!is_unchanged) break;
    }
    return slice;
  }

  // The part of the result where `total` may hold negative zeros, or nothing if that is anywhere.
  std::optional<BufferPart> find_negative_zeros(const TensorView& total) const {
    if (std::optional<Slice> slice = find_slice(total)) return std::move(slice->to);
    const BufferInfo* info = trace_.find(*total.buffer);
    if (info == nullptr || !is_known(info->last_writer) || !total.is_whole() ||
        !same_strides(total.sizes, total.strides, result_.strides) ||
        graph_.nodes[info->last_writer].promoted != total.dtype)
      return std::nullopt;
    const auto found = trace_.negative_zeros.find(info->last_writer);
    return found == trace_.negative_zeros.end() ? std::nullopt : std::optional(found->second);
  }

  void append_tensor(const TensorView& view, Use use) {
    trace_.add_arg(ArgKind::Tensor, 1);
    trace_.add_operand(view, use);
  }

  void begin(const Signature& signature, const TensorView& written, Use use) {
    trace_.begin_node({.op = &signature.op, .promoted = result_.dtype}, Context::line(lock_));
    append_tensor(written, use);
  }

  void end(const c10::IValue& last_arg, KeyedBy keyed_by) {
    append_value(trace_, last_arg, keyed_by);
    trace_.begin_results();
    Context::report_node(lock_, trace_);
  }

  // The copy is free if `total` is not used again, since the result then reuses its memory.
  void append_copy(const TensorView& total) {
    begin(copy_signature(), result_, Use::Write);
    append_tensor(total, Use::Read);
    end(/*non_blocking*/ false, KeyedBy::Graph);
  }

  // Without an addend, adds zero.
  void append_add(const BufferPart& part, const std::optional<TensorView>& addend) {
    const Signature& signature = made_once([] {
      return Signature(c10::Dispatcher::singleton().findSchemaOrThrow("aten::add_", "Tensor"));
    });
    begin(signature, view_in(result_.buffer, part), Use::ReadWrite);
    if (addend)
      append_tensor(*addend, Use::Read);
    else
      trace_.add_value_arg(ArgKind::WrappedNumber, 0, DType::Long);
    end(/*alpha*/ 1, KeyedBy::Nothing);
  }

  const Context::Lock& lock_;
  Trace& trace_;
  const Graph& graph_;
  const TensorView& result_;
};

}  // namespace

bool append_slice_sum(const Context::Lock& lock, Trace& trace, const TensorView& result,
                      const TensorView& total, const TensorView& addend) {
  return SliceSum(lock, trace, result).append(total, addend);
}

}  // namespace kiln
