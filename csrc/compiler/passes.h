// From a trace to a plan.
#pragma once

#include <vector>

#include "compiler/plan.h"
#include "compiler/traits.h"

namespace kiln {

class Blanks;
class Measures;
class Trace;

struct PlanOptions {
  Traits traits;
  bool fuse = true;         // otherwise ATen runs every node
  int64_t guard_bytes = 0;  // left free on each side of a temporary
};

// `kept` marks the buffers whose contents must outlive the run. The plan depends on the bindings
// only through its offset checks.
Plan make_plan(const Trace& trace, const std::vector<bool>& kept, const PlanOptions& options,
               const KernelSource& kernels);

// As make_plan, without the last pass, which places the buffers. Notes in `blanks` what may vary.
Plan make_steps(const Trace& trace, const std::vector<bool>& kept, const PlanOptions& options,
                const KernelSource& kernels, Measures& measures, Blanks& blanks);

}  // namespace kiln
