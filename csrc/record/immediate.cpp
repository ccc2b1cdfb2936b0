#include "record/immediate.h"

#include <algorithm>
#include <utility>

#include "record/generator.h"
#include "record/transfer.h"
#include "runtime/context.h"
#include "runtime/native.h"

namespace kiln {
namespace {

class ImmediateCall {
 public:
  explicit ImmediateCall(const Signature& signature) : signature_(signature) {}

  torch::jit::Stack run(Args args) {
    Context& context = Context::instance();
    context.cut(context.lock(), signature_.cut_count);

    const NativeScope scope;
    torch::jit::Stack stack;
    for (size_t arg = 0; arg < args.size(); ++arg) stack.push_back(to_native(args, arg));
    signature_.handle.callBoxed(stack);

    for (const Pair& pair : pairs_) {
      if (pair.is_written) write_back(pair);
    }
    for (size_t at = 0; at < stack.size(); ++at) {
      const int arg = signature_.returned_args[at];
      stack[at] = arg >= 0 ? args[arg] : to_kiln(std::move(stack[at]));
    }
    return stack;
  }

 private:
  struct Pair {
    at::Tensor kiln;
    at::Tensor native;
    bool is_written;
  };

  c10::IValue to_native(Args args, size_t arg) {
    if (signature_.parameters[arg].is_generator) {
      return native_generator(next_stream(args[arg].toOptional<at::Generator>()));
    }
    if (args[arg].isDevice() && args[arg].toDevice().type() == kKiln) {
      return Context::instance().target().native_device();
    }
    const Use use = signature_.use_of(args, arg);
    return map_tensors(args[arg], [&](const at::Tensor& tensor) {
      if (!is_kiln(tensor)) return tensor;
      const auto alias = std::ranges::find_if(pairs_, [&](const Pair& pair) {
        return pair.kiln.storage().is_alias_of(tensor.storage());
      });
      at::Tensor native = alias == pairs_.end()
                              ? borrow(tensor, signature_.cut_count)
                              : native_tensor(alias->native.storage(), view_of(tensor));
      pairs_.push_back({tensor, native, use != Use::Read});
      return native;
    });
  }

  // The kernel may have resized an `out` argument, or moved it to other memory.
  static void write_back(const Pair& pair) {
    const TensorView view = view_of(pair.kiln);
    if (is_view_of(pair.native, view.buffer->memory.get(), view)) return;
    const at::Tensor result = pair.native.clone();
    resize_tensor(pair.kiln, result.sizes(), result.strides());
    pair.kiln.copy_(result);
  }

  c10::IValue to_kiln(c10::IValue result) {
    return map_tensors(result, [&](const at::Tensor& native) {
      TORCH_CHECK_NOT_IMPLEMENTED(
          native.layout() == at::kStrided && !native.is_quantized() && !native.is_nested(),
          "kiln: ", signature_.op.name, " returns a sparse, nested or quantized tensor, which the ",
          "device does not have. Move its input to the CPU first, with .cpu()");
      const auto viewed = std::ranges::find_if(pairs_, [&](const Pair& pair) {
        return pair.native.storage().is_alias_of(native.storage());
      });
      if (viewed == pairs_.end()) return is_kiln(native) ? native : adopt(native);
      return native_tensor(viewed->kiln.storage(),
                           {.dtype = native.scalar_type(),
                            .sizes = native.sizes(),
                            .strides = native.strides(),
                            .byte_offset = native.storage_offset() * native.element_size(),
                            .is_conj = native.is_conj(),
                            .is_neg = native.is_neg()});
    });
  }

  const Signature& signature_;
  std::vector<Pair> pairs_;
};

}  // namespace

void run_at_once(const Signature& signature, torch::jit::Stack& stack) {
  const size_t count = signature.parameters.size();
  torch::jit::Stack results = ImmediateCall(signature).run(torch::jit::last(stack, count));
  torch::jit::drop(stack, count);
  std::ranges::move(results, std::back_inserter(stack));
}

}  // namespace kiln
