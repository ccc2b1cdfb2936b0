#pragma once

#include <pybind11/pybind11.h>

namespace kiln {

void bind_embedding(pybind11::module_& module);

}  // namespace kiln
