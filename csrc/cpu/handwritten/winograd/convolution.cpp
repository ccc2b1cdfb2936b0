// A convolution, or its input's gradient, by tiles.
#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "cpu/handwritten/kept.h"
#include "cpu/handwritten/winograd/doubts.h"
#include "cpu/handwritten/winograd/tiles.h"
#include "cpu/handwritten/winograd/winograd.h"
#include "cpu/memory_pool.h"
#include "cpu/threads.h"

namespace kiln::cpu::winograd {
namespace {

// The largest block of one matmul. Its operands and sums, for all points, fit the second-level
// cache.
constexpr int64_t kGroupTiles = 24;
constexpr int64_t kBlockColumns = 64;

// Groups of tiles are multiplied by blocks of filters. Whichever of the two are fewer are
// transformed beforehand; a task transforms its own part of the others, which then stays in its
// cache.
class TiledConvolution {
 public:
  TiledConvolution(const HandwrittenCall& call, const DenseImages& images,
                   const MatmulOperands& plain)
      : call_(call),
        loops_(call.loops),
        plain_(plain),
        epilogue_(call),
        tiling_(call.handwritten),
        pixels_(pixels_of(call, images)),
        channels_(images.channels),
        groups_(Parts::up_to(tiling_.count(), kStripRows, kGroupTiles)),
        blocks_(Parts::up_to(plain.sizes.columns, loops_.panel, kBlockColumns)),
        width_(round_up(blocks_.longest(), loops_.panel)),
        group_(Points::of(groups_.longest(), channels_ + kSkew)),
        block_(Points::of(width_ / loops_.panel * channels_, loops_.panel)),
        sums_(Points::of(groups_.longest(), width_)),
        spare_floats_(std::max({pixels_.spare_floats(channels_), plain_.sizes.k_step * loops_.panel,
                                6 * groups_.longest() * width_})),
        in_parallel_(call.is_worth_threads(kPoints * tiling_.count() * channels_ * blocks_.size)) {}

  bool run() {
    const Side tiles{groups_.count, group_.floats(), &TiledConvolution::spread_group};
    Side filters{blocks_.count, block_.floats(), &TiledConvolution::spread_block};
    const Kept kept(call_, 1, Kept::Form::WinogradTaps,
                    {is_flipped(call_.handwritten.window) ? 1 : 0}, filters.count * filters.floats,
                    [&](float* to) { spread_all(filters, to); });
    if (kept) filters.ready = kept.data();
    if (in_parallel_ && tiles.count * filters.count < 2 * thread_count()) {
      run_by_points(filters);
    } else {
      run_by_parts(tiles, filters);
    }
    return epilogue_.passed_checks();
  }

 private:
  struct Side {
    int64_t count;
    int64_t floats;
    void (TiledConvolution::*spread)(int64_t part, float* to, float* spare) const;
    float* ready = nullptr;  // all its parts, if they have been transformed
  };

  void spread_all(const Side& side, float* to) const {
    for_tasks(side.count, in_parallel_, [&](int64_t part) {
      const ScratchArrays<1> scratch({spare_floats_});
      (this->*side.spread)(part, to + part * side.floats, scratch.arrays()[0]);
    });
  }

  // Returns the memory that this takes.
  c10::DataPtr make_ready(Side& side) const {
    if (side.ready != nullptr) return {};
    c10::DataPtr memory =
        MemoryPool::instance().allocate(side.count * side.floats * int64_t{sizeof(float)});
    side.ready = static_cast<float*>(memory.get());
    spread_all(side, side.ready);
    return memory;
  }

  void run_by_parts(const Side& tiles, const Side& filters) {
    const bool shares_tiles = tiling_.count() < blocks_.size;
    Side shared = shares_tiles ? tiles : filters;
    const Side& own = shares_tiles ? filters : tiles;
    // If there are too few parts for the threads, several tasks transform the same one.
    const Parts slices{
        shared.count, 1,
        in_parallel_ ? std::min(shared.count, divide_up(2 * thread_count(), own.count)) : 1};

    const c10::DataPtr memory = make_ready(shared);
    for_tasks(own.count * slices.count, in_parallel_, [&](int64_t task) {
      const int64_t part = task / slices.count;
      const Range others = slices[task % slices.count];
      const ScratchArrays<3> scratch({own.floats, sums_.floats(), spare_floats_});
      const auto [room, sums, spare] = scratch.arrays();
      float* const mine = own.ready != nullptr ? own.ready + part * own.floats : room;
      if (own.ready == nullptr) (this->*own.spread)(part, mine, spare);
      for (int64_t other = others.first; other < others.first + others.count; ++other) {
        float* const theirs = shared.ready + other * shared.floats;
        if (shares_tiles) {
          convolve_pair(groups_[other], blocks_[part], theirs, mine, sums, spare);
        } else {
          convolve_pair(groups_[part], blocks_[other], mine, theirs, sums, spare);
        }
      }
    });
  }

