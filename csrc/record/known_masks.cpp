#include "record/known_masks.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/nonzero.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "compiler/lowering/lowering.h"
#include "graph/operator.h"
#include "record/recorded_view.h"
#include "record/transfer.h"
#include "runtime/aten_call.h"
#include "runtime/context.h"
#include "runtime/listener.h"
#include "runtime/native.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln {
namespace {

constexpr int kMaxMaskNodes = 8;

// The pending comparisons that give a mask, as calls of ATen on the side. They are exact, so the
// trace gets the same mask if it computes it too.
class MaskRecipe {
 public:
  // Undefined if the mask needs any other work.
  at::Tensor find_positions(const at::Tensor& mask) {
    at::Tensor native;
    {
      Context& context = Context::instance();
      const Context::Lock lock = context.lock();
      trace_ = &context.trace(lock);
      native = provide(view_of(mask));
    }
    if (!native.defined()) return {};
    const NativeScope scope;
    for (Call& call : calls_) {
      call.op->handle->callBoxed(call.stack);
      call.result.copy_(call.stack.front().toTensor());
    }
    at::Tensor positions = at::nonzero(native);
    // Another thread may have run the trace meanwhile, and gone on to write what it read.
    const bool is_current = std::ranges::all_of(
        sources_, [](const Source& source) { return source.buffer->version() == source.version; });
    return is_current ? positions : at::Tensor();
  }

 private:
  struct Call {
    const Operator* op;
    torch::jit::Stack stack;
    at::Tensor result;
  };

  struct Source {
    BufferRef buffer;
    uint64_t version;
  };

  at::Tensor provide(const TensorView& view) {
    const BufferInfo* info = trace_->find(*view.buffer);
    if (info == nullptr || !info->awaits_run()) return borrow_ready(view);
    if (info->is_input || info->first_writer != info->last_writer || ++node_count_ > kMaxMaskNodes)
      return {};
    const Node& node = trace_->graph.nodes[info->last_writer];
    if (!is_comparison(node)) return {};

    torch::jit::Stack stack;
    for (const Arg& arg : trace_->graph.args_of(node)) {
      stack.push_back(argument(arg));
      if (stack.back().isTensor() && !stack.back().toTensor().defined()) return {};
    }
    const int64_t bytes = view.buffer->bytes();
    const c10::DeviceType device = Context::instance().target().native_device().type();
    const c10::Storage storage = native_storage(c10::GetAllocator(device)->allocate(bytes), bytes);
    calls_.push_back({node.op, std::move(stack),
                      native_tensor(storage, recorded_view(*trace_, node.first_result))});
    return native_tensor(storage, view);
  }

  at::Tensor borrow_ready(const TensorView& view) {
    Buffer& buffer = *view.buffer;
    const std::optional<uint64_t> version = buffer.version();
    const auto is_own = [&](const Buffer::PendingUse& use) { return use.trace == trace_; };
    if (buffer.state() != Buffer::State::Ready || !version ||
        !std::ranges::all_of(buffer.pending, is_own))
      return {};
    sources_.push_back({BufferRef::reclaim_copy(&buffer), *version});
    return native_tensor(native_storage(buffer.lend(/*for_writing=*/false), buffer.bytes()), view);
  }

  bool is_comparison(const Node& node) const {
    const Lowering* lowering = node.op->lowering;
    return lowering != nullptr && lowering->pointwise != nullptr && !node.can_fail &&
           node.integers_become == DType::Undefined && node.first_result + 1 == node.end_operand &&
           trace_->graph.operands[node.first_result].dtype == DType::Bool;
  }

  // Returns an undefined tensor if the argument is not available.
  c10::IValue argument(const Arg& arg) {
    if (arg.kind == ArgKind::Value) return trace_->bindings.values[arg.index];
    if (arg.kind == ArgKind::HostScalar || arg.kind == ArgKind::WrappedNumber)
      return scalar_argument(arg, trace_->bindings.values[arg.index]);
    const bool is_tensor =
        arg.kind == ArgKind::Tensor && trace_->graph.operands[arg.index].defined();
    return is_tensor ? provide(recorded_view(*trace_, arg.index)) : at::Tensor();
  }

  const Trace* trace_ = nullptr;
  int node_count_ = 0;
  std::vector<Call> calls_;
  std::vector<Source> sources_;
};

bool fits_dims(const at::Tensor& mask, const at::Tensor& indexed, size_t first) {
  const size_t rank = mask.sizes().size();
  return is_kiln(mask) && rank > 0 && mask.numel() > 0 && first + rank <= indexed.sizes().size() &&
         indexed.sizes().slice(first, rank) == mask.sizes();
}

}  // namespace

bool replace_known_masks(const at::Tensor& indexed, c10::IValue& indices) {
  // A recording would keep the positions, and their number, for masks that differ.
  if (Context::Diversion::is_active() || Listener::current() != nullptr) return false;
  // An accelerator has to be waited for either way.
  if (Context::instance().target().accelerator() != nullptr) return false;
  c10::List<std::optional<at::Tensor>> replaced;
  for (const std::optional<at::Tensor> index : indices.toOptionalTensorList()) {
    const at::Tensor mask = index.value_or(at::Tensor());
    const DType dtype = mask.defined() ? mask.scalar_type() : DType::Undefined;
    if (dtype == DType::Byte) return false;
    if (dtype != DType::Bool) {
      replaced.push_back(index);
      continue;
    }
    if (!fits_dims(mask, indexed, replaced.size())) return false;
    const at::Tensor native = MaskRecipe().find_positions(mask);
    if (!native.defined()) return false;
    const at::Tensor positions = adopt(native);
    for (int64_t dim = 0; dim < mask.dim(); ++dim) replaced.push_back(positions.select(1, dim));
  }
  indices = std::move(replaced);
  made_once([] { return &counter("KnownMask"); })->add();
  return true;
}

}  // namespace kiln
