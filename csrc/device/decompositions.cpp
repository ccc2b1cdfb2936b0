// Operators that the device decomposes, because the CPU has no kernel for them or their parts fuse
// better.
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_pad_circular.h>
#include <ATen/ops/_pad_circular_native.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/histc.h>
#include <ATen/ops/instance_norm_native.h>
#include <ATen/ops/multinomial.h>
#include <ATen/ops/native_dropout_backward.h>
#include <ATen/ops/ones_like.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <tuple>

#include "device/kernels.h"
#include "record/generator.h"
#include "record/immediate.h"
#include "record/tensor.h"
#include "support/made_once.h"

namespace kiln {
namespace {

using at::Tensor;

// The mask comes from the device's generator, and the whole is one kernel.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double probability,
                                   std::optional<bool> trains) {
  const at::TensorOptions of_mask = input.options().dtype(at::kBool);
  if (!trains.value_or(true)) return {input.clone(), at::ones_like(input, of_mask)};
  const double kept = 1 - probability;
  const Tensor mask = at::empty_like(input, of_mask).bernoulli_(kept);
  return {at::native_dropout_backward(input, mask, kept == 0 ? 0 : 1 / kept), mask};
}

using OptionalGenerator = std::optional<at::Generator>;

Tensor& bernoulli_of_each(Tensor& self, const Tensor& chances, OptionalGenerator generator) {
  if (is_host_generator(generator)) {
    const Signature& signature = made_once([] {
      return Signature(
          c10::Dispatcher::singleton().findSchemaOrThrow("aten::bernoulli_", "Tensor"));
    });
    torch::jit::Stack stack{self, chances, generator};
    run_at_once(signature, stack);
    return self;
  }
  TORCH_CHECK(chances.is_floating_point(),
              "bernoulli_ needs floating-point probabilities, but got ", chances.scalar_type());
  const Tensor moved = chances.to(self.device());
  at::_assert_async((moved.ge(0) & moved.le(1)).all(),
                    "Expected p_in >= 0 && p_in <= 1 to be true, but got false.");
  const at::ScalarType dtype = moved.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  return self.copy_(
      self.new_empty(self.sizes(), dtype).uniform_(0, 1, std::move(generator)).lt(moved));
}

Tensor normal_around(const Tensor& mean, double deviation, OptionalGenerator generator) {
  TORCH_CHECK(deviation >= 0, "normal expects std >= 0.0, but found std ", deviation);
  return mean.new_empty(mean.sizes()).normal_(0, deviation, std::move(generator)).add_(mean);
}

Tensor scaled_noise(const Tensor& like, at::IntArrayRef sizes, const Tensor& deviation,
                    OptionalGenerator generator) {
  TORCH_CHECK(!deviation.is_complex(), "normal expects standard deviation to be non-complex");
  at::_assert_async(deviation.ge(0).all(), "normal expects all elements of std >= 0.0");
  return like.new_empty(sizes).normal_(0, 1, std::move(generator)).mul_(deviation);
}

Tensor normal_spread(double mean, const Tensor& deviation, OptionalGenerator generator) {
  return scaled_noise(deviation, deviation.sizes(), deviation, std::move(generator)).add_(mean);
}

Tensor normal_of_each(const Tensor& mean, const Tensor& deviation, OptionalGenerator generator) {
  return scaled_noise(mean, at::infer_size(mean.sizes(), deviation.sizes()), deviation,
                      std::move(generator))
      .add_(mean);
}

// One sample is the winner of a race of exponential clocks, as on the CPU, but in fused kernels.
Tensor draw_categories(const Tensor& self, int64_t count, bool replaces,
                       OptionalGenerator generator) {
  constexpr int64_t kMaxCategories = int64_t{1} << 24;
  const bool is_race = count == 1 && (self.dim() == 1 || self.dim() == 2) && self.numel() > 0 &&
                       self.is_floating_point() && self.size(-1) <= kMaxCategories;
  if (!is_race || is_host_generator(generator)) {
    Tensor samples = self.new_empty({0}, at::kLong);
    return at::multinomial_out(samples, self, count, replaces, std::move(generator));
  }
  const at::ScalarType dtype = self.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  const Tensor weights = self.detach().to(dtype);
  at::_assert_async((weights.ge(0) & weights.lt(std::numeric_limits<double>::infinity())).all(),
                    "probability tensor contains either `inf`, `nan` or element < 0");
  at::_assert_async(weights.gt(0).any(-1).all(),
                    "invalid multinomial distribution (sum of probabilities <= 0)");
  // Draw doubles: a small weight wins only with a number closer to 0 than a float's 24 random bits
  // can give.
  const Tensor drawn =
      weights.new_empty(weights.sizes(), at::kDouble).uniform_(0, 1, std::move(generator));
  const Tensor times = drawn.to(dtype).neg().log1p().neg();
  return (weights / times).masked_fill(weights.eq(0), -1).argmax(-1, /*keepdim=*/true);
}

// On the CPU a bias is part of its matmul, and autocast casts it along with the weights.
Tensor biased(const Tensor& gates, const std::optional<Tensor>& bias) {
  if (!bias || !bias->defined()) return gates;
  TORCH_CHECK(bias->dtype() == gates.dtype() || at::autocast::is_autocast_enabled(kKiln),
              "self and mat2 must have the same dtype, but got ", bias->scalar_type(), " and ",
              gates.scalar_type());
  return gates + bias->to(gates.scalar_type());
}

// Eager adds these in place, so a smaller batch of states is not broadcast.
void check_gates(const Tensor& from_input, const Tensor& from_hidden) {
  TORCH_CHECK(from_input.sizes() == from_hidden.sizes(), "the input's gates have sizes ",
              from_input.sizes(), ", but the hidden state's have ", from_hidden.sizes());
}

// Only CUDA has kernels for these two. Their last result serves only CUDA's gradient.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& from_input, const Tensor& from_hidden,
                                             const Tensor& cell,
                                             const std::optional<Tensor>& input_bias,
                                             const std::optional<Tensor>& hidden_bias) {
  check_gates(from_input, from_hidden);
  const Tensor all = biased(from_input, input_bias) + biased(from_hidden, hidden_bias);
  const std::vector<Tensor> gates = all.chunk(4, 1);
  const Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, all};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& from_input, const Tensor& from_hidden,
                                    const Tensor& hidden, const std::optional<Tensor>& input_bias,
                                    const std::optional<Tensor>& hidden_bias) {
  check_gates(from_input, from_hidden);
  const std::vector<Tensor> inputs = biased(from_input, input_bias).chunk(3, 1);
  const std::vector<Tensor> hiddens = biased(from_hidden, hidden_bias).chunk(3, 1);
  const Tensor reset = (inputs[0] + hiddens[0]).sigmoid();
  const Tensor fresh = (inputs[2] + reset * hiddens[2]).tanh();
  return {(hidden - fresh) * (inputs[1] + hiddens[1]).sigmoid() + fresh, reset};
}

