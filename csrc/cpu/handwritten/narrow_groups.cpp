// A convolution whose groups are too narrow to justify gathering their patches, and its filter's
// gradient. A table of the pixels that some positions see serves one group after another.
#include <algorithm>
#include <vector>

#include "cpu/handwritten/filter.h"
#include "cpu/handwritten/kept.h"
#include "cpu/handwritten/patches.h"
#include "cpu/handwritten/recoded.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

// A task's sums, and the weights of one group, stay in the first-level cache.
constexpr int64_t kGroupedRows = 4 * kNarrowRows;
constexpr int64_t kGroupedFilters = 128;
constexpr int64_t kGroupedK = 576;
// The gradient's sums are in registers for this many positions.
constexpr int64_t kCorrelatedRows = 8 * kNarrowRows;
// It has about this many tasks, whatever the threads, and each sums a part of the positions.
constexpr int64_t kGradientTasks = 32;
constexpr int64_t kMinGradientRows = 4 * kCorrelatedRows;

class NarrowGroups {
 public:
  NarrowGroups(const HandwrittenCall& call, int64_t all_filters)
      : count(call.handwritten.groups),
        channels(call.handwritten.arrays[0].sizes[1] / count),
        filters(all_filters / count),
        taps(call.handwritten.window.taps[0] * call.handwritten.window.taps[1]),
        floats(suits_pairs(call.loops.lanes) ? 2 : 1),
        width(round_up(filters * floats, call.loops.lanes)),
        window_(call.handwritten.window),
        images_(call, 0),
        zeros_(images_.channels) {}

  int64_t positions() const { return images_.count * window_.positions[0] * window_.positions[1]; }
  // Of one group's weights, as the loops have them.
  int64_t rows() const { return taps * channels / floats; }
  int64_t size() const { return rows() * width; }
  int64_t cost() const { return positions() * count * size(); }
  // The groups of each task.
  Parts runs() const { return Parts::up_to(count, 1, divide_up(kGroupedFilters, filters)); }

  // The taps that are summed in registers.
  Parts steps() const { return Parts::up_to(taps, 1, divide_up(kGroupedK, channels)); }
  int64_t offset_of(int64_t group, int64_t tap) const {
    return (group * taps + tap) * (channels / floats) * width;
  }

  static int64_t table_floats(int64_t taps, int64_t rows) {
    return taps * rows * int64_t{sizeof(intptr_t) / sizeof(float)};
  }
  // Of the first group.
  GroupPixels find_pixels(Range positions, Range step, float* memory) const {
    auto* const table = reinterpret_cast<const float**>(memory);
    const int64_t stride = round_up(positions.count, kNarrowRows);
    std::fill_n(table, step.count * stride, zeros_.data());
    for_each_line(window_, positions, [&](const Line& line) {
      for (int64_t tap = 0; tap < step.count; ++tap)
        find_line(line, step.first + tap, table + tap * stride + line.done);
    });
    return {table, stride, step.count, 0, channels, floats == 2};
  }

  const int64_t count;
  const int64_t channels;
  const int64_t filters;
  const int64_t taps;
  const int64_t floats;  // the lanes of a filter
  const int64_t width;

 private:
  // Pairs of channels may fill more lanes. Also, with one vector each multiplication would need its
  // own load.
  bool suits_pairs(int64_t lanes) const {
    return channels % 2 == 0 &&
           (filters <= lanes || round_up(2 * filters, lanes) < 2 * round_up(filters, lanes));
  }

  void find_line(const Line& line, int64_t tap, const float** to) const {
    const int64_t y = place(window_, 0, line.y, tap / window_.taps[1]);
    const float* const pixels = images_.pixel(line.image, y, 0);
    if (pixels == nullptr) return;
    int64_t x = place(window_, 1, line.across.first, tap % window_.taps[1]);
    for (int64_t at = 0; at < line.across.count; ++at, x += window_.stride[1]) {
      if (x >= 0 && x < images_.width) to[at] = pixels + x * images_.channels;
    }
  }

  const Window& window_;
  DenseImages images_;
  std::vector<float> zeros_;  // the pixel of the padding
};

void pack_groups(const HandwrittenCall& call, const NarrowGroups& groups, float* to) {
  const auto pack = [&](int64_t group, int64_t end) {
    const ScratchArrays<1> scratch({groups.size()});
    for (; group < end; ++group) {
      float* const packed = to + group * groups.size();
      if (groups.filters * groups.floats < groups.width) std::fill_n(packed, groups.size(), 0.0F);
      const Block plain{groups.floats == 1 ? packed : scratch.arrays()[0],
                        groups.width / groups.floats, groups.taps * groups.channels,
                        groups.filters};
      Filter(call).pack(group, {0, groups.channels}, 0, plain);
      for (int64_t row = 0; groups.floats == 2 && row < plain.rows; ++row) {
        for (int64_t filter = 0; filter < plain.columns; ++filter) {
          packed[row / 2 * groups.width + 2 * filter + row % 2] =
              plain.data[row * plain.row_stride + filter];
        }
      }
    }
  };
  for_ranges(groups.count, call.is_worth_threads(groups.count * groups.size() * kReadCost), pack);
}

