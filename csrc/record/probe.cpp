#include "record/probe.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "record/compound.h"
#include "runtime/context.h"
#include "runtime/native.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln {
namespace {

// Protected by the context's lock.
LruCache<Shapes>& memo() {
  static auto* const cache = new LruCache<Shapes>(8192, size_t{1} << 20);
  return *cache;
}

void append_argument(Key& key, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    key.insert(key.end(), {-1 - tensor.dim(), static_cast<int64_t>(tensor.scalar_type()),
                           int64_t{tensor.is_conj()}, int64_t{tensor.is_neg()},
                           int64_t{tensor.unsafeGetTensorImpl()->is_wrapped_number()}});
    key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
    key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    key.push_back(std::ssize(value.toListRef()));
    for (const c10::IValue& element : value.toListRef()) append_argument(key, element);
  } else {
    append_to_key(key, value);
  }
}

// Which interval a number is in, among the bounds that operators' checks compare with.
int64_t range_of(const c10::Scalar& number) {
  if (number.isComplex()) return 0;
  constexpr std::array kBounds{-std::numeric_limits<double>::infinity(), 0.0, 1.0,
                               std::numeric_limits<double>::infinity()};
  const double value = number.toDouble();
  int64_t range = 0;
  for (const double bound : kBounds) range += int{value >= bound} + int{value > bound};
  return range;
}

// A changing learning rate must not miss the cache on every step, so a number is keyed only by its
// range. ATen still checks it when the node runs. It is keyed by value where it decides the sizes
// (the call reads no tensor), where it may be what made a shape rule decline, and where ATen may
// never see it.
Key make_key(const Signature& signature, Args args) {
  bool reads_tensor = false;
  for (size_t arg = 0; arg < args.size(); ++arg) {
    if (signature.parameters[arg].is_out) continue;
    for_each_tensor(args[arg], [&](const at::Tensor&) { reads_tensor = true; });
  }
  const bool numbers_count =
      !reads_tensor || signature.rule != nullptr || signature.op.lowering != nullptr;

  Key key{reinterpret_cast<intptr_t>(&signature),
          reinterpret_cast<intptr_t>(&Context::instance().target()),
          static_cast<int64_t>(c10::get_default_dtype_as_scalartype())};
  for (size_t arg = 0; arg < args.size(); ++arg) {
    const bool is_number = signature.parameters[arg].keyed_by == KeyedBy::Nothing;
    if (is_number && !numbers_count && args[arg].isScalar()) {
      const c10::Scalar number = args[arg].toScalar();
      key.insert(key.end(), {static_cast<int64_t>(number.type()) + 8, range_of(number)});
    } else {
      append_argument(key, args[arg]);
    }
  }
  return key;
}

at::Tensor stand_in(const at::Tensor& tensor, c10::Device device) {
  if (!is_kiln(tensor)) return tensor;
  TensorView view = view_of(tensor);
  view.byte_offset = 0;
  const int64_t bytes = element_span(view.sizes, view.strides) * item_bytes(view.dtype);
  return native_tensor(at::zeros({bytes}, at::dtype(DType::Byte).device(device)).storage(), view);
}

bool is_ordinary(const at::Tensor& tensor) {
  return !tensor.defined() || (!is_compound(tensor) && !tensor.is_quantized());
}

bool run_on_zeros(const Signature& signature, Args args, Shapes& shapes) {
  const NativeScope scope;
  // A lowering counts on the results that the CPU's kernel gives.
  Context& context = Context::instance();
  const Context::TargetScope on_host(
      signature.op.lowering != nullptr ? c10::Device(c10::kCPU) : context.target().native_device());
  Target& target = context.target();
  const auto zeros_like = [&](const at::Tensor& tensor) {
    return stand_in(tensor, target.native_device());
  };
  torch::jit::Stack stack;
  for (size_t arg = 0; arg < args.size(); ++arg) {
    stack.push_back(signature.parameters[arg].is_generator ? native_generator(target, 0)
                                                           : map_tensors(args[arg], zeros_like));
  }
  const torch::jit::Stack inputs = stack;
  call_native(target, signature.handle, stack);

  // Only an argument that is returned can be resized after the fact.
  for (size_t arg = 0; arg < args.size(); ++arg) {
    const bool is_returned = std::ranges::count(signature.returned_args, arg) > 0;
    if (!is_returned && args[arg].isTensor() &&
        Shape::of(args[arg].toTensor()) != Shape::of(inputs[arg].toTensor())) {
      return false;
    }
  }
  for (const c10::IValue& result : stack) {
    if (!is_ordinary(result.toTensor())) return false;
    Shape shape = Shape::of(result.toTensor());
    if (signature.returned_args[shapes.size()] < 0 &&
        !has_distinct_elements(shape.sizes, shape.strides)) {
      shape.strides = row_major_strides(shape.sizes);
    }
    shapes.push_back(std::move(shape));
  }
  return true;
}

}  // namespace

bool probe_shapes(const Signature& signature, Args args, Inference& inference) {
  Context& context = Context::instance();
  const Key key = make_key(signature, args);
  inference = {};
  if (const Context::Lock lock = context.lock(); const Shapes* known = memo().find(key)) {
    inference.results = *known;
    return true;
  }
  made_once([] { return &counter("ShapeProbe"); })->add();
  try {
    if (!run_on_zeros(signature, args, inference.results)) return false;
  } catch (const std::exception&) {
    return false;
  }
  const Context::Lock lock = context.lock();
  if (memo().find(key) == nullptr) memo().insert(key, inference.results);
  return true;
}

void clear_probes() {
  const Context::Lock lock = Context::instance().lock();
  memo().clear();
}

}  // namespace kiln