// PyTorch decomposes this to a batch norm of a reshaped view, which would keep the planner from
// choosing channels-last. That path still takes running statistics, and every call that may be
// invalid.
Tensor normalize_instances(const Tensor& input, const std::optional<Tensor>& weight,
                           const std::optional<Tensor>& bias, const std::optional<Tensor>& mean,
                           const std::optional<Tensor>& variance, bool uses_input, double momentum,
                           double eps, bool allows_cudnn) {
  const auto is_absent = [](const std::optional<Tensor>& given) {
    return !given || !given->defined();
  };
  const auto is_vector = [&](const std::optional<Tensor>& given) {
    return !is_absent(given) && given->sizes() == at::IntArrayRef(input.size(1)) &&
           given->dtype() == weight->dtype() &&
           (given->dtype() == input.dtype() ||
            given->dtype() == at::toOpMathType(input.scalar_type()));
  };
  const bool is_plain =
      uses_input && is_absent(mean) && is_absent(variance) && eps > 0 && input.dim() > 2 &&
      input.numel() > 0 && input.is_floating_point() &&
      ((is_absent(weight) && is_absent(bias)) || (is_vector(weight) && is_vector(bias)));
  if (!is_plain) {
    return at::native::instance_norm(input, weight, bias, mean, variance, uses_input, momentum, eps,
                                     allows_cudnn);
  }
  // The view gives a dimension of one element its row-major stride too.
  return at::group_norm(input.contiguous().view(input.sizes()), input.size(1), weight, bias, eps);
}

