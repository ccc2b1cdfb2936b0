#include "cpu/handwritten/blocked_matmul.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <limits>

#include "cpu/handwritten/kept.h"
#include "cpu/threads.h"
#include "support/made_once.h"

namespace kiln::cpu {
namespace {

// A task that holds the sums of all its rows has at most this many.
constexpr int64_t kMaxHeldRows = 768;
// And at most this many columns, so that it fits in the reserved scratch memory.
constexpr int64_t kMaxTaskColumns = 8192;
constexpr int64_t kMaxSlabSteps = 16;
// A multiple of the strip height and of AMX's 2x2 block of tiles.
constexpr int64_t kTiledRows = 96;
// With more tasks than this, the idle time at the end is too small for work stealing to pay off.
constexpr int64_t kMaxSharedTasks = 32;
constexpr int64_t kTriedRounds = 4;
// What packing an element costs, in multiplications.
constexpr int64_t kRightCost = 24;
constexpr int64_t kLeftCost = 8;
// The cost of a result row that threads share, since each prefetches the other's cache lines.
constexpr int64_t kSharedRowCost = 2000;

// The floats of the right operand that stay in L2, allowing for the data that streams through and
// for the core's other hardware thread.
int64_t right_budget() {
  const int64_t bytes = made_once([] {
    return std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20) * 3 / 8;
  });
  return bytes / int64_t{sizeof(float)};
}

struct Split {
  Parts rows;
  Parts columns;
};

// The split that finishes soonest, among those with a few more parts than `fewest`.
Split balanced(Split fewest, const MatmulOperands::Sizes& sizes, int64_t threads) {
  const int64_t batches = sizes.batches;
  Split best = fewest;
  Split split = fewest;
  int64_t least = std::numeric_limits<int64_t>::max();
  // Parts of whole panels come out equal only at some counts, which are further apart with more
  // threads.
  const int64_t most_columns =
      std::min(fewest.columns.count + 2 * threads - 3, fewest.columns.units());
  for (; threads > 1 && split.columns.count <= most_columns; ++split.columns.count) {
    // Try the first few numbers of rounds, each with the most row parts that fit.
    const int64_t across = batches * split.columns.count;
    const int64_t least_rounds = divide_up(across * fewest.rows.count, threads);
    for (int64_t rounds = least_rounds; rounds < least_rounds + kTriedRounds; ++rounds) {
      split.rows.count = std::min(rounds * threads / across, split.rows.units());
      const int64_t height = split.rows.longest();
      const int64_t width = split.columns.longest();
      const int64_t row_cost = kLeftCost + (split.columns.count > 1 ? kSharedRowCost / sizes.k : 0);
      const int64_t cost = divide_up(batches * split.rows.count * split.columns.count, threads) *
                           (height * width + kRightCost * width + row_cost * height);
      if (cost >= least) continue;
      least = cost;
      best = split;
    }
  }
  return best;
}

class BlockedMatmul {
 public:
  BlockedMatmul(const HandwrittenCall& call, const MatmulOperands& operands, const KeptPanels& kept)
      : loops_(call.loops),
        multiply_(call.multiply(operands.sizes.word)),
        operands_(operands),
        kept_(kept),
        sizes_(operands.sizes),
        epilogue_(call),
        floats_(floats_in(sizes_.word)),
        panel_(loops_.panel_columns(sizes_.word)),
        steps_(divide_up(sizes_.k, sizes_.k_step)) {
    const int64_t work =
        sizes_.batches * std::max(sizes_.rows, kReadCost) * sizes_.columns * sizes_.k * floats_;
    threads_ = call.is_worth_threads(work) ? thread_count() : 1;

    // A left operand that needs no packing is cheap to reread, so blocks of the right one can be
    // narrow and span all of K. Otherwise they are wide, and take one slab of K at a time. A
    // prepacked operand shares the cache with its next block, which is prefetched meanwhile. With
    // few rows, the wait for the first block dominates.
    const int64_t kept_shares = sizes_.rows <= sizes_.group_rows ? 4 : 2;
    const int64_t shares = kept ? kept_shares : 1;
    const int64_t budget = right_budget() * (sizes_.packs_left ? 3 : 2) / 2 / shares / floats_;
    const bool tries_one_slab = (!sizes_.packs_left || sizes_.columns <= panel_) &&
                                steps_ <= kMaxSlabSteps && sizes_.k * panel_ <= budget;
    const int64_t panels =
        std::clamp<int64_t>(budget / (tries_one_slab ? sizes_.k : sizes_.k_step) / panel_, 1,
                            kMaxTaskColumns / loops_.panel);
    Parts columns{sizes_.columns, panel_, 1};
    columns.count = divide_up(columns.units(), panels);
    slab_steps_ =
        tries_one_slab
            ? steps_
            : std::clamp<int64_t>(budget / (round_up(columns.longest(), panel_) * sizes_.k_step), 1,
                                  std::min(steps_, kMaxSlabSteps));
    const int64_t row_parts = has_one_slab() ? 1 : divide_up(sizes_.rows, kMaxHeldRows);
    split_ = balanced({{sizes_.rows, kStripRows, row_parts}, columns}, sizes_, threads_);
    tasks_ = sizes_.batches * split_.rows.count * split_.columns.count;
  }

