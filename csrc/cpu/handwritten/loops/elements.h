// Reads numbers of any type as vectors of floats.
#pragma once

#include "cpu/handwritten/loops/vector.h"

namespace kiln::cpu {

using Shorts = simd::Shorts<kLanes>;
using Bytes = simd::Vector<uint8_t, kLanes>;
using SignedBytes = simd::Vector<int8_t, kLanes>;

constexpr int64_t kLineBytes = 64;

// The other bytes are zeros.
template <typename Vector>
static inline Vector load_first(const std::byte* from, int64_t bytes) {
  Vector value{};
#ifdef __AVX512F__
  const __m512i wide = _mm512_maskz_loadu_epi8(_bzhi_u64(~uint64_t{0}, bytes), from);
  __builtin_memcpy(&value, &wide, sizeof(value));
#else
  __builtin_memcpy(&value, from, bytes);
#endif
  return value;
}

template <typename Vector>
static inline void store_first(void* to, Vector value, int64_t bytes) {
  if (bytes == sizeof(value)) {
    __builtin_memcpy(to, &value, sizeof(value));
    return;
  }
#ifdef __AVX512F__
  __m512i wide{};
  __builtin_memcpy(&wide, &value, sizeof(value));
  _mm512_mask_storeu_epi8(to, _bzhi_u64(~uint64_t{0}, bytes), wide);
#else
  __builtin_memcpy(to, &value, lesser(bytes, sizeof(value)));
#endif
}

// GCC would widen these in pieces.
#ifdef __AVX512F__
static inline Bits widen(Shorts x) { return Bits(_mm512_maskz_cvtepu16_epi32(-1, __m256i(x))); }
static inline Ints widen(Bytes x) { return Ints(_mm512_maskz_cvtepu8_epi32(-1, __m128i(x))); }
static inline Ints widen(SignedBytes x) { return Ints(_mm512_maskz_cvtepi8_epi32(-1, __m128i(x))); }
static inline Vec from_halves(Shorts x) { return _mm512_maskz_cvtph_ps(-1, __m256i(x)); }
static inline Shorts to_halves(Vec x) { return Shorts(_mm512_maskz_cvtps_ph(-1, x, 0)); }
#elif defined(__AVX2__)
template <typename Wide>
static inline Wide widened(auto x) {
  Wide wide;
  simd::avx2::widen(x, wide);
  return wide;
}
static inline Bits widen(Shorts x) { return widened<Bits>(x); }
static inline Ints widen(Bytes x) { return widened<Ints>(x); }
static inline Ints widen(SignedBytes x) { return widened<Ints>(x); }
static inline Vec from_halves(Shorts x) { return widened<Vec>(x); }
static inline Shorts to_halves(Vec x) { return Shorts(_mm256_cvtps_ph(x, 0)); }
#else
#ifdef __aarch64__
using Halves = simd::Vector<__fp16, kLanes>;  // GCC 12 has no _Float16 there
#else
using Halves = simd::Vector<_Float16, kLanes>;
#endif
static inline Bits widen(Shorts x) { return __builtin_convertvector(x, Bits); }
static inline Ints widen(Bytes x) { return __builtin_convertvector(x, Ints); }
static inline Ints widen(SignedBytes x) { return __builtin_convertvector(x, Ints); }
static inline Shorts to_halves(Vec x) { return Shorts(__builtin_convertvector(x, Halves)); }
static inline Vec from_halves(Shorts x) { return simd::from_float16<kLanes>(x); }
#endif

// Rounds to nearest even.
static inline Vec rounded_to_bfloat16(Vec value) {
  const Bits bits = bits_of(value);
  const Bits rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
  // NOLINTNEXTLINE(misc-redundant-expression): true of NaN
  return from_bits(value != value ? Bits{} + 0x7FC00000 : rounded);
}

// `fetch.operator()<Vector>()` gives the stored bits.
template <Element kElement>
[[gnu::always_inline]] static inline Vec decode(const auto& fetch) {
  if constexpr (kElement == Element::Float) {
    return fetch.template operator()<Vec>();
  } else if constexpr (kElement == Element::RoundedFloat) {
    return rounded_to_bfloat16(fetch.template operator()<Vec>());
  } else if constexpr (kElement == Element::BFloat16) {
    return from_bits(widen(fetch.template operator()<Shorts>()) << 16);
  } else if constexpr (kElement == Element::Half) {
    return from_halves(fetch.template operator()<Shorts>());
  } else if constexpr (kElement == Element::Int8) {
    return __builtin_convertvector(widen(fetch.template operator()<SignedBytes>()), Vec);
  } else {
    return __builtin_convertvector(widen(fetch.template operator()<Bytes>()), Vec);
  }
}

template <Element kElement>
[[gnu::always_inline]] static inline Vec read(const std::byte* from) {
  return decode<kElement>([&]<typename Vector>() { return simd::load<Vector>(from); });
}

// The first `count` lanes, of at most kLanes. The others are zeros.
template <Element kElement>
[[gnu::always_inline]] static inline Vec read(const std::byte* from, int64_t count) {
  if (count == kLanes) return read<kElement>(from);
  return decode<kElement>(
      [&]<typename Vector>() { return load_first<Vector>(from, count * bytes_of(kElement)); });
}

// The same, for elements that are `stride` apart.
template <Element kElement>
[[gnu::noinline]] static Vec read_strided(const std::byte* from, int64_t count, int64_t stride) {
  return decode<kElement>([&]<typename Vector>() {
    Vector value{};
    for (int64_t lane = 0; lane < count; ++lane) {
      auto element = value[lane];
      __builtin_memcpy(&element, from + lane * stride * bytes_of(kElement), sizeof(element));
      value[lane] = element;
    }
    return value;
  });
}

// Calls `body.operator()<element>()`, for one that is read as a float.
[[gnu::always_inline]] static inline void with_element(Element element, const auto& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) __attribute__((always_inline)) {
    ((element == Element{kIndex} ? body.template operator()<Element{kIndex}>() : void()), ...);
  }(std::make_integer_sequence<int, static_cast<int>(Element::RoundedFloat) + 1>());
}

}  // namespace kiln::cpu
