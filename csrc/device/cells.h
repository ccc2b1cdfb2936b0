// A recurrent layer's loop over time, after its input's projection, and the gradient of that. Each
// is one operator for both directions. compiler/cell.h gives the layouts.
//
// Where autograd or a transform has to see inside, they run as the operators that they are made of.
#pragma once

#include <ATen/core/TensorBody.h>

#include <vector>

#include "compiler/cell.h"

namespace kiln::cells {

using at::Tensor;
using Tensors = std::vector<Tensor>;

void define_operators();

struct Loop {
  Cell cell;
  std::vector<int64_t> sizes;  // the rows of each time step
  Tensor batch_sizes;          // the same on the device, if the batch is packed
  Tensors weights;             // of the hidden vector, for each direction
};

struct Advanced {
  Tensor output;
  Tensors states;
  Tensor saved;
};

struct Retreated {
  Tensor gradients;
  Tensors of_states;
};

// `inputs` has a projection for each direction, and `biases` the hidden vector's, if it has any.
Advanced advance(const Loop& loop, at::TensorList states, at::TensorList inputs,
                 at::TensorList biases, bool saves);
Retreated retreat(const Loop& loop, at::TensorList of_states, const Tensor& of_output,
                  const Tensor& saved);

}  // namespace kiln::cells
