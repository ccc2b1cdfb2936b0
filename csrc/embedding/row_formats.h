// The formats of a table's rows. Each operation is exact or rounded as IEEE 754 specifies, so its
// result does not depend on the instruction set.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/simd.h"

namespace kiln::embedding {

using simd::Bits;
using simd::Floats;
using simd::load;
using simd::Shorts;
using simd::store;

constexpr int kLanes = 8;

// Calls body.operator()<lanes>(column) so as to cover the columns.
template <typename Body>
void for_columns(int64_t dim, const Body& body) {
  int64_t column = 0;
#pragma GCC unroll 4
  for (; column + kLanes <= dim; column += kLanes) body.template operator()<kLanes>(column);
  if (column + 4 <= dim) {
    body.template operator()<4>(column);
    column += 4;
  }
  for (; column < dim; ++column) body.template operator()<1>(column);
}

template <int N>
Floats<N> square_root(Floats<N> values) {
  Floats<N> roots;
  for (int lane = 0; lane < N; ++lane) roots[lane] = std::sqrt(values[lane]);
  return roots;
}

// Sixteen random bits for each column of a row.
template <int N>
Bits<N> noise(uint64_t key, int64_t column) {
  Bits<N> bits;
  for (int lane = 0; lane < N; ++lane) bits[lane] = lane;
  bits = (bits + static_cast<uint32_t>(column + key)) * 0x9e3779b1U;
  bits = (bits ^ (bits >> 16) ^ static_cast<uint32_t>(key >> 32)) * 0x85ebca6bU;
  return ((bits ^ (bits >> 13)) * 0xc2b2ae35U) >> 16;
}

// In place of a key: round to the nearest number, and ties to even.
constexpr uint64_t kNoNoise = 0;

// What to add to `bits` before its lowest kLost bits are cut off.
template <int N, int kLost>
Bits<N> increment(Bits<N> bits, uint64_t key, int64_t column) {
  if (key == kNoNoise) return ((1U << (kLost - 1)) - 1) + ((bits >> kLost) & 1);
  return noise<N>(key, column) >> (16 - kLost);
}

// A format reads some columns of a row, and writes them. The 16-bit ones round stochastically: they
// add noise below their last place and then truncate.
struct Float32 {
  static constexpr int64_t kBytes = 4;

  static int64_t bytes(int64_t dim) { return dim * kBytes; }

  template <int N>
  static Floats<N> read(const std::byte* row, int64_t column) {
    return load<Floats<N>>(row + column * kBytes);
  }

  template <int N>
  static void write(std::byte* row, int64_t column, Floats<N> values, uint64_t /*key*/) {
    store(row + column * kBytes, values);
  }
};

struct BFloat16 {
  static constexpr int64_t kBytes = 2;

  static int64_t bytes(int64_t dim) { return dim * kBytes; }

  template <int N>
  static Floats<N> read(const std::byte* row, int64_t column) {
    const auto bits = __builtin_convertvector(load<Shorts<N>>(row + column * kBytes), Bits<N>);
    return reinterpret_cast<Floats<N>>(bits << 16);
  }

  template <int N>
  static void write(std::byte* row, int64_t column, Floats<N> values, uint64_t key) {
    const auto bits = reinterpret_cast<Bits<N>>(values);
    const Bits<N> rounded = (bits + increment<N, 16>(bits, key, column)) >> 16;
    const Bits<N> narrow = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded;
    store(row + column * kBytes, __builtin_convertvector(narrow, Shorts<N>));
  }
};

// A subnormal number has the spacing, and so the fraction's bits, of its sum with the least normal
// number.
struct Float16 {
  static constexpr int64_t kBytes = 2;
  static constexpr float kLeastNormal = 0x1p-14F;
  static constexpr uint32_t kExtraBias = 127 - 15;

  static int64_t bytes(int64_t dim) { return dim * kBytes; }

  template <int N>
  static Floats<N> read(const std::byte* row, int64_t column) {
    return simd::from_float16<N>(load<Shorts<N>>(row + column * kBytes));
  }

  template <int N>
  static void write(std::byte* row, int64_t column, Floats<N> values, uint64_t key) {
    const auto bits = reinterpret_cast<Bits<N>>(values);
    const Bits<N> size = bits & 0x7fffffff;
    const auto magnitude = reinterpret_cast<Floats<N>>(size);
    const Bits<N> lifted = reinterpret_cast<Bits<N>>(magnitude + kLeastNormal) - (1 << 23);
    const Bits<N> exact = magnitude < kLeastNormal ? lifted : size;
    const Bits<N> rounded =
        ((exact + increment<N, 13>(exact, key, column)) >> 13) - (kExtraBias << 10);
    const Bits<N> capped = (rounded < 0x7c00 ? rounded : 0x7c00) | ((bits >> 16) & 0x8000);
    const Bits<N> narrow = size > 0x7f800000 ? 0x7e00 : capped;
    store(row + column * kBytes, __builtin_convertvector(narrow, Shorts<N>));
  }
};

// A row is a scale, a bias, and then unsigned codes, of which the first has the lowest bits. It can
// only be read.
template <int kBits>
struct Quantized {
  static constexpr int64_t kCodesAt = 8;

  static int64_t bytes(int64_t dim) { return kCodesAt + (dim * kBits + 7) / 8; }

  template <int N>
  static Floats<N> widen(const std::byte* row, Bits<N> codes) {
    const auto values = __builtin_convertvector(reinterpret_cast<simd::Ints<N>>(codes), Floats<N>);
    return values * load<float>(row) + load<float>(row + 4);
  }

  template <int N>
  static Floats<N> read(const std::byte* row, int64_t column) {
    const std::byte* first = row + kCodesAt + column * kBits / 8;
    Bits<N> codes;
    if constexpr (kBits == 8) {
      codes = __builtin_convertvector(load<simd::Vector<uint8_t, N>>(first), Bits<N>);
    } else {
      uint32_t word = 0;
      std::memcpy(&word, first, (N + 1) / 2);
      Bits<N> shifts;
      for (int lane = 0; lane < N; ++lane) shifts[lane] = 4 * lane;
      // Only a single column can start within a byte.
      if constexpr (N == 1) word >>= column % 2 * 4;
      codes = ((Bits<N>{} + word) >> shifts) & 15;
    }
    return widen<N>(row, codes);
  }
};

#ifdef __x86_64__
struct HardwareInt8 : Quantized<8> {
  template <int N>
  static Floats<N> read(const std::byte* row, int64_t column) {
    if constexpr (N == kLanes) {
      simd::Ints<N> codes;
      simd::avx2::widen(load<simd::Vector<uint8_t, N>>(row + kCodesAt + column), codes);
      return widen<N>(row, reinterpret_cast<Bits<N>>(codes));
    } else {
      return Quantized::read<N>(row, column);
    }
  }
};

// Float16, read with the instruction that machines with AVX2 have for it.
struct HardwareFloat16 : Float16 {
  template <int N>
  static Floats<N> read(const std::byte* row, int64_t column) {
    if constexpr (N == kLanes) {
      Floats<N> values;
      simd::avx2::widen(load<Shorts<N>>(row + column * kBytes), values);
      return values;
    } else {
      return Float16::read<N>(row, column);
    }
  }
};
#endif

}  // namespace kiln::embedding
