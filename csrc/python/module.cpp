// The extension module, torch_kiln._C. Only this folder includes Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "device/device.h"
#include "record/generator.h"
#include "record/probe.h"
#include "runtime/context.h"
#include "runtime/metrics.h"

namespace kiln {
namespace {

namespace py = pybind11;

// Whoever holds the lock may be about to ask for the GIL.
void wait_without_gil(Context::Lock& lock) {
  std::optional<py::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  lock.lock();
}

void sync(bool is_users_call) {
  static Counter& steps = counter("MarkStep");
  if (is_users_call) steps.add();
  Context::instance().sync();
}

bool holds_error(const at::Tensor& tensor) {
  if (!is_kiln(tensor)) return false;
  const Buffer& buffer = *view_of(tensor).buffer;
  const Context::Lock lock = Context::instance().lock();
  return static_cast<bool>(buffer.error);
}

size_t graph_count() {
  Context& context = Context::instance();
  const Context::Lock lock = context.lock();
  return context.plans(lock).graph_count();
}

void clear_caches() {
  clear_probes();
  Context& context = Context::instance();
  const Context::Lock lock = context.lock();
  context.plans(lock).clear();
}

auto timings() {
  std::map<std::string, std::tuple<int64_t, int64_t, std::vector<int64_t>>> values;
  for (const auto& [name, data] : timing_values()) {
    values[name] = {data.count, data.total_ns, data.recent_ns};
  }
  return values;
}

}  // namespace
}  // namespace kiln

// NOLINTNEXTLINE(readability-identifier-naming): Python names the entry point
PYBIND11_MODULE(_C, module) {
  using namespace kiln;
  Context::hooks().wait_for = wait_without_gil;

  // The wrapper gives PyTorch's errors and warnings their Python types.
  module.def("register_device", torch::wrap_pybind_function(register_device));
  module.def("sync", torch::wrap_pybind_function_no_gil(kiln::sync));
  module.def("holds_error", torch::wrap_pybind_function(holds_error));
  module.def("default_generator", [] { return default_generator(); });
  module.def("graph_count", graph_count);
  module.def("clear_caches", clear_caches);
  module.def("counters", counter_values);
  module.def("timings", timings);
  module.def("clear_metrics", clear_metrics);
  module.def("host_isa", [] { return cpu::isa_name(cpu::host_isa()); });
}
