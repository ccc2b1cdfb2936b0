// Infers the shapes of an operator that has no rule, by running its kernel once on zeros and
// caching the answer.
//
// Unlike the Meta device this needs no Python, covers every operator, and gives exactly eager's
// strides. It costs one more run of the operator for each new set of sizes.
#pragma once

#include "operators/shape_call.h"
#include "record/signature.h"

namespace kiln {

// False if the operator refused the call or the zeros. Running it for real then tells which.
bool probe_shapes(const Signature& signature, Args args, Inference& inference);

void clear_probes();

}  // namespace kiln
