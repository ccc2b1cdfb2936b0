#include "cpu/handwritten/thin_matmul.h"

#include <bit>
#include <functional>

#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

// As many rows as the hardware's prefetcher follows at once.
constexpr int64_t kStreamingStep = 16;
constexpr int64_t kMaxDottedColumns = 512;
constexpr int64_t kMaxStreamedColumns = 1536;
// Cores seldom get equal memory bandwidth, so each thread gets several tasks.
constexpr int64_t kDottedTasksOfThread = 4;
// Scaled weights go through the first-level cache, this many columns at a time.
constexpr int64_t kScaledColumns = 4;
constexpr int64_t kScaledSteps = 2048;

float add_as_int32(float total, float exact) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(total) +
                              static_cast<uint32_t>(static_cast<int32_t>(exact)));
}

// `totals` is laid out as the block is.
template <typename Number>
void add_block(const Block& block, float* totals, const auto& add) {
  for (int64_t row = 0; row < block.rows; ++row) {
    auto* to = reinterpret_cast<Number*>(totals + row * block.row_stride);
    const auto* from = reinterpret_cast<const Number*>(block.data + row * block.row_stride);
    std::transform(to, to + block.columns, from, to, add);
  }
}

}  // namespace

// Short runs are accurate. A float holds any sum of kMaxKStep products of bytes exactly.
int64_t ThinMatmul::longest_run() const {
  if (right_.has_scales()) return kScaledSteps;
  return method_ == Method::Dots && call_.handwritten.dtype != DType::Int ? kMaxKStep * loops_.lanes
                                                                          : kMaxKStep;
}

// Sweeps along a few rows of the right operand at a time.
void ThinMatmul::sum_word_streams(const Part& part, const Matrix& right) const {
  const auto& [batch, column, k, left, sums, spare] = part;
  const Multiply multiply = call_.multiply(word_);
  const int64_t lanes = loops_.lanes / floats_in(word_);
  const int64_t whole = sums.columns / lanes * lanes;
  const Block rest{sums.data + whole * floats_in(word_), sums.row_stride, sums.rows,
                   sums.columns - whole};
  for (int64_t at = 0; at < k.count; at += kStreamingStep) {
    const int64_t count = std::min(kStreamingStep, k.count - at);
    const Strips strips = strips_of(starting_at(left, 0, at));
    multiply(strips, {starting_at(right, at, 0).data, right.row_stride, loops_.panel}, count,
             {sums.data, sums.row_stride, sums.rows, whole}, at > 0, {});
    if (rest.columns == 0) continue;
    multiply(strips,
             pack_right(loops_, word_, starting_at(right, at, whole), count, rest.columns, spare),
             count, rest, at > 0, {});
  }
}

void ThinMatmul::sum_scaled_bytes(const Part& part) const {
  const auto& [batch, column, k, left, sums, spare] = part;
  for (int64_t at = 0; at < sums.columns; at += kScaledColumns) {
    const Block real{spare, round_up(k.count, kMaxLanes),
                     std::min(kScaledColumns, sums.columns - at), k.count};
    loops_.scale_bytes(right_.bytes_from(column + at), k.first, real);
    loops_.dots(left, typed(matrix_of(real)), k.count,
                {sums.data + at, sums.row_stride, sums.rows, real.rows});
  }
}

void ThinMatmul::sum_nibbles(const Part& part) const {
  const auto& [batch, column, k, left, sums, spare] = part;
  for (int64_t at = 0; at < sums.columns; at += nibble_block_columns()) {
    ScaledNibbles block = right_.nibbles_at(column + at);
    block.values += k.first * block.columns / 2;
    block.scales = starting_at(block.scales, k.first / block.group, 0);
    const Block out{sums.data + at, sums.row_stride, sums.rows, block.columns};
    if (block.has_halves && block.columns % (4 * loops_.lanes) == 0) {
      loops_.weigh_nibbles(left, block, k.count, out);
      continue;
    }
    for (int64_t step = 0; step < k.count; step += 2 * kStreamingStep) {
      const Block real{spare, block.columns, 2 * kStreamingStep, block.columns};
      loops_.scale_nibbles(block, step, 0, real);
      loops_.weigh_rows(starting_at(left, 0, step), typed(matrix_of(real)), real.rows, out,
                        step > 0);
    }
  }
}