// From the order of the loops to a row for each filter.
void unpack_group(const NarrowGroups& groups, const float* sums, const Block& to) {
  for (int64_t channel = 0; channel < groups.channels; ++channel) {
    const float* from = sums + channel / groups.floats * groups.width + channel % groups.floats;
    const int64_t tap_stride = groups.channels / groups.floats * groups.width;
    for (int64_t filter = 0; filter < to.rows; ++filter, from += groups.floats) {
      float* const row = to.data + filter * to.row_stride + channel * groups.taps;
      for (int64_t tap = 0; tap < groups.taps; ++tap) row[tap] = from[tap * tap_stride];
    }
  }
}

}  // namespace

bool convolve_narrow(const HandwrittenCall& call) {
  if (!call.has_only_floats()) return run_on_floats(call, convolve_narrow);
  const NarrowGroups groups(call, call.handwritten.columns);
  const auto pack = [&](float* to) { pack_groups(call, groups, to); };
  const Kept kept(call, 1, Kept::Form::Panels, {}, groups.count * groups.size(), pack);
  const Floats own(kept ? 0 : groups.count * groups.size());
  if (!kept) pack(own.data());
  const float* const weights = kept ? kept.data() : own.data();

  const Parts runs = groups.runs();
  const Parts steps = groups.steps();
  const Parts blocks = Parts::up_to(groups.positions(), kNarrowRows, kGroupedRows);
  // A group's last vector may reach into the next group, which is summed later.
  const int64_t width = skewed_row_floats(runs.longest() * groups.filters + kMaxLanes);
  Epilogue epilogue(call);
  const auto run_task = [&](int64_t task) {
    const Range run = runs[task / blocks.count];
    const Range rows = blocks[task % blocks.count];
    const int64_t floats = round_up(rows.count, kNarrowRows) * width;
    const ScratchArrays<3> scratch(
        {NarrowGroups::table_floats(steps.longest(), kGroupedRows), floats, floats});
    const auto [table, sums, spare] = scratch.arrays();
    // Whole rows are added, and stale bits beyond their ends could be slow to add.
    if (steps.count > 1) std::fill_n(sums, 2 * floats, 0.0F);
    for (int64_t step = 0; step < steps.count; ++step) {
      GroupPixels pixels = groups.find_pixels(rows, steps[step], table);
      for (int64_t at = 0; at < run.count; ++at) {
        pixels.first_channel = (run.first + at) * groups.channels;
        call.loops.weigh_group(
            pixels,
            {weights + groups.offset_of(run.first + at, steps[step].first), groups.width, 1},
            {(step == 0 ? sums : spare) + at * groups.filters, width, rows.count, groups.filters});
      }
      if (step > 0) call.loops.add(spare, floats, sums);
    }
    epilogue.finish({sums, width, rows.count, run.count * groups.filters},
                    {rows.first, run.first * groups.filters}, false, spare);
  };
  for_tasks(runs.count * blocks.count, call.is_worth_threads(groups.cost()), run_task);
  return epilogue.passed_checks();
}

bool find_narrow_gradient(const HandwrittenCall& call) {
  if (!call.has_only_floats()) return run_on_floats(call, find_narrow_gradient);
  const DenseImages grad(call, 1);
  const NarrowGroups groups(call, grad.channels);
  const Parts runs = groups.runs();
  const Parts parts = Parts::up_to(
      groups.positions(), kNarrowRows,
      std::max(kMinGradientRows, divide_up(groups.positions() * runs.count, kGradientTasks)));
  const int64_t part_floats = groups.count * groups.size();
  const Floats sums(parts.count * part_floats);
  const auto sum_part = [&](int64_t task) {
    const Range run = runs[task / parts.count];
    const Range part = parts[task % parts.count];
    float* const first = sums.data() + task % parts.count * part_floats + run.first * groups.size();
    std::fill_n(first, run.count * groups.size(), 0.0F);
    const ScratchArrays<2> scratch(
        {NarrowGroups::table_floats(groups.taps, kCorrelatedRows), kCorrelatedRows * groups.width});
    const auto [table, spare] = scratch.arrays();
    for (int64_t done = 0; done < part.count; done += kCorrelatedRows) {
      const Range rows{part.first + done, std::min(kCorrelatedRows, part.count - done)};
      GroupPixels pixels = groups.find_pixels(rows, {0, groups.taps}, table);
      for (int64_t at = 0; at < run.count; ++at) {
        pixels.first_channel = (run.first + at) * groups.channels;
        call.loops.correlate_group(
            pixels, starting_at(grad.matrix(), rows.first, (run.first + at) * groups.filters),
            rows.count, {first + at * groups.size(), groups.width, groups.rows(), groups.filters},
            spare);
      }
    }
  };
  for_tasks(runs.count * parts.count, call.is_worth_threads(groups.cost()), sum_part);

  Epilogue epilogue(call);
  const auto finish = [&](int64_t group) {
    float* const totals = sums.data() + group * groups.size();
    for (int64_t part = 1; part < parts.count; ++part)
      call.loops.add(totals + part * part_floats, groups.size(), totals);
    const int64_t width = round_up(call.handwritten.columns, kMaxLanes);
    const ScratchArrays<2> scratch(
        {groups.filters * width, epilogue.spare_floats(groups.filters, width, false)});
    const Block block{scratch.arrays()[0], width, groups.filters, call.handwritten.columns};
    unpack_group(groups, totals, block);
    epilogue.finish(block, {group * groups.filters, 0}, false, scratch.arrays()[1]);
  };
  for_tasks(groups.count, call.is_worth_threads(parts.count * part_floats * kReadCost), finish);
  return epilogue.passed_checks();
}

}  // namespace kiln::cpu
