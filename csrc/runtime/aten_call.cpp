#include "runtime/aten_call.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <utility>

#include "compiler/accelerator.h"
#include "graph/operator.h"
#include "runtime/native.h"
#include "runtime/random_fill.h"
#include "support/metrics.h"

namespace kiln {
namespace {

class AtenCall {
 public:
  AtenCall(Frame& frame, const Node& node) : frame_(frame), job_(frame.job), node_(node) {}

  void run() {
    torch::jit::Stack stack;
    stack.reserve(node_.arg_count + 1);
    for (const Arg& arg : job_.graph.args_of(node_)) stack.push_back(argument(arg));

    restore_promotion(stack);
    const Operator& op = *node_.op;
    if (const RandomFill fill = find_random_fill(node_)) {
      const Arg& stream = job_.graph.args_of(node_).back();
      fill(stack, job_.values[stream.index].toInt());
    } else if (op.out_variant != nullptr) {
      stack.emplace_back(tensor(node_.first_result));
      call_native(frame_.target, *op.out_variant, stack);
    } else {
      call_native(frame_.target, *op.handle, stack);
      deliver_results(stack);
    }
    for (const auto& [operand, written] : written_) deliver(written, operand);
  }

 private:
  // The default dtype is global, and may have changed since the call was recorded. Casting one
  // operand to the dtype that the integers were promoted to makes the kernel ignore the default.
  void restore_promotion(torch::jit::Stack& stack) const {
    const DType dtype = node_.integers_become;
    if (dtype == DType::Undefined ||
        c10::toRealValueType(dtype) == c10::get_default_dtype_as_scalartype()) {
      return;
    }
    const auto first = std::ranges::find_if(stack, [](const c10::IValue& value) {
      return value.isTensor() && value.toTensor().defined() &&
             !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    });
    *first = first->toTensor().to(dtype);
  }

  // Operands of one buffer share a storage, since kernels check for overlap by it.
  c10::Storage storage(int32_t slot) {
    const auto* found = std::ranges::find(storages_, slot, &SlotStorage::first);
    if (found != storages_.end()) return found->second;
    if (frame_.slots[slot].address == nullptr) frame_.allocate(slot);
    c10::DataPtr borrowed(frame_.slots[slot].address, frame_.target.native_device());
    storages_.emplace_back(slot,
                           native_storage(std::move(borrowed), job_.graph.buffers[slot].bytes));
    return storages_.back().second;
  }

  // As the plan lays the operand out. The view may borrow `strides`.
  TensorView view_of(uint32_t index, Dims& strides) const {
    TensorView view = job_.view_of(index);
    const int32_t slot = job_.graph.operands[index].buffer;
    if (slot >= 0 && job_.plan.is_channels_last[slot]) {
      strides = channels_last_strides(view.sizes);
      view.strides = strides;
    }
    return view;
  }

  at::Tensor tensor(uint32_t index) {
    const Operand& operand = job_.graph.operands[index];
    if (!operand.defined()) return {};
    Dims strides;
    at::Tensor tensor = native_tensor(storage(operand.buffer), view_of(index, strides));
    // ATen has no channels-last format for 3-d tensors, and some of its kernels accept only its own
    // formats.
    if (job_.plan.is_channels_last[operand.buffer] && operand.rank == 3)
      tensor = tensor.contiguous();
    if (operand.writes()) written_.emplace_back(index, tensor);
    return tensor;
  }

  template <typename Element>
  c10::List<Element> tensors(const Arg& arg) {
    c10::List<Element> list;
    for (uint32_t index = arg.index; index < arg.index + arg.count; ++index) {
      list.push_back(job_.graph.operands[index].defined() ? Element(tensor(index)) : Element());
    }
    return list;
  }

