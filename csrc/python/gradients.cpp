#include "python/gradients.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>

#include "record/host_operands.h"

namespace kiln {
namespace {

namespace py = pybind11;

py::object gradient_on(py::object gradient, c10::Device device) {
  if (!THPVariable_Check(gradient.ptr())) return gradient;
  const at::Tensor& given = THPVariable_Unpack(gradient.ptr());
  if (device.type() == kKiln && given.is_cpu()) return py::cast(operand_on_device(given));
  if (device.is_cpu() && is_kiln(given)) return py::cast(operand_on_host(given));
  return gradient;
}

// What a custom function's backward() has returned, each on the device of its input.
py::object beside_inputs(py::handle context, const py::object& returned) {
  const auto& function = *reinterpret_cast<const THPFunction*>(context.ptr());
  const bool is_tuple = py::isinstance<py::tuple>(returned);
  py::list gradients(is_tuple ? py::tuple(returned) : py::tuple(py::make_tuple(returned)));
  const size_t count = std::min(gradients.size(), function.is_variable_input.size());
  size_t input = 0;
  for (size_t at = 0; at < count && input < function.input_info.size(); ++at) {
    if (function.is_variable_input[at])
      gradients[at] = gradient_on(gradients[at], function.input_info[input++].device);
  }
  return is_tuple ? py::tuple(gradients) : py::object(gradients[0]);
}

}  // namespace

void bind_gradients(py::module_& module) {
  module.def("gradient_on", torch::wrap_pybind_function(gradient_on));
  module.def("beside_inputs", torch::wrap_pybind_function(beside_inputs));
}

}  // namespace kiln
