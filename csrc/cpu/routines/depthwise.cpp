// A convolution in which each channel has a filter of its own, and that filter's gradient.
#include <algorithm>
#include <vector>

#include "cpu/routines/patches.h"
#include "cpu/routines/recoded.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

// A task's sums stay in the first-level cache.
constexpr int64_t kBlockFloats = 4096;
constexpr int64_t kBlockChannels = 256;
// Each product loads a factor, so it costs this many of a matrix product's.
constexpr int64_t kProductCost = 16;
// The gradient is summed in parts of the positions. Their number does not depend on the threads.
constexpr int64_t kMaxParts = 16;
constexpr int64_t kMinPartPositions = 256;

// The taps along one axis that lie inside the image, when the first is at `start`.
Range taps_inside(int64_t start, int64_t taps, int64_t dilation, int64_t size) {
  const auto is_outside = [&](int64_t tap) {
    return start + tap * dilation < 0 || start + tap * dilation >= size;
  };
  int64_t first = 0;
  while (first < taps && is_outside(first)) ++first;
  while (taps > first && is_outside(taps - 1)) --taps;
  return {first, taps - first};
}

// Neighbouring positions on one line, which have the same taps inside the image.
struct Stretch {
  Range positions;
  Taps taps;
  int64_t first_tap;  // row-major in the window
};

class SlidingWindow {
 public:
  explicit SlidingWindow(const RoutineCall& call) : images_(call, 0), window_(call.routine.window) {
    const int64_t rightmost = std::max(place(1, 0, 0), place(1, 0, window_.taps[1] - 1));
    end_of_clear_ = divide_up(std::max<int64_t>(images_.width - rightmost, 0), window_.stride[1]);
  }

  int64_t channels() const { return images_.channels; }
  int64_t taps() const { return window_.taps[0] * window_.taps[1]; }
  int64_t positions() const { return images_.count * window_.positions[0] * window_.positions[1]; }
  int64_t cost() const { return positions() * channels() * taps() * kProductCost; }
  int64_t channel_blocks() const { return divide_up(channels(), kBlockChannels); }
  Range channel_block(int64_t block) const {
    return {block * kBlockChannels, std::min(kBlockChannels, channels() - block * kBlockChannels)};
  }

  template <typename Visit>
  void for_each_stretch(Range positions, int64_t channel, const Visit& visit) const {
    const auto [height, width] = window_.positions;
    const int64_t end = positions.first + positions.count;
    for (int64_t line = positions.first / width; line * width < end; ++line) {
      const Range down = inside(0, line % height);
      const int64_t end_x = std::min(width, end - line * width);
      for (int64_t x = std::max<int64_t>(positions.first - line * width, 0); x < end_x;) {
        const Range across = inside(1, x);
        const int64_t count =
            across.count < window_.taps[1] ? 1 : std::min(end_x, end_of_clear_) - x;
        visit(Stretch{{line * width + x, count},
                      taps_at(line / height, {line % height, x}, down, across, channel),
                      down.first * window_.taps[1] + across.first});
        x += count;
      }
    }
  }

 private:
  int64_t place(size_t axis, int64_t position, int64_t tap) const {
    return position * window_.stride[axis] + window_.origin[axis] + tap * window_.dilation[axis];
  }
  Range inside(size_t axis, int64_t position) const {
    return taps_inside(place(axis, position, 0), window_.taps[axis], window_.dilation[axis],
                       axis == 0 ? images_.height : images_.width);
  }
  Taps taps_at(int64_t image, Window::Pair position, Range down, Range across,
               int64_t channel) const {
    if (down.count == 0 || across.count == 0) return {};
    const int64_t line = image * images_.height + place(0, position[0], down.first);
    const int64_t pixel = line * images_.width + place(1, position[1], across.first);
    return {.first = images_.data() + pixel * channels() + channel,
            .position_stride = window_.stride[1] * channels(),
            .row_stride = window_.dilation[0] * images_.width * channels(),
            .column_stride = window_.dilation[1] * channels(),
            .rows = down.count,
            .columns = across.count};
  }

  DenseImages images_;
  const Window& window_;
  int64_t end_of_clear_;  // the first position of a line with a tap past its end
};

