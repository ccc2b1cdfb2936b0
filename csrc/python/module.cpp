// The extension module, torch_kiln._C. Only this folder includes Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "capture/captured_call.h"
#include "cpu/census.h"
#include "cpu/isa.h"
#include "device/device.h"
#include "graph/packed.h"
#include "operators/entry.h"
#include "python/capture.h"
#include "python/embedding.h"
#include "python/gradients.h"
#include "python/replay.h"
#include "python/user_line.h"
#include "record/compound.h"
#include "record/generator.h"
#include "record/probe.h"
#include "record/shared_memory.h"
#include "runtime/choose_target.h"
#include "runtime/context.h"
#include "runtime/explain/journal.h"
#include "runtime/region.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln {
namespace {

namespace py = pybind11;

void without_gil(c10::function_ref<void()> work) {
  std::optional<py::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  work();
}

// Calls action(context, lock). It must return a copy: Python objects are made after the lock is
// gone.
template <typename Action>
auto locked(const Action& action) {
  Context& context = Context::instance();
  return action(context, context.quiet_lock());
}

void sync(bool waits) {
  made_once([] { return &counter("MarkStep"); })->add();
  Context& context = Context::instance();
  const Context::Lock lock = context.lock();
  context.cut(lock, {Cause::Kind::Sync});
  if (waits) context.confirm(lock);
}

bool holds_error(const at::Tensor& tensor) {
  return is_kiln(tensor) && !is_compound(tensor) &&
         view_of(tensor).buffer->state() == Buffer::State::Failed;
}

void mark_state(const at::Tensor& tensor) {
  if (!is_kiln(tensor) || !is_plain(tensor) || is_placeholder(tensor)) return;
  if (Buffer* buffer = Buffer::at_address(tensor.storage().data()).first) buffer->is_state = true;
}

// Not for a GPU that is too old, for example. Its graphs then run as they are.
bool can_compile_for(c10::Device device) {
  try {
    const Context::TargetScope scope(device);
  } catch (const c10::Error& error) {
    TORCH_WARN_ONCE(error.msg(), ". Graphs on ", device, " are not compiled");
    return false;
  }
  return has_target(device.type());
}

void bind_device(py::module_& module) {
  // The wrappers give PyTorch's errors and warnings their Python types.
  module.def("register_device", torch::wrap_pybind_function(register_device));
  module.def("native_device", [] { return Context::instance().target().native_device(); });
  module.def("can_compile_for", torch::wrap_pybind_function(can_compile_for));
  module.def("register_xla_alias", torch::wrap_pybind_function(register_xla_alias));
  module.def("sync", torch::wrap_pybind_function_no_gil(kiln::sync));
  module.def("wait", torch::wrap_pybind_function_no_gil(
                         [](bool is_exit) { Context::instance().wait(is_exit); }));
  module.def("end_optimizer_step", torch::wrap_pybind_function_no_gil([] {
               Context::instance().cut(Cause::Kind::OptimizerStep);
             }));
  module.def("end_timed_statement", torch::wrap_pybind_function_no_gil([] {
               Context& context = Context::instance();
               const Context::Lock lock = context.lock();
               context.cut(lock, {Cause::Kind::Timer});
               context.confirm(lock);
             }));
  module.def("begin_update", [] { Context::instance().begin_update(); });
  module.def("end_update", [] { Context::instance().end_update(); });
  module.def("undo_update",
             torch::wrap_pybind_function_no_gil([] { Context::instance().undo_update(); }));
  module.def("mark_state", mark_state);
  module.def("holds_error", torch::wrap_pybind_function(holds_error));
  module.def("failure_count", [] { return Context::instance().failures(); });
  module.def("default_generator", [] { return default_generator(); });
}

// A Scope's __enter__ and __exit__. Were they Python, Ctrl-C could stop either halfway, and leave
// the thread inside the region for good.
void enter_scope(py::handle scope) {
  const auto region = scope.attr("_choose_region")().cast<std::shared_ptr<StepRegion>>();
  without_gil([&] { Context::instance().enter(region); });
}

void exit_scope(py::handle scope, py::handle kind, py::handle /*error*/, py::handle /*traceback*/) {
  const bool has_failed = !kind.is_none();
  without_gil([&] { Context::instance().leave(has_failed); });
  if (!has_failed) scope.attr("_finish")();
}

void bind_regions(py::module_& module) {
  py::class_<StepRegion, std::shared_ptr<StepRegion>>(module, "Region")
      .def(py::init<std::string, bool, std::optional<size_t>>());
  const py::is_method as_method{py::none()};
  module.attr("enter_scope") =
      py::cpp_function(torch::wrap_pybind_function(enter_scope), as_method);
  module.attr("exit_scope") = py::cpp_function(torch::wrap_pybind_function(exit_scope), as_method);
}

void bind_shared_memory(py::module_& module) {
  module.def("share_with_host", torch::wrap_pybind_function(share_with_host));
  module.def("is_shared_with_device", torch::wrap_pybind_function(is_shared_with_device));
  module.def("shared_margin", shared_margin);
  module.def(
      "place_in_host_memory", torch::wrap_pybind_function([](py::handle storage, py::handle host) {
        place_in_host_memory(torch::createStorage(storage.ptr()), torch::createStorage(host.ptr()));
      }));
}

void bind_caches(py::module_& module) {
  module.def("graph_count", [] {
    return locked(
        [](Context& context, const auto& lock) { return context.plans(lock).graph_count(); });
  });
  module.def("packed_bytes", packed::total_bytes);
  module.def("set_packed_limit", packed::set_limit);
  module.def("clear_caches", [] {
    clear_probes();
    locked([](Context& context, const auto& lock) {
      for (Engine& engine : context.engines(lock)) {
        engine.plans.clear();
        engine.kernels.clear();
      }
    });
  });
  module.def("move_disk_cache", [](const std::string& folder, bool is_read_only) {
    locked([&](Context& context, const auto& lock) {
      for (Engine& engine : context.engines(lock))
        engine.kernels.disk().move_to(folder, is_read_only);
    });
  });

  const auto disk = [] {
    return locked([](Context& context, const auto& lock) { return context.kernels(lock).disk(); });
  };
  module.def("clear_disk_cache", [disk] { disk().clear(); });
  module.def("disk_cache_info", [disk] {
    const DiskCache cache = disk();
    const DiskCache::Usage usage = cache.usage();
    return py::make_tuple(py::bytes(cache.folder().native()), usage.files, usage.bytes,
                          DiskCache::kMaxBytes);
  });
}

py::tuple as_tuple(const Journal::Box& box) {
  return py::make_tuple(box.name, box.is_kernel, box.operators, box.cause, box.advice, box.line,
                        box.inputs);
}

// Lists of tuples, each in the order of its class's fields in torch_kiln/_explain.
py::tuple read_journal(const Journal& live) {
  const Journal journal = locked([&](Context&, const auto&) { return live; });
  py::list cuts;
  py::list graphs;
  py::list kernels;
  py::list costs;
  py::dict drawings;
  for (const Journal::Cut& cut : journal.cuts) {
    cuts.append(py::make_tuple(cut.cause, cut.advice, cut.line, cut.graph, cut.operators,
                               cut.is_new_plan, cut.ends_step, cut.start_ns, cut.duration_ns));
  }
  for (const auto& [id, cut, difference] : journal.graphs) {
    graphs.append(py::make_tuple(id, difference.text, difference.advice, difference.line, cut));
  }
  for (const Journal::NewKernel& kernel : journal.kernels) {
    kernels.append(py::make_tuple(kernel.name, kernel.cause, kernel.line, kernel.cut,
                                  kernel.is_from_disk, kernel.duration_ns));
  }
  for (const auto& [key, cost] : journal.costs)
    costs.append(py::make_tuple(as_tuple(cost.box), cost.runs, cost.duration_ns));
  for (const auto& [id, boxes] : journal.drawings) {
    py::list drawing;
    for (const Journal::Box& box : boxes) drawing.append(as_tuple(box));
    drawings[py::int_(id)] = drawing;
  }
  return py::make_tuple(cuts, graphs, kernels, costs, drawings);
}

auto timings() {
  std::map<std::string, std::tuple<int64_t, int64_t, std::vector<int64_t>>> values;
  for (const auto& [name, data] : timing_values()) {
    values[name] = {data.count, data.total_ns, data.recent_ns};
  }
  return values;
}

void bind_reports(py::module_& module) {
  py::class_<Journal, std::shared_ptr<Journal>>(module, "Journal")
      .def(py::init<>())
      .def("read", read_journal);
  module.def("watch", [](const std::shared_ptr<Journal>& journal, bool is_on) {
    locked([&](Context& context, const auto& lock) { context.watch(lock, journal, is_on); });
  });
  module.def("raise_debug_level", [](int level) {
    locked([&](Context& context, const auto& lock) { context.raise_debug_level(lock, level); });
  });
  module.def("set_foreign_folders", set_foreign_folders);
  module.def("counters", counter_values);
  module.def("timings", timings);
  module.def("clear_metrics", clear_metrics);
}

void bind_test_support(py::module_& module) {
  module.def("host_isa", [] { return cpu::isa_name(cpu::host_isa()); });
  module.def("count_tasks", [](int64_t threads, const py::function& work) {
    const cpu::Census census(threads);
    work();
    return census.loops;
  });
  module.def("set_fusion", [](bool fuse) {
    locked([&](Context& context, const auto& lock) { context.settings(lock).fuse = fuse; });
  });
  module.def("lowered_operators", [] {
    std::set<std::string_view> names;
    for (const Entry& entry : all_entries()) {
      if (entry.lower != nullptr) names.insert(entry.name.substr(0, entry.name.find('.')));
    }
    return names;
  });
}

}  // namespace
}  // namespace kiln

// NOLINTNEXTLINE(readability-identifier-naming): Python names the entry point
PYBIND11_MODULE(_C, module) {
  using namespace kiln;
  Context::hooks().without_gil = without_gil;
  Context::hooks().user_line = user_line;
  bind_device(module);
  bind_regions(module);
  bind_shared_memory(module);
  bind_gradients(module);
  bind_caches(module);
  bind_capture(module);
  bind_replay(module);
  bind_reports(module);
  bind_embedding(module);
  bind_test_support(module);
}
