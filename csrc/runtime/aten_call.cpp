#include "runtime/aten_call.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "graph/operator.h"
#include "runtime/native.h"
#include "runtime/random_fill.h"
#include "support/metrics.h"

namespace kiln {
namespace {

class AtenCall {
 public:
  AtenCall(Frame& frame, const Node& node) : frame_(frame), trace_(frame.trace), node_(node) {}

  void run() {
    torch::jit::Stack stack;
    stack.reserve(node_.arg_count + 1);
    for (const Arg& arg : trace_.graph.args_of(node_)) stack.push_back(argument(arg));

    const Operator& op = *node_.op;
    if (const RandomFill fill = find_random_fill(node_)) {
      const Arg& stream = trace_.graph.args_of(node_).back();
      fill(stack, trace_.bindings.values[stream.index].toInt());
    } else if (op.out_variant != nullptr) {
      stack.emplace_back(tensor(node_.first_result));
      op.out_variant->callBoxed(stack);
    } else {
      op.handle->callBoxed(stack);
      deliver_results(stack);
    }
    for (const auto& [operand, written] : written_) deliver(written, operand);
  }

 private:
  // Operands of one buffer share a storage, since kernels check for overlap by it.
  c10::Storage storage(int32_t slot) {
    const auto* found = std::ranges::find(storages_, slot, &SlotStorage::first);
    if (found != storages_.end()) return found->second;
    if (frame_.addresses[slot] == nullptr) frame_.allocate(slot);
    c10::DataPtr borrowed(frame_.addresses[slot], frame_.target.native_device());
    storages_.emplace_back(slot,
                           native_storage(std::move(borrowed), trace_.graph.buffers[slot].bytes));
    return storages_.back().second;
  }

  // As the plan lays the operand out. The view may borrow `strides`.
  TensorView view_of(uint32_t index, Dims& strides) const {
    TensorView view = trace_.view_of(index);
    const int32_t slot = trace_.graph.operands[index].buffer;
    if (slot >= 0 && frame_.is_channels_last[slot]) {
      strides = channels_last_strides(view.sizes);
      view.strides = strides;
    }
    return view;
  }

  at::Tensor tensor(uint32_t index) {
    const Operand& operand = trace_.graph.operands[index];
    if (!operand.defined()) return {};
    Dims strides;
    at::Tensor tensor = native_tensor(storage(operand.buffer), view_of(index, strides));
    if (operand.writes()) written_.emplace_back(index, tensor);
    return tensor;
  }

  template <typename Element>
  c10::List<Element> tensors(const Arg& arg) {
    c10::List<Element> list;
    for (uint32_t index = arg.index; index < arg.index + arg.count; ++index) {
      list.push_back(trace_.graph.operands[index].defined() ? Element(tensor(index)) : Element());
    }
    return list;
  }

  c10::IValue argument(const Arg& arg) {
    const std::vector<c10::IValue>& values = trace_.bindings.values;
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
        return native_generator(values[arg.index].toInt());
      case ArgKind::HostScalar:
      case ArgKind::WrappedNumber:
        break;
    }
    at::Tensor scalar =
        at::detail::scalar_tensor_static(values[arg.index].toScalar(), arg.dtype, at::kCPU);
    scalar.unsafeGetTensorImpl()->set_wrapped_number(arg.kind == ArgKind::WrappedNumber);
    return scalar;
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
    const int32_t slot = trace_.graph.operands[index].buffer;
    Dims strides;
    const TensorView view = view_of(index, strides);
    if (slot < 0 || element_count(view.sizes) == 0) return;
    TORCH_CHECK(result.defined() && result.sizes() == view.sizes, "kiln: ", node_.op->name,
                " returned other sizes than the ", view.sizes, " that were recorded");
    if (frame_.addresses[slot] == nullptr) {
      const int64_t bytes = trace_.graph.buffers[slot].bytes;
      if (c10::DataPtr memory = take_memory(result, view, bytes)) {
        frame_.give_memory(slot, frame_.target.adopt(std::move(memory), bytes));
        return;
      }
    } else if (is_view_of(result, frame_.addresses[slot], view)) {
      return;
    }
    storages_.clear();
    const at::Tensor destination = native_tensor(storage(slot), view);
    const bool overlaps = result.storage().data() == frame_.addresses[slot];
    destination.copy_(overlaps ? result.clone() : result);
  }

  using SlotStorage = std::pair<int32_t, c10::Storage>;

  Frame& frame_;
  const Trace& trace_;
  const Node& node_;
  c10::SmallVector<SlotStorage, 6> storages_;
  c10::SmallVector<std::pair<uint32_t, at::Tensor>, 2> written_;
};

}  // namespace

void call_aten(Frame& frame, int32_t node_index) {
  const Node& node = frame.trace.graph.nodes[node_index];
  node.op->unfused_count->add();

  // The default dtype at recording decides what dividing two integer tensors gives.
  const caffe2::TypeMeta current = c10::get_default_dtype();
  const bool has_changed = current != node.default_dtype;
  if (has_changed) c10::set_default_dtype(c10::scalarTypeToTypeMeta(node.default_dtype));
  const auto restore = c10::make_scope_exit([&] {
    if (has_changed) c10::set_default_dtype(current);
  });
  try {
    AtenCall(frame, node).run();
  } catch (c10::Error& error) {
    error.add_context("kiln: raised by " + node.op->name + ", which was recorded earlier");
    throw;
  }
}

}  // namespace kiln
