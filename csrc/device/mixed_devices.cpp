// Moves a call's CPU and kiln tensors to one device before autograd sees it. The copies are then
// part of autograd's graph, so each gradient returns to its tensor's device, and a compiler traces
// them. The recorder deals with the calls that do not pass through here (record/host_operands.h).
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/batch_norm_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <ATen/ops/embedding_ops.h>
#include <ATen/ops/gather_ops.h>
#include <ATen/ops/index_ops.h>
#include <ATen/ops/index_select_ops.h>
#include <ATen/ops/mse_loss_ops.h>
#include <ATen/ops/native_group_norm_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/nll_loss_forward_ops.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>
#include <ATen/ops/stack_ops.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <memory>
#include <string>
#include <utility>

#include "device/device.h"
#include "device/kernels.h"
#include "record/host_operands.h"
#include "support/torch_versions.h"

namespace kiln {
namespace {

using c10::DispatchKey;

// Matched by the start of their names.
constexpr auto kLeftAsTheyAre = std::to_array<std::string_view>({
    // They cross devices, keep an argument on the CPU on purpose, or read only its metadata.
    "_copy_from",
    "_ctc_loss",
    "_jagged_",
    "_nested_",
    "_new_zeros_with_same_feature_meta",
    "_pack_padded_sequence",
    "_padded_dense_",
    "copy.",
    "copy_.",
    "copy_sparse_to_sparse",
    "resize_as",
    "set.",
    "set_.",
    // Each position in their lists has a device of its own.
    "_amp_foreach_",
    "_foreach_",
    "_fused_ada",
    "_fused_sgd",
    // PyTorch's compilers decompose them above autograd, which a kernel here would prevent.
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "multi_margin_loss",
    "multilabel_margin_loss_forward",
    "native_batch_norm.",
});

// Most operators that are made of others can leave the copies to their parts. These compare their
// arguments' devices, choose an algorithm by the first one's, or have a part that is listed above.
constexpr auto kComposites = std::to_array<std::string_view>({
    "_chunk_cat",
    "batch_norm",
    "block_diag",
    "cholesky_solve",
    "gradient.tensorarray",
    "gradient.tensorarrayint",
    "gru_cell",
    "inner",
    "istft",
    "linalg_multi_dot",
    "lstm_cell",
    "meshgrid",
    "meshgrid.indexing",
    "nanquantile",
    "quantile",
    "scaled_dot_product_attention",
    "stft",
    "stft.center",
    "take_along_dim",
});

bool is_listed_composite(const c10::OperatorHandle& handle) {
  const std::string name = c10::toString(handle.operator_name());
  return std::ranges::count(kComposites, without_namespace(name)) > 0;
}

// What a call does with an argument.
enum class Access : uint8_t { None, Read, Indices, Written };

Access access_to(const c10::Argument& argument) {
  const auto inside = [](const c10::TypePtr& type, c10::TypeKind wrapper) {
    return type->kind() == wrapper ? type->containedType(0) : type;
  };
  const c10::TypePtr element = inside(argument.type(), c10::TypeKind::ListType);
  if (inside(element, c10::TypeKind::OptionalType)->kind() != c10::TypeKind::TensorType)
    return Access::None;
  if (element != argument.type() && element->kind() == c10::TypeKind::OptionalType)
    return Access::Indices;
  // Batch norm writes them without saying so. They have no gradient, so the recorder can decide.
  if (argument.name().starts_with("running_")) return Access::None;
  const c10::AliasInfo* alias = argument.alias_info();
  return alias != nullptr && alias->isWrite() ? Access::Written : Access::Read;
}

// Sparse and nested operands are used where they are, by operators that run at once.
bool needs_upload(const at::Tensor& tensor) {
  return tensor.requires_grad() ||
         (tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized());
}

class MixingKernel final : public c10::OperatorKernel {
 public:
  MixingKernel(const c10::OperatorHandle& handle, DispatchKey key)
      : inner_(handle.getComputedKernelForDispatchKey(key)),
        gathers_(gathers_from_first(handle.schema().name())),
        takes_numbers_(!is_listed_composite(handle)) {
    for (const c10::Argument& argument : handle.schema().arguments())
      accesses_.push_back(access_to(argument));
  }

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    if (keys.has_backend(c10::BackendComponent::CPUBit)) {
      const std::span args = std::span(*stack).last(accesses_.size());
      if (!belongs_on_host(args)) {
        upload_operands(args);
      } else if (download_operands(args)) {
        keys = keys.remove_backend(c10::BackendComponent::PrivateUse1Bit);
      }
    }
    inner_.callBoxed(handle, keys, stack);
  }

