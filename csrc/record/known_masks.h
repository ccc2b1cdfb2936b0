// Indexes by a boolean mask without a cut, if the mask does not depend on the pending work.
//
// Graph networks take `out[train_mask]`, and `edges[:, edges[0] != edges[1]]` in each layer. A cut
// there would store all that the backward pass needs, which is a tensor of edges by features.
#pragma once

#include "record/tensor.h"

namespace kiln {

// Replaces each mask in a list of indices by the positions where it is true. Returns false, and
// changes nothing, if a mask needs a cut or does not fit the tensor.
bool replace_known_masks(const at::Tensor& indexed, c10::IValue& indices);

}  // namespace kiln
