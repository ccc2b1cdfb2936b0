// A filter's gradient, by tiles.
#include <algorithm>
#include <atomic>
#include <functional>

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
constexpr int64_t kSummedTiles = 64;
constexpr int64_t kSummedWidth = 64;
// The tiles are split until there are this many tasks.
constexpr int64_t kMinSumTasks = 16;
// Summing one result directly takes as long as hundreds do by tiles. A task gives up after this
// many, plus one for every kResultsPerRecount of its results.
constexpr int64_t kMinRecounts = 8;
constexpr int64_t kResultsPerRecount = 1024;

// A task sums over some of the tiles, for a block of filters and channels. Sizes alone decide on
// the parts, which are then added in order.
class TiledGradient {
 public:
  TiledGradient(const HandwrittenCall& call, const DenseImages& images, const DenseImages& grad)
      : call_(call),
        loops_(call.loops),
        tiling_(call.handwritten),
        pixels_(pixels_of(call, images)),
        grads_{grad, {}, 2, loops_.spread_grads},
        filters_(Parts::up_to(grad.channels, kMaxLanes, kSummedWidth)),
        channels_(Parts::up_to(images.channels, kMaxLanes, kSummedWidth)),
        tiles_{tiling_.count(), 1,
               std::min(divide_up(kMinSumTasks, filters_.count * channels_.count),
                        divide_up(tiling_.count(), 4 * kSummedTiles))},
        row_floats_(kTaps * images.channels),
        in_parallel_(call.is_worth_threads(kPoints * tiles_.size * filters_.size * channels_.size)),
        memory_(MemoryPool::instance().allocate(tiles_.count * filters_.size * row_floats_ *
                                                int64_t{sizeof(float)})) {}

  // False if the gradient has to be summed without the transforms.
  bool sum_parts() {
    std::atomic<bool> is_settled{true};
    for_tasks(tiles_.count * filters_.count * channels_.count, in_parallel_, [&](int64_t task) {
      const int64_t block = task / channels_.count;
      if (!sum_part(block / filters_.count, filters_[block % filters_.count],
                    channels_[task % channels_.count]))
        is_settled = false;
    });
    return is_settled;
  }

  bool finish() const {
    Epilogue epilogue(call_);
    const Parts groups = Parts::up_to(filters_.size, 1, kStripRows);
    for_tasks(groups.count, in_parallel_, [&](int64_t task) {
      const Range rows = groups[task];
      const Block block{row_of(0, rows.first), row_floats_, rows.count, row_floats_};
      for (int64_t part = 1; part < tiles_.count; ++part) {
        std::transform(block.data, block.data + rows.count * row_floats_, row_of(part, rows.first),
                       block.data, std::plus<>());
      }
      const ScratchArrays<1> spare({epilogue.spare_floats(rows.count, row_floats_, false)});
      epilogue.finish(block, {rows.first, 0}, /*is_transposed=*/false, spare.arrays()[0]);
    });
    return epilogue.passed_checks();
  }

 private:
  float* row_of(int64_t part, int64_t filter) const {
    return static_cast<float*>(memory_.get()) + (part * filters_.size + filter) * row_floats_;
  }

  bool sum_part(int64_t part, Range filters, Range channels) const {
    const Parts groups = Parts::up_to(tiles_[part].count, 1, kSummedTiles);
    Points grads = Points::of(groups.longest(), filters.count + kSkew);
    Points pixels = Points::of(groups.longest(), channels.count);
    Points sums = Points::of(filters.count, channels.count);
    const ScratchArrays<4> scratch(
        {grads.floats(), pixels.floats(), sums.floats(),
         std::max(grads_.spare_floats(filters.count), pixels_.spare_floats(channels.count))});
    const auto arrays = scratch.arrays();
    grads.data = arrays[0];
    pixels.data = arrays[1];
    sums.data = arrays[2];
    for (int64_t index = 0; index < groups.count; ++index) {
      const Range group{tiles_[part].first + groups[index].first, groups[index].count};
      grads_.spread(loops_, tiling_, group, filters, grads, arrays[3]);
      pixels_.spread(loops_, tiling_, group, channels, pixels, arrays[3]);
      for (int64_t point = 0; point < kPoints; ++point) {
        loops_.multiply(strips_of({grads[point], 1, grads.row_stride}),
                        {pixels[point], pixels.row_stride, loops_.panel}, group.count,
                        {sums[point], sums.row_stride, filters.count, channels.count},
                        /*accumulates=*/index > 0, {});
      }
    }

    const int64_t run = call_.handwritten.channel_run;
    int64_t work_left =
        tiles_[part].count *
        (kMinRecounts + kTaps * filters.count * channels.count / kResultsPerRecount);
    for (int64_t done = 0; done < channels.count;) {
      const int64_t channel = channels.first + done;
      const int64_t count = std::min(channels.count - done, run - channel % run);
      float* const taps = row_of(part, filters.first) + channel / run * run * kTaps + channel % run;
      const auto settle_tap = [&](const Doubt& doubt) {
        work_left -=
            settle(doubt, tiles_[part], filters.first + doubt.square, channel + doubt.channel);
        return work_left >= 0;
      };
      if (!collect_and_settle(loops_.collect_taps, sums.squares<const float>(0, done),
                              {taps, 3 * run, run, row_floats_}, filters.count, count, settle_tap))
        return false;
      done += count;
    }
    return true;
  }

  // Returns the number of tiles that it read.
  int64_t settle(const Doubt& doubt, Range tiles, int64_t filter, int64_t channel) const {
    OwnTerms terms(doubt);
    int64_t read = 0;
    for (; read < tiles.count && !terms.are_ordinary(); ++read) {
      const Stretch tile = tiling_.stretch_at(tiles, read);
      for (int64_t at = 0; at < 4; ++at) {
        const Window::Pair position{tile.y + at / 2, tile.x + at % 2};
        const float* grad = grads_.images.pixel(tile.image, position[0], position[1]);
        const float* pixel = pixels_.images.tap(call_.handwritten.window, tile.image, position,
                                                {doubt.down, doubt.across});
        if (grad != nullptr && pixel != nullptr) terms.add(grad[filter], pixel[channel]);
      }
    }
    terms.settle();
    return read;
  }

  const HandwrittenCall& call_;
  const VectorLoops& loops_;
  Tiling tiling_;
  Source pixels_;
  Source grads_;
  Parts filters_;
  Parts channels_;
  Parts tiles_;
  int64_t row_floats_;
  bool in_parallel_;
  c10::DataPtr memory_;
};

}  // namespace

bool find_filter_gradient(const HandwrittenCall& call, const DenseImages& images,
                          const DenseImages& grad, const MatmulOperands& plain) {
  made_once([] { return &counter("WinogradFilterGradient"); })->add();
  TiledGradient gradient(call, images, grad);
  return gradient.sum_parts() ? gradient.finish() : multiply_in_blocks(call, plain, {});
}

}  // namespace kiln::cpu::winograd
