#include "record/recorder.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_efficientzerotensor.h>
#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <ranges>
#include <span>
#include <utility>

#include "compiler/lowering/lowering.h"
#include "record/generator.h"
#include "record/host_operands.h"
#include "record/immediate.h"
#include "record/known_masks.h"
#include "record/probe.h"
#include "record/shared_memory.h"
#include "record/slice_sums.h"
#include "runtime/context.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln {
namespace {

bool has_mask(const c10::IValue& indices) {
  bool found = false;
  for_each_tensor(indices, [&](const at::Tensor& index) {
    found |= index.scalar_type() == DType::Bool || index.scalar_type() == DType::Byte;
  });
  return found;
}

bool keeps_zero(const Signature& signature, Args args) {
  return signature.has(KeepsZero) && std::ranges::any_of(args, [](const c10::IValue& arg) {
           return arg.toTensor()._is_zerotensor();
         });
}

class NodeRecorder {
 public:
  NodeRecorder(const Signature& signature, std::span<c10::IValue> args)
      : signature_(signature), args_(args) {}

  // False if the operator has to run at once.
  bool infer() {
    if (signature_.has(Indexes) && has_mask(args_[1]) && !can_defer_masks()) return false;
    for (c10::IValue& value : args_) {
      if (value.isDevice()) value = Context::instance().target().native_device();
    }
    if (signature_.rule != nullptr) {
      ShapeCall call{args(), inference_, signature_.op,
                     signature_.returned_args.empty() ? -1 : signature_.returned_args.front()};
      if (signature_.rule(call)) return find_promotion();
    }
    // Kernels refuse some overlaps, which the probe's separate tensors would not show.
    collect_views();
    return !writes_shared_buffer() && probe_shapes(signature_, args(), inference_) &&
           find_promotion();
  }

  void append(c10::SmallVector<at::Tensor, 3>& results) {
    make_results(results);
    collect_views();
    const Node node{.op = &signature_.op,
                    .promoted = inference_.promoted,
                    .integers_become = integers_become_,
                    .can_fail = inference_.can_fail || signature_.has(CanFail),
                    .is_order_dependent = is_order_dependent()};
    take_values();

    Context& context = Context::instance();
    const Context::Lock lock = context.lock();
    context.cut_if_too_large(
        lock, /*is_boundary=*/signature_.op.lowering == nullptr || signature_.op.is_heavy());
    c10::SmallVector<Claim, 6> claims;
    for (const UsedView& used : views_) claims.push_back({used.view.buffer, used.use});
    context.claim(lock, claims);
    if (risks_new_state(context.trace(lock))) context.settle_new_state(lock, claims);
    Trace& trace = context.trace(lock);
    check_contents();
    if (!is_plain_sum(node) ||
        !append_slice_sum(lock, trace, view_of(results[0]), views_[0].view, views_[1].view))
      append_node(lock, trace, node, results);
    cut_if_shared(lock, claims);
  }

 private:
  struct UsedView {
    TensorView view;
    Use use;
    const at::Tensor* tensor;
  };

  struct HostValue {
    size_t arg;
    ArgKind kind;
    DType dtype;
    c10::IValue value;
  };

  Args args() const {
    // Braces would make a list of the pointer and the size.
    const Args all(args_.data(), args_.size());
    return all;
  }

  bool can_defer_masks() {
    // One value can be written through any mask.
    const bool writes = signature_.parameters[0].use != Use::Read;
    if (writes && args_[2].toTensor().numel() == 1) return true;
    return replace_known_masks(args_[0].toTensor(), args_[1]) || writes;
  }

  static bool is_real(DType dtype) {
    return c10::isFloatingType(dtype) || c10::isComplexType(dtype);
  }

  // If the call reads tensors, and only of integers: the dtype of its widest real number, if any.
  std::optional<DType> number_beside_integers() const {
    bool has_tensor = false;
    DType number = DType::Undefined;
    for (size_t arg = 0; arg < args_.size(); ++arg) {
      const c10::IValue& value = args_[arg];
      if (signature_.parameters[arg].is_out) continue;
      DType dtype = value.isScalar() ? value.toScalar().type() : DType::Undefined;
      if (value.isTensor() && value.toTensor().defined()) {
        dtype = value.toTensor().scalar_type();
        if (!value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
          // Nothing is promoted in place.
          if (is_real(dtype) || signature_.parameters[arg].use != Use::Read) return std::nullopt;
          has_tensor = true;
        }
      }
      if (is_real(dtype) && !c10::isComplexType(number)) number = dtype;
    }
    return has_tensor ? std::optional(number) : std::nullopt;
  }