void ThinMatmul::sum(const Part& part) const {
  if (right_.has_scales()) {
    right_.has_nibbles() ? sum_nibbles(part) : sum_scaled_bytes(part);
    return;
  }
  const TypedMatrix lines = starting_at(right_.matrix(part.batch), part.column, part.k.first);
  if (method_ == Method::Dots) {
    loops_.dots(part.left, lines, part.k.count, part.sums);
  } else if (const std::optional<Matrix> words = right_.words(part.batch, word_)) {
    sum_word_streams(part, transposed(starting_at(*words, part.column, part.k.first)));
  } else {
    for (int64_t at = 0; at < part.k.count; at += kStreamingStep) {
      loops_.weigh_rows(starting_at(part.left, 0, at), transposed(starting_at(lines, 0, at)),
                        std::min(kStreamingStep, part.k.count - at), part.sums, at > 0);
    }
  }
}

Matrix ThinMatmul::left_floats(int64_t batch, Range k, float* memory) const {
  const bool takes_any_layout = method_ == Method::Streams && right_.words(batch, word_);
  const std::optional<Matrix> ready = left_.words(batch, word_);
  if (ready && (takes_any_layout || left_.has_dense_k())) return starting_at(*ready, 0, k.first);
  const Block rows{memory, round_up(k.count, kMaxLanes), sizes_.rows, k.count};
  loops_.encode_along(starting_at(left_.matrix(batch), 0, k.first), k.count, Word::Float, rows);
  return matrix_of(rows);
}

void ThinMatmul::run_task(int64_t batch, Range columns, Epilogue& epilogue) const {
  Census::note_size(sizes_.rows * columns.count * sizes_.k);
  const int64_t width = round_up(columns.count * floats_in(word_), kMaxLanes);
  const int64_t run = std::min(longest_run(), sizes_.k);
  const int64_t floats = sizes_.rows * width;
  const ScratchArrays<4> scratch(
      {floats, floats, sizes_.rows * round_up(run, kMaxLanes), kScaledColumns * kScaledSteps});
  const auto [totals, more, widened, spare] = scratch.arrays();
  const bool is_integer = call_.handwritten.dtype == DType::Int;
  if (is_integer) std::fill_n(totals, floats, 0.0F);
  for (int64_t first = 0; first < sizes_.k; first += run) {
    const Range k{first, std::min(run, sizes_.k - first)};
    const Block sums{first > 0 || is_integer ? more : totals, width, sizes_.rows, columns.count};
    sum({batch, columns.first, k, left_floats(batch, k, widened), sums, spare});
    if (is_integer) {
      add_block<float>(sums, totals, add_as_int32);
    } else if (first > 0 && word_ == Word::Double) {
      add_block<double>(sums, totals, std::plus<>());
    } else if (first > 0) {
      add_block<float>(sums, totals, std::plus<>());
    }
  }
  epilogue.finish({totals, width, sizes_.rows, columns.count},
                  sizes_.corner(batch, 0, columns.first), sizes_.is_transposed, more);
}

bool ThinMatmul::run() const {
  Epilogue epilogue(call_);
  const bool in_parallel = call_.is_worth_threads(sizes_.batches * sizes_.columns * sizes_.k *
                                                  kReadCost * floats_in(word_));
  const int64_t parts = in_parallel ? divide_up(thread_count(), sizes_.batches) : 1;
  const int64_t fewest = in_parallel && method_ == Method::Dots ? kDottedTasksOfThread * parts : 1;
  const int64_t max_columns = method_ == Method::Dots ? kMaxDottedColumns : kMaxStreamedColumns;
  Parts columns{sizes_.columns, right_.has_nibbles() ? nibble_block_columns() : kMaxLanes, 1};
  columns.count = std::min(
      round_up(std::max(divide_up(sizes_.columns, max_columns), fewest), parts), columns.units());
  for_tasks(sizes_.batches * columns.count, in_parallel, [&](int64_t task) {
    run_task(task / columns.count, columns[task % columns.count], epilogue);
  });
  return epilogue.passed_checks();
}

}  // namespace kiln::cpu
