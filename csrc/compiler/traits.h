// The thresholds of a kind of hardware that the planner decides by.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kiln {

struct Traits {
  // Fusion makes no kernel larger.
  size_t max_accesses;
  size_t max_instrs;
  // Of each temporary in the arena, in bytes.
  int64_t alignment;
  // A pooling with a larger window is a routine, and is not unrolled.
  int64_t max_pooling_taps;
  // It keeps a convolution with fewer channels or filters in each of several groups.
  int64_t min_group_width;
  // And the gradient of an input beyond this stride, as it takes a product for each position
  // within.
  int64_t max_gradient_stride;
  // A filter's gradient comes in runs of this many channels.
  int64_t channel_run;
  // Whether it knows how ATen packs int4 weights, which depends on the CPU.
  bool reads_nibbles;
};

}  // namespace kiln