  // Resolves the default dtype now, where the call depends on it. False if only running it can
  // tell.
  bool find_promotion() {
    if (!signature_.has(UsesDefaultDtype) || inference_.results.empty()) return true;
    const std::optional<DType> found = number_beside_integers();
    if (!found) return true;
    const DType number = *found;
    const bool is_known = inference_.promoted != DType::Undefined;
    const bool gives_real = is_real(is_known ? inference_.promoted : inference_.results[0].dtype);
    // An `out` of floats hides whether the work is in integers.
    if (!is_known && gives_real && signature_.returned_args[0] >= 0) return false;
    // Otherwise a real number is only cast, as masked_fill's is.
    const bool compares = !is_known && (inference_.results[0].dtype == DType::Bool ||
                                        !signature_.handle.hasTag(at::Tag::pointwise));
    if (gives_real || (compares && is_real(number))) {
      const DType real = c10::get_default_dtype_as_scalartype();
      integers_become_ = c10::isComplexType(number) ? c10::toComplexType(real) : real;
    }
    return true;
  }

  void collect_views() {
    views_.clear();
    for (size_t arg = 0; arg < args_.size(); ++arg) {
      for_each_tensor(args_[arg], [&](const at::Tensor& tensor) {
        if (is_kiln(tensor))
          views_.push_back({view_of(tensor), signature_.use_of(args(), arg), &tensor});
      });
    }
  }

  static bool overlap(const UsedView& left, const UsedView& right) {
    return !same_or_disjoint(left.view.range(), right.view.range());
  }

  template <typename Predicate>
  bool any_write_beside(const Predicate& predicate) const {
    return std::ranges::any_of(views_, [&](const UsedView& written) {
      return written.use != Use::Read && std::ranges::any_of(views_, [&](const UsedView& other) {
               return &other != &written && other.view.buffer == written.view.buffer &&
                      predicate(written, other);
             });
    });
  }

  bool writes_shared_buffer() const {
    // A pointwise operator may always write the very view that it reads.
    const bool is_pointwise = signature_.handle.hasTag(at::Tag::pointwise);
    return any_write_beside([&](const UsedView& written, const UsedView& other) {
      // ATen's own test also compares the strides of dimensions of size 1.
      return !is_pointwise || overlap(written, other) ||
             at::get_overlap_status(*written.tensor, *other.tensor) ==
                 at::MemOverlapStatus::Partial;
    });
  }

  bool is_order_dependent() const {
    const auto overlaps_itself = [](const UsedView& used) {
      return used.use != Use::Read && !has_distinct_elements(used.view.sizes, used.view.strides);
    };
    return std::ranges::any_of(views_, overlaps_itself) || any_write_beside(overlap);
  }

  // Whether the node adds two floating-point kiln tensors, with an alpha of 1.
  bool is_plain_sum(const Node& node) const {
    if (!signature_.is_sum || views_.size() != 2 || !c10::isFloatingType(node.promoted) ||
        node.is_order_dependent)
      return false;
    const c10::Scalar alpha = args_.back().toScalar();
    return !alpha.isBoolean() && alpha.equal(1);
  }

  void make_results(c10::SmallVector<at::Tensor, 3>& results) {
    for (size_t at = 0; at < signature_.returned_args.size(); ++at) {
      const Shape& shape = inference_.results[at];
      const int arg = signature_.returned_args[at];
      results.push_back(arg < 0 ? new_tensor(shape) : args_[arg].toTensor());
      const at::Tensor& result = results.back();
      if (arg >= 0 && (result.sizes() != IntArrayRef(shape.sizes) ||
                       result.strides() != IntArrayRef(shape.strides))) {
        resize_tensor(result, shape.sizes, shape.strides);
      }
    }
  }

  // Reads what the user could change before the cut. This dispatches, so the lock is not held.
  void take_values() {
    for (size_t arg = 0; arg < args_.size(); ++arg) {
      const c10::IValue& value = args_[arg];
      if (signature_.parameters[arg].is_generator) {
        host_values_.push_back({arg, ArgKind::RandomStream, DType::Undefined,
                                next_stream(value.toOptional<at::Generator>())});
      } else if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu()) {
        const at::Tensor& tensor = value.toTensor();
        const bool is_wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
        host_values_.push_back({arg, is_wrapped ? ArgKind::WrappedNumber : ArgKind::HostScalar,
                                tensor.scalar_type(), number_in(tensor)});
      }
    }
  }

  // Weights and statistics that are still pending would be lost if this write were cancelled.
  bool risks_new_state(const Trace& trace) const {
    return std::ranges::any_of(views_, [&](const UsedView& used) {
      if (used.use == Use::Read) return false;
      const Buffer& buffer = *used.view.buffer;
      // A hidden write updates running statistics.
      const bool is_statistic = signature_.has_hidden_writes();
      if (is_statistic && buffer.is_state && buffer.state() == Buffer::State::Empty &&
          trace.find(buffer) != nullptr)
        return true;
      return trace.endangers(buffer) && (buffer.is_state || is_statistic ||
                                         (!c10::GradMode::is_enabled() &&
                                          used.tensor->requires_grad() && used.tensor->is_leaf()));
    });
  }

