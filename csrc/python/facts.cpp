#include "python/facts.h"

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <bit>

#include "record/tensor.h"
#include "support/prefetch.h"

namespace kiln {
namespace {

namespace py = pybind11;
using Words = c10::SmallVector<int64_t, 16>;

template <typename... Flags>
int64_t bits_from(Flags... flags) {
  int64_t bits = 0;
  ((bits = bits * 2 + int64_t{flags}), ...);
  return bits;
}

constexpr size_t kAutogradWord = 2;

// Everything that a function can see of a tensor except its elements and its offset.
Words layout_of(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  Words words{static_cast<int64_t>(impl.key_set().raw_repr()),
              static_cast<int64_t>(tensor.scalar_type()), 0};
  if (const auto* meta = torch::autograd::impl::get_autograd_meta(tensor)) {
    words[kAutogradWord] = bits_from(meta->requires_grad(), meta->grad_fn_ != nullptr,
                                     meta->fw_grad_ && !meta->fw_grad_->empty());
    // Distributed libraries hook the node that accumulates a leaf's gradient.
    if (const auto node = meta->grad_accumulator_.lock()) {
      words[kAutogradWord] += 8 * (std::ssize(node->pre_hooks()) + std::ssize(node->post_hooks()));
    }
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested()) return words;
  words.append(impl.sizes().begin(), impl.sizes().end());
  words.append(impl.strides().begin(), impl.strides().end());
  return words;
}

// The modes of the thread and the process that decide which operators a call becomes.
Words ambient_state() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const at::Context& flags = at::globalContext();
  return {static_cast<int64_t>(keys.included_.raw_repr()),
          static_cast<int64_t>(keys.excluded_.raw_repr()),
          static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
          static_cast<int64_t>(at::autocast::get_autocast_dtype(kKiln)),
          at::impl::PythonTorchFunctionTLS::stack_len(),
          c10::impl::TorchDispatchModeTLS::stack_len(),
          bits_from(c10::GradMode::is_enabled(), torch::autograd::AnomalyMode::is_enabled(),
                    flags.deterministicAlgorithms(), flags.userEnabledFlashSDP(),
                    flags.userEnabledMathSDP(), flags.userEnabledOverrideableSDP())};
}

bool is_equal(PyObject* object, PyObject* expected) {
  if (object == expected) return true;
  if (Py_TYPE(object) != Py_TYPE(expected)) return false;
  if (PyFloat_CheckExact(object)) {
    return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)) ==
           std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(expected));
  }
  return PyObject_RichCompareBool(object, expected, Py_EQ) == 1;
}

Py_ssize_t length_of(PyObject* object) {
  if (PyDict_Check(object)) return PyDict_GET_SIZE(object);
  return PyList_Check(object) || PyTuple_Check(object) ? Py_SIZE(object) : PyObject_Length(object);
}

// From its first element to its last.
std::string_view host_bytes(const at::Tensor& tensor) {
  return {
      static_cast<const char*>(tensor.const_data_ptr()),
      static_cast<size_t>(element_span(tensor.sizes(), tensor.strides()) * tensor.element_size())};
}

bool has_contents(PyObject* object, PyObject* expected) {
  const std::string_view bytes(PyBytes_AS_STRING(expected), PyBytes_GET_SIZE(expected));
  if (THPVariable_Check(object)) return host_bytes(THPVariable_Unpack(object)) == bytes;
  const auto now =
      py::reinterpret_steal<py::object>(PyObject_CallMethod(object, "tobytes", nullptr));
  return now && is_equal(now.ptr(), expected);
}

constexpr size_t kFactsAhead = 24;
constexpr size_t kSeenBytes = 192;

// What is read next, after the object itself.
const void* inside_of(PyObject* object, bool is_tensor) {
  if (is_tensor) return THPVariable_Unpack(object).unsafeGetTensorImpl();
  return PyDict_Check(object) && PyDict_GET_SIZE(object) > 0
             ? reinterpret_cast<PyDictObject*>(object)->ma_keys
             : nullptr;
}

PyObject* or_none(PyObject* object) { return Py_NewRef(object == nullptr ? Py_None : object); }

PyObject* cell_of(PyObject* function, int32_t index) {
  return PyTuple_GET_ITEM(PyFunction_GET_CLOSURE(function), index);
}

}  // namespace

Facts::Found::~Found() {
  for (PyObject* object : objects_) Py_DECREF(object);
}

Facts::Facts(const py::list& rows) {
  for (const py::handle row : rows) {
    auto [parent, access, key, test, expected] =
        row.cast<std::tuple<int32_t, int, py::handle, int, py::handle>>();
    Fact& fact =
        facts_.emplace_back(Fact{parent, static_cast<Access>(access), static_cast<Test>(test), 0, 0,
                                 key.ptr(), expected.ptr()});
    if (PyLong_CheckExact(key.ptr())) fact.position = key.cast<int32_t>();
    if (fact.test == Test::Same) fact.number = expected.cast<int64_t>();
    if (fact.test == Test::Ambient) fact.words = expected.cast<std::vector<int64_t>>();
    if (fact.test != Test::Sized && fact.test != Test::Tensor) continue;
    const auto [type, detail] = expected.cast<std::pair<py::handle, py::handle>>();
    fact.expected = type.ptr();
    if (fact.test == Test::Sized) {
      fact.number = detail.cast<int64_t>();
    } else {
      fact.words = detail.cast<std::vector<int64_t>>();
    }
  }
}

