#include "cpu/handwritten/matmul_operand.h"

#include <ATen/Version.h>

#include <array>

#include "support/made_once.h"

namespace kiln::cpu {
namespace {

// Weights are scaled or widened in pieces that stay in the first-level cache.
constexpr int64_t kPieceSteps = 256;
constexpr int64_t kNibbleSteps = 64;
constexpr int64_t kMaxNibbleColumns = 64;

}  // namespace

int64_t nibble_block_columns() {
  return made_once([] {
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") return 64;
    return capability == "AVX2" ? 32 : 0;
  });
}

MatmulOperand::MatmulOperand(const HandwrittenCall& call, Handwritten::Kind kind, size_t array,
                             const TypedMatrix& matrix)
    : call_(&call),
      kind_(kind),
      matrix_(matrix),
      batch_stride_(call.handwritten.arrays[array].strides[0]),
      k_(call.handwritten.arrays[0].sizes[2]) {}

MatmulOperand MatmulOperand::left_of(const HandwrittenCall& call) {
  return {call, Handwritten::Kind::Matrices, 0, call.matrix(0, 1, 2)};
}

MatmulOperand MatmulOperand::right_of(const HandwrittenCall& call) {
  const Handwritten::Kind kind = call.handwritten.kind;
  return {call, kind, 1,
          kind == Handwritten::Kind::Matrices ? call.matrix(1, 2, 1) : call.matrix(1, 0, 1)};
}

std::optional<Matrix> MatmulOperand::words(int64_t batch, Word word) const {
  const TypedMatrix lines = matrix(batch);
  const auto* data = reinterpret_cast<const float*>(lines.data);
  if (has_scales()) return std::nullopt;
  if (word == Word::Double) return Matrix{data, 2 * lines.row_stride, 2 * lines.column_stride};
  if (word == Word::Float && element() == Element::Float)
    return Matrix{data, lines.row_stride, lines.column_stride};
  const int64_t steps = steps_in(word);
  const bool is_same = (word == Word::BFloat16Pair && element() == Element::BFloat16) ||
                       (word == Word::Int8Quad && element() == Element::Int8);
  if (!is_same || !has_dense_k() || k_ % steps != 0 || lines.row_stride % steps != 0 ||
      reinterpret_cast<uintptr_t>(data) % sizeof(float) != 0)
    return std::nullopt;
  return Matrix{data, lines.row_stride / steps, 1};
}

ScaledBytes MatmulOperand::bytes_from(int64_t line) const {
  return {starting_at(matrix_, line, 0), starting_at(call_->matrix(2, 0, 1), line, 0),
          starting_at(call_->matrix(3, 0, 1), line, 0), k_ / call_->handwritten.arrays[2].sizes[1]};
}

ScaledNibbles MatmulOperand::nibbles_at(int64_t line) const {
  const int64_t block = nibble_block_columns();
  const int64_t first = line / block * block;
  const int64_t lines = call_->handwritten.columns;
  const TypedMatrix scales{call_->data<const std::byte>(2), 2 * lines, 1, call_->element(2)};
  return {matrix_.data + first * k_ / 2, std::min(block, lines - first), first + block <= lines,
          starting_at(scales, 0, 2 * first), k_ / call_->handwritten.arrays[2].sizes[0]};
}

Range MatmulOperand::steps_of(Range k, Word word) const {
  const int64_t first = k.first * steps_in(word);
  return {first, std::min(k.count * steps_in(word), k_ - first)};
}

Strips MatmulOperand::strips(int64_t batch, Word word, Range lines, Range k, float* memory) const {
  const VectorLoops& loops = call_->loops;
  if (const std::optional<Matrix> ready = words(batch, word))
    return left_block(loops, word, *ready, lines, k, memory);
  const Range steps = steps_of(k, word);
  const TypedMatrix from = starting_at(matrix(batch), lines.first, steps.first);
  if (has_dense_k() || !has_dense_lines()) {
    const Block block{memory, skewed_row_floats(k.count), lines.count, k.count};
    loops.encode_along(from, steps.count, word, block);
    return strips_of(matrix_of(block));
  }
  const Block transposed_block{memory + packed_left_floats(lines.count, k.count), lines.count,
                               k.count, lines.count};
  loops.encode_across(transposed(from), steps.count, word, transposed_block);
  return pack_left(loops, word, transposed(matrix_of(transposed_block)), lines.count, k.count,
                   memory);
}

void MatmulOperand::fill_by_lines(int64_t batch, Word word, int64_t line, Range steps,
                                  const Block& panel) const {
  const VectorLoops& loops = call_->loops;
  alignas(64) std::array<float, kMaxLanes * kPieceSteps> scaled;   // NOLINT(*-member-init)
  alignas(64) std::array<float, kMaxLanes * kPieceSteps> encoded;  // NOLINT(*-member-init)
  for (int64_t column = 0; column < panel.columns; column += kMaxLanes) {
    const int64_t lines = std::min(kMaxLanes, panel.columns - column);
    for (int64_t step = 0; step < steps.count; step += kPieceSteps) {
      const int64_t count = std::min(kPieceSteps, steps.count - step);
      const Block words{encoded.data(), kPieceSteps, lines, divide_up(count, steps_in(word))};
      if (!has_scales()) {
        loops.encode_along(starting_at(matrix(batch), line + column, steps.first + step), count,
                           word, words);
      } else if (word == Word::Float) {
        loops.scale_bytes(bytes_from(line + column), steps.first + step, words);
      } else {
        const Block real{scaled.data(), kPieceSteps, lines, count};
        loops.scale_bytes(bytes_from(line + column), steps.first + step, real);
        loops.encode_along(typed(matrix_of(real), Element::RoundedFloat), count, word, words);
      }
      loops.copy(transposed(matrix_of(words)),
                 {panel.data + step / steps_in(word) * panel.row_stride + column, panel.row_stride,
                  words.columns, lines});
    }
  }
}

void MatmulOperand::fill_from_nibbles(Word word, int64_t line, Range steps,
                                      const Block& panel) const {
  const VectorLoops& loops = call_->loops;
  alignas(64) std::array<float, kNibbleSteps * kMaxNibbleColumns> scaled;  // NOLINT(*-member-init)
  for (int64_t column = 0; column < panel.columns;) {
    const ScaledNibbles block = nibbles_at(line + column);
    const int64_t skipped = (line + column) % nibble_block_columns();
    const int64_t lines = std::min(block.columns - skipped, panel.columns - column);
    for (int64_t step = 0; step < steps.count; step += kNibbleSteps) {
      const int64_t count = std::min(kNibbleSteps, steps.count - step);
      const Block words{panel.data + step / steps_in(word) * panel.row_stride + column,
                        panel.row_stride, divide_up(count, steps_in(word)), lines};
      if (word == Word::Float) {
        loops.scale_nibbles(block, steps.first + step, skipped, words);
        continue;
      }
      const Block real{scaled.data(), kMaxNibbleColumns, count, lines};
      loops.scale_nibbles(block, steps.first + step, skipped, real);
      loops.encode_across(typed(matrix_of(real), Element::RoundedFloat), count, word, words);
    }
    column += lines;
  }
}

Panels MatmulOperand::panels(int64_t batch, Word word, Range lines, Range k, float* memory) const {
  const VectorLoops& loops = call_->loops;
  const Range steps = steps_of(k, word);
  const auto fill = [&](const Block& panel, int64_t line) {
    if (has_nibbles()) {
      fill_from_nibbles(word, line, steps, panel);
    } else if (has_scales() || has_dense_k()) {
      fill_by_lines(batch, word, line, steps, panel);
    } else {
      loops.encode_across(transposed(starting_at(matrix(batch), line, steps.first)), steps.count,
                          word, panel);
    }
  };
  const std::optional<Matrix> ready = words(batch, word);
  const Panels packed =
      ready ? pack_right(loops, word, transposed(starting_at(*ready, lines.first, k.first)),
                         k.count, lines.count, memory)
            : fill_panels(loops, k.count, lines, memory, fill);
  if (word == Word::Int8Quad)
    loops.offset_bytes(memory, k.count * round_up(lines.count, loops.panel));
  return packed;
}

}  // namespace kiln::cpu
