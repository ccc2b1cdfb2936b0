#include "capture/observer.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <unordered_set>

#include "python/replay.h"
#include "python/user_line.h"
#include "support/metrics.h"

namespace kiln {
namespace {

namespace py = pybind11;

// Collects the code that the calling thread runs. A profiler that was there keeps working.
class CodeLog {
 public:
  void begin(py::handle self) {
    const PyThreadState* thread = PyThreadState_Get();
    outer_function_ = thread->c_profilefunc;
    outer_object_ = py::reinterpret_borrow<py::object>(thread->c_profileobj);
    capsule_ = py::capsule(this);
    self_ = py::reinterpret_borrow<py::object>(self);
    PyEval_SetProfile(on_event, capsule_.ptr());
  }

  void end() {
    if (PyThreadState_Get()->c_profilefunc == on_event)
      PyEval_SetProfile(outer_function_, outer_object_.ptr());
    self_ = {};
  }

  py::list entries;  // each code with its globals

 private:
  static int on_event(PyObject* capsule, PyFrameObject* frame, int event, PyObject* arg) {
    auto& log = *static_cast<CodeLog*>(PyCapsule_GetPointer(capsule, nullptr));
    if (event == PyTrace_CALL) {
      const auto code =
          py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
      if (log.seen_.insert(code.ptr()).second)
        log.entries.append(
            py::make_tuple(code, py::reinterpret_steal<py::object>(PyFrame_GetGlobals(frame))));
    }
    return log.outer_function_ == nullptr
               ? 0
               : log.outer_function_(log.outer_object_.ptr(), frame, event, arg);
  }

  std::unordered_set<const PyObject*> seen_;
  Py_tracefunc outer_function_ = nullptr;
  py::object outer_object_;
  py::object capsule_;
  py::object self_;  // alive for as long as it is called
};

void bind_script(py::module_& module) {
  py::class_<Script, std::shared_ptr<Script>>(module, "Script")
      .def_property_readonly("bytes", &Script::bytes)
      .def_property_readonly("segment_count",
                             [](const Script& script) { return script.segments.size(); })
      .def("variant", [](const Script& script) { return script.variant; })
      .def("scalars",
           [](const Script& script) {
             py::list values;
             for (const Script::Scalar& scalar : script.scalars) {
               const c10::IValue& value = script.value_of(scalar);
               values.append(value.isInt() ? py::cast(value.toInt()) : py::cast(value.toDouble()));
             }
             return values;
           })
      .def("line_of_scalar", [](const Script& script,
                                size_t index) { return script.line_of(script.scalars.at(index)); })
      .def("reads",
           [](const Script& script) {
             std::vector<std::tuple<size_t, int64_t, SourceLine>> reads;
             for (size_t index = 0; index < script.segments.size(); ++index) {
               if (const auto& read = script.segments[index].read)
                 reads.emplace_back(index, read->bits, read->line);
             }
             return reads;
           })
      .def("first_difference",
           [](const Script& left, const Script& right) { return first_difference(left, right); });
}

}  // namespace

void bind_observer(py::module_& module) {
  using Kind = Script::Variable::Kind;
  bind_script(module);
  py::class_<CodeLog>(module, "CodeLog")
      .def(py::init<>())
      .def("begin", [](py::handle self) { self.cast<CodeLog&>().begin(self); })
      .def("end", &CodeLog::end)
      .def_readonly("entries", &CodeLog::entries);
  py::class_<Observer>(module, "Observer")
      .def(py::init(
          torch::wrap_pybind_function([](const std::vector<at::Tensor>& tensors, bool is_update) {
            counter(is_update ? "RecordedUpdate" : "RecordedCall").add();
            return std::make_unique<Observer>(tensors);
          })))
      .def("listen",
           [](Observer& observer, bool is_on) { Listener::exchange(is_on ? &observer : nullptr); })
      .def("end_segment", &Observer::end_segment)
      .def("begin_update", &Observer::begin_update)
      .def("note_gap", &Observer::note_gap)
      .def("add_result",
           torch::wrap_pybind_function([](Observer& observer, const at::Tensor& tensor) {
             return observer.add_result(tensor);
           }))
      .def("find_leak", &Observer::find_leak)
      .def("used_tensors", [](const Observer& it) { return it.tensors_of(Kind::Window); })
      .def("uploaded_tensors", [](const Observer& it) { return it.tensors_of(Kind::Upload); })
      .def("has_constants",
           [](const Observer& it) { return !it.tensors_of(Kind::Constant).empty(); })
      .def("finish", &Observer::finish)
      .def("refusal",
           [](const Observer& observer) -> std::optional<std::pair<std::string, SourceLine>> {
             const std::optional<Observer::Refusal>& refusal = observer.refusal();
             if (!refusal) return std::nullopt;
             return std::pair(refusal->text, refusal->line);
           });
  module.def("user_line", user_line);
  module.def("to_float32",
             [](double number) { return static_cast<double>(static_cast<float>(number)); });
}

}  // namespace kiln
