// Products of matrices. Sizes and strides alone choose the method, so every run gives the same
// bits.
#include <algorithm>
#include <functional>
#include <utility>

#include "cpu/routines/blocked_product.h"
#include "cpu/routines/epilogue.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

// With so few rows, the other factor is read once and never packed.
constexpr int64_t kMaxDottedRows = 4;
constexpr int64_t kMaxStreamingRows = 2 * kStripRows;
constexpr int64_t kMaxTransposedRows = 64;
constexpr int64_t kMaxNarrowColumns = 32;
// As many rows as the hardware's prefetcher follows at once.
constexpr int64_t kStreamingStep = 16;
constexpr int64_t kMaxDottedColumns = 512;
constexpr int64_t kMaxStreamedColumns = 1536;

struct Batch {
  Matrix first;
  int64_t stride;

  Matrix operator[](int64_t index) const {
    return {first.data + index * stride, first.row_stride, first.column_stride};
  }
};

class Matrices final : public Factors {
 public:
  explicit Matrices(const RoutineCall& call)
      : Factors(sizes_of(call.routine)), call_(call), left_(batch_of(0)), right_(batch_of(1)) {}

  bool run() {
    const bool has_dense_depth = left_.first.column_stride == 1 && right_.first.row_stride == 1;
    if (has_dense_depth && std::min(sizes.rows, sizes.columns) <= kMaxDottedRows &&
        sizes.depth >= kMaxLanes) {
      if (sizes.columns < sizes.rows) transpose();
      return run_unpacked(kMaxDottedColumns, &Matrices::sum_dots);
    }
    // A narrow layer's weight gradient fills few lanes, and the other way round it fills all.
    if (left_.first.row_stride == 1 && right_.first.column_stride == 1 &&
        sizes.columns <= kMaxNarrowColumns && sizes.rows >= 2 * sizes.columns) {
      transpose();
    }
    const bool has_dense_columns = right_.first.column_stride == 1;
    if (has_dense_columns && sizes.rows <= kMaxStreamingRows)
      return run_unpacked(kMaxStreamedColumns, &Matrices::sum_streams);
    if (!has_dense_columns && sizes.rows <= kMaxTransposedRows && sizes.rows < sizes.columns)
      transpose();
    sizes.packs_left = needs_packing(left_.first);
    return multiply_in_blocks(call_, *this);
  }

  Strips left(int64_t batch, Range rows, Range depth, float* memory) const override {
    return left_block(call_.loops, left_[batch], rows, depth, memory);
  }

  Panels right(int64_t batch, Range depth, Range columns, float* memory) const override {
    return call_.loops.pack_panels(starting_at(right_[batch], depth.first, columns.first),
                                   depth.count, columns.count, memory);
  }

 private:
  static Sizes sizes_of(const Routine& routine) {
    const Dims& left = routine.arrays[0].sizes;
    return {.batches = left[0],
            .rows = left[1],
            .columns = routine.columns,
            .depth = left[2],
            .depth_step = even_depth_step(left[2])};
  }

  // A dimension of one element counts as dense.
  Batch batch_of(size_t index) const {
    const Array& array = call_.routine.arrays[index];
    const auto stride = [&](size_t dim) { return array.sizes[dim] == 1 ? 1 : array.strides[dim]; };
    return {{call_.data(index), stride(1), stride(2)}, array.strides[0]};
  }

  void transpose() {
    std::swap(left_, right_);
    left_.first = transposed(left_.first);
    right_.first = transposed(right_.first);
    std::swap(sizes.rows, sizes.columns);
    sizes.is_transposed = !sizes.is_transposed;
  }

  // Adds up what `sum(first, end, part)` gives for each run of the depth. Short runs are accurate.
  void sum_in_runs(int64_t run, const Block& block, float* spare, const auto& sum) const {
    sum(0, std::min(run, sizes.depth), block);
    for (int64_t first = run; first < sizes.depth; first += run) {
      sum(first, std::min(first + run, sizes.depth),
          Block{spare, block.row_stride, block.rows, block.columns});
      std::transform(spare, spare + block.rows * block.row_stride, block.data, block.data,
                     std::plus<>());
    }
  }

  // `spare` has room for the block again, and for one step of a panel.
  void sum_dots(const Matrix& left, const Matrix& right, const Block& block, float* spare) const {
    const VectorLoops& loops = call_.loops;
    sum_in_runs(kMaxDepthStep * loops.lanes, block, spare,
                [&](int64_t first, int64_t end, const Block& part) {
                  loops.dots(starting_at(left, 0, first), transposed(starting_at(right, first, 0)),
                             end - first, part);
                });
  }

  // Sweeps along a few rows of the right factor at a time.
  void sum_streams(const Matrix& left, const Matrix& right, const Block& block,
                   float* spare) const {
    const VectorLoops& loops = call_.loops;
    float* panel = spare + block.rows * block.row_stride;
    const int64_t whole = block.columns / loops.lanes * loops.lanes;
    const auto sweep = [&](int64_t first, int64_t end, const Block& part) {
      for (int64_t at = first; at < end; at += kStreamingStep) {
        const int64_t depth = std::min(kStreamingStep, end - at);
        const Strips strips = strips_of(starting_at(left, 0, at));
        loops.multiply(strips, {starting_at(right, at, 0).data, right.row_stride, loops.panel},
                       depth, {part.data, part.row_stride, part.rows, whole}, at > first, {});
        if (whole == part.columns) continue;
        const Panels rest =
            loops.pack_panels(starting_at(right, at, whole), depth, part.columns - whole, panel);
        loops.multiply(strips, rest, depth,
                       {part.data + whole, part.row_stride, part.rows, part.columns - whole},
                       at > first, {});
      }
    };
    sum_in_runs(kMaxDepthStep, block, spare, sweep);
  }

  bool run_unpacked(int64_t max_columns, decltype(&Matrices::sum_dots) sum) const {
    Epilogue epilogue(call_);
    const bool in_parallel =
        call_.is_worth_threads(sizes.batches * sizes.columns * sizes.depth * kReadCost);
    const int64_t parts = in_parallel ? divide_up(thread_count(), sizes.batches) : 1;
    const int64_t count = round_up(divide_up(sizes.columns, max_columns), parts);
    const int64_t width = round_up(divide_up(sizes.columns, count), kMaxLanes);
    const int64_t blocks = divide_up(sizes.columns, width);
    for_tasks(sizes.batches * blocks, in_parallel, [&](int64_t task) {
      const int64_t batch = task / blocks;
      const int64_t column = task % blocks * width;
      const ScratchArrays<2> scratch(
          {sizes.rows * width, sizes.rows * width + kStreamingStep * call_.loops.panel});
      const auto [sums, spare] = scratch.arrays();
      const Block block{sums, width, sizes.rows, std::min(width, sizes.columns - column)};
      (this->*sum)(left_[batch], starting_at(right_[batch], 0, column), block, spare);
      epilogue.finish(block, sizes.corner(batch, 0, column), sizes.is_transposed, spare);
    });
    return epilogue.passed_checks();
  }

  const RoutineCall& call_;
  Batch left_;
  Batch right_;
};

}  // namespace

bool multiply_matrices(const RoutineCall& call) { return Matrices(call).run(); }

}  // namespace kiln::cpu
