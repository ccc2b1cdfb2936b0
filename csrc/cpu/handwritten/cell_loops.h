// The pointwise work of one step of a recurrent layer, for some rows and columns of its state.
#pragma once

#include <cstdint>

namespace kiln::cpu {

// The parts of a row are CellState::width apart.
struct CellRows {
  float* data;
  int64_t stride;
};

// It is updated in place, and can be written up to a whole vector.
struct CellState {
  int64_t rows;
  int64_t columns;
  int64_t width;
  CellRows hidden;
  CellRows cell;
};

struct CellAdvance {
  CellRows projections;  // of the hidden vectors and the weight, with a panel for each gate
  const float* bias;     // or null
  CellRows inputs;
  CellRows output;
  CellRows saved;  // or null
};

// The state is then a gradient. The hidden vector's path through the weight is left to the caller.
struct CellRetreat {
  CellRows of_output;
  CellRows saved;
  CellRows gradients;
};

struct CellLoops {
  void (*advance)(const CellState& state, const CellAdvance& step);
  void (*retreat)(const CellState& state, const CellRetreat& step);
};

}  // namespace kiln::cpu
