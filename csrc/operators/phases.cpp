#include "operators/phases.h"

#include <algorithm>
#include <numeric>

namespace kiln {
namespace {

Phases one_phase(const Window& window, size_t axis, Quantity size, int64_t phase) {
  const int64_t stride = window.stride[axis];
  const int64_t dilation = window.dilation[axis];
  const int64_t common = std::gcd(stride, dilation);
  Phases found{.first = phase,
               .count = 1,
               .positions = divide_up(size - phase, stride),
               .tap_step = stride / common,
               .dilation = -dilation / common};
  for (int64_t tap = 0; tap < std::min(window.taps[axis], found.tap_step); ++tap) {
    const int64_t padded = phase - window.origin[axis] - tap * dilation;
    if (padded % stride != 0) continue;
    found.first_tap = tap;
    found.taps = (window.taps[axis] - tap - 1) / found.tap_step + 1;
    found.origin = padded / stride;
    break;
  }
  return found;
}

bool continues(const Phases& run, const Phases& next, bool joins) {
  const bool sees_same =
      joins && next.first_tap == run.first_tap + run.count && next.origin == run.origin;
  return next.taps == run.taps && (run.taps == 0 || sees_same) && next.positions == run.positions;
}

}  // namespace

std::vector<Phases> find_phases(const Window& window, size_t axis, Quantity size, bool joins) {
  std::vector<Phases> runs;
  for (int64_t phase = 0; phase < window.stride[axis] && phase < size; ++phase) {
    const Phases next = one_phase(window, axis, size, phase);
    if (!runs.empty() && continues(runs.back(), next, joins)) {
      ++runs.back().count;
    } else {
      runs.push_back(next);
    }
  }
  return runs;
}

}  // namespace kiln
