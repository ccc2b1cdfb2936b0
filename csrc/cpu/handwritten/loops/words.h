// How each kind of word is multiplied. Sums of integers are held in a Vec as raw bits.
//
// The extensions' instructions are assembly, so that the compiler cannot emit them anywhere else.
#pragma once

#include "cpu/handwritten/loops/elements.h"

// NOLINTBEGIN(misc-anonymous-namespace-in-header): see table.h
namespace kiln::cpu {
namespace {

// Repeats the bits of one float or of two.
template <int64_t kFloats>
inline Vec splat_word(const float* word) {
  using Longs = simd::Vector<uint64_t, kLanes / 2>;
  const auto* bytes = reinterpret_cast<const std::byte*>(word);
  if constexpr (kFloats == 1)
    return from_bits(Bits{} + simd::load<uint32_t>(bytes));
  else
    return Vec(Longs{} + simd::load<uint64_t>(bytes));
}

struct FloatProducts {
  using Sum = Vec;
  static constexpr int64_t kFloats = 1;
  static void add(Vec& sum, Vec left, Vec right) { sum += left * right; }
  static Vec join(Vec sum, Vec other) { return sum + other; }
};

struct DoubleProducts {
  // In a Vec, the compiler would keep two copies of each.
  using Sum = Doubles;
  static constexpr int64_t kFloats = 2;
  static void add(Sum& sum, Vec left, Vec right) { sum += Doubles(left) * Doubles(right); }
  static Vec join(Vec sum, Vec other) { return Vec(Doubles(sum) + Doubles(other)); }
};

struct Int16Products {
  using Sum = Vec;
  static constexpr int64_t kFloats = 1;
  static Vec join(Vec sum, Vec other) { return from_bits(bits_of(sum) + bits_of(other)); }
  static void add(Vec& sum, Vec left, Vec right) {
#ifdef __AVX512F__
    sum = join(sum, Vec(_mm512_madd_epi16(__m512i(left), __m512i(right))));
#elif defined(__AVX2__)
    sum = join(sum, Vec(_mm256_madd_epi16(__m256i(left), __m256i(right))));
#else
    const auto low = [](Vec pair) { return Ints(bits_of(pair) << 16) >> 16; };
    const auto high = [](Vec pair) { return Ints(pair) >> 16; };
    sum = join(sum, Vec(low(left) * low(right) + high(left) * high(right)));
#endif
#ifdef __AVX2__
    // Sums of integers may be reordered, and the compiler would run out of registers doing so.
    asm("" : "+v"(sum));
#endif
  }
};

#ifdef __AVX512F__
struct BFloat16Products : FloatProducts {
  static void add(Vec& sum, Vec left, Vec right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  }
};
#endif

#ifdef __AVX2__
struct Int8Products : Int16Products {
  static void add(Vec& sum, Vec left, Vec right) {
#ifdef __AVX512F__
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(right), "v"(left));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(right), "x"(left));
#endif
  }

  // The initial value of a row's sums, which cancels the offset of 128 in each byte of the right
  // operand.
  static uint32_t start_of(const float* row, int64_t stride, int64_t k) {
    Vec sum{};
    for (int64_t at = 0; at < k; at += kLanes) {
      const auto* words = reinterpret_cast<const std::byte*>(row + at * stride);
      const int64_t count = lesser(kLanes, k - at);
      add(sum,
          stride == 1 ? read<Element::Float>(words, count)
                      : read_strided<Element::Float>(words, count, stride),
          from_bits(Bits{} + 0x80808080));
    }
    if constexpr (kLanes > 8) sum = join(sum, partners<kLanes / 2>(sum, AllLanes()));
    sum = join(sum, partners<4>(sum, AllLanes()));
    sum = join(sum, partners<2>(sum, AllLanes()));
    return -bits_of(join(sum, partners<1>(sum, AllLanes())))[0];
  }
};
#endif

}  // namespace
}  // namespace kiln::cpu
// NOLINTEND(misc-anonymous-namespace-in-header)
