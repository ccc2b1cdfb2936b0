#include "record/immediate.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "record/compound.h"
#include "record/generator.h"
#include "record/transfer.h"
#include "runtime/context.h"
#include "runtime/listener.h"
#include "runtime/native.h"

namespace kiln {
namespace {

class ImmediateCall {
 public:
  explicit ImmediateCall(const Signature& signature) : signature_(signature) {}

  torch::jit::Stack run(Args args) {
    Context& context = Context::instance();
    context.cut(context.lock(), signature_.cause);
    // Some kernels prepare for a backward pass only if they see that one can follow.
    const bool tracks_gradients = c10::GradMode::is_enabled();
    const NativeScope scope;
    const c10::AutoGradMode as_at_the_call(tracks_gradients);
    torch::jit::Stack stack;
    for (size_t arg = 0; arg < args.size(); ++arg) stack.push_back(to_native(args, arg));
    call_native(context.target(), signature_.handle, stack);
    for (const Pair& pair : written_) write_back(pair);
    for (size_t at = 0; at < stack.size(); ++at) {
      const int arg = signature_.returned_args[at];
      stack[at] = arg >= 0 ? args[arg] : map_tensors(stack[at], [&](const at::Tensor& result) {
        return to_kiln(result);
      });
    }
    return stack;
  }

 private:
  struct Pair {
    at::Tensor kiln;
    at::Tensor native;
  };

  c10::IValue to_native(Args args, size_t arg) {
    if (signature_.parameters[arg].is_generator) {
      const auto given = args[arg].toOptional<at::Generator>();
      return is_host_generator(given)
                 ? args[arg]
                 : native_generator(Context::instance().target(), next_stream(given));
    }
    if (args[arg].isDevice() && args[arg].toDevice().type() == kKiln) {
      return Context::instance().target().native_device();
    }
    const Use use = signature_.use_of(args, arg);
    return map_tensors(args[arg], [&](const at::Tensor& tensor) {
      if (!is_kiln(tensor)) return tensor;
      const auto borrow_part = [&](const at::Tensor& part) { return borrowed(part, use); };
      at::Tensor native =
          is_compound(tensor) ? map_parts(tensor, borrow_part) : borrow_part(tensor);
      if (tensor.requires_grad()) native.set_requires_grad(true);
      if (use != Use::Read) written_.push_back({tensor, native});
      return native;
    });
  }

  // Kernels detect overlaps by comparing storages and tensors, so both identities are preserved.
  at::Tensor borrowed(const at::Tensor& tensor, Use use) {
    at::Tensor native = borrow(tensor, use, signature_.cause);
    for (const Pair& pair : borrowed_) {
      if (pair.kiln.is_same(tensor)) return pair.native;
      if (pair.kiln.storage().is_alias_of(tensor.storage()))
        native = native_tensor(pair.native.storage(), view_of(tensor));
    }
    borrowed_.push_back({tensor, native});
    return native;
  }

  // The kernel may have resized an `out` argument, or moved it to other memory.
  void write_back(const Pair& pair) {
    if (is_compound(pair.kiln)) {
      take_parts(pair.kiln, to_kiln(pair.native));
      return;
    }
    const TensorView view = view_of(pair.kiln);
    if (is_view_of(pair.native, view.buffer->data(), view)) return;
    const at::Tensor result = pair.native.clone();
    const bool keeps_strides = has_distinct_elements(result.sizes(), pair.native.strides());
    resize_tensor(pair.kiln, result.sizes(), (keeps_strides ? pair.native : result).strides());
    pair.kiln.copy_(result);
  }

  at::Tensor to_kiln(const at::Tensor& native) {
    if (is_kiln(native)) return native;
    TORCH_CHECK_NOT_IMPLEMENTED(!native.is_quantized() && !native.is_mkldnn(),
                                "kiln: ", signature_.op.name,
                                " returns a quantized or oneDNN tensor, which the device does not "
                                "have. Move its input to the CPU first, with .cpu()");
    if (is_compound(native)) {
      return map_parts(native, [&](const at::Tensor& part) {
        // The second reference keeps adopt() from taking memory that the whole still needs.
        return to_kiln(at::Tensor(part));
      });
    }
    const auto viewed = std::ranges::find_if(borrowed_, [&](const Pair& pair) {
      return pair.native.storage().is_alias_of(native.storage()) &&
             native.storage().data() == view_of(pair.kiln).buffer->data();
    });
    if (viewed == borrowed_.end()) return adopt(native);
    return native_tensor(viewed->kiln.storage(),
                         {.dtype = native.scalar_type(),
                          .sizes = native.sizes(),
                          .strides = native.strides(),
                          .byte_offset = native.storage_offset() * native.element_size(),
                          .is_conj = native.is_conj(),
                          .is_neg = native.is_neg()});
  }

  const Signature& signature_;
  std::vector<Pair> borrowed_;
  std::vector<Pair> written_;
};

// Its results are new, and their layouts follow from those of its arguments.
bool is_repeatable(const Signature& signature) {
  return signature.op.name.starts_with("kiln_embedding::");
}

}  // namespace

void run_at_once(const Signature& signature, torch::jit::Stack& stack) {
  const size_t count = signature.parameters.size();
  const Args args = torch::jit::last(stack, count);
  Listener* const listener = is_repeatable(signature) ? Listener::current() : nullptr;
  torch::jit::Stack results = [&] {
    std::optional<Listener::Pause> pause;
    if (listener != nullptr) pause.emplace();
    return ImmediateCall(signature).run(args);
  }();
  if (listener != nullptr) listener->on_call(signature.handle, args, results);
  torch::jit::drop(stack, count);
  std::ranges::move(results, std::back_inserter(stack));
}

}  // namespace kiln
