#include "cpu/handwritten/loops/table.h"

namespace kiln::cpu {

const VectorLoops& avx512_loops() { return kLoops; }

}  // namespace kiln::cpu