// A new reference, or null. The parent has passed its test, so its type is known.
PyObject* Facts::follow(const Fact& fact, PyObject* parent, Cursors& cursors) {
  switch (fact.access) {
    case Access::Root:
    case Access::Self:
      return Py_NewRef(parent);
    case Access::Given:
      return Py_NewRef(fact.key);
    case Access::Call:
      return PyObject_CallOneArg(fact.key, parent);
    case Access::Item:
      return Py_XNewRef(PyDict_GetItem(parent, fact.key));
    case Access::NextKey:
    case Access::NextValue: {
      if (fact.access == Access::NextKey && fact.position == 0) cursors.push_back({fact.parent});
      while (cursors.back().dict != fact.parent) cursors.pop_back();
      Cursor& cursor = cursors.back();
      if (fact.access == Access::NextValue) return Py_NewRef(cursor.value);
      PyObject* key = nullptr;
      return PyDict_Next(parent, &cursor.position, &key, &cursor.value) != 0 ? Py_NewRef(key)
                                                                             : nullptr;
    }
    case Access::Index:
      return PyList_Check(parent) || PyTuple_Check(parent)
                 ? Py_NewRef(PySequence_Fast_GET_ITEM(parent, fact.position))
                 : PySequence_GetItem(parent, fact.position);
    case Access::Attribute:
      return PyObject_GenericGetAttr(parent, fact.key);
    case Access::Namespace:
      return PyObject_GenericGetDict(parent, nullptr);
    case Access::Cell:
      return PyCell_Get(cell_of(parent, fact.position));
    case Access::Gradient:
      return THPVariable_Wrap(THPVariable_Unpack(parent).grad());
    case Access::Hooks:
      return or_none(reinterpret_cast<THPVariable*>(parent)->backward_hooks);
    case Access::AccumulationHooks:
      return or_none(reinterpret_cast<THPVariable*>(parent)->post_accumulate_grad_hooks);
  }
  return nullptr;
}

bool Facts::passes(const Fact& fact, PyObject* object, const Found& found) {
  const bool has_type = reinterpret_cast<PyObject*>(Py_TYPE(object)) == fact.expected;
  switch (fact.test) {
    case Test::Any:
      return true;
    case Test::Is:
      return object == fact.expected;
    case Test::Equal:
      return is_equal(object, fact.expected);
    case Test::Type:
      return has_type;
    case Test::Sized:
      return has_type && length_of(object) == fact.number;
    case Test::Code:
      return PyFunction_Check(object) && PyFunction_GET_CODE(object) == fact.expected;
    case Test::Same:
      return object == found[fact.number];
    case Test::Tensor:
      return has_type && std::ranges::equal(layout_of(THPVariable_Unpack(object)), fact.words);
    case Test::Contents:
      return has_contents(object, fact.expected);
    case Test::Ambient:
      return std::ranges::equal(ambient_state(), fact.words);
  }
  return false;
}

bool Facts::check(std::span<PyObject* const> roots, Found& found) const {
  Cursors cursors;
  found.objects_.reserve(facts_.size());
  for (const Fact& fact : facts_) {
    // Prefetch, because a model's weights evict its objects from the caches and most have not
    // moved.
    if (const size_t ahead = found.objects_.size() + kFactsAhead; ahead < facts_.size()) {
      for (const auto* seen : facts_[ahead].last_seen) {
        if (seen != nullptr) prefetch(seen, kSeenBytes);
      }
    }
    PyObject* parent = fact.parent >= 0 ? found[fact.parent] : roots[fact.position];
    PyObject* object = follow(fact, parent, cursors);
    if (object == nullptr || !passes(fact, object, found)) {
      Py_XDECREF(object);
      // An error means that the fact does not hold, but Ctrl-C must get through.
      if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0)
        throw py::error_already_set();
      PyErr_Clear();
      return false;
    }
    found.objects_.push_back(object);
    fact.last_seen = {object, inside_of(object, fact.test == Test::Tensor)};
  }
  return true;
}

bool Facts::has_same_layout(size_t fact, const Found& found) const {
  Words words = layout_of(THPVariable_Unpack(found[fact]));
  words[kAutogradWord] = facts_[fact].words[kAutogradWord];
  return std::ranges::equal(words, facts_[fact].words);
}

void Facts::assign(size_t index, const Found& found, PyObject* value) const {
  const Fact& fact = facts_[index];
  PyObject* parent = found[fact.parent];
  int status = 0;
  switch (fact.access) {
    case Access::Item:
    case Access::NextValue:
      status = PyDict_SetItem(parent, fact.access == Access::Item ? fact.key : found[fact.position],
                              value);
      break;
    case Access::Index:
      status = PySequence_SetItem(parent, fact.position, value);
      break;
    case Access::Cell:
      status = PyCell_Set(cell_of(parent, fact.position), value);
      break;
    case Access::Gradient:
      THPVariable_Unpack(parent).mutable_grad() =
          value == Py_None ? at::Tensor() : THPVariable_Unpack(value);
      break;
    default:
      status = PyObject_GenericSetAttr(parent, fact.key, value);
  }
  if (status != 0) throw py::error_already_set();
}

void bind_facts(py::module_& module) {
  const auto as_tuple = [](const Words& words) {
    return py::tuple(py::cast(std::vector<int64_t>(words.begin(), words.end())));
  };
  module.def("layout_of", [=](const at::Tensor& tensor) { return as_tuple(layout_of(tensor)); });
  module.def("ambient_state", [=] { return as_tuple(ambient_state()); });
  module.def("class_namespace", [](const py::type& type) {
    PyObject* entries = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_dict;
    return entries == nullptr ? py::dict() : py::reinterpret_borrow<py::dict>(entries);
  });
  module.def("host_bytes", [](const at::Tensor& tensor, size_t limit) -> py::object {
    const std::string_view bytes = host_bytes(tensor);
    return bytes.size() > limit ? py::object(py::none()) : py::bytes(bytes);
  });
}

}  // namespace kiln
