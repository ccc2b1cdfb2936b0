// Splits a fused group into what machine code depends on and what each launch is told.
#pragma once

#include "compiler/blanks.h"
#include "compiler/group.h"
#include "compiler/plan.h"

namespace kiln {

// Fills all of `step` but its kernel, and returns the description of that kernel. Its body is empty
// for a routine that stands alone.
KernelSpec make_loop_nest(Group group, Step& step, Blanks& blanks);

}  // namespace kiln
