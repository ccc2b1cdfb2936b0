#include "cpu/routines/blocked_product.h"

#include <unistd.h>

#include <algorithm>
#include <limits>

#include "cpu/routines/epilogue.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

// Enough rows to repay packing the right factor, and few enough to leave threads several tasks.
constexpr int64_t kMaxTaskRows = 768;

// What packing an element costs, in multiplications.
constexpr int64_t kRightCost = 16;
constexpr int64_t kLeftCost = 6;

// The floats of the right factor that stay in the second-level cache beside all that passes
// through.
int64_t right_budget() {
  static const int64_t floats =
      std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20) / 2 /
      int64_t{sizeof(float)};
  return floats;
}

// One dimension, cut into nearly equal parts of whole units.
struct Parts {
  int64_t size;
  int64_t unit;
  int64_t count;

  int64_t units() const { return divide_up(size, unit); }
  int64_t longest() const { return divide_up(units(), count) * unit; }
  Range operator[](int64_t part) const {
    const auto start = [&](int64_t index) {
      return std::min(divide_up(units() * index, count) * unit, size);
    };
    return {start(part), start(part + 1) - start(part)};
  }
};

struct Split {
  Parts rows;
  Parts columns;
};

// The one that ends soonest, among those near the fewest tasks that the caches allow.
Split choose_split(const Factors::Sizes& sizes, int64_t panel, int64_t threads) {
  const int64_t widest = std::max(panel, right_budget() / sizes.depth_step);
  const Parts rows{sizes.rows, kStripRows, divide_up(sizes.rows, kMaxTaskRows)};
  Parts columns{sizes.columns, panel, 1};
  columns.count = divide_up(columns.units(), widest / panel);
  Split best{rows, columns};
  if (threads == 1) return best;

  int64_t least = std::numeric_limits<int64_t>::max();
  for (const int64_t end = std::min(columns.count + threads, columns.units() + 1);
       columns.count < end; ++columns.count) {
    const int64_t wanted = std::max(rows.count, divide_up(threads, sizes.batches * columns.count));
    for (const int64_t count : {wanted, wanted + 1}) {
      const Split split{{rows.size, rows.unit, std::min(count, rows.units())}, columns};
      const int64_t turns = divide_up(sizes.batches * split.rows.count * columns.count, threads);
      const int64_t height = split.rows.longest();
      const int64_t width = std::min(columns.longest(), columns.size);
      const int64_t cost = turns * (height * width + kRightCost * width + kLeftCost * height);
      if (cost >= least) continue;
      least = cost;
      best = split;
    }
  }
  return best;
}

class BlockedProduct {
 public:
  BlockedProduct(const RoutineCall& call, const Factors& factors)
      : loops_(call.loops), factors_(factors), sizes_(factors.sizes), epilogue_(call) {}

  bool run() {
    // A few rows take as long as the memory that they stream through.
    const int64_t work =
        sizes_.batches * std::max<int64_t>(sizes_.rows, 8) * sizes_.columns * sizes_.depth;
    const int64_t threads = work >= kParallelProducts ? thread_count() : 1;
    const Split split = choose_split(sizes_, loops_.panel, threads);
    const int64_t blocks = split.rows.count * split.columns.count;
    for_tasks(sizes_.batches * blocks, threads > 1, [&](int64_t task) {
      const int64_t block = task % blocks;
      run_task(task / blocks, split.rows[block / split.columns.count],
               split.columns[block % split.columns.count]);
    });
    return epilogue_.passed_checks();
  }

 private:
  // The right factor is packed a slab of depth at a time. With one slab, a group of rows is
  // finished at once, and only its sums are held.
  void run_task(int64_t batch, Range rows, Range columns) {
    const int64_t width = round_up(columns.count, loops_.panel);
    const int64_t step = sizes_.depth_step;
    const int64_t steps = divide_up(sizes_.depth, step);
    const int64_t slab_steps =
        std::clamp<int64_t>(right_budget() / (width * step), 1, std::min(steps, kMaxSlabSteps));
    const int64_t group_rows = std::min(sizes_.group_rows, round_up(rows.count, kStripRows));
    const bool holds_all = slab_steps < steps;
    const ScratchArrays<4> scratch(
        {slab_steps * step * width, group_rows / kStripRows * kPackedStripWidth * step,
         (holds_all ? rows.count : group_rows) * width,
         epilogue_.spare_floats(group_rows, width, sizes_.is_transposed)});
    const auto [packed_right, packed_left, sums, spare] = scratch.arrays();
    const auto depth_of = [&](int64_t index) {
      return Range{index * step, std::min(step, sizes_.depth - index * step)};
    };

    std::array<Panels, kMaxSlabSteps> panels;
    for (int64_t first = 0; first < steps; first += slab_steps) {
      const int64_t count = std::min(slab_steps, steps - first);
      for (int64_t at = 0; at < count; ++at) {
        panels[at] =
            factors_.right(batch, depth_of(first + at), columns, packed_right + at * step * width);
      }
      for (int64_t row = 0; row < rows.count; row += group_rows) {
        const Range group{rows.first + row, std::min(group_rows, rows.count - row)};
        const Block block{sums + (holds_all ? row * width : 0), width, group.count, columns.count};
        for (int64_t at = 0; at < count; ++at) {
          const Range depth = depth_of(first + at);
          loops_.multiply(factors_.left(batch, group, depth, packed_left), panels[at], depth.count,
                          block, /*accumulates=*/first + at > 0);
        }
        if (first + count == steps)
          epilogue_.finish(block, sizes_.corner(batch, group.first, columns.first),
                           sizes_.is_transposed, spare);
      }
    }
  }

  static constexpr int64_t kMaxSlabSteps = 16;

  const VectorLoops& loops_;
  const Factors& factors_;
  const Factors::Sizes& sizes_;
  Epilogue epilogue_;
};

}  // namespace

int64_t even_depth_step(int64_t depth) {
  const int64_t steps = divide_up(depth, kMaxDepthStep);
  return steps == 1 ? depth : round_up(divide_up(depth, steps), kMaxLanes);
}

Strips left_block(const VectorLoops& loops, const Matrix& left, Range rows, Range depth,
                  float* memory) {
  const Matrix block = starting_at(left, rows.first, depth.first);
  const bool is_transposed = left.row_stride == 1 && left.column_stride > kPackedStripWidth;
  return is_transposed ? loops.pack_strips(block, rows.count, depth.count, memory)
                       : strips_of(block);
}

bool multiply_in_blocks(const RoutineCall& call, const Factors& factors) {
  return BlockedProduct(call, factors).run();
}

}  // namespace kiln::cpu
