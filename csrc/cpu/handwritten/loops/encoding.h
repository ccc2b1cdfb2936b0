// Converts between elements of any type and the words that matmuls multiply.
#pragma once

#include "cpu/handwritten/loops/copies.h"
#include "cpu/handwritten/loops/elements.h"

namespace kiln::cpu {

// In the low bits of each lane. The value is one that the word holds exactly.
template <Word kWord>
static inline Bits field_of(Vec value) {
  if constexpr (kWord == Word::Float) return bits_of(value);
  if constexpr (kWord == Word::BFloat16Pair) return bits_of(value) >> 16;
  return Bits(__builtin_convertvector(value, Ints)) & (kWord == Word::Int8Quad ? 0xFF : 0xFFFF);
}

template <Element kElement>
[[gnu::always_inline]] static inline Vec read_columns(const std::byte* row, int64_t stride,
                                                      int64_t column, int64_t count) {
  const std::byte* first = row + column * stride * bytes_of(kElement);
  return stride == 1 ? read<kElement>(first, count) : read_strided<kElement>(first, count, stride);
}

// Calls `body.operator()<element, word>()`, if the word can hold the element.
static inline void with_encoding(Element element, Word word, const auto& body) {
  with_element(element, [&]<Element kElement>() {
    if (word == Word::Float) body.template operator()<kElement, Word::Float>();
    if constexpr (kElement != Element::Float && kElement != Element::Half) {
      if (word == Word::BFloat16Pair) body.template operator()<kElement, Word::BFloat16Pair>();
    }
    if constexpr (bytes_of(kElement) == 1) {
      if (word == Word::Int16Pair) body.template operator()<kElement, Word::Int16Pair>();
    }
    if constexpr (kElement == Element::Int8) {
      if (word == Word::Int8Quad) body.template operator()<kElement, Word::Int8Quad>();
    }
  });
}

template <Element kElement, Word kWord>
[[gnu::noinline]] static void encode_rows_along(const TypedMatrix from, int64_t columns,
                                                const Block to) {
  constexpr int64_t kSteps = steps_in(kWord);
  const int64_t row_bytes = from.row_stride * bytes_of(kElement);
  for (int64_t row = 0; row < to.rows; ++row) {
    const std::byte* line = from.data + row * row_bytes;
    const auto encode = [&](int64_t at, int64_t count) {
      __builtin_prefetch(line + kRowsAhead * row_bytes + at * bytes_of(kElement), 0, 2);
      const Bits fields =
          field_of<kWord>(read_columns<kElement>(line, from.column_stride, at, count));
      float* words = to.data + row * to.row_stride + at / kSteps;
      const int64_t bytes = (count + kSteps - 1) / kSteps * 4;
      if constexpr (kSteps == 1) store_first(words, fields, bytes);
      if constexpr (kSteps == 2) store_first(words, __builtin_convertvector(fields, Shorts), bytes);
      if constexpr (kSteps == 4) store_first(words, __builtin_convertvector(fields, Bytes), bytes);
    };
    int64_t at = 0;
    for (; at + kLanes <= columns; at += kLanes) encode(at, kLanes);
    if (at < columns) encode(at, columns - at);
  }
}

static void encode_along(const TypedMatrix& from, int64_t columns, Word word, const Block& to) {
  with_encoding(from.element, word, [&]<Element kElement, Word kWord>() {
    encode_rows_along<kElement, kWord>(from, columns, to);
  });
}

template <Element kElement, Word kWord>
[[gnu::noinline]] static void encode_rows_across(const TypedMatrix from, int64_t rows,
                                                 const Block to) {
  constexpr int64_t kSteps = steps_in(kWord);
  const int64_t row_bytes = from.row_stride * bytes_of(kElement);
  for (int64_t row = 0; row < to.rows; ++row) {
    const int64_t steps = lesser(kSteps, rows - row * kSteps);
    const auto encode = [&](int64_t at, int64_t count) {
      Bits words{};
#pragma GCC unroll 4
      for (int64_t step = 0; step < kSteps; ++step) {
        if (step >= steps) break;
        const std::byte* line = from.data + (row * kSteps + step) * row_bytes;
        __builtin_prefetch(line + 2 * kRowsAhead * row_bytes + at * bytes_of(kElement), 0, 2);
        words |= field_of<kWord>(read_columns<kElement>(line, from.column_stride, at, count))
                 << static_cast<uint32_t>(step * 32 / kSteps);
      }
      store_first(to.data + row * to.row_stride + at, words, count * 4);
    };
    int64_t at = 0;
    for (; at + kLanes <= to.columns; at += kLanes) encode(at, kLanes);
    if (at < to.columns) encode(at, to.columns - at);
  }
}

static void encode_across(const TypedMatrix& from, int64_t rows, Word word, const Block& to) {
  with_encoding(from.element, word, [&]<Element kElement, Word kWord>() {
    encode_rows_across<kElement, kWord>(from, rows, to);
  });
}

static void offset_bytes(float* words, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes)
    store(words + at, from_bits(bits_of(load(words + at)) ^ 0x80808080));
}

static void narrow(const float* from, int64_t count, Element element, std::byte* to) {
  for (int64_t at = 0; at < count; at += kLanes) {
    const int64_t lanes = lesser(kLanes, count - at);
    const Vec value = load(from + at, lanes);
    const Shorts narrowed =
        element == Element::Half
            ? to_halves(value)
            : __builtin_convertvector(bits_of(rounded_to_bfloat16(value)) >> 16, Shorts);
    store_first(to + 2 * at, narrowed, 2 * lanes);
  }
}

}  // namespace kiln::cpu
