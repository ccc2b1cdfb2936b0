// A matmul with int8 weights that have a scale for each group along K, which ATen lacks.
#include <ATen/TensorOperators.h>
#include <ATen/ops/mm.h>

#include "device/kernels.h"

namespace kiln {
namespace {

at::Tensor plain_grouped_int8_mm(const at::Tensor& input, const at::Tensor& weights,
                                 const at::Tensor& scales, const at::Tensor& zeros) {
  TORCH_CHECK(input.is_floating_point() && scales.is_floating_point() &&
                  weights.scalar_type() == at::kChar && zeros.scalar_type() == at::kChar,
              "kiln: a quantized matmul needs a floating-point input and scales, and int8 weights "
              "and zeros");
  TORCH_CHECK(weights.dim() == 2 && scales.dim() == 2 && scales.sizes() == zeros.sizes() &&
                  scales.size(0) == weights.size(0) && scales.size(1) > 0 &&
                  weights.size(1) % scales.size(1) == 0,
              "kiln: scales of sizes ", scales.sizes(), " and zeros of sizes ", zeros.sizes(),
              " do not divide weights of sizes ", weights.sizes(), " into groups");
  const at::ScalarType wide = c10::promoteTypes(input.scalar_type(), at::kFloat);
  const at::Tensor groups =
      weights.unflatten(1, {scales.size(1), weights.size(1) / scales.size(1)}).to(wide);
  const at::Tensor real = (groups - zeros.unsqueeze(2)) * scales.unsqueeze(2).to(wide);
  return at::mm(input.to(wide), real.flatten(1).t()).to(input.scalar_type());
}

}  // namespace

void register_quantized_matmuls() {
  static auto* const own =
      new torch::Library(torch::Library::FRAGMENT, "_kiln", std::nullopt, __FILE__, __LINE__);
  own->def("_grouped_int8_mm(Tensor self, Tensor mat2, Tensor scales, Tensor zeros) -> Tensor",
           torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(plain_grouped_int8_mm)));
}

}  // namespace kiln
