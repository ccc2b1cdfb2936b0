// Convolutions with a 3x3 filter by Winograd's method: 16 multiplications for a tile of 2x2 results
// instead of 36. Larger tiles would save more, but lose digits.
//
// The transforms subtract neighbours, which would turn an infinity into NaN, and can drown a small
// result in the rounding of large ones. Such results are summed again: see doubts.h.
#pragma once

#include "cpu/handwritten/patches.h"

namespace kiln::cpu::winograd {

// Whether the method applies, and saves time at these sizes.
bool suits(const HandwrittenCall& call, int64_t filters);
// False if the filter is dense and has no zero. A causal mask must hide its pixels exactly, and in
// a tile they would cancel only to within rounding.
bool may_be_masked(const HandwrittenCall& call);

// Each returns false if a Check failed.
bool convolve(const HandwrittenCall& call, const DenseImages& images, const MatmulOperands& plain);
bool find_filter_gradient(const HandwrittenCall& call, const DenseImages& images,
                          const DenseImages& grad, const MatmulOperands& plain);

}  // namespace kiln::cpu::winograd
