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
  // Pooling with a larger window uses a hand-written kernel instead of being unrolled.
  int64_t max_pooling_taps;
  // ATen runs a transposed convolution, or an input's gradient, that would take more launches.
  int64_t max_phase_launches;
  // A convolution's groups are narrow if each has at most this many channels, or filters.
  int64_t max_narrow_width;
  // A filter's gradient comes in runs of this many channels.
  int64_t channel_run;
  // Whether it knows how ATen packs int4 weights, which depends on the CPU.
  bool reads_nibbles;
  // Without them, ATen runs those operators.
  bool has_handwritten_kernels;
  bool has_scans;
  // Whether a temporary may use the memory of a result that is written later.
  bool lends_results;
};

}  // namespace kiln
