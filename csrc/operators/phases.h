// A transposed convolution, which is also an input's gradient, as plain convolutions. The positions
// of its result that are congruent modulo the stride are a *phase*. They all use the same taps, in
// reverse order.
#pragma once

#include <vector>

#include "compiler/handwritten.h"
#include "compiler/quantity.h"

namespace kiln {

// Neighbouring phases along one axis that see the same pixels, with neighbouring taps.
struct Phases {
  int64_t first;
  int64_t count;
  Quantity positions;  // of each
  // The first phase uses the taps first_tap, first_tap + tap_step and so on. It may use none.
  int64_t first_tap;
  int64_t tap_step;
  int64_t taps;
  // As in a Window of stride 1.
  int64_t origin;
  int64_t dilation;
};

// Of the convolution that goes from `size` pixels through `window`. Unless `joins`, each phase that
// uses a tap stays separate.
std::vector<Phases> find_phases(const Window& window, size_t axis, Quantity size, bool joins);

}  // namespace kiln