// A row of channels for each tap.
std::vector<float> pack_filter(const RoutineCall& call) {
  const Array& filter = call.routine.arrays[1];
  const int64_t channels = filter.sizes[0];
  const int64_t width = filter.sizes[3];
  std::vector<float> packed(element_count(filter.sizes));
  for (int64_t row = 0; row < filter.sizes[2]; ++row) {
    call.loops.copy({call.data(1) + row * filter.strides[2], filter.strides[3], filter.strides[0]},
                    {packed.data() + row * width * channels, channels, width, channels});
  }
  return packed;
}

bool run_on_floats(const RoutineCall& call, bool (*routine)(const RoutineCall&)) {
  Recoded recoded(call, Word::Float);
  recoded.convert(0);
  recoded.convert(1);
  return routine(recoded.call());
}

}  // namespace

bool convolve_depthwise(const RoutineCall& call) {
  if (!call.has_only_floats()) return run_on_floats(call, convolve_depthwise);
  const SlidingWindow window(call);
  const std::vector<float> filter = pack_filter(call);
  const int64_t channels = window.channels();
  const int64_t width = round_up(std::min(channels, kBlockChannels), kMaxLanes);
  const int64_t height = kBlockFloats / width;
  const int64_t row_blocks = divide_up(window.positions(), height);
  Epilogue epilogue(call);
  const auto run_task = [&](int64_t task) {
    const Range columns = window.channel_block(task / row_blocks);
    const int64_t first = task % row_blocks * height;
    const Range rows{first, std::min(height, window.positions() - first)};
    const ScratchArrays<2> scratch({kBlockFloats, epilogue.spare_floats(height, width, false)});
    const auto [sums, spare] = scratch.arrays();
    const Matrix stored = epilogue.neighbours({first, columns.first}, false).stored;
    window.for_each_stretch(rows, columns.first, [&](const Stretch& stretch) {
      const int64_t tap = stretch.taps.rows > 0 ? stretch.first_tap : 0;
      const int64_t row = stretch.positions.first - first;
      call.loops.weigh_taps(stretch.taps,
                            {filter.data() + tap * channels + columns.first,
                             call.routine.window.taps[1] * channels, channels},
                            {sums + row * width, width, stretch.positions.count, columns.count},
                            starting_at(stored, row, 0));
    });
    epilogue.finish({sums, width, rows.count, columns.count}, {first, columns.first}, false, spare);
  };
  for_tasks(row_blocks * window.channel_blocks(), call.is_worth_threads(window.cost()), run_task);
  return epilogue.passed_checks();
}

bool find_depthwise_gradient(const RoutineCall& call) {
  if (!call.has_only_floats()) return run_on_floats(call, find_depthwise_gradient);
  const SlidingWindow window(call);
  const DenseImages grad(call, 1);
  const int64_t width = round_up(window.channels(), kMaxLanes);
  const int64_t part_floats = window.taps() * width;
  const int64_t length = std::max(kMinPartPositions, divide_up(window.positions(), kMaxParts));
  const int64_t parts = divide_up(window.positions(), length);
  std::vector<float> sums(parts * part_floats);
  const auto run_task = [&](int64_t task) {
    const Range columns = window.channel_block(task / parts);
    const int64_t part = task % parts;
    const Range rows{part * length, std::min(length, window.positions() - part * length)};
    window.for_each_stretch(rows, columns.first, [&](const Stretch& stretch) {
      Taps taps = stretch.taps;
      for (int64_t row = 0; row < taps.rows; ++row) {
        const int64_t tap = stretch.first_tap + row * call.routine.window.taps[1];
        taps.first = stretch.taps.first + row * taps.row_stride;
        call.loops.correlate_taps(
            taps, starting_at(grad.matrix(), stretch.positions.first, columns.first),
            stretch.positions.count,
            {&sums[part * part_floats + tap * width + columns.first], width, taps.columns,
             columns.count});
      }
    });
  };
  for_tasks(parts * window.channel_blocks(), call.is_worth_threads(window.cost()), run_task);

  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t at = 0; at < part_floats; ++at) sums[at] += sums[part * part_floats + at];
  }
  Epilogue epilogue(call);
  const ScratchArrays<1> spare({epilogue.spare_floats(window.taps(), kBlockChannels, false)});
  for (int64_t block = 0; block < window.channel_blocks(); ++block) {
    const Range columns = window.channel_block(block);
    epilogue.finish({&sums[columns.first], width, window.taps(), columns.count}, {0, columns.first},
                    false, spare.arrays()[0]);
  }
  return epilogue.passed_checks();
}

}  // namespace kiln::cpu
