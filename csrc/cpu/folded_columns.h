// Runs a column reduction with few, dense columns by treating several rows ("folds") as one line.
#pragma once

#include "cpu/nest.h"

namespace kiln::cpu {

// How many neighbouring lines to take as one, which is 1 if the launch does not suit.
int64_t choose_folds(const Nest& nest);
void run_folded_columns(Nest& nest, int64_t folds);

}  // namespace kiln::cpu
