#include "runtime/random_fill.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/TensorBody.h>

#include <algorithm>
#include <array>
#include <numbers>

#include "compiler/philox.h"
#include "graph/operator.h"

namespace kiln {
namespace {

using torch::jit::Stack;

template <typename Real>
at::Tensor draw_as(const at::Tensor& like, int64_t stream, uint32_t draw) {
  const at::Tensor numbers = at::detail::empty_cpu(like.sizes(), c10::CppTypeToScalarType<Real>());
  Real* data = numbers.mutable_data_ptr<Real>();
  for (int64_t index = 0; index < numbers.numel(); ++index) {
    data[index] = philox::uniform<Real>(index, stream, draw);
  }
  return numbers;
}

at::Tensor draw(const at::Tensor& like, int64_t stream, uint32_t draw = 0) {
  return like.scalar_type() == DType::Double ? draw_as<double>(like, stream, draw)
                                             : draw_as<float>(like, stream, draw);
}

void bernoulli(const Stack& args, int64_t stream) {
  const at::Tensor& self = args[0].toTensor();
  self.copy_(draw(self, stream).lt(args[1].toDouble()));
}

void uniform(const Stack& args, int64_t stream) {
  const at::Tensor& self = args[0].toTensor();
  const at::Tensor numbers = draw(self, stream);
  const double from = args[1].toDouble();
  const double to = args[2].toDouble();
  self.copy_(numbers.mul_(numbers.new_full({}, to).sub_(from)).add_(from));
  self.masked_fill_(self.eq(to), from);
}

void normal(const Stack& args, int64_t stream) {
  const at::Tensor& self = args[0].toTensor();
  const at::Tensor radius = draw(self, stream, 0).neg_().add_(1).log_().mul_(-2).sqrt_();
  const at::Tensor angle = draw(self, stream, 1).mul_(2 * std::numbers::pi);
  self.copy_(radius.mul_(angle.cos_()).mul_(args[2].toDouble()).add_(args[1].toDouble()));
}

struct Distribution {
  std::string_view name;
  RandomFill fill;
};

constexpr auto kDistributions = std::to_array<Distribution>({
    {"aten::bernoulli_.float", bernoulli},
    {"aten::uniform_", uniform},
    {"aten::normal_", normal},
});

}  // namespace

RandomFill find_random_fill(const Node& node) {
  if (node.promoted == DType::Undefined) return nullptr;
  const auto* found = std::ranges::find(kDistributions, node.op->name, &Distribution::name);
  return found == kDistributions.end() ? nullptr : found->fill;
}

}  // namespace kiln
