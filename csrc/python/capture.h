// The bindings behind torch.compile's backend and scan.
#pragma once

#include <pybind11/pybind11.h>

namespace kiln {

void bind_capture(pybind11::module_& module);

}  // namespace kiln
