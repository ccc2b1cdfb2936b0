// Optimizes adding a tensor that is zero except for one slice, by adding only that slice.
//
// Such a tensor is the gradient of `x[:, t]`, and autograd adds up one for each step of a loop,
// which is quadratic in its length. The nodes that make the tensor stay in the trace, and are
// dropped like any others if nothing else reads it.
//
// Adding zero does change one number: it makes a negative zero positive. A sum is a negative zero
// only where all its terms are, so the trace notes the part of each sum that may hold one. Zero is
// added to that part once a slice misses it, so the bits are eager's.
#pragma once

#include "runtime/context.h"

namespace kiln {

// Records `result = total + addend`, where the result may be the total itself. Returns false if the
// caller has to record it, as the trace's next node.
bool append_slice_sum(const Context::Lock& lock, Trace& trace, const TensorView& result,
                      const TensorView& total, const TensorView& addend);

}  // namespace kiln
