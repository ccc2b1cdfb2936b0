// Matmuls on AMX tiles. A packed panel already has the layout that the tiles need.
#pragma once

#include "cpu/handwritten/vector_loops.h"

namespace kiln::cpu {

// Replaces the matmul loops for bfloat16 pairs and int8 quads. `loops` must be the AVX-512 set.
void use_amx(VectorLoops& loops);

}  // namespace kiln::cpu