  // A thread that runs out of tasks joins the one with most rows left, since cores are seldom
  // equally fast.
  bool run() {
    const bool shares =
        threads_ > 1 && has_one_slab() && tasks_ <= kMaxSharedTasks && sizes_.rows > 4 * kRightCost;
    const auto join_others = [&] {
      for (int64_t task = most_behind(); task >= 0; task = most_behind())
        run_task(task, rows_taken_[task]);
    };
    for_tasks(
        tasks_, threads_ > 1,
        [&](int64_t task) {
          std::atomic<int64_t> own{0};
          run_task(task, shares ? rows_taken_[task] : own);
        },
        shares ? join_others : c10::function_ref<void()>());
    return epilogue_.passed_checks();
  }

 private:
  bool has_one_slab() const { return slab_steps_ == steps_; }
  Range rows_of(int64_t task) const {
    return split_.rows[task / split_.columns.count % split_.rows.count];
  }
  Range k_range_of(int64_t step) const {
    return {step * sizes_.k_step, std::min(sizes_.k_step, sizes_.k - step * sizes_.k_step)};
  }

  // The task with the most rows left, or -1 if none has enough to justify repacking its right
  // operand.
  int64_t most_behind() const {
    int64_t found = -1;
    int64_t most = 2 * kRightCost;
    for (int64_t task = 0; task < tasks_; ++task) {
      const int64_t left = rows_of(task).count - rows_taken_[task].load(std::memory_order_relaxed);
      if (left <= most) continue;
      most = left;
      found = task;
    }
    return found;
  }

  Panels right_of(int64_t batch, int64_t step, Range columns, float* memory) const {
    return kept_ ? kept_.at(batch, k_range_of(step).first, columns.first)
                 : operands_.right(batch, k_range_of(step), columns, memory);
  }

  // In a prepacked operand: the distance from this step's slab to the next slab, or to the first
  // slab of the next columns.
  int64_t to_next_block(int64_t step, int64_t width) const {
    const int64_t step_floats = sizes_.k_step * loops_.panel;
    return step + slab_steps_ < steps_ ? slab_steps_ * step_floats
                                       : width * sizes_.k - step * step_floats;
  }

