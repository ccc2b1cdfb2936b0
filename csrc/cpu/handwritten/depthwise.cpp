// A convolution in which each channel has a filter of its own, and that filter's gradient.
#include <algorithm>

#include "cpu/handwritten/patches.h"
#include "cpu/handwritten/recoded.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

// A task's sums stay in the first-level cache.
constexpr int64_t kBlockFloats = 4096;
constexpr int64_t kBlockChannels = 256;
// Blocks that will be transposed take fewer channels, so that they have many positions.
constexpr int64_t kTransposedChannels = 32;
// The gradient goes over a run of positions once for each row of taps and few channels.
constexpr int64_t kCorrelatedPositions = 64;
// Each multiplication needs a load, so it costs as much as this many in a matmul.
constexpr int64_t kProductCost = 16;
// The gradient is summed in parts of the positions. Their number does not depend on the threads.
constexpr int64_t kMaxParts = 16;
constexpr int64_t kMinPartPositions = 256;

// The same pixels, seen from left to right and from top to bottom.
Window forwards(Window window) {
  for (size_t axis = 0; axis < 2; ++axis) {
    if (window.dilation[axis] > 0) continue;
    window.origin[axis] = place(window, axis, 0, window.taps[axis] - 1);
    window.dilation[axis] = -window.dilation[axis];
  }
  return window;
}

class SlidingWindow {
 public:
  explicit SlidingWindow(const HandwrittenCall& call)
      : images_(call, 0), window_(forwards(call.handwritten.window)) {}

  int64_t channels() const { return images_.channels; }
  int64_t taps() const { return window_.taps[0] * window_.taps[1]; }
  int64_t positions() const { return images_.count * window_.positions[0] * window_.positions[1]; }
  int64_t cost() const { return positions() * channels() * taps() * kProductCost; }
  // At most this many, and whole lines if they are short enough.
  int64_t whole_lines(int64_t positions) const {
    const int64_t width = window_.positions[1];
    return positions / width > 0 ? positions / width * width : positions / 8 * 8;
  }

  // Calls visit(line, taps, first_tap), with the first tap that lies on a line of the image.
  template <typename Visit>
  void for_each(Range positions, int64_t channel, const Visit& visit) const {
    for_each_line(window_, positions, [&](const Line& line) {
      const auto row_at = [&](int64_t tap) {
        return images_.pixel(line.image, place(window_, 0, line.y, tap), 0);
      };
      int64_t first = 0;
      int64_t end = window_.taps[0];
      while (first < end && row_at(first) == nullptr) ++first;
      while (first < end && row_at(end - 1) == nullptr) --end;
      visit(line,
            Taps{.line = (first < end ? row_at(first) : images_.data()) + channel,
                 .rows = end - first,
                 .row_stride = window_.dilation[0] * images_.width * channels(),
                 .pixel_stride = channels(),
                 .columns = window_.taps[1],
                 .start = place(window_, 1, line.across.first, 0),
                 .stride = window_.stride[1],
                 .dilation = window_.dilation[1],
                 .width = images_.width},
            first < end ? first * window_.taps[1] : 0);
    });
  }

 private:
  DenseImages images_;
  Window window_;
};

// A row of channels for each tap, in the order of forwards().
void pack_taps(const HandwrittenCall& call, const Block& to) {
  const Array& filter = call.handwritten.arrays[1];
  const auto [height, width] = call.handwritten.window.taps;
  const auto [down, across] = call.handwritten.window.dilation;
  if (to.columns < to.row_stride) std::fill_n(to.data, to.rows * to.row_stride, 0.0F);
  // Dense taps are transposed together, which fills more lanes.
  const bool is_dense =
      filter.strides[2] == width * filter.strides[3] && (down > 0) == (across > 0);
  const int64_t run = is_dense ? to.rows : width;
  for (int64_t row = 0; row * run < to.rows; ++row) {
    const int64_t first = (down > 0 || is_dense ? row : height - 1 - row) * width;
    call.loops.copy({call.data(1) + row * filter.strides[2], filter.strides[3], filter.strides[0]},
                    {to.data + (across > 0 ? first : first + run - 1) * to.row_stride,
                     across > 0 ? to.row_stride : -to.row_stride, run, to.columns});
  }
}

}  // namespace

