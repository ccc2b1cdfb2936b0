// Copies, constants and random numbers. Factories such as `zeros` and `randn` arrive as these.
#include <array>
#include <cmath>
#include <numbers>

#include "operators/pointwise.h"

namespace kiln {
namespace {

using enum Pointwise::Trait;

Value zero(In x) { return x.lowerer.constant(0, math_dtype(x.lowerer.node().promoted)); }

// runtime/random_fill.cpp computes the same three distributions without the compiler.
Value bernoulli(In x) { return (x.lowerer.random(x[1].dtype()) < x[1]).to(x[1].dtype()); }

Value uniform(In x) {
  const DType dtype = x.lowerer.node().promoted;
  const Value drawn = (x.lowerer.random(x[1].dtype()) * (x[2] - x[1]) + x[1]).rounded_to(dtype);
  // Rounding can reach the upper bound, which is excluded.
  return select(equal(drawn, x[2].rounded_to(dtype)), x[1], drawn);
}

bool is_interval(const Numbers& ends) {
  return ends.first <= ends.second && std::isfinite(static_cast<float>(ends.second - ends.first));
}

// The Box-Muller transform.
Value normal(In x) {
  const DType dtype = x[1].dtype();
  const Value radius = sqrt(-2 * log(1 - x.lowerer.random(dtype, 0)));
  const Value angle = x.lowerer.random(dtype, 1) * (2 * std::numbers::pi);
  return radius * unary(Prim::Cos, angle) * x[2] + x[1];
}

constexpr auto kFills = std::to_array<Pointwise>({
    {"copy", "wv-", OnAll, [](In x) { return x[1]; }},
    {"fill", "wf", OnAll, [](In x) { return x[1]; }},
    {"zero", "w", OnAll, zero},
    {"masked_fill", "xcf", OnAll, [](In x) { return select(x[1], x[2], x[0]); }},
    {"bernoulli.float", "wr-", OnAll, bernoulli,
     [](const Numbers& p) { return p.first >= 0 && p.first <= 1; }},
    {"uniform", "wpp-", OnFloats, uniform, is_interval},
    {"normal", "wpp-", OnFloats, normal,
     [](const Numbers& moments) { return moments.second >= 0; }},
});

}  // namespace

std::span<const Pointwise> fill_operators() { return kFills; }

}  // namespace kiln