  // With one slab, a group of rows is finished at once, and only its sums are held.
  void run_task(int64_t task, std::atomic<int64_t>& rows_taken) {
    const int64_t batch = task / split_.columns.count / split_.rows.count;
    const Range rows = rows_of(task);
    const Range columns = split_.columns[task % split_.columns.count];
    const int64_t width = round_up(columns.count, panel_) * floats_;
    Census::note_size(rows.count * columns.count * sizes_.k);
    const int64_t step_floats = sizes_.k_step * width;
    const int64_t group_rows =
        std::min(loops_.uses_tiles(sizes_.word) ? kTiledRows : sizes_.group_rows,
                 round_up(rows.count, kStripRows));
    const ScratchArrays<4> scratch(
        {kept_ ? 0 : slab_steps_ * step_floats,
         2 * packed_left_floats(group_rows, sizes_.k_step * floats_),
         (has_one_slab() ? group_rows : rows.count) * width,
         epilogue_.spare_floats(group_rows, columns.count, sizes_.is_transposed)});
    const auto [packed_right, packed_left, sums, spare] = scratch.arrays();

    const int64_t fetching_strips = kept_ ? divide_up(rows.count, kStripRows) : 0;
    std::array<Panels, kMaxSlabSteps> panels;
    for (int64_t first = 0; first < steps_; first += slab_steps_) {
      const int64_t end = std::min(first + slab_steps_, steps_);
      for (int64_t step = first; step < end; ++step) {
        panels[step - first] =
            right_of(batch, step, columns, packed_right + (step - first) * step_floats);
      }
      const int64_t next_right = to_next_block(first, width);
      if (first > 0) rows_taken = 0;
      const auto take_group = [&] {
        return rows_taken.fetch_add(group_rows, std::memory_order_relaxed);
      };
      for (int64_t row = take_group(); row < rows.count; row = take_group()) {
        const Range group{rows.first + row, std::min(group_rows, rows.count - row)};
        const Corner corner = sizes_.corner(batch, group.first, columns.first);
        const Block block{sums + (has_one_slab() ? 0 : row * width), width, group.count,
                          columns.count};
        for (int64_t step = first; step < end; ++step) {
          const Range k = k_range_of(step);
          Neighbours neighbours = step + 1 == steps_
                                      ? epilogue_.neighbours(corner, sizes_.is_transposed)
                                      : Neighbours{};
          neighbours.next_right = next_right;
          neighbours.first_strip = row / kStripRows;
          neighbours.strips = fetching_strips;
          multiply_(operands_.left(batch, group, k, packed_left), panels[step - first], k.count,
                    block, /*accumulates=*/step > 0, neighbours);
        }
        if (end == steps_) epilogue_.finish(block, corner, sizes_.is_transposed, spare);
      }
    }
  }

  const VectorLoops& loops_;
  Multiply multiply_;
  const MatmulOperands& operands_;
  const KeptPanels& kept_;
  const MatmulOperands::Sizes& sizes_;
  Epilogue epilogue_;
  int64_t floats_;  // of a word
  int64_t panel_;   // in columns
  int64_t steps_;
  int64_t slab_steps_;
  int64_t threads_;
  int64_t tasks_;
  Split split_;
  std::array<std::atomic<int64_t>, kMaxSharedTasks> rows_taken_{};
};

}  // namespace

int64_t even_k_step(int64_t k, int64_t longest) {
  const int64_t steps = divide_up(k, longest);
  return steps == 1 ? k : round_up(divide_up(k, steps), kMaxLanes);
}

bool needs_packing(const Matrix& left, Word word) {
  const int64_t floats = floats_in(word);
  return left.row_stride == floats && left.column_stride > kPackedStripWidth * floats;
}

Strips pack_left(const VectorLoops& loops, Word word, const Matrix& left, int64_t rows, int64_t k,
                 float* memory) {
  if (word == Word::Double) return loops.pack_double_strips(left, rows, k, memory);
  if (!loops.uses_tiles(word)) return loops.pack_strips(left, rows, k, memory);
  const Block dense{memory, skewed_row_floats(k), rows, k};
  loops.copy(left, dense);
  return strips_of(matrix_of(dense));
}

Strips left_block(const VectorLoops& loops, Word word, const Matrix& left, Range rows, Range k,
                  float* memory) {
  const Matrix block = starting_at(left, rows.first, k.first);
  return needs_packing(left, word) ? pack_left(loops, word, block, rows.count, k.count, memory)
                                   : strips_of(block);
}

bool multiply_in_blocks(const HandwrittenCall& call, const MatmulOperands& operands,
                        const KeptPanels& kept) {
  return BlockedMatmul(call, operands, kept).run();
}

}  // namespace kiln::cpu
