// Gradients that the program hands to autograd on the wrong side, as a script for the CPU does.
#pragma once

#include <pybind11/pybind11.h>

namespace kiln {

void bind_gradients(pybind11::module_& module);

}  // namespace kiln