  void convolve_pair(Range group, Range block, float* tiles, float* filters, float* sums,
                     float* spare) {
    for (int64_t point = 0; point < kPoints; ++point)
      multiply(point, group_.at(tiles), block_.at(filters),
               {sums, width_, group.count, block.count});
    tiling_.for_stretches(
        group, [&](const Stretch& stretch) { finish(stretch, block, sums_.at(sums), spare); });
  }

  Range k_range_of(int64_t first) const {
    return {first, std::min(plain_.sizes.k_step, plain_.sizes.k - first)};
  }

  void spread_group(int64_t part, float* to, float* spare) const {
    pixels_.spread(loops_, tiling_, groups_[part], {0, channels_}, group_.at(to), spare);
  }

  // A K step of the direct convolution's operand holds each tap's rows for some channels.
  void spread_block(int64_t part, float* to, float* spare) const {
    const Range block = blocks_[part];
    for (int64_t at = 0; at < block.count; at += loops_.panel) {
      const Range columns{block.first + at, std::min(loops_.panel, block.count - at)};
      for (int64_t first = 0; first < plain_.sizes.k; first += plain_.sizes.k_step) {
        const Range k = k_range_of(first);
        const int64_t tap = k.count / kTaps * loops_.panel;
        const float* taps = plain_.right(0, k, columns, spare).data;
        using Taps = Squares<const float>;
        loops_.spread_taps(is_flipped(call_.handwritten.window)
                               ? Taps{taps + (kTaps - 1) * tap, -3 * tap, -tap, loops_.panel}
                               : Taps{taps, 3 * tap, tap, loops_.panel},
                           block_.at(to).squares(at / loops_.panel * channels_ + first / kTaps),
                           k.count / kTaps, columns.count);
      }
    }
  }

  // `sums` is the first point's.
  void multiply(int64_t point, const Points& tiles, const Points& filters, Block sums) const {
    Census::note_size(sums.rows * sums.columns * channels_);
    const int64_t step = even_k_step(channels_);
    const Neighbours next_point{.next_right = filters.point_stride,
                                .strips = divide_up(sums.rows, kStripRows)};
    sums.data += point * sums_.point_stride;
    for (int64_t first = 0; first < channels_; first += step) {
      loops_.multiply(
          strips_of({tiles[point] + first, tiles.row_stride, 1}),
          {filters[point] + first * loops_.panel, loops_.panel, channels_ * loops_.panel},
          std::min(step, channels_ - first), sums, /*accumulates=*/first > 0, next_point);
    }
  }

  // For a small image on many threads: each stage is a parallel loop of its own, with the same
  // sums.
  void run_by_points(Side filters) {
    const int64_t pairs = groups_.count * blocks_.count;
    const int64_t tile_floats = groups_.count * group_.floats();
    const c10::DataPtr memory = MemoryPool::instance().allocate(
        (tile_floats + pairs * sums_.floats()) * int64_t{sizeof(float)});
    auto* const tiles = static_cast<float*>(memory.get());
    float* const sums = tiles + tile_floats;
    const c10::DataPtr filter_memory = make_ready(filters);
    const Parts runs = Parts::up_to(channels_, kMaxLanes, 2 * kMaxLanes);
    for_tasks(groups_.count * runs.count, true, [&](int64_t task) {
      const ScratchArrays<1> scratch({spare_floats_});
      const int64_t group = task / runs.count;
      const Range run = runs[task % runs.count];
      pixels_.spread(loops_, tiling_, groups_[group], run,
                     group_.at(tiles + group * group_.floats() + run.first), scratch.arrays()[0]);
    });
    for_tasks(pairs * kPoints, true, [&](int64_t task) {
      const int64_t pair = task / kPoints;
      const int64_t group = pair % groups_.count;
      const int64_t block = pair / groups_.count;
      multiply(task % kPoints, group_.at(tiles + group * group_.floats()),
               block_.at(filters.ready + block * block_.floats()),
               {sums + pair * sums_.floats(), width_, groups_[group].count, blocks_[block].count});
    });
    for_tasks(pairs, true, [&](int64_t pair) {
      const ScratchArrays<1> scratch({spare_floats_});
      tiling_.for_stretches(groups_[pair % groups_.count], [&](const Stretch& stretch) {
        finish(stretch, blocks_[pair / groups_.count], sums_.at(sums + pair * sums_.floats()),
               scratch.arrays()[0]);
      });
    });
  }

