#include "codegen/vector_math.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <random>

#include "vector_function.h"

namespace kiln::cpu::test {
namespace {

template <typename T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <typename T>
using Limits = std::numeric_limits<T>;

// Infinite where NaN, an infinity, an exact zero or the sign is wrong.
template <typename T>
double ulp_error(T actual, long double exact) {
  const auto nearest = static_cast<T>(exact);
  if (std::isnan(exact) || std::isnan(actual)) {
    return std::isnan(exact) && std::isnan(actual) ? 0 : Limits<double>::infinity();
  }
  if (std::signbit(actual) != std::signbit(exact)) {
    return Limits<double>::infinity();
  }
  if (std::isinf(nearest) || exact == 0) {
    return actual == nearest ? 0 : Limits<double>::infinity();
  }
  const int exponent = std::max(std::ilogb(exact) + 1, Limits<T>::min_exponent);
  return static_cast<double>(std::scalbn(std::abs(actual - exact), Limits<T>::digits - exponent));
}

template <typename T>
void add_with_neighbours(std::vector<T>& values, T value) {
  for (const T near :
       {std::nextafter(value, T{0}), value, std::nextafter(value, Limits<T>::infinity())}) {
    values.push_back(near);
    values.push_back(-near);
  }
}

template <typename T>
std::vector<T> special_values() {
  std::vector<T> values;
  for (const T value : {T{0}, Limits<T>::min(), Limits<T>::epsilon(), T{0.5}, T{1}, T{2}, T{3},
                        T{0x1p20}, T{0x1p23}, T{0x1p24}, T{0x1p53}, Limits<T>::max(),
                        Limits<T>::quiet_NaN(), std::log(Limits<T>::max()),
                        -std::log(Limits<T>::min()), -std::log(Limits<T>::denorm_min())}) {
    add_with_neighbours(values, value);
  }
  return values;
}

// Evenly spaced over all bit patterns. The stride is odd, so that the low bits vary too.
template <typename T>
std::vector<T> bit_pattern_sweep(size_t count) {
  const auto stride = static_cast<Bits<T>>(Limits<Bits<T>>::max() / count) | 1U;
  std::vector<T> values(count);
  for (size_t i = 0; i < count; ++i) {
    values[i] = std::bit_cast<T>(static_cast<Bits<T>>(i * stride));
  }
  return values;
}

template <typename T>
std::vector<T> unary_inputs() {
  std::vector<T> values = special_values<T>();
  std::ranges::copy(bit_pattern_sweep<T>(100'003), std::back_inserter(values));
  std::mt19937_64 random(1);
  for (const double reach : {0.01, 0.5, 2.0, 7.0, 25.0, 110.0, 760.0, 1.2e6}) {
    std::uniform_real_distribution<double> uniform(-reach, reach);
    std::generate_n(std::back_inserter(values), 15'000,
                    [&] { return static_cast<T>(uniform(random)); });
  }
  // Next to a zero of sin or cos, nearly all of the argument cancels.
  for (int turns = 1; turns < 700'000; turns += 1 + turns / 1000) {
    add_with_neighbours(values, static_cast<T>(turns * std::numbers::pi_v<long double> / 2));
  }
  return values;
}

template <typename T>
struct Arguments {
  std::vector<T> x;
  std::vector<T> y;

  void add(T first, T second) {
    x.push_back(first);
    y.push_back(second);
  }
};

template <typename T>
Arguments<T> special_pairs() {
  Arguments<T> arguments;
  for (const T x : special_values<T>()) {
    for (const T y : special_values<T>()) {
      arguments.add(x, y);
    }
  }
  return arguments;
}

template <typename T>
Arguments<T> pow_inputs() {
  Arguments<T> arguments = special_pairs<T>();
  // Independent arguments would nearly always overflow or underflow.
  std::mt19937_64 random(1);
  std::uniform_real_distribution<T> log_result(std::log(Limits<T>::denorm_min()) - 2,
                                               std::log(Limits<T>::max()) + 2);
  std::uniform_real_distribution<T> near_one(0.5, 2);
  for (const T pattern : bit_pattern_sweep<T>(30'011)) {
    for (const T x : {std::isnan(pattern) ? 1 : pattern, near_one(random)}) {
      const T y = log_result(random) / std::log(std::abs(x));
      arguments.add(std::abs(x), y);
      arguments.add(-std::abs(x), std::round(y));
    }
  }
  return arguments;
}

// Quotients of every size, and those next to an integer.
template <typename T>
Arguments<T> fmod_inputs() {
  Arguments<T> arguments = special_pairs<T>();
  std::mt19937_64 random(1);
  std::uniform_real_distribution<T> log_quotient(-3, Limits<T>::digits + 3);
  for (const T y : bit_pattern_sweep<T>(10'007)) {
    const T quotient = std::exp2(log_quotient(random));
    std::vector<T> dividends{quotient * y};
    add_with_neighbours(dividends, std::round(quotient) * y);
    for (const T x : dividends) arguments.add(x, y);
  }
  return arguments;
}

struct MathFunction {
  std::string name;
  Emitter emit;
  std::function<long double(long double, long double)> exact;
  double max_ulp = 4;

  friend std::ostream& operator<<(std::ostream& out, const MathFunction& function) {
    return out << function.name;
  }
};

std::vector<MathFunction> math_functions() {
  const auto of_one = [](const char* name, UnaryEmitter emit, long double (*exact)(long double)) {
    return MathFunction{name, unary(emit),
                        [exact](long double x, long double) { return exact(x); }};
  };
  const auto without_libm = [](MathFunction function) {
    function.name += "_without_libm";
    function.emit = [emit = function.emit](auto& builder, Features features, auto* x, auto* y) {
      features.has_libm = false;
      return emit(builder, features, x, y);
    };
    return function;
  };
  return {
      without_libm(of_one("sin", emit_sin, sinl)),
      without_libm(of_one("cos", emit_cos, cosl)),
      without_libm({"fmod", emit_fmod, fmodl, 0}),
      of_one("exp", emit_exp, expl),
      of_one("expm1", emit_expm1, expm1l),
      of_one("log", emit_log, logl),
      of_one("log1p", emit_log1p, log1pl),
      of_one("tanh", emit_tanh, tanhl),
      of_one("erf", emit_erf, erfl),
      of_one("sin", emit_sin, sinl),
      of_one("cos", emit_cos, cosl),
      {"pow", emit_pow, powl, 1},
      {"fmod", emit_fmod, fmodl, 0},
  };
}

template <typename T>
Arguments<T> inputs_for(const MathFunction& function) {
  if (function.name == "pow") return pow_inputs<T>();
  if (function.name.starts_with("fmod")) return fmod_inputs<T>();
  return {unary_inputs<T>(), {}};
}

template <typename T>
void expect_accurate(const MathFunction& function) {
  auto [x, y] = inputs_for<T>(function);
  y.resize(x.size());
  std::vector<long double> exact(x.size());
  std::ranges::transform(x, y, exact.begin(), function.exact);

  for (const Isa isa : runnable_isas()) {
    const std::vector<T> actual = VectorFunction<T>(function.emit, isa)(x, y);
    std::vector<double> errors(x.size());
    std::ranges::transform(actual, exact, errors.begin(), ulp_error<T>);
    const size_t worst = std::ranges::max_element(errors) - errors.begin();
    EXPECT_LE(errors[worst], function.max_ulp)
        << isa_name(isa) << std::hexfloat << ": x = " << x[worst] << ", y = " << y[worst]
        << " gives " << actual[worst] << " for " << exact[worst];
    testing::Test::RecordProperty("ulp_" + std::string(isa_name(isa)),
                                  std::to_string(errors[worst]));
  }
}

template <typename T>
void expect_same_at_every_width(const MathFunction& function, Isa isa) {
  std::vector<T> x = bit_pattern_sweep<T>(2003);
  std::vector<T> y(x.size(), 0.75);
  std::ranges::shuffle(x, std::mt19937_64(1));  // so that huge and small angles share a vector
  const std::vector<T> expected = VectorFunction<T>(function.emit, isa, 1)(x, y);
  for (const int lanes : {2, 8, 32}) {
    const std::vector<T> actual = VectorFunction<T>(function.emit, isa, lanes)(x, y);
    for (size_t i = 0; i < x.size(); ++i) {
      ASSERT_EQ(ulp_error(actual[i], expected[i]), 0)
          << isa_name(isa) << ", " << lanes << " lanes: x = " << x[i];
    }
  }
}

class VectorMath : public testing::TestWithParam<MathFunction> {};

TEST_P(VectorMath, FloatIsAccurate) { expect_accurate<float>(GetParam()); }

TEST_P(VectorMath, DoubleIsAccurate) { expect_accurate<double>(GetParam()); }

TEST_P(VectorMath, ResultDoesNotDependOnWidthOrOtherLanes) {
  for (const Isa isa : runnable_isas()) {
    expect_same_at_every_width<float>(GetParam(), isa);
    expect_same_at_every_width<double>(GetParam(), isa);
  }
}

#ifdef __x86_64__
TEST_P(VectorMath, CompilesForAvx512OnAnyHost) {
  for (const int lanes : {4, 16, 32}) {
    EXPECT_NO_THROW(VectorFunction<float>(GetParam().emit, Isa::Avx512, lanes));
    EXPECT_NO_THROW(VectorFunction<double>(GetParam().emit, Isa::Avx512, lanes));
  }
}
#endif

INSTANTIATE_TEST_SUITE_P(, VectorMath, testing::ValuesIn(math_functions()),
                         testing::PrintToStringParamName());

template <typename T>
void expect_accurate_normal_cdf(Isa isa) {
  const std::vector<T> x = unary_inputs<T>();
  const std::vector<T> actual = VectorFunction<T>(unary(emit_normal_cdf), isa)(x);
  for (size_t i = 0; i < x.size(); ++i) {
    const long double exact = erfcl(-x[i] / std::numbers::sqrt2_v<long double>) / 2;
    ASSERT_EQ(std::isnan(actual[i]), std::isnan(x[i]));
    // GELU multiplies this by x, so it must reach 0 and 1.
    const double allowed = std::abs(x[i]) > 10 ? 1e-23 : 1.5 * Limits<T>::epsilon();
    ASSERT_FALSE(std::abs(actual[i] - exact) > allowed) << isa_name(isa) << ": x = " << x[i];
  }
}

TEST(NormalCdf, HasASmallAbsoluteError) {
  for (const Isa isa : runnable_isas()) {
    expect_accurate_normal_cdf<float>(isa);
    expect_accurate_normal_cdf<double>(isa);
  }
}

// Masks, saturated activations and integer powers rely on these being exact.
template <typename T>
void expect_exact_landmarks(Isa isa) {
  using Values = std::vector<T>;
  const T infinity = Limits<T>::infinity();
  const auto run = [&](UnaryEmitter emit, const Values& x) {
    return VectorFunction<T>(unary(emit), isa)(x);
  };
  EXPECT_EQ(run(emit_exp, {0, -1e4, -infinity}), (Values{1, 0, 0}));
  EXPECT_EQ(run(emit_expm1, {-50, -infinity}), (Values{-1, -1}));
  EXPECT_EQ(run(emit_cos, {0}), Values{1});
  EXPECT_EQ(run(emit_tanh, {25, -25, infinity}), (Values{1, -1, 1}));
  EXPECT_EQ(run(emit_erf, {7, -7, infinity}), (Values{1, -1, 1}));

  Arguments<T> arguments;
  Values powers;
  for (int base = -300; base <= 300; ++base) {
    int64_t power = 1;
    const int64_t limit = int64_t{1} << Limits<T>::digits;
    for (int exponent = 0; exponent < 54 && std::abs(power) <= limit; ++exponent, power *= base) {
      arguments.add(static_cast<T>(base), static_cast<T>(exponent));
      powers.push_back(static_cast<T>(power));
    }
  }
  EXPECT_EQ(VectorFunction<T>(emit_pow, isa)(arguments.x, arguments.y), powers);
}

TEST(VectorMathLandmarks, AreExact) {
  for (const Isa isa : runnable_isas()) {
    SCOPED_TRACE(isa_name(isa));
    expect_exact_landmarks<float>(isa);
    expect_exact_landmarks<double>(isa);
  }
}

}  // namespace
}  // namespace kiln::cpu::test
