#include "codegen/half_floats.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "vector_function.h"

namespace kiln::cpu::test {
namespace {

constexpr int kSign = 0x8000;

struct Format {
  std::string name;
  int mantissa_bits;
  int bias;
  UnaryEmitter widen;
  UnaryEmitter narrow;

  friend std::ostream& operator<<(std::ostream& out, const Format& format) {
    return out << format.name;
  }

  int infinity() const { return (2 * bias + 1) << mantissa_bits; }

  // Reads infinity as the power of two that it stands in for.
  double magnitude(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits & ((1 << mantissa_bits) - 1);
    const int leading_one = exponent == 0 ? 0 : 1 << mantissa_bits;
    return std::ldexp(leading_one + mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  }

  float value(int bits) const {
    const int rest = bits & ~kSign;
    if (rest > infinity()) {
      return std::numeric_limits<float>::quiet_NaN();
    }
    const float size = rest == infinity() ? std::numeric_limits<float>::infinity()
                                          : static_cast<float>(magnitude(rest));
    return bits == rest ? size : -size;
  }
};

// Calls `check(isa, lanes)` for each instruction set that the host runs, at each width.
void for_each_target(const std::function<void(Isa, int)>& check) {
  for (const Isa isa : runnable_isas()) {
    for (int lanes = 1; lanes <= 32; lanes *= 2) {
      SCOPED_TRACE(testing::Message() << isa_name(isa) << ", " << lanes << " lanes");
      check(isa, lanes);
    }
  }
}

class HalfFloats : public testing::TestWithParam<Format> {};

TEST_P(HalfFloats, WidensEveryValue) {
  const Format& format = GetParam();
  std::vector<uint16_t> all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  for_each_target([&](Isa isa, int lanes) {
    const auto actual = VectorFunction<uint16_t, float>(unary(format.widen), isa, lanes)(all);
    for (const uint16_t bits : all) {
      const float expected = format.value(bits);
      ASSERT_TRUE(std::isnan(expected)
                      ? std::isnan(actual[bits])
                      : std::bit_cast<uint32_t>(actual[bits]) == std::bit_cast<uint32_t>(expected))
          << bits << " gives " << actual[bits] << " for " << expected;
    }
  });
}

TEST_P(HalfFloats, RoundsToNearestEvenAroundEveryValue) {
  const Format& format = GetParam();
  const float infinity = std::numeric_limits<float>::infinity();
  std::vector<float> inputs;
  std::vector<int> expected;
  const auto add = [&](float input, int bits) {
    inputs.insert(inputs.end(), {input, -input});
    expected.insert(expected.end(), {bits, bits | kSign});
  };
  for (int bits = 0; bits < format.infinity(); ++bits) {
    const auto tie = static_cast<float>((format.magnitude(bits) + format.magnitude(bits + 1)) / 2);
    add(format.value(bits), bits);
    add(std::nextafter(format.value(bits), infinity), bits);
    add(std::nextafter(tie, 0.0F), bits);
    add(tie, bits + bits % 2);
    add(std::nextafter(tie, infinity), bits + 1);
  }
  add(std::numeric_limits<float>::max(), format.infinity());
  add(infinity, format.infinity());

  for_each_target([&](Isa isa, int lanes) {
    const auto actual = VectorFunction<float, uint16_t>(unary(format.narrow), isa, lanes)(inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      ASSERT_EQ(actual[i], expected[i]) << std::hexfloat << inputs[i];
    }
  });
}

TEST_P(HalfFloats, KeepsNanWhateverItsPayload) {
  const Format& format = GetParam();
  std::vector<float> nans;
  for (const uint32_t bits : {0x7f800001U, 0x7fc00000U, 0x7fffffffU, 0xff800001U, 0xffffffffU}) {
    nans.push_back(std::bit_cast<float>(bits));
  }
  for_each_target([&](Isa isa, int lanes) {
    for (const int bits : VectorFunction<float, uint16_t>(unary(format.narrow), isa, lanes)(nans)) {
      EXPECT_GT(bits & ~kSign, format.infinity());
    }
  });
}

#ifdef __x86_64__
// The runtime's conversion functions may be missing from the process, and would be slow.
TEST_P(HalfFloats, CallsNoRuntimeFunctionOnAnyIsa) {
  for (const Isa isa : {Isa::Baseline, Isa::Avx2, Isa::Avx512}) {
    for (int lanes = 1; lanes <= 32; lanes *= 2) {
      const std::string objects = compile_loop<uint16_t>(unary(GetParam().widen), isa, lanes) +
                                  compile_loop<float>(unary(GetParam().narrow), isa, lanes);
      for (const char* prefix : {"__extend", "__trunc", "__gnu_"}) {
        EXPECT_EQ(objects.find(prefix), std::string::npos) << isa_name(isa) << ", " << lanes;
      }
    }
  }
}
#endif

INSTANTIATE_TEST_SUITE_P(
    , HalfFloats,
    testing::Values(Format{"half", 10, 15, emit_half_to_float, emit_float_to_half},
                    Format{"bfloat", 7, 127, emit_bfloat_to_float, emit_float_to_bfloat}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace kiln::cpu::test
