#include "python/capture.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <bit>

#include "capture/tracer.h"
#include "device/device.h"
#include "device/gradient_edges.h"
#include "record/generator.h"

namespace kiln {
namespace {

namespace py = pybind11;
using Tensors = std::vector<at::Tensor>;
using Walks = std::vector<std::tuple<at::Tensor, int64_t, int64_t>>;

// Of forward-mode AD, which a capture would drop.
bool has_tangent(const at::Tensor& tensor) { return tensor._fw_grad(0).defined(); }

// False for an argument that no capture can take.
bool append_to_signature(Key& key, Tensors& tensors, PyObject* arg) {
  if (THPVariable_Check(arg)) {
    const at::Tensor& tensor = THPVariable_Unpack(arg);
    if (!is_capturable(tensor) || has_tangent(tensor)) return false;
    const int64_t flags = int64_t{tensor.is_conj()} + 2 * int64_t{tensor.is_neg()};
    key.push_back((tensor.dim() * 256 + static_cast<int64_t>(tensor.scalar_type())) * 4 + flags);
    key.push_back(static_cast<int64_t>(std::hash<c10::Device>()(tensor.device())));
    for (const int64_t size : tensor.sizes()) key.push_back(size);
    for (const int64_t stride : tensor.strides()) key.push_back(stride);
    tensors.push_back(tensor);
  } else if (PyBool_Check(arg) || arg == Py_None) {
    key.insert(key.end(), {-1, reinterpret_cast<intptr_t>(arg)});
  } else if (PyLong_CheckExact(arg)) {
    int overflow = 0;
    key.insert(key.end(), {-2, PyLong_AsLongLongAndOverflow(arg, &overflow)});
    return overflow == 0;
  } else if (PyFloat_CheckExact(arg)) {
    key.insert(key.end(), {-3, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(arg))});
  } else {
    return false;
  }
  return true;
}

// A function of a list of arguments, with a capture for each signature. The GIL protects it.
//
// A subclass provides `record(args)`, which returns None or the fields of a Recorded, and
// `run_uncaptured(args)`.
class Replayer {
 public:
  // Empties `args`, so that a tensor which only the list holds is freed after its last use.
  py::object call(py::handle self, const py::list& args) {
    Key key;
    Tensors tensors;
    key.reserve(args.size() * 6 + 1);
    tensors.reserve(args.size());
    key.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
    bool is_suitable = true;
    for (const py::handle arg : args) is_suitable &= append_to_signature(key, tensors, arg.ptr());
    const std::shared_ptr<Recorded> recorded = is_suitable ? find(self, key, args) : nullptr;
    if (recorded) tensors.insert(tensors.end(), recorded->outside.begin(), recorded->outside.end());
    if (!recorded || !recorded->call->accepts(tensors)) {
      tensors.clear();
      return self.attr("run_uncaptured")(args);
    }

    PyList_SetSlice(args.ptr(), 0, PY_SSIZE_T_MAX, nullptr);
    Tensors outputs = recorded->call->call(std::move(tensors), {}, /*is_lazy=*/false);
    py::list results(recorded->results.size());
    auto output = outputs.begin();
    for (size_t at = 0; at < recorded->results.size(); ++at) {
      const py::object& result = recorded->results[at];
      results[at] = result.ptr() == Py_Ellipsis ? py::cast(std::move(*output++)) : result;
    }
    return results;
  }

 private:
  static constexpr size_t kMaxSignatures = 64;

  struct Recorded {
    std::shared_ptr<CapturedCall> call;
    Tensors outside;                  // its inputs after the arguments
    std::vector<py::object> results;  // with an ellipsis for each tensor
  };

  std::shared_ptr<Recorded> find(py::handle self, const Key& key, const py::list& args) {
    if (const auto* known = recorded_.find(key)) return *known;
    using Fields = std::tuple<std::shared_ptr<CapturedCall>, Tensors, std::vector<py::object>>;
    std::shared_ptr<Recorded> recorded;
    if (const py::object fields = self.attr("record")(args); !fields.is_none()) {
      auto [call, outside, results] = fields.cast<Fields>();
      recorded = std::make_shared<Recorded>(call, outside, results);
    }
    // Another thread may have come first.
    if (recorded_.find(key) == nullptr) recorded_.insert(key, recorded);
    return recorded;
  }