  // A buffer that a failure left uncomputed raises that error again, until it is fully overwritten.
  void check_contents() const {
    for (const auto& [view, use, tensor] : views_) {
      if (view.buffer->state() == Buffer::State::Failed && (use != Use::Write || !view.is_whole()))
        view.buffer->raise_if_failed();
    }
    for (const UsedView& used : views_) used.view.buffer->forget_failure();
  }

  void append_node(const Context::Lock& lock, Trace& trace, const Node& node,
                   std::span<const at::Tensor> results) {
    trace.begin_node(node, Context::line(lock));
    for (size_t arg = 0; arg < args_.size(); ++arg) append_arg(trace, arg);
    trace.begin_results();
    for (size_t at = 0; at < results.size(); ++at) {
      if (signature_.returned_args[at] < 0) trace.add_operand(view_of(results[at]), Use::Write);
    }
    append_temporaries(trace);
    Context::report_node(lock, trace);
  }

  void append_temporaries(Trace& trace) const {
    const int64_t stride = 1;
    for (const auto& [elements, dtype] : inference_.temporaries | std::views::reverse) {
      const auto buffer = c10::make_intrusive<Buffer>(elements * item_bytes(dtype));
      buffer->mark_unreachable();
      trace.add_operand({buffer.get(), dtype, elements, stride}, Use::Write);
    }
  }

  void append_operand(Trace& trace, const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      const UsedView& used = views_[next_view_++];
      trace.add_operand(used.view, used.use);
    } else {
      trace.add_operand({}, Use::Read);
    }
  }

  void append_arg(Trace& trace, size_t arg) {
    const c10::IValue& value = args_[arg];
    if (next_host_value_ < host_values_.size() && host_values_[next_host_value_].arg == arg) {
      HostValue& host = host_values_[next_host_value_++];
      trace.add_value_arg(host.kind, std::move(host.value), host.dtype);
    } else if (value.isTensor() && value.toTensor().defined()) {
      trace.add_arg(ArgKind::Tensor, 1);
      append_operand(trace, value);
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      trace.add_arg(value.isTensorList() ? ArgKind::Tensors : ArgKind::OptionalTensors,
                    value.toListRef().size());
      for (const c10::IValue& element : value.toListRef()) append_operand(trace, element);
    } else if (value.isTensor()) {
      const bool is_optional =
          signature_.handle.schema().arguments()[arg].type()->kind() == c10::TypeKind::OptionalType;
      if (is_optional) {
        trace.add_value_arg(ArgKind::Value, {});
      } else {
        trace.add_arg(ArgKind::Tensor, 1);
        append_operand(trace, value);
      }
    } else {
      append_value(trace, value, signature_.parameters[arg].keyed_by);
    }
  }

  const Signature& signature_;
  std::span<c10::IValue> args_;
  Inference inference_;
  DType integers_become_ = DType::Undefined;
  c10::SmallVector<UsedView, 6> views_;  // of the kiln tensors among the arguments, in order
  c10::SmallVector<HostValue, 2> host_values_;
  size_t next_view_ = 0;
  size_t next_host_value_ = 0;
};

}  // namespace

const Signature& copy_signature() {
  return made_once(
      [] { return Signature(c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "")); });
}

void append_value(Trace& trace, const c10::IValue& value, KeyedBy keyed_by) {
  if (keyed_by != KeyedBy::Nothing) {
    append_to_key(keyed_by == KeyedBy::Plan ? trace.graph.shapes : trace.graph.structure, value);
  }
  const Node& node = trace.graph.nodes.back();
  const uint32_t position = node.arg_count;
  trace.add_value_arg(ArgKind::Value, value);
  trace.graph.args.back().is_structural = keyed_by == KeyedBy::Graph;
  trace.graph.args.back().is_size = keyed_by == KeyedBy::Plan;
  const Lowering* lowering = node.op->lowering;
  if (lowering != nullptr && std::cmp_equal(lowering->baked_arg, position)) {
    trace.graph.structure.push_back(lowering->baked_case(value));
  }
}

void record(const Signature& signature, torch::jit::Stack& stack) {
  // A thread that uses the device runs its own backward passes: they then join its trace and its
  // thread pool.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  if (signature.has(RunsAtOnce)) {
    run_at_once(signature, stack);
    return;
  }
  const size_t count = signature.parameters.size();
  const Venue venue = place_operands(signature, std::span(stack).last(count));
  if (venue == Venue::Host) {
    signature.handle.callBoxed(stack);
    return;
  }
  NodeRecorder recorder(signature, std::span(stack).last(count));
  if (venue == Venue::AtOnce || !recorder.infer()) {
    run_at_once(signature, stack);
    return;
  }
  c10::SmallVector<at::Tensor, 3> results;
  if (keeps_zero(signature, torch::jit::last(stack, count))) {
    const at::Tensor& like = stack.back().toTensor();
    results.push_back(at::_efficientzerotensor({}, like.options()));
  } else {
    recorder.append(results);
  }
  made_once([] { return &counter("RecordedOp"); })->add();
  torch::jit::drop(stack, count);
  for (at::Tensor& result : results) stack.emplace_back(std::move(result));
}

}  // namespace kiln
