// KILN_GUARDS=1: guard bytes on both sides of every buffer detect a kernel's out-of-bounds stores.
#pragma once

#include "runtime/job.h"

namespace kiln {

inline constexpr int64_t kGuardBytes = 128;

// A target whose every allocation has room for the guard bytes. New memory is all ones, which reads
// as NaN.
std::unique_ptr<Target> with_guards(std::unique_ptr<Target> target);

void set_guards(const Step& step, const Frame& frame);
void check_guards(const Step& step, const Frame& frame);

}  // namespace kiln
