// What happens to the rest of a trace after a failure. Each function ends by throwing it.
#pragma once

#include <exception>

#include "runtime/job.h"

namespace kiln {

// The steps before `failed_step` have run. The remaining nodes run one by one through ATen, in the
// program's order, except those that depend on the failure and later writes to tensors that existed
// before the trace. `error` is null for a kernel's failed check, which ATen then raises properly.
[[noreturn]] void recover(Frame& frame, size_t failed_step, const std::exception_ptr& error);

// The same before the first step, when the plan's memory could not be allocated.
[[noreturn]] void recover_unstarted(Frame& frame, const std::exception_ptr& error);

}  // namespace kiln
