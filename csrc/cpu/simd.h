// Vectors of any width in the compiler's vector notation, with loads, stores and conversions.
//
// Units that are compiled for different instruction sets include this header. Its functions have
// internal linkage, or the linker could give a unit a copy that its CPU cannot run.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstdint>

namespace kiln::simd {

template <typename Element, int kCount>
struct VectorType {
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute on an alias
  typedef Element Type __attribute__((vector_size(kCount * sizeof(Element))));
};
template <typename Element, int kCount>
using Vector = VectorType<Element, kCount>::Type;

template <int kCount>
using Floats = Vector<float, kCount>;
template <int kCount>
using Ints = Vector<int32_t, kCount>;
template <int kCount>
using Bits = Vector<uint32_t, kCount>;
template <int kCount>
using Shorts = Vector<uint16_t, kCount>;

// The address need not be aligned.
template <typename Value>
static inline Value load(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename Value>
static inline void store(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Converts float16 to float32 exactly, for CPUs without an instruction for it.
template <int kCount>
static inline Floats<kCount> from_float16(Shorts<kCount> halves) {
  using Result = Floats<kCount>;
  const auto bits = __builtin_convertvector(halves, Bits<kCount>);
  const Bits<kCount> size = bits & 0x7FFF;
  const Bits<kCount> normal = (size << 13) + ((127 - 15) << 23);
  const Result subnormal =
      __builtin_convertvector(reinterpret_cast<Ints<kCount>>(size), Result) * 0x1p-24F;
  const Bits<kCount> finite = size < 0x400 ? reinterpret_cast<Bits<kCount>>(subnormal) : normal;
  const Bits<kCount> wide = size >= 0x7C00 ? normal | 0x7F800000 : finite;
  return reinterpret_cast<Result>(wide | ((bits & 0x8000) << 16));
}

#ifdef __x86_64__
// Conversions that AVX2 does in one instruction, and that GCC would otherwise split. Operands are
// references, because the caller may be compiled for a CPU without 32-byte registers.
namespace avx2 {

[[gnu::target("avx2")]] static inline void widen(const Shorts<8>& from, Bits<8>& to) {
  to = Bits<8>(_mm256_cvtepu16_epi32(__m128i(from)));
}
[[gnu::target("avx2")]] static inline void widen(const Vector<uint8_t, 8>& from, Ints<8>& to) {
  to = Ints<8>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(&from))));
}
[[gnu::target("avx2")]] static inline void widen(const Vector<int8_t, 8>& from, Ints<8>& to) {
  to = Ints<8>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(&from))));
}
[[gnu::target("avx2,f16c")]] static inline void widen(const Shorts<8>& float16, Floats<8>& to) {
  to = _mm256_cvtph_ps(__m128i(float16));
}

}  // namespace avx2
#endif

}  // namespace kiln::simd
