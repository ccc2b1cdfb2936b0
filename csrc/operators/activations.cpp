// Activation functions and their gradients. In a gradient, x[0] is the incoming one.
#include <array>
#include <numbers>

#include "operators/pointwise.h"

namespace kiln {
namespace {

using enum Pointwise::Trait;

constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

// (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), and this is that divisor.
Value gelu_divisor(Value x) {
  const Value cubic = x.constant(-2 * kRootTwoOverPi * kGeluCubic);
  return 1 + exp(x * mul_add(square(x), cubic, x.constant(-2 * kRootTwoOverPi)));
}

Value gelu(In x) {
  const bool approximates = x.lowerer.text("approximate") == "tanh";
  return approximates ? x[0] / gelu_divisor(x[0]) : x[0] * normal_cdf(x[0]);
}

Value gelu_backward(In x) {
  const Value input = x[1];
  if (x.lowerer.text("approximate") == "tanh") {
    const Value gate = 1 / gelu_divisor(input);
    const Value slope = 2 * kRootTwoOverPi * (1 + 3 * kGeluCubic * square(input));
    return x[0] * mul_add(input * gate * (1 - gate), slope, gate);
  }
  const Value density = kRootTwoOverPi / 2 * exp(-0.5 * square(input));
  return x[0] * mul_add(input, density, normal_cdf(input));
}

Value silu_backward(In x) {
  const Value gate = sigmoid(x[1]);
  return x[0] * gate * (1 + x[1] * (1 - gate));
}

Value mish_backward(In x) {
  const Value gate = tanh(log1p(exp(x[1])));
  return x[0] * (gate + x[1] * sigmoid(x[1]) * (1 - square(gate)));
}

// (self, alpha, scale, input_scale)
Value elu(In x) {
  return select(x[0] < 0, unary(Prim::Expm1, x[0] * x[3]) * (x[1] * x[2]), x[0] * x[2]);
}

// (grad, alpha, scale, input_scale, is_result, self_or_result)
Value elu_backward(In x) {
  const Value floor = x[1] * x[2];
  const Value slope = x.lowerer.flag("is_result") ? x[5] + floor : floor * exp(x[5] * x[3]);
  return select(x[5] <= 0, x[0] * x[3] * slope, x[0] * x[2]);
}

// (self, beta, threshold)
Value softplus(In x) {
  const Value scaled = x[0] * x[1];
  return select(scaled > x[2], x[0], log1p(exp(scaled)) / x[1]);
}

Value softplus_backward(In x) {
  const Value scaled = x[1] * x[2];
  const Value grown = exp(scaled);
  return select(scaled > x[3], x[0], x[0] * grown / (grown + 1));
}

Value hardswish_backward(In x) {
  return select(x[1] <= -3, 0, select(x[1] < 3, x[0] * (x[1] / 3 + 0.5), x[0]));
}

// An in-place activation with a negative slope has no gradient; the probe raises eager's error.
bool keeps_sign(const Numbers& slope) { return slope.first >= 0; }

constexpr auto kActivations = std::to_array<Pointwise>({
    {"relu", "x", OnNumbers, [](In x) { return maximum(x[0], 0); }},
    {"threshold", "xpf", OnNumbers, [](In x) { return select(x[0] <= x[1], x[2], x[0]); }},
    {"threshold_backward", "xxp", OnFloats, [](In x) { return select(x[1] <= x[2], 0, x[0]); }},
    {"leaky_relu", "xp", OnFloats, [](In x) { return select(x[0] > 0, x[0], x[0] * x[1]); }},
    {"leaky_relu_backward", "xxp-", OnFloats,
     [](In x) { return select(x[1] > 0, x[0], x[0] * x[2]); }, keeps_sign},
    {"sigmoid", "x", ToFloat, [](In x) { return sigmoid(x[0]); }},
    {"sigmoid_backward", "xx", OnFloats, [](In x) { return x[0] * (1 - x[1]) * x[1]; }},
    {"tanh_backward", "xx", OnFloats,
     [](In x) { return x[0] * mul_add(-x[1], x[1], x[1].constant(1)); }},
    {"gelu", "xa", OnFloats, gelu},
    {"gelu_backward", "xxa", OnFloats, gelu_backward},
    {"silu", "x", OnFloats, [](In x) { return x[0] / (1 + exp(-x[0])); }},
    {"silu_backward", "xx", OnFloats, silu_backward},
    {"mish", "x", OnFloats, [](In x) { return x[0] * tanh(log1p(exp(x[0]))); }},
    {"mish_backward", "xx", OnFloats, mish_backward},
    {"elu", "xppp", OnFloats, elu},
    {"elu_backward", "xppp-x", OnFloats, elu_backward, keeps_sign},
    {"softplus", "xpp", OnFloats, softplus},
    {"softplus_backward", "xxpp", OnFloats, softplus_backward},
    {"hardtanh", "xff", OnNumbers, [](In x) { return clamp(x[0], x[1], x[2]); }},
    {"hardtanh_backward", "xxpp", OnFloats,
     [](In x) { return select((x[1] <= x[2]) | (x[1] >= x[3]), 0, x[0]); }},
    {"hardsigmoid", "x", OnFloats, [](In x) { return clamp(x[0] + 3, 0, 6) / 6; }},
    {"hardsigmoid_backward", "xx", OnFloats,
     [](In x) { return select((x[1] > -3) & (x[1] < 3), x[0] * (1.0 / 6), 0); }},
    {"hardswish", "x", OnFloats, [](In x) { return x[0] * clamp(x[0] + 3, 0, 6) / 6; }},
    {"native_dropout_backward", "xcp", ToFloat,
     [](In x) { return x[0] * x[1].to(x[0].dtype()) * x[2]; }},
    {"hardswish_backward", "xx", OnFloats, hardswish_backward},
});

}  // namespace

std::span<const Pointwise> activation_operators() { return kActivations; }

}  // namespace kiln
