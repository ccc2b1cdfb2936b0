// What the two ways to compute attention share.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "cpu/handwritten/kernels.h"

namespace kiln::cpu::attention {

enum ArrayIndex : uint8_t {
  Query,
  Key,
  Value,
  Mask,
  Seed,
  Output,
  LogSum,
  OutputGrad,
  QueryGrad,
  KeyGrad,
  ValueGrad
};

inline float scale_of(const HandwrittenCall& call) {
  const auto width = static_cast<double>(call.handwritten.arrays[Query].sizes[3]);
  return static_cast<float>(call.params.size() > 1 ? std::bit_cast<double>(call.params[1])
                                                   : 1 / std::sqrt(width));
}

// The value that is subtracted from a row's scores, so that their exponentials cannot overflow.
inline float shift_for(float largest) {
  return largest == -std::numeric_limits<float>::infinity() ? 0 : largest;
}

// Whether there are so few queries that packing the keys and values would cost more than it saves.
bool is_decoding(const HandwrittenCall& call);
void decode(const HandwrittenCall& call);

}  // namespace kiln::cpu::attention
