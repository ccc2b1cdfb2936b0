// Products of words in AMX's tiles. A panel has the layout that they want already.
#pragma once

#include "cpu/handwritten/vector_loops.h"

namespace kiln::cpu {

// In place of those for bfloat16 pairs and int8 quads. The loops must be AVX-512's.
void use_amx(VectorLoops& loops);

}  // namespace kiln::cpu
