// Turns a call of an operator into a node of the pending trace.
#pragma once

#include "record/signature.h"

namespace kiln {

// Replaces the arguments on the stack with the results, which have their metadata but no contents
// yet. An operator that cannot wait runs at once.
void record(const Signature& signature, torch::jit::Stack& stack);

}  // namespace kiln
