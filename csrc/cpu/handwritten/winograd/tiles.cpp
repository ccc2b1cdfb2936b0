#include "cpu/handwritten/winograd/tiles.h"

#include "cpu/handwritten/winograd/winograd.h"

namespace kiln::cpu::winograd {
namespace {

// With fewer channels or filters, the transforms cost more than they save.
constexpr int64_t kMinWidth = 32;
// What transforming a filter's taps costs, in multiplications.
constexpr int64_t kTapsCost = 300;

}  // namespace

void Source::spread(const VectorLoops& loops, const Tiling& tiling, Range group, Range channels,
                    const Points& to, float* spare) const {
  const int64_t pixel = images.channels;
  const int64_t line = images.width * pixel;
  tiling.for_stretches(group, [&](const Stretch& stretch) {
    const float* image = images.data() + stretch.image * images.height * line + channels.first;
    const int64_t top = stretch.y + origin[0];
    for (int64_t done = 0; done < stretch.tiles.count;) {
      const int64_t left = stretch.x + 2 * done + origin[1];
      const Squares<float> points = to.squares(stretch.tiles.first + done);
      if (top >= 0 && top + side <= images.height && left >= 0 && left + side <= images.width) {
        const int64_t count =
            std::min(stretch.tiles.count - done, (images.width - left - side) / 2 + 1);
        transform({image + top * line + left * pixel, line, pixel, 2 * pixel}, points, count,
                  channels.count);
        done += count;
        continue;
      }
      std::fill_n(spare, spare_floats(channels.count), 0.0F);
      const int64_t first = std::max<int64_t>(left, 0);
      const int64_t count = std::min(left + side, images.width) - first;
      for (int64_t y = std::max<int64_t>(top, 0);
           count > 0 && y < std::min(top + side, images.height); ++y) {
        loops.copy({image + y * line + first * pixel, pixel, 1},
                   {spare + ((y - top) * side + first - left) * channels.count, channels.count,
                    count, channels.count});
      }
      transform({spare, side * channels.count, channels.count, 0}, points, 1, channels.count);
      ++done;
    }
  });
}

Source pixels_of(const HandwrittenCall& call, const DenseImages& images) {
  const Window& window = call.handwritten.window;
  const int64_t shift = is_flipped(window) ? 2 : 0;
  return {
      images, {window.origin[0] - shift, window.origin[1] - shift}, 4, call.loops.spread_pixels};
}

bool suits(const HandwrittenCall& call, int64_t filters) {
  const Window& window = call.handwritten.window;
  const Dims& images = call.handwritten.arrays[0].sizes;
  const auto is_wide = [](int64_t count) { return count >= kMinWidth && count % kMaxLanes == 0; };
  const int64_t positions = images[0] * window.positions[0] * window.positions[1];
  return window.taps == Window::Pair{3, 3} && window.stride == Window::Pair{1, 1} &&
         (window.dilation == Window::Pair{1, 1} || window.dilation == Window::Pair{-1, -1}) &&
         call.handwritten.groups == 1 && is_wide(images[1]) && is_wide(filters) &&
         kPoints * Tiling(call.handwritten).count() + kTapsCost < kTaps * positions * 3 / 4;
}

}  // namespace kiln::cpu::winograd