  c10::IValue argument(const Arg& arg) {
    const std::span<const c10::IValue> values = job_.values;
    switch (arg.kind) {
      case ArgKind::Value:
        return values[arg.index];
      case ArgKind::Tensor:
        return tensor(arg.index);
      case ArgKind::Tensors:
        return tensors<at::Tensor>(arg);
      case ArgKind::OptionalTensors:
        return tensors<std::optional<at::Tensor>>(arg);
      case ArgKind::RandomStream:
        return native_generator(frame_.target, values[arg.index].toInt());
      case ArgKind::HostScalar:
      case ArgKind::WrappedNumber:
        break;
    }
    return scalar_argument(arg, values[arg.index]);
  }

  void deliver_results(const torch::jit::Stack& results) {
    const std::vector<c10::Argument>& returns = node_.op->handle->schema().returns();
    uint32_t operand = node_.first_result;
    for (size_t at = 0; at < returns.size(); ++at) {
      if (returns[at].alias_info() == nullptr) deliver(results[at].toTensor(), operand++);
    }
  }

  // Makes the operand hold the result, however the kernel chose to lay that out.
  void deliver(const at::Tensor& result, uint32_t index) {
    const int32_t slot = job_.graph.operands[index].buffer;
    Dims strides;
    const TensorView view = view_of(index, strides);
    if (slot < 0 || element_count(view.sizes) == 0) return;
    TORCH_CHECK(result.defined() && result.sizes() == view.sizes, "kiln: ", node_.op->name,
                " returned other sizes than the ", view.sizes, " that were recorded");
    if (frame_.slots[slot].address == nullptr) {
      const int64_t bytes = job_.graph.buffers[slot].bytes;
      if (c10::DataPtr memory = take_memory(result, view, bytes)) {
        frame_.give_memory(slot, frame_.target.adopt(std::move(memory), bytes));
        return;
      }
    } else if (is_view_of(result, frame_.slots[slot].address, view)) {
      return;
    }
    storages_.clear();
    const at::Tensor destination = native_tensor(storage(slot), view);
    const bool overlaps = result.storage().data() == frame_.slots[slot].address;
    destination.copy_(overlaps ? result.clone() : result);
  }

  using SlotStorage = std::pair<int32_t, c10::Storage>;

  Frame& frame_;
  const Job& job_;
  const Node& node_;
  c10::SmallVector<SlotStorage, 6> storages_;
  c10::SmallVector<std::pair<uint32_t, at::Tensor>, 2> written_;
};

}  // namespace

at::Tensor scalar_argument(const Arg& arg, const c10::IValue& value) {
  at::Tensor scalar = at::detail::scalar_tensor_static(value.toScalar(), arg.dtype, at::kCPU);
  scalar.unsafeGetTensorImpl()->set_wrapped_number(arg.kind == ArgKind::WrappedNumber);
  return scalar;
}

bool needs_checked_inputs(const Graph& graph, const Node& node) {
  const bool is_pointwise = node.op->handle->hasTag(at::Tag::pointwise);
  return node.can_fail || std::ranges::any_of(graph.operands_of(node), [&](const Operand& operand) {
           const bool may_be_index = operand.dtype == DType::Long || operand.dtype == DType::Int;
           return (operand.writes() && graph.buffers[operand.buffer].is_input) ||
                  (operand.reads() && may_be_index && !is_pointwise);
         });
}

void call_aten(Frame& frame, int32_t node_index) {
  const Node& node = frame.job.graph.nodes[node_index];
  node.op->unfused_count->add();
  Accelerator* accelerator = frame.target.accelerator();
  if (accelerator != nullptr && needs_checked_inputs(frame.job.graph, node) &&
      accelerator->find_failure()) {
    // It is cancelled, as the launches are.
    for (const Operand& operand : frame.job.graph.operands_of(node)) {
      if (operand.writes()) frame.allocate(operand.buffer);
    }
    return;
  }

  try {
    AtenCall(frame, node).run();
  } catch (c10::Error& error) {
    error.add_context("kiln: raised by " + node.op->name + ", which was recorded earlier");
    throw;
  }
}

}  // namespace kiln