 private:
  // A written tensor stays on its device, and the others are copied there.
  bool belongs_on_host(std::span<const c10::IValue> args) const {
    bool writes_host = false;
    bool writes_device = false;
    for (size_t arg = 0; arg < args.size(); ++arg) {
      if (accesses_[arg] != Access::Written) continue;
      for_each_tensor(args[arg], [&](const at::Tensor& tensor) {
        (tensor.is_cpu() ? writes_host : writes_device) = true;
      });
    }
    return !writes_device && (writes_host || (gathers_ && args[0].toTensor().is_cpu()));
  }

  void upload_operands(std::span<c10::IValue> args) const {
    for (size_t arg = 0; arg < args.size(); ++arg) {
      if (accesses_[arg] != Access::Read) continue;
      // A 0-d tensor counts as a number, and autograd moves its gradient itself.
      if (takes_numbers_ && args[arg].isTensor() && args[arg].toTensor().dim() == 0) continue;
      args[arg] = map_tensors(args[arg], [](const at::Tensor& tensor) {
        return needs_upload(tensor) ? operand_on_device(tensor) : tensor;
      });
    }
  }

  // Returns whether no kiln tensor is left.
  bool download_operands(std::span<c10::IValue> args) const {
    bool is_complete = true;
    for (size_t arg = 0; arg < args.size(); ++arg) {
      if (accesses_[arg] != Access::None) args[arg] = map_tensors(args[arg], operand_on_host);
      for_each_tensor(args[arg],
                      [&](const at::Tensor& tensor) { is_complete &= !is_kiln(tensor); });
    }
    return is_complete;
  }

  c10::SafeKernelFunction inner_;
  bool gathers_;
  bool takes_numbers_;
  std::vector<Access> accesses_;
};

// Whether it computes with several tensors, and autograd knows it as one operator.
bool combines_tensors(const c10::OperatorHandle& handle) {
  if (!handle.hasKernelForDispatchKey(DispatchKey::Autograd) ||
      handle.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
      handle.hasKernelForDispatchKey(DispatchKey::AutogradPrivateUse1)) {
    return false;
  }
  const c10::FunctionSchema& schema = handle.schema();
  int tensors = 0;
  for (const c10::Argument& argument : schema.arguments()) {
    const bool is_viewed = argument.alias_info() != nullptr && !argument.alias_info()->isWrite();
    if (is_viewed || argument.name() == "device") return false;
    if (access_to(argument) != Access::None)
      tensors += argument.type()->kind() == c10::TypeKind::ListType ? 2 : 1;
  }
  const auto holds_tensors = [](const c10::Argument& result) {
    return access_to(result) != Access::None;
  };
  const std::string name = std::string(without_namespace(schema.name())) + '.';
  // The operands of a gradient were moved to one device in the forward pass.
  if (name.find("_backward") != std::string::npos) return false;
  return tensors >= 2 && std::ranges::all_of(schema.returns(), holds_tensors) &&
         std::ranges::none_of(kLeftAsTheyAre,
                              [&](std::string_view start) { return name.starts_with(start); });
}

// Boxing a call's arguments would add a sixth to the time of recording it. So the commonest
// signatures are boxed only if there is something to move.
template <typename Function>
class UnboxedKernel;

template <typename Result, typename... Arguments>
class UnboxedKernel<Result(Arguments...)> {
 public:
  UnboxedKernel(const c10::OperatorHandle& handle, DispatchKey key)
      : handle_(handle),
        inner_(torch_versions::kernel_for(handle, key)),
        mixing_(c10::KernelFunction::makeFromBoxedFunctor(
            std::make_unique<MixingKernel>(handle, key))) {}

  Result operator()(c10::DispatchKeySet keys, Arguments... arguments) const {
    const bool mixes =
        keys.has_backend(c10::BackendComponent::CPUBit) && (may_be_on_host(arguments) || ...);
    return (mixes ? mixing_ : inner_)
        .template call<Result, Arguments...>(handle_, keys, std::forward<Arguments>(arguments)...);
  }

