#include "record/host_operands.h"

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <array>

#include "record/generator.h"
#include "record/transfer.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln {
namespace {

constexpr auto kGathers = std::to_array<std::string_view>({
    "aten::_embedding_bag",
    "aten::_embedding_bag_forward_only",
    "aten::embedding",
    "aten::gather",
    "aten::index",
    "aten::index_select",
    "aten::masked_select",
    "aten::take",
});

// False for the fake and functional tensors that a compiler traces with.
bool has_values(const at::Tensor& tensor) {
  return !tensor.key_set().has_any(c10::python_ks) &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize);
}

// An expanded tensor stays expanded, since its strides help to decide the result's.
at::Tensor copy_to_device(const at::Tensor& tensor,
                          c10::function_ref<at::Tensor(const at::Tensor&)> copy) {
  if (!has_values(tensor)) return copy(tensor);
  made_once([] { return &counter("ImplicitTransferToDevice"); })->add();
  if (tensor.requires_grad() || tensor.layout() != at::kStrided || tensor.is_nested())
    return copy(tensor);
  at::Tensor distinct = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
  }
  return distinct.is_same(tensor) ? copy(tensor) : copy(distinct).expand(tensor.sizes());
}

// A 0-d CPU tensor that is only read counts as a number, as it does with CUDA tensors.
bool is_host_number(const Signature& signature, Args args, size_t arg) {
  return args[arg].isTensor() && args[arg].toTensor().dim() == 0 &&
         signature.use_of(args, arg) == Use::Read;
}

struct HostOperands {
  bool are_read = false;
  bool need_call_at_once = false;
};

HostOperands find_host_operands(const Signature& signature, Args args) {
  HostOperands found;
  for (size_t arg = 0; arg < args.size(); ++arg) {
    if (args[arg].isGenerator())
      found.need_call_at_once |= is_host_generator(args[arg].toGenerator());
    for_each_tensor(args[arg], [&](const at::Tensor& tensor) {
      if (is_kiln(tensor)) return;
      TORCH_CHECK(tensor.is_cpu(), "Expected all tensors to be on the same device, but ",
                  signature.op.name, " got '", signature.handle.schema().arguments()[arg].name(),
                  "' on ", tensor.device(), " and others on kiln:0");
      if (is_host_number(signature, args, arg)) return;
      (signature.use_of(args, arg) == Use::Read ? found.are_read : found.need_call_at_once) = true;
    });
  }
  return found;
}

bool has_kiln_tensor(Args args) {
  bool found = false;
  for (const c10::IValue& arg : args)
    for_each_tensor(arg, [&](const at::Tensor& tensor) { found |= is_kiln(tensor); });
  return found;
}

}  // namespace

at::Tensor operand_on_device(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu()) return tensor;
  return copy_to_device(tensor, [](const at::Tensor& source) { return source.to(kiln_device()); });
}

std::vector<at::Tensor> operands_on_device(at::TensorList tensors) {
  std::vector<at::Tensor> moved(tensors.size());
  std::ranges::transform(tensors, moved.begin(), operand_on_device);
  return moved;
}

at::Tensor operand_on_host(const at::Tensor& tensor) {
  if (!is_kiln(tensor)) return tensor;
  if (has_values(tensor)) made_once([] { return &counter("ImplicitTransferFromDevice"); })->add();
  return tensor.cpu();
}

bool gathers_from_first(std::string_view name) { return std::ranges::count(kGathers, name) > 0; }

Venue place_operands(const Signature& signature, std::span<c10::IValue> args) {
  const Args given(args.data(), args.size());
  const HostOperands found = find_host_operands(signature, given);
  // Without a kiln tensor, it is a generator of the device that has brought the call here.
  if (found.need_call_at_once) return has_kiln_tensor(given) ? Venue::AtOnce : Venue::Host;
  if (!found.are_read) return Venue::Trace;

  const c10::FunctionSchema& schema = signature.handle.schema();
  if (gathers_from_first(schema.name()) && !schema.is_mutable() && args[0].toTensor().is_cpu()) {
    for (c10::IValue& arg : args) arg = map_tensors(arg, operand_on_host);
    return Venue::Host;
  }
  for (size_t arg = 0; arg < args.size(); ++arg) {
    if (is_host_number(signature, given, arg)) continue;
    args[arg] = map_tensors(args[arg], [](const at::Tensor& tensor) {
      return is_kiln(tensor) ? tensor : copy_to_device(tensor, upload);
    });
  }
  return Venue::Trace;
}

}  // namespace kiln
