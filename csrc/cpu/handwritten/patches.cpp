#include "cpu/handwritten/patches.h"

#include <algorithm>

#include "cpu/memory_pool.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kParallelCopy = 32'768;
// Few enough pixels for their copies to stay in the cache until every channel is copied.
constexpr int64_t kCopiedPixels = 64;

}  // namespace

Floats::Floats(int64_t count) {
  if (count > 0) memory_ = MemoryPool::instance().allocate(count * int64_t{sizeof(float)});
}

DenseImages::DenseImages(const HandwrittenCall& call, size_t array)
    : count(call.handwritten.arrays[array].sizes[0]),
      channels(call.handwritten.arrays[array].sizes[1]),
      height(call.handwritten.arrays[array].sizes[2]),
      width(call.handwritten.arrays[array].sizes[3]),
      data_(call.data(array)) {
  const Dims& sizes = call.handwritten.arrays[array].sizes;
  const Dims& strides = call.handwritten.arrays[array].strides;
  if (same_strides(sizes, strides, channels_last_strides(sizes))) return;

  const int64_t floats = element_count(sizes);
  copy_ = Floats(floats);
  float* const to = copy_.data();
  const int64_t lines = strides[2] == width * strides[3] ? 1 : height;
  const int64_t length = height * width / lines;
  const int64_t parts = divide_up(length, kCopiedPixels);
  for_ranges(count * lines * parts, floats >= kParallelCopy, [&](int64_t task, int64_t end) {
    for (; task < end; ++task) {
      const int64_t line = task / parts;
      const int64_t pixel = task % parts * kCopiedPixels;
      const float* from =
          data_ + line / lines * strides[0] + line % lines * strides[2] + pixel * strides[3];
      call.loops.copy({from, strides[3], strides[1]},
                      {to + (line * length + pixel) * channels, channels,
                       std::min(kCopiedPixels, length - pixel), channels});
    }
  });
  data_ = to;
}

Patches::Patches(const HandwrittenCall& call, const DenseImages& images, int64_t channel_run)
    : loops_(call.loops),
      images_(images),
      window_(call.handwritten.window),
      channels_(images.channels / call.handwritten.groups),
      channel_run_(channel_run) {}

bool Patches::are_pixels() const {
  return taps() == 1 && window_.stride == Window::Pair{1, 1} && window_.origin == Window::Pair{} &&
         window_.positions == Window::Pair{images_.height, images_.width};
}

Patches::Pieces Patches::pieces_of(int64_t group, Range columns) const {
  Pieces pieces;
  int64_t first_channel = columns.first / (channel_run_ * taps()) * channel_run_;
  int64_t run = std::min(channel_run_, channels_ - first_channel);
  const int64_t within = columns.first - first_channel * taps();
  int64_t channel = within % run;
  int64_t tap_y = within / run / window_.taps[1];
  int64_t tap_x = within / run % window_.taps[1];
  for (int64_t done = 0; done < columns.count; channel = 0) {
    const int64_t count = std::min(run - channel, columns.count - done);
    const int64_t down = window_.origin[0] + tap_y * window_.dilation[0];
    const int64_t across = window_.origin[1] + tap_x * window_.dilation[1];
    const int64_t pixel = (down * images_.width + across) * images_.channels + group * channels_;
    pieces.push_back({{pixel + first_channel + channel, done, count}, down, across});
    done += count;
    if (++tap_x < window_.taps[1]) continue;
    tap_x = 0;
    if (++tap_y < window_.taps[0]) continue;
    tap_y = 0;
    first_channel += run;
    run = std::min(channel_run_, channels_ - first_channel);
  }
  return pieces;
}

// Positions along one line of an image, from (y, x) on.
void Patches::gather_line(const Pieces& pieces, int64_t image, int64_t y, int64_t x,
                          const Block& to) const {
  const int64_t top = y * window_.stride[0];
  const int64_t step = window_.stride[1];
  const auto is_inside = [&](const Piece& piece, int64_t left) {
    return top + piece.down >= 0 && top + piece.down < images_.height && left + piece.across >= 0 &&
           left + piece.across < images_.width;
  };
  const int64_t reach = (window_.taps[1] - 1) * window_.dilation[1];
  const int64_t leftmost = window_.origin[1] + std::min<int64_t>(reach, 0);
  const int64_t room = images_.width - window_.origin[1] - std::max<int64_t>(reach, 0);

  for (int64_t done = 0; done < to.rows;) {
    const int64_t left = (x + done) * step;
    // Away from the sides, all positions have the same taps inside the image.
    const bool is_clear = left + leftmost >= 0 && left < room;
    const int64_t count = is_clear ? std::min(to.rows - done, divide_up(room - left, step)) : 1;
    const Block rows{to.data + done * to.row_stride, to.row_stride, count, to.columns};
    c10::SmallVector<Run, 64> runs;
    for (const Piece& piece : pieces) {
      if (!is_inside(piece, left)) {
        for (int64_t row = 0; row < count; ++row)
          std::fill_n(rows.data + row * rows.row_stride + piece.run.to, piece.run.count, 0.0F);
      } else if (!runs.empty() && runs.back().from + runs.back().count == piece.run.from &&
                 runs.back().to + runs.back().count == piece.run.to) {
        runs.back().count += piece.run.count;
      } else {
        runs.push_back(piece.run);
      }
    }
    const int64_t pixel = (image * images_.height + top) * images_.width + left;
    loops_.copy_runs(images_.data() + pixel * images_.channels, step * images_.channels,
                     runs.data(), std::ssize(runs), rows);
    done += count;
  }
}

void Patches::gather(int64_t group, int64_t row, int64_t column, const Block& to) const {
  const Pieces pieces = pieces_of(group, {column, to.columns});
  for_each_line(window_, {row, to.rows}, [&](const Line& line) {
    gather_line(
        pieces, line.image, line.y, line.across.first,
        {to.data + line.done * to.row_stride, to.row_stride, line.across.count, to.columns});
  });
}

}  // namespace kiln::cpu
