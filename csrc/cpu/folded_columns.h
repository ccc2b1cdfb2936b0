// Runs a kernel over narrow, dense columns with several of their lines side by side, as one.
#pragma once

#include "cpu/nest.h"

namespace kiln::cpu {

// How many neighbouring lines to take as one, which is 1 if the launch does not suit.
int64_t choose_folds(const Nest& nest);
void run_folded_columns(Nest& nest, int64_t folds);

}  // namespace kiln::cpu