bool convolve_depthwise(const HandwrittenCall& call) {
  if (!call.has_only_floats()) return run_on_floats(call, convolve_depthwise);
  const SlidingWindow window(call);
  const int64_t filter_width = skewed_row_floats(window.channels());
  const Floats filter(window.taps() * filter_width);
  pack_taps(call, {filter.data(), filter_width, window.taps(), window.channels()});

  const Parts runs =
      Parts::up_to(window.channels(), kMaxLanes,
                   call.geometry.has_rows_inside ? kTransposedChannels : kBlockChannels);
  const int64_t width = round_up(runs.longest(), kMaxLanes);
  const int64_t height = window.whole_lines(kBlockFloats / width);
  const int64_t row_blocks = divide_up(window.positions(), height);
  Epilogue epilogue(call);
  const auto run_task = [&](int64_t task) {
    const Range columns = runs[task / row_blocks];
    const int64_t first = task % row_blocks * height;
    const Range rows{first, std::min(height, window.positions() - first)};
    const ScratchArrays<2> scratch({kBlockFloats, epilogue.spare_floats(height, width, false)});
    const auto [sums, spare] = scratch.arrays();
    window.for_each(rows, columns.first, [&](const Line& line, const Taps& taps, int64_t tap) {
      call.loops.weigh_taps(taps,
                            {filter.data() + tap * filter_width + columns.first,
                             taps.columns * filter_width, filter_width},
                            {sums + line.done * width, width, line.across.count, columns.count});
    });
    epilogue.finish({sums, width, rows.count, columns.count}, {first, columns.first}, false, spare);
  };
  for_tasks(row_blocks * runs.count, call.is_worth_threads(window.cost()), run_task);
  return epilogue.passed_checks();
}

bool find_depthwise_gradient(const HandwrittenCall& call) {
  if (!call.has_only_floats()) return run_on_floats(call, find_depthwise_gradient);
  const SlidingWindow window(call);
  const DenseImages grad(call, 1);
  const Parts runs = Parts::up_to(window.channels(), kMaxLanes, kBlockChannels);
  const int64_t width = skewed_row_floats(window.channels());
  const int64_t part_floats = window.taps() * width;
  const int64_t step = window.whole_lines(kCorrelatedPositions);
  const Parts parts =
      Parts::up_to(window.positions(), step,
                   std::max(kMinPartPositions, divide_up(window.positions(), kMaxParts)));
  const Floats sums(parts.count * part_floats);
  std::fill_n(sums.data(), parts.count * part_floats, 0.0F);
  const auto run_task = [&](int64_t task) {
    const Range columns = runs[task / parts.count];
    const Range part = parts[task % parts.count];
    float* const totals = sums.data() + task % parts.count * part_floats + columns.first;
    for (int64_t first = part.first; first < part.first + part.count; first += step) {
      const Range rows{first, std::min(step, part.first + part.count - first)};
      window.for_each(rows, columns.first, [&](const Line& line, const Taps& taps, int64_t tap) {
        call.loops.correlate_taps(
            taps, starting_at(grad.matrix(), first + line.done, columns.first), line.across.count,
            {totals + tap * width, width, window.taps(), columns.count});
      });
    }
  };
  for_tasks(parts.count * runs.count, call.is_worth_threads(window.cost()), run_task);

  for (int64_t part = 1; part < parts.count; ++part)
    call.loops.add(sums.data() + part * part_floats, part_floats, sums.data());
  Epilogue epilogue(call);
  const ScratchArrays<1> spare({epilogue.spare_floats(window.taps(), runs.longest(), false)});
  for (int64_t run = 0; run < runs.count; ++run) {
    const Range columns = runs[run];
    epilogue.finish({sums.data() + columns.first, width, window.taps(), columns.count},
                    {0, columns.first}, false, spare.arrays()[0]);
  }
  return epilogue.passed_checks();
}

}  // namespace kiln::cpu