  static torch::CppFunction make(const c10::OperatorHandle& handle, DispatchKey key) {
    return torch::CppFunction(UnboxedKernel(handle, key));
  }

 private:
  static bool may_be_on_host(const auto& /*other*/) { return true; }
  static bool may_be_on_host(const at::Scalar& /*number*/) { return false; }
  static bool may_be_on_host(const at::Tensor& tensor) {
    return tensor.is_cpu() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
  }

  c10::OperatorHandle handle_;
  c10::KernelFunction inner_;
  c10::KernelFunction mixing_;
};

struct UnboxedForm {
  std::string_view key;  // the letters of a schema, or one operator's name
  torch::CppFunction (*make)(const c10::OperatorHandle&, DispatchKey);
};

template <typename Operator>
constexpr UnboxedForm form_of(std::string_view name = Operator::name) {
  return {name, UnboxedKernel<typename Operator::schema>::make};
}

using ReadTensor = const at::Tensor&;
using Number = const at::Scalar&;

constexpr auto kUnboxedForms = std::to_array<UnboxedForm>({
    {"tt>t", UnboxedKernel<at::Tensor(ReadTensor, ReadTensor)>::make},
    {"ttt>t", UnboxedKernel<at::Tensor(ReadTensor, ReadTensor, ReadTensor)>::make},
    {"ttn>t", UnboxedKernel<at::Tensor(ReadTensor, ReadTensor, Number)>::make},
    {"tttnn>t",
     UnboxedKernel<at::Tensor(ReadTensor, ReadTensor, ReadTensor, Number, Number)>::make},
    {"wt>w", UnboxedKernel<at::Tensor&(at::Tensor&, ReadTensor)>::make},
    {"wtn>w", UnboxedKernel<at::Tensor&(at::Tensor&, ReadTensor, Number)>::make},
    form_of<at::_ops::batch_norm>(),
    form_of<at::_ops::cat>(),
    form_of<at::_ops::convolution>(),
    form_of<at::_ops::embedding>(),
    form_of<at::_ops::gather>(),
    form_of<at::_ops::index_Tensor>("aten::index.Tensor"),
    form_of<at::_ops::index_select>(),
    form_of<at::_ops::mse_loss>(),
    form_of<at::_ops::native_group_norm>(),
    form_of<at::_ops::native_layer_norm>(),
    form_of<at::_ops::nll_loss_forward>(),
    form_of<at::_ops::scaled_dot_product_attention>(),
    form_of<at::_ops::stack>(),
});

// The arguments, then the results: t for a tensor, w for one that is written, n for a number.
std::string letters_of(const c10::FunctionSchema& schema) {
  const auto letter = [](const c10::Argument& argument) {
    const c10::TypeKind kind = argument.real_type()->kind();
    if (kind == c10::TypeKind::TensorType) return argument.alias_info() == nullptr ? 't' : 'w';
    return kind == c10::TypeKind::NumberType ? 'n' : '?';
  };
  std::string letters;
  std::ranges::transform(schema.arguments(), std::back_inserter(letters), letter);
  letters += '>';
  std::ranges::transform(schema.returns(), std::back_inserter(letters), letter);
  return letters;
}

torch::CppFunction mixing_kernel(const c10::OperatorHandle& handle, DispatchKey key) {
  for (const std::string& each :
       {c10::toString(handle.operator_name()), letters_of(handle.schema())}) {
    const auto* form = std::ranges::find(kUnboxedForms, each, &UnboxedForm::key);
    if (form != kUnboxedForms.end()) return form->make(handle, key);
  }
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<MixingKernel>(handle, key));
}

}  // namespace

void register_mixed_devices() {
  torch::Library& above = new_library("aten", DispatchKey::AutogradPrivateUse1);
  // Inference mode skips autograd's keys.
  torch::Library& below = new_library("aten", DispatchKey::PrivateUse1);
  for (const c10::OperatorHandle& handle : operators_in("aten")) {
    const std::string name = c10::toString(handle.operator_name());
    const bool is_composite = is_listed_composite(handle);
    if (is_composite || combines_tensors(handle))
      above.impl(name.c_str(), mixing_kernel(handle, DispatchKey::AutogradPrivateUse1));
    if (is_composite) below.impl(name.c_str(), mixing_kernel(handle, DispatchKey::PrivateUse1));
  }
}

}  // namespace kiln
