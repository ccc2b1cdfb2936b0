// Splits a fused group into what the machine code depends on and the arguments of each launch.
#pragma once

#include "compiler/blanks.h"
#include "compiler/group.h"
#include "compiler/plan.h"

namespace kiln {

// Fills all of `step` but its kernel, and returns the description of that kernel. Its body is empty
// for a stand-alone hand-written kernel.
KernelSpec make_loop_nest(Group group, Step& step, Blanks& blanks);

}  // namespace kiln
