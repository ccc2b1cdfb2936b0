// From a trace to a plan.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "compiler/plan.h"

namespace kiln {

class Trace;

using KernelSource = std::function<std::shared_ptr<const Kernel>(const KernelSpec&)>;

// `kept` marks the buffers whose contents must outlive the run. Without `fuse`, ATen runs every
// node. The plan depends on the bindings only through its guards.
Plan make_plan(const Trace& trace, const std::vector<bool>& kept, bool fuse,
               const KernelSource& kernels);

}  // namespace kiln
