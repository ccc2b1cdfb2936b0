// Bindings that observe a function's calls, and replay them.
#pragma once

#include <pybind11/pybind11.h>

namespace kiln {

void bind_observer(pybind11::module_& module);
void bind_replay(pybind11::module_& module);

}  // namespace kiln
