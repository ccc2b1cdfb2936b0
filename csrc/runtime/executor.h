// Runs a plan's steps on a trace's bindings.
#pragma once

#include "compiler/plan.h"

namespace kiln {

class Trace;

// If it throws, every buffer holds either a value that the program gave it, or the error.
void execute(const Plan& plan, Trace& trace, Target& target);

}  // namespace kiln