// Code for accelerators counts integers, which CUDA's kernel takes and the CPU's does not.
Tensor histogram(const Tensor& self, int64_t bins, const at::Scalar& low, const at::Scalar& high) {
  const bool is_integral = at::isIntegralType(self.scalar_type(), /*includeBool=*/false);
  const Tensor values = is_integral ? self.to(at::kDouble) : self;
  Tensor counts = values.new_empty({std::max<int64_t>(bins, 0)});
  return at::histc_out(counts, values, bins, low, high).to(self.scalar_type());
}

// The operator is recorded whole, and then has no gradient. Eager's copies into slices have a slow
// gradient, so autograd is given slices and `cat`.
Tensor pad_circular(const Tensor& self, c10::SymIntArrayRef amounts) {
  if (!(self.requires_grad() && at::GradMode::is_enabled()) && !self._fw_grad(0).defined()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return at::_pad_circular_symint(self, amounts);
  }
  const auto axes = std::ssize(amounts) / 2;
  bool is_plain =
      axes > 0 && amounts.size() % 2 == 0 && (self.dim() == axes + 1 || self.dim() == axes + 2);
  for (int64_t at = 0; is_plain && at < 2 * axes; ++at) {
    is_plain = amounts[at] >= 0 && amounts[at] <= self.sym_size(-1 - at / 2);
  }
  if (!is_plain) return at::native::_pad_circular_symint(self, amounts);
  Tensor padded = self.contiguous();
  for (int64_t axis = axes; axis-- > 0;) {
    const int64_t dim = -1 - axis;
    const c10::SymInt& before = amounts[2 * axis];
    padded = at::cat({padded.narrow_symint(dim, self.sym_size(dim) - before, before), padded,
                      padded.narrow_symint(dim, 0, amounts[2 * axis + 1])},
                     dim);
  }
  return padded.contiguous();
}

Tensor clone_now(const Tensor& self) { return self.clone(); }

// A data loader pins every tensor of a batch. This one is on the device already.
Tensor pin(const Tensor& self, std::optional<at::Device> /*device*/) { return self.clone(); }

}  // namespace

void register_decompositions(torch::Library& library) {
  library.impl("native_dropout", TORCH_FN(dropout));
  library.impl("bernoulli_.Tensor", TORCH_FN(bernoulli_of_each));
  library.impl("normal.Tensor_float", TORCH_FN(normal_around));
  library.impl("normal.float_Tensor", TORCH_FN(normal_spread));
  library.impl("normal.Tensor_Tensor", TORCH_FN(normal_of_each));
  library.impl("multinomial", TORCH_FN(draw_categories));
  // Above autograd too, which then differentiates their parts.
  for (torch::Library* level :
       {&library, &new_library("aten", c10::DispatchKey::AutogradPrivateUse1)}) {
    level->impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
    level->impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
    level->impl("instance_norm", TORCH_FN(normalize_instances));
  }
  new_library("aten", c10::DispatchKey::AutogradPrivateUse1)
      .impl("_pad_circular", TORCH_FN(pad_circular));
  library.impl("histc", TORCH_FN(histogram));
  library.impl("_lazy_clone", TORCH_FN(clone_now));
  library.impl("_pin_memory", TORCH_FN(pin));
}

}  // namespace kiln