  void finish(const Stretch& stretch, Range columns, const Points& sums, float* spare) {
    const auto [height, width] = call_.handwritten.window.positions;
    const int64_t line = 2 * stretch.tiles.count * width_;
    const bool is_settled =
        collect_and_settle(loops_.collect_results, sums.squares<const float>(stretch.tiles.first),
                           {spare, line, width_, 2 * width_}, stretch.tiles.count, columns.count,
                           [&](const Doubt& doubt) {
                             settle(doubt, stretch, columns.first + doubt.channel);
                             return true;
                           });
    for (int64_t down = 0; down < std::min<int64_t>(2, height - stretch.y); ++down) {
      const Corner corner{(stretch.image * height + stretch.y + down) * width + stretch.x,
                          columns.first};
      const Block block{spare + down * line, width_,
                        std::min(2 * stretch.tiles.count, width - stretch.x), columns.count};
      if (!is_settled) sum_plainly(corner, block);
      epilogue_.finish(block, corner, /*is_transposed=*/false, spare + 2 * line);
    }
  }

  void settle(const Doubt& doubt, const Stretch& stretch, int64_t column) const {
    const Window& window = call_.handwritten.window;
    const Dims& strides = call_.handwritten.arrays[1].strides;
    const int64_t y = stretch.y + doubt.down;
    const int64_t x = stretch.x + 2 * int64_t{doubt.square} + doubt.across;
    c10::SmallVector<std::pair<const float*, const float*>, kTaps> taps;
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      if (const float* pixel =
              pixels_.images.tap(window, stretch.image, {y, x}, {tap / 3, tap % 3}))
        taps.emplace_back(pixel, call_.data(1) + column * strides[0] + tap / 3 * strides[2] +
                                     tap % 3 * strides[3]);
    }
    OwnTerms terms(doubt);
    for (int64_t channel = 0; channel < channels_ && !terms.are_ordinary(); ++channel) {
      for (const auto& [pixel, weight] : taps)
        terms.add(pixel[channel], weight[channel * strides[1]]);
    }
    terms.settle();
  }

  void sum_plainly(Corner corner, const Block& block) const {
    const int64_t step = plain_.sizes.k_step;
    std::vector<float> left(block.rows * step);
    std::vector<float> right(width_ * step);
    for (int64_t first = 0; first < plain_.sizes.k; first += step) {
      const Range k = k_range_of(first);
      loops_.multiply(plain_.left(0, {corner.row, block.rows}, k, left.data()),
                      plain_.right(0, k, {corner.column, block.columns}, right.data()), k.count,
                      block, /*accumulates=*/first > 0, {});
    }
  }

  const HandwrittenCall& call_;
  const VectorLoops& loops_;
  const MatmulOperands& plain_;
  Epilogue epilogue_;
  Tiling tiling_;
  Source pixels_;
  int64_t channels_;
  Parts groups_;
  Parts blocks_;
  int64_t width_;
  // Layouts, without memory.
  Points group_;
  Points block_;
  Points sums_;
  int64_t spare_floats_;
  bool in_parallel_;
};

}  // namespace

bool may_be_masked(const HandwrittenCall& call) {
  const Array& filter = call.handwritten.arrays[1];
  const int64_t span = element_span(filter.sizes, filter.strides);
  // The memory between the elements of a sliced filter must not affect the choice.
  if (span != element_count(filter.sizes) || !has_distinct_elements(filter.sizes, filter.strides))
    return true;
  const auto find_zero = [&] {
    std::atomic<bool> has_zero{false};
    for_ranges(span, call.is_worth_threads(span * kReadCost), [&](int64_t first, int64_t end) {
      if (call.loops.has_zero(call.data(1) + first, end - first)) has_zero = true;
    });
    return has_zero.load();
  };
  const Kept kept(call, 1, Kept::Form::HasZero, {}, 1,
                  [&](float* to) { *to = find_zero() ? 1 : 0; });
  return kept ? *kept.data() != 0 : find_zero();
}

bool convolve(const HandwrittenCall& call, const DenseImages& images, const MatmulOperands& plain) {
  made_once([] { return &counter("WinogradConvolution"); })->add();
  return TiledConvolution(call, images, plain).run();
}

}  // namespace kiln::cpu::winograd
