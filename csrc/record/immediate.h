// Operators that cannot wait: the trace is cut, and they run at the call.
#pragma once

#include "record/signature.h"

namespace kiln {

// Replaces the arguments on the stack with the results.
void run_at_once(const Signature& signature, torch::jit::Stack& stack);

}  // namespace kiln
