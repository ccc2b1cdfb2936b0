#include "cpu/handwritten/tap_table.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kiln::cpu {
namespace {

int64_t window_start(const Window& window, size_t axis, int64_t position) {
  return position * window.stride[axis] + window.origin[axis];
}

template <typename Real>
TapTable<Real> average_taps(const Handwritten& handwritten, size_t axis, int64_t pixels,
                            int64_t positions, double divisor) {
  TapTable<Real> table{.pixel_count = pixels,
                       .spans = find_windows(handwritten, axis, pixels, positions),
                       .pixels = std::vector<int64_t>(pixels),
                       .weights = std::vector<Real>(pixels, 1)};
  std::iota(table.pixels.begin(), table.pixels.end(), 0);
  const Window& window = handwritten.window;
  for (int64_t position = 0; position < positions; ++position) {
    int64_t count = table.spans[position].end - table.spans[position].begin;
    if (handwritten.sampling == Sampling::PaddedWindow) {
      const int64_t padded_end = pixels - window.origin[axis];
      count = std::min(window.taps[axis], padded_end - window_start(window, axis, position));
    }
    const auto fixed = static_cast<Real>(axis == 0 ? divisor : 1);
    table.divisors.push_back(divisor != 0 ? fixed : static_cast<Real>(count));
  }
  return table;
}

// Windows begin and end in order, so those that hold a pixel are neighbours.
template <typename Real>
TapTable<Real> transposed_windows(const TapTable<Real>& forward) {
  const int64_t count = std::ssize(forward.spans);
  TapTable<Real> table{.pixel_count = count};
  for (int64_t position = 0; position < count; ++position) {
    table.pixels.push_back(position);
    table.weights.push_back(1 / forward.divisors[position]);
  }
  Span holders{};
  for (int64_t pixel = 0; pixel < forward.pixel_count; ++pixel) {
    while (holders.begin < count && forward.spans[holders.begin].end <= pixel) ++holders.begin;
    while (holders.end < count && forward.spans[holders.end].begin <= pixel) ++holders.end;
    table.spans.push_back(holders);
  }
  return table;
}

// A tap of weight 0 stays, since eager multiplies an infinity by it.
template <typename Real>
void add_linear_taps(const UpsampledAxis& upsampled, int64_t position, TapTable<Real>& table) {
  const auto anchor = static_cast<Real>(anchor_of(upsampled.sampling));
  const Real place = std::max<Real>(
      std::fma(upsampled.step<Real>(), static_cast<Real>(position) + anchor, -anchor), 0);
  const bool copies = upsampled.pixels == upsampled.positions;
  const int64_t pixel = copies ? position : upsampled.pixel_at(place);
  const Real share = copies ? 0 : std::clamp<Real>(place - static_cast<Real>(pixel), 0, 1);
  table.pixels.insert(table.pixels.end(),
                      {pixel, copies ? pixel : std::min(pixel + 1, upsampled.pixels - 1)});
  table.weights.insert(table.weights.end(), {1 - share, share});
}

template <typename Real>
TapTable<Real> upsampling_taps(const UpsampledAxis& upsampled) {
  // Adding to -0 changes nothing, not even a -0.
  TapTable<Real> table{.pixel_count = upsampled.pixels, .initial = -Real{0}};
  for (int64_t position = 0; position < upsampled.positions; ++position) {
    const int64_t begin = std::ssize(table.pixels);
    if (is_linear(upsampled.sampling)) {
      add_linear_taps(upsampled, position, table);
    } else {
      table.pixels.push_back(upsampled.nearest(position));
      table.weights.push_back(1);
    }
    table.spans.push_back({begin, std::ssize(table.pixels)});
  }
  return table;
}

// A counting sort of the taps by their pixels.
template <typename Real>
TapTable<Real> transposed_taps(const TapTable<Real>& forward) {
  TapTable<Real> table{.pixel_count = std::ssize(forward.spans),
                       .spans = std::vector<Span>(forward.pixel_count),
                       .pixels = forward.pixels,
                       .weights = forward.weights};
  for (const int64_t pixel : forward.pixels) ++table.spans[pixel].end;
  int64_t before = 0;
  for (Span& span : table.spans) {
    const int64_t count = span.end;
    span = {before, before};
    before += count;
  }
  for (int64_t position = 0; position < table.pixel_count; ++position) {
    for (int64_t tap = forward.spans[position].begin; tap < forward.spans[position].end; ++tap) {
      const int64_t slot = table.spans[forward.pixels[tap]].end++;
      table.pixels[slot] = position;
      table.weights[slot] = forward.weights[tap];
    }
  }
  return table;
}

}  // namespace

std::vector<Span> find_windows(const Handwritten& handwritten, size_t axis, int64_t pixels,
                               int64_t positions) {
  const Window& window = handwritten.window;
  std::vector<Span> spans;
  spans.reserve(positions);
  for (int64_t position = 0; position < positions; ++position) {
    if (handwritten.sampling == Sampling::Adaptive) {
      spans.push_back(
          {position * pixels / positions, divide_up((position + 1) * pixels, positions)});
      continue;
    }
    const int64_t start = window_start(window, axis, position);
    const int64_t step = window.dilation[axis];
    spans.push_back({start + round_up(std::max<int64_t>(-start, 0), step),
                     std::min(start + (window.taps[axis] - 1) * step + 1, pixels)});
  }
  return spans;
}

template <typename Real>
TapTable<Real> find_taps(const Handwritten& handwritten, size_t axis, int64_t from, int64_t to,
                         double parameter) {
  const bool is_gradient = handwritten.kind == Handwritten::Kind::ResampleBackward;
  const int64_t pixels = is_gradient ? to : from;
  const int64_t positions = is_gradient ? from : to;
  const bool pools = is_pooling(handwritten.sampling);
  TapTable<Real> table =
      pools ? average_taps<Real>(handwritten, axis, pixels, positions, parameter)
            : upsampling_taps<Real>({handwritten.sampling, pixels, positions, parameter});
  if (!is_gradient) return table;
  return pools ? transposed_windows(table) : transposed_taps(table);
}

template TapTable<float> find_taps(const Handwritten&, size_t, int64_t, int64_t, double);
template TapTable<double> find_taps(const Handwritten&, size_t, int64_t, int64_t, double);

}  // namespace kiln::cpu
