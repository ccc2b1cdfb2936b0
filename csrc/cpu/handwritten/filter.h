// A convolution's filter as a matrix for each group, with a row for each tap and channel.
#pragma once

#include "cpu/handwritten/blocked_matmul.h"

namespace kiln::cpu {

class Filter {
 public:
  explicit Filter(const HandwrittenCall& call) : call_(call), array_(call.handwritten.arrays[1]) {}

  int64_t taps() const { return array_.sizes[2] * array_.sizes[3]; }
  bool has_phases() const { return array_.sizes[5] * array_.sizes[6] > 1; }
  // A row for each channel, and a column for each filter of the first phase.
  Matrix first_tap(int64_t group) const {
    return {call_.data(1) + group * array_.strides[4], array_.strides[1], array_.strides[0]};
  }
  // All taps of some channels, ordered by tap, for the columns from this one on.
  void pack(int64_t group, Range channels, int64_t column, const Block& to) const;

 private:
  void pack_phase(const Matrix& first, int64_t channels, const Block& to) const;

  const HandwrittenCall& call_;
  const Array& array_;
};

}  // namespace kiln::cpu
