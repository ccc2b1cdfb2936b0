#include "cpu/handwritten/loops/table.h"

namespace kiln::cpu {

const VectorLoops& baseline_loops() { return kLoops; }

}  // namespace kiln::cpu
