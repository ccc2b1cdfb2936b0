// Moves gradients that the program hands to autograd on the wrong device, as a script written for
// the CPU does.
#pragma once

#include <pybind11/pybind11.h>

namespace kiln {

void bind_gradients(pybind11::module_& module);

}  // namespace kiln
