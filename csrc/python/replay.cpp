#include "python/replay.h"

#include <ATen/SavedTensorHooks.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <array>
#include <set>

#include "capture/captured_call.h"
#include "capture/replay.h"
#include "python/facts.h"
#include "support/metrics.h"
#include "support/torch_versions.h"

namespace kiln {
namespace {

namespace py = pybind11;

// These two have counterparts in torch_kiln/_replay/actions.py, which says what they mean.
enum class Act : uint8_t {
  Run,
  Splice,
  Assign,
  Release,
  Count,
  Bump,
  RequireGradient,
  Step,
  EndUpdate
};
enum class Origin : uint8_t { Constant, Found, Made, MadeSpent, Computed };

struct Reference {
  Origin origin;
  size_t index;
};

struct Action {
  Act act;
  size_t subject;  // a segment or a fact
  Reference value;
};

py::object checked(PyObject* made) {
  if (made == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

// A script, with the facts under which it holds and what the call does around it. Its Python
// objects are borrowed from the subclass, where the collector can see them. The GIL protects it.
struct Recording {
  Facts facts;
  std::shared_ptr<Script> script;
  std::vector<size_t> tensors;  // facts
  std::vector<size_t> sources;  // facts: numbers, or counters on the host
  py::handle compute;           // from the sources to a tuple of numbers, or to None
  std::vector<std::pair<size_t, size_t>> links;  // a scalar, and the number that it takes
  std::vector<Action> actions;
  std::vector<Reference> leaves;
  py::handle constants;
  py::handle assemble;  // from a tuple of the leaves to the result; None if that is the one leaf
  size_t counter_count = 0;  // that the actions fill
  Counter* count = nullptr;
  int64_t replays = 0;
  int64_t next_check = 0;
};

// One attempt to replay a call.
class Attempt {
 public:
  explicit Attempt(Recording& recording) : recording_(recording) {}

  // Changes nothing.
  bool prepare(std::span<PyObject* const> roots) {
    if (!recording_.facts.check(roots, found_)) return false;
    for (const size_t fact : recording_.tensors)
      tensors_.push_back(&THPVariable_Unpack(found_[fact]));
    Replay& replay = replay_.emplace(*recording_.script, tensors_);
    return replay.bind() && are_counters_apart() &&
           (recording_.compute.is_none() || compute_numbers(replay));
  }

  // Null if the host read another value. Nothing has changed then.
  py::object perform() {
    made_.resize(recording_.script->results.size());
    for (const Action& action : recording_.actions) {
      if (!perform(action)) return {};
    }
    if (recording_.assemble.is_none()) return value_of(recording_.leaves.front());
    const py::tuple leaves(recording_.leaves.size());
    for (size_t at = 0; at < recording_.leaves.size(); ++at)
      leaves[at] = value_of(recording_.leaves[at]);
    return checked(PyObject_CallOneArg(recording_.assemble.ptr(), leaves.ptr()));
  }

  // Performs it once more, on the objects that it has found already.
  py::object repeat() {
    made_.clear();
    replay().rewind();
    return perform();
  }

 private:
  Replay& replay() { return *replay_; }  // NOLINT(bugprone-unchecked-optional-access): prepared

  bool are_counters_apart() const {
    c10::SmallVector<const void*, 16> addresses;
    for (const Action& action : recording_.actions) {
      if (action.act == Act::Count)
        addresses.push_back(THPVariable_Unpack(found_[action.subject]).const_data_ptr());
    }
    std::ranges::sort(addresses);
    const auto distinct = std::ranges::unique(addresses).begin() - addresses.begin();
    return std::cmp_equal(distinct, recording_.counter_count);
  }

  bool compute_numbers(Replay& replay) {
    const py::tuple sources(recording_.sources.size());
    for (size_t at = 0; at < recording_.sources.size(); ++at) {
      PyObject* source = found_[recording_.sources[at]];
      PyTuple_SET_ITEM(sources.ptr(), at, as_plain_number(source));
    }
    numbers_ = checked(PyObject_Call(recording_.compute.ptr(), sources.ptr(), nullptr));
    if (numbers_.is_none()) return false;
    return std::ranges::all_of(recording_.links, [&](const auto& link) {
      PyObject* number = PyTuple_GET_ITEM(numbers_.ptr(), link.second);
      if (PyFloat_CheckExact(number))
        return replay.set_scalar(link.first, PyFloat_AS_DOUBLE(number));
      if (!PyLong_CheckExact(number)) return false;
      int overflow = 0;
      const int64_t whole = PyLong_AsLongLongAndOverflow(number, &overflow);
      return overflow == 0 && replay.set_scalar(link.first, whole);
    });
  }

  static PyObject* as_plain_number(PyObject* source) {
    if (PyFloat_CheckExact(source) || PyLong_CheckExact(source)) return Py_NewRef(source);
    return PyFloat_FromDouble(PyFloat_Check(source) ? PyFloat_AS_DOUBLE(source)
                                                    : count_in(THPVariable_Unpack(source)));
  }

  static double count_in(const at::Tensor& counter) {
    const void* data = counter.const_data_ptr();
    return counter.scalar_type() == DType::Float ? *static_cast<const float*>(data)
                                                 : *static_cast<const double*>(data);
  }

  static void set_count(const at::Tensor& counter, double count) {
    if (counter.scalar_type() == DType::Float) {
      *static_cast<float*>(counter.mutable_data_ptr()) = static_cast<float>(count);
    } else {
      *static_cast<double*>(counter.mutable_data_ptr()) = count;
    }
  }

  py::object make(size_t index, bool is_spent) {
    if (made_[index]) return made_[index];
    at::Tensor tensor = replay().make_result(index);
    if (is_spent) {
      torch::autograd::set_history(tensor, torch_versions::make_node<torch::autograd::Error>(
                                               "kiln: the backward pass through this tensor has "
                                               "run already, inside a replayed function"));
    }
    return made_[index] = checked(THPVariable_Wrap(std::move(tensor)));
  }

  py::object value_of(const Reference& reference) {
    const auto [origin, index] = reference;
    if (origin == Origin::Made || origin == Origin::MadeSpent)
      return make(index, origin == Origin::MadeSpent);
    if (origin == Origin::Found) return py::reinterpret_borrow<py::object>(found_[index]);
    PyObject* table = origin == Origin::Computed ? numbers_.ptr() : recording_.constants.ptr();
    return py::reinterpret_borrow<py::object>(PyTuple_GET_ITEM(table, index));
  }

  // Some optimizers assign `.data` now and then.
  void follow_step() {
    const auto has_its_layout = [&](const Script::Anchor& anchor) {
      return recording_.facts.has_same_layout(recording_.tensors[anchor.tensor], found_);
    };
    TORCH_CHECK(
        std::ranges::all_of(recording_.script->anchors, has_its_layout) && replay().bind_again(),
        "kiln: an optimizer's step has changed the layout of a tensor, or what it overlaps, in "
        "the middle of a replayed function. Take that step outside the function");
  }

  bool perform(const Action& action) {
    const auto tensor = [&]() -> const at::Tensor& {
      return THPVariable_Unpack(found_[action.subject]);
    };
    switch (action.act) {
      case Act::Run:
        return replay().run(action.subject);
      case Act::Splice:
        replay().splice_update(action.subject);
        break;
      case Act::Assign:
        recording_.facts.assign(action.subject, found_, value_of(action.value).ptr());
        break;
      case Act::Release:
        recording_.facts.assign(action.subject, found_, Py_None);
        found_.forget(action.subject);
        break;
      case Act::Count:
        set_count(tensor(), value_of(action.value).cast<double>());
        break;
      case Act::Bump:
        tensor().unsafeGetTensorImpl()->bump_version();
        break;
      case Act::RequireGradient:
        tensor().set_requires_grad(value_of(action.value).ptr() == Py_True);
        break;
      case Act::EndUpdate:
        Context::hooks().without_gil([] { Context::instance().cut(Cause::Kind::OptimizerStep); });
        break;
      case Act::Step:
        checked(PyObject_CallOneArg(value_of(action.value).ptr(), found_[action.subject]));
        follow_step();
    }
    return true;
  }

  Recording& recording_;
  Facts::Found found_;
  c10::SmallVector<const at::Tensor*, 16> tensors_;
  std::optional<Replay> replay_;
  py::object numbers_;
  c10::SmallVector<py::object, 4> made_;
};

// Inside a backward pass, a tracer, a checkpoint or a region that must not be cut, a call is part
// of a larger computation and cannot be replayed alone.
bool may_replay() {
  return torch::autograd::get_current_graph_task_id() < 0 &&
         !at::SavedTensorDefaultHooks::get_hooks() && can_replay_at_once(kiln_device());
}

// Null after an error, and if no recording has run. In that case `due` becomes None, or a recording
// that holds but is due for a check.
PyObject* try_recordings(PyObject* recordings, std::span<PyObject* const> roots, py::object& due) {
  HANDLE_TH_ERRORS
  const bool tries = PyList_GET_SIZE(recordings) > 0 && may_replay();
  for (Py_ssize_t index = 0; tries && index < PyList_GET_SIZE(recordings); ++index) {
    const auto held = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(recordings, index));
    auto& recording = held.cast<Recording&>();
    Attempt attempt(recording);
    if (!attempt.prepare(roots)) continue;
    if (recording.replays >= recording.next_check) {
      due = held;
      return nullptr;
    }
    py::object result = attempt.perform();
    if (!result) continue;
    ++recording.replays;
    recording.count->add();
    return result.release().ptr();
  }
  due = py::none();
  return nullptr;
  END_HANDLE_TH_ERRORS
}

// The arguments are a list of recordings, the function to call if none runs, and the three roots:
// the function, its `args` and its `kwargs`. The fallback gets the roots, and a recording that is
// due.
PyObject* replay_call(PyObject* /*module*/, PyObject* const* args, Py_ssize_t count) {
  if (count != 5 || !PyList_Check(args[0]))
    return PyErr_Format(PyExc_TypeError, "expected a list and four more arguments");
  py::object due;
  PyObject* result = try_recordings(args[0], {args + 2, 3}, due);
  if (!due || PyErr_Occurred() != nullptr) return result;
  const std::array<PyObject*, 4> passed{args[2], args[3], args[4], due.ptr()};
  return PyObject_Vectorcall(args[1], passed.data(), passed.size(), nullptr);
}

// A call whose facts were checked once, and which then runs any number of times. Its function must
// return something other than None.
class Repetition {
 public:
  explicit Repetition(py::object held)
      : held_(std::move(held)), recording_(held_.cast<Recording&>()), attempt_(recording_) {}

  // Runs the call, and gives its result too. Both are None if no recording can, or if the one that
  // holds is due for a check.
  static py::tuple begin(const py::list& recordings, py::handle function, py::handle args,
                         py::handle kwargs) {
    const auto changes_no_fact = [](const Action& action) {
      return action.act == Act::Run || action.act == Act::Bump;
    };
    // Another thread may change the list during a run.
    for (const py::handle held : py::tuple(recordings)) {
      auto repetition = std::make_unique<Repetition>(py::reinterpret_borrow<py::object>(held));
      Recording& recording = repetition->recording_;
      if (!may_replay() || !std::ranges::all_of(recording.actions, changes_no_fact) ||
          !repetition->attempt_.prepare(std::array{function.ptr(), args.ptr(), kwargs.ptr()})) {
        continue;
      }
      if (recording.replays >= recording.next_check) break;
      const py::object result = repetition->run();
      if (result.is_none()) continue;
      ++recording.replays;
      return py::make_tuple(std::move(repetition), result);
    }
    return py::make_tuple(py::none(), py::none());
  }

  // None if it could not, and then nothing has changed.
  py::object run() {
    py::object result = may_replay() ? attempt_.repeat() : py::object();
    if (!result) return py::none();
    recording_.count->add();
    return result;
  }

 private:
  py::object held_;
  Recording& recording_;
  Attempt attempt_;
};

using Numbered = std::pair<int, size_t>;

Reference as_reference(const Numbered& pair) {
  return {static_cast<Origin>(pair.first), pair.second};
}

std::unique_ptr<Recording> make_recording(const py::object& parts) {
  auto recording = std::make_unique<Recording>(Facts(parts.attr("facts")));
  recording->script = parts.attr("script").cast<std::shared_ptr<Script>>();
  recording->tensors = parts.attr("tensors").cast<std::vector<size_t>>();
  recording->sources = parts.attr("sources").cast<std::vector<size_t>>();
  recording->links = parts.attr("links").cast<std::vector<std::pair<size_t, size_t>>>();
  recording->compute = py::object(parts.attr("compute"));
  recording->constants = py::object(parts.attr("constants"));
  recording->assemble = py::object(parts.attr("assemble"));
  for (const auto& [act, subject, value] :
       parts.attr("actions").cast<std::vector<std::tuple<int, size_t, Numbered>>>())
    recording->actions.push_back({static_cast<Act>(act), subject, as_reference(value)});
  for (const Numbered& leaf : parts.attr("leaves").cast<std::vector<Numbered>>())
    recording->leaves.push_back(as_reference(leaf));
  std::set<size_t> counters;
  for (const Action& action : recording->actions) {
    if (action.act == Act::Count) counters.insert(action.subject);
  }
  recording->counter_count = counters.size();
  const bool is_update = std::ranges::count(recording->actions, Act::EndUpdate, &Action::act) > 0;
  recording->count = &counter(is_update ? "ReplayedUpdate" : "ReplayedCall");
  return recording;
}

}  // namespace

void bind_replay(py::module_& module) {
  bind_facts(module);
  bind_observer(module);
  py::class_<Recording>(module, "Recording")
      .def(py::init(&make_recording))
      .def_readwrite("replays", &Recording::replays)
      .def_readwrite("next_check", &Recording::next_check)
      .def("facts_that_hold",
           [](Recording& recording, py::handle function, py::handle args, py::handle kwargs) {
             Facts::Found found;
             recording.facts.check(std::array{function.ptr(), args.ptr(), kwargs.ptr()}, found);
             return found.size();
           });
  py::class_<Repetition>(module, "Repetition")
      .def_static("begin", torch::wrap_pybind_function(&Repetition::begin))
      .def("run", torch::wrap_pybind_function([](Repetition& self) { return self.run(); }));
  module.def("may_replay", may_replay);
  // pybind11's dispatch would cost a quarter of a small call.
  static std::array<PyMethodDef, 2> methods{
      {{"replay", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(replay_call)),
        METH_FASTCALL, nullptr}}};
  PyModule_AddFunctions(module.ptr(), methods.data());
}

}  // namespace kiln