  LruCache<std::shared_ptr<Recorded>> recorded_{kMaxSignatures, SIZE_MAX};
};

std::vector<CapturedCall::Walk> as_walks(const Walks& tuples) {
  std::vector<CapturedCall::Walk> walks;
  for (const auto& [tensor, first, step] : tuples) walks.push_back({tensor, first, step});
  return walks;
}

// False for what no Dynamo guard covers and AOTAutograd's graph cannot take: a zero tensor, a
// tangent, or overlap with an argument at one of the `written` positions, which are in order.
bool suit_functional_graph(const py::tuple& args, const std::vector<size_t>& written) {
  Tensors read;
  Tensors changed;
  for (size_t at = 0; at < args.size(); ++at) {
    PyObject* arg = args[at].ptr();
    if (!THPVariable_Check(arg)) continue;
    const at::Tensor& tensor = THPVariable_Unpack(arg);
    if (tensor._is_zerotensor() || has_tangent(tensor)) return false;
    if (!written.empty())
      (std::ranges::binary_search(written, at) ? changed : read).push_back(tensor);
  }
  return are_writes_apart(read, changed);
}

StridedRange range_of(const at::Tensor& tensor) {
  return {tensor.sizes(), tensor.strides(), tensor.element_size(),
          tensor.storage_offset() * tensor.element_size()};
}

// The wrapper gives PyTorch's errors and warnings their Python types.
template <typename Function>
auto wrapped(Function function) {
  return torch::wrap_pybind_function(std::move(function));
}

void bind_tracer(py::module_& module) {
  py::class_<Tracer::Part, std::shared_ptr<Tracer::Part>>(module, "Part")
      .def_readonly("sources", &Tracer::Part::sources);
  py::class_<Tracer>(module, "Tracer")
      .def(py::init([](c10::Device device) {
        register_recording();
        return std::make_unique<Tracer>(device);
      }))
      .def("placeholder", wrapped([](Tracer& tracer, const at::Tensor& like) {
             return tracer.placeholder(Shape::of(like));
           }))
      .def("contiguous_placeholder",
           wrapped([](Tracer& tracer, const std::vector<int64_t>& sizes, DType dtype) {
             return tracer.placeholder({Dims(sizes), row_major_strides(sizes), dtype});
           }))
      .def("dense_placeholder", wrapped([](Tracer& tracer, const at::Tensor& like) {
             return tracer.placeholder(Shape::dense_like(like));
           }))
      .def("row_placeholder", wrapped([](Tracer& tracer, const at::Tensor& rows) {
             Shape shape = Shape::of(rows);
             shape.sizes.erase(shape.sizes.begin());
             shape.strides.erase(shape.strides.begin());
             return tracer.placeholder(shape);
           }))
      .def("is_new", &Tracer::is_new)
      .def("origin", &Tracer::origin)
      .def("is_mutated", &Tracer::is_mutated)
      .def("outside_tensors", &Tracer::outside_tensors)
      .def("tracked", &Tracer::tracked)
      .def("begin", &Tracer::begin)
      .def("end", &Tracer::end)
      .def("capture", wrapped([](Tracer& tracer, const Tracer::Part& part, const Tensors& inputs,
                                 const Tensors& outputs) {
             return std::make_shared<CapturedCall>(tracer.capture(part, inputs, outputs));
           }));
  module.def("redirect_gradients", wrapped([](const Tensors& outputs, const Tensors& outside,
                                              const Tensors& leaves, uint64_t first_node) {
               redirect_gradients(outputs, outside, leaves, first_node);
             }));
}

}  // namespace

void bind_capture(py::module_& module) {
  bind_tracer(module);
  py::class_<CapturedCall, std::shared_ptr<CapturedCall>>(module, "Capture")
      .def_property_readonly("stream_count", &CapturedCall::stream_count)
      .def("accepts",
           [](CapturedCall& call, const Tensors& inputs) { return call.accepts(inputs); })
      .def("call", wrapped([](CapturedCall& call, Tensors inputs, std::vector<int64_t> streams) {
             return call.call(std::move(inputs), std::move(streams), /*is_lazy=*/true);
           }))
      .def("repeat", wrapped([](CapturedCall& call, int64_t iterations, const Walks& inputs,
                                const Walks& outputs, const std::vector<int64_t>& streams) {
             call.repeat(iterations, as_walks(inputs), as_walks(outputs), streams);
           }));
  py::class_<Replayer>(module, "Replayer")
      .def(py::init<>())
      .def("__call__", wrapped([](py::handle self, const py::list& args) {
             return self.cast<Replayer&>().call(self, args);
           }));
  module.def("is_capturable", is_capturable);
  module.def("is_plain", is_plain);
  module.def("suit_functional_graph", suit_functional_graph);
  module.def("has_distinct_elements", [](const at::Tensor& tensor) {
    return has_distinct_elements(tensor.sizes(), tensor.strides());
  });
  module.def("same_or_disjoint", [](const at::Tensor& left, const at::Tensor& right) {
    return same_or_disjoint(range_of(left), range_of(right));
  });
  module.def("is_placeholder", is_placeholder);
  module.def("can_replay_at_once", can_replay_at_once);
  module.def("draw_streams", [](c10::Device device, size_t count) {
    std::vector<int64_t> streams(count);
    for (int64_t& stream : streams) stream = draw_stream(device.type());
    return streams;
  });
}

}  // namespace kiln
