#include "capture/captured_call.h"

#include <algorithm>
#include <utility>

#include "capture/extent.h"
#include "capture/splice.h"
#include "capture/tracer.h"
#include "record/generator.h"
#include "runtime/choose_target.h"
#include "runtime/listener.h"
#include "runtime/native.h"

namespace kiln {
namespace {

// A placeholder has no address, so its storage tells it apart.
Extent extent_of(const at::Tensor& tensor, bool is_written) {
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  const bool has_address = !is_placeholder(tensor);
  const intptr_t begin = (has_address ? reinterpret_cast<intptr_t>(storage->data()) : 0) +
                         tensor.storage_offset() * tensor.element_size();
  return {has_address ? nullptr : storage, begin,
          begin + element_span(tensor.sizes(), tensor.strides()) * tensor.element_size(),
          is_written};
}

// The first element. A kiln tensor must have been materialized.
std::byte* address_of(const at::Tensor& tensor, bool is_written) {
  if (is_kiln(tensor)) {
    const TensorView view = view_of(tensor);
    return view.buffer->data() + view.byte_offset;
  }
  return static_cast<std::byte*>(is_written ? tensor.mutable_data_ptr()
                                            : const_cast<void*>(tensor.const_data_ptr()));
}

// Drops the tensor, and returns its memory in a form that can be dropped under the context's lock.
// A storage that others may use, or whose deleter could run Python, goes to `held` instead.
c10::DataPtr lend(at::Tensor tensor, bool is_written, std::vector<c10::Storage>& held) {
  if (is_kiln(tensor)) {
    const TensorView view = view_of(tensor);
    return view.buffer->lend(is_written, view.byte_offset);
  }
  void* address = address_of(tensor, is_written);
  const c10::Device native = Context::instance().target().native_device();
  c10::Storage storage = tensor.storage();
  tensor.reset();
  if (storage.use_count() > 1 || storage.allocator() == nullptr || !storage.resizable()) {
    held.push_back(std::move(storage));
    return {address, native};
  }
  c10::DataPtr owner = storage.set_data_ptr({});
  const c10::DeleterFnPtr deleter = owner.get_deleter();
  return {address, owner.release_context(), deleter, native};
}

c10::Storage storage_over(const Context::Lock& lock, c10::DataPtr memory, int64_t bytes,
                          c10::Device device) {
  if (device.type() != kKiln) return native_storage(std::move(memory), bytes);
  c10::DataPtr name = allocate_buffer(bytes);
  Buffer& buffer = *static_cast<Buffer*>(name.get_context());
  buffer.fill(std::move(memory));
  Context::instance().stamp(lock, buffer);
  return native_storage(std::move(name), bytes);
}

// Kiln does not see the reads of PyTorch's own tensors, so their errors cannot wait for one.
void confirm_unless_kiln(const Context::Lock& lock, c10::Device device) {
  Context& context = Context::instance();
  const Accelerator* accelerator = context.target().accelerator();
  if (device.type() != kKiln && accelerator != nullptr && accelerator->may_have_failed())
    context.confirm(lock);
}

// A walk over raw memory.
struct Cursor {
  std::byte* rows;
  int64_t row_bytes;
  int64_t row_count;
  int64_t row;
  int64_t step;
  c10::DataPtr loan;

  Cursor(const CapturedCall::Walk& walk, bool is_written)
      : rows(address_of(walk.tensor, is_written)),
        row_bytes(walk.step == 0 ? 0 : walk.tensor.stride(0) * walk.tensor.element_size()),
        row_count(walk.step == 0 ? 1 : walk.tensor.size(0)),
        row(walk.first % row_count),
        step(walk.step) {
    if (is_kiln(walk.tensor)) loan = view_of(walk.tensor).buffer->lend(is_written);
  }

  std::byte* next() {
    std::byte* address = rows + row * row_bytes;
    row += step;
    if (row == row_count) row = 0;
    if (row < 0) row = row_count - 1;
    return address;
  }
};

}  // namespace

bool is_capturable(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers({Python, Functionalize, ZeroTensor, Batched,
                                           FuncTorchBatched, FuncTorchGradWrapper, NestedTensor,
                                           Quantized});
  return tensor.layout() == at::kStrided &&
         (has_target(tensor.device().type()) || is_kiln(tensor)) &&
         (tensor.key_set().raw_repr() & kWrappers.raw_repr()) == 0 && tensor.has_storage();
}

bool is_plain(const at::Tensor& tensor) {
  return (tensor.is_cpu() || is_kiln(tensor)) && is_capturable(tensor);
}

bool are_writes_apart(std::span<const at::Tensor> read, std::span<const at::Tensor> written) {
  c10::SmallVector<Extent, 16> extents;
  for (const bool is_written : {false, true}) {
    for (const at::Tensor& tensor : is_written ? written : read) {
      if (is_capturable(tensor) && tensor.numel() > 0)
        extents.push_back(extent_of(tensor, is_written));
    }
  }
  return are_writes_apart(extents);
}

bool can_replay_at_once(c10::Device device) {
  if (Tracer::current() != nullptr) return false;
  Context& context = Context::instance();
  return device.type() != kKiln ||
         (Listener::current() == nullptr && context.may_cut(context.lock()));
}

CapturedCall::CapturedCall(Capture capture, c10::Device device, std::vector<Input> inputs,
                           std::vector<Output> outputs, size_t stream_count)
    : capture_(std::move(capture)),
      device_(device),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      stream_count_(stream_count),
      is_viewed_(inputs_.size()) {
  for (const Output& output : outputs_) {
    if (output.is_of_input) is_viewed_[output.port] = true;
  }
  writes_inputs_ = std::ranges::any_of(capture_.inputs(),
                                       [&](const auto& input) { return capture_.writes(input); });
}

bool CapturedCall::accepts(std::span<const at::Tensor> inputs) const {
  TORCH_INTERNAL_ASSERT(inputs.size() == inputs_.size());
  if (!writes_inputs_) return true;
  c10::SmallVector<Extent, 16> extents;
  for (size_t at = 0; at < inputs.size(); ++at) {
    const Capture::Port& port = capture_.inputs()[at];
    if (port.slot >= 0 && port.bytes > 0) {
      extents.push_back(extent_of(inputs[at], capture_.writes(port)));
    }
  }
  return are_writes_apart(extents);
}

void CapturedCall::check_layout(size_t input, const at::Tensor& tensor, size_t leading_dims) const {
  const Shape& shape = inputs_[input].shape;
  const bool fits =
      tensor.device() == device_ && tensor.scalar_type() == shape.dtype &&
      tensor.is_conj() == shape.is_conj && tensor.is_neg() == shape.is_neg &&
      tensor.sizes().slice(leading_dims) == IntArrayRef(shape.sizes) &&
      (tensor.numel() == 0 ||
       same_strides(shape.sizes, tensor.strides().slice(leading_dims), shape.strides));
  TORCH_CHECK(fits, "kiln: a function was captured for a ", shape.dtype, " tensor of sizes ",
              IntArrayRef(shape.sizes), " and strides ", IntArrayRef(shape.strides), " on ",
              device_, ", but got a ", tensor.scalar_type(), " tensor of sizes ", tensor.sizes(),
              " and strides ", tensor.strides(), " on ", tensor.device());
  // A storage can be shrunk under its tensors, as sharded training does.
  TORCH_CHECK(tensor.numel() == 0 ||
                  std::cmp_less_equal(
                      (tensor.storage_offset() + element_span(tensor.sizes(), tensor.strides())) *
                          tensor.element_size(),
                      tensor.storage().nbytes()),
              "kiln: a tensor of sizes ", tensor.sizes(), " reaches past the ",
              tensor.storage().nbytes(), " bytes of its storage");
}

void CapturedCall::mark_mutated(size_t input, const at::Tensor& tensor) const {
  if (inputs_[input].is_mutated && !tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

// The tensors past `input_count` are written.
void CapturedCall::materialize(std::span<const at::Tensor> tensors, size_t input_count) const {
  if (device_.type() != kKiln) return;
  Context::hooks().without_gil([&] {
    const Cause cause{Cause::Kind::BeforeReplay};
    Context& context = Context::instance();
    const Context::Lock lock = context.lock();
    // An error in earlier work has to cancel these writes.
    if (writes_inputs_) context.cut(lock, cause);
    std::vector<Claim> claims;
    claims.reserve(tensors.size());
    for (size_t at = 0; at < tensors.size(); ++at) {
      const bool is_written = at >= input_count || capture_.writes(capture_.inputs()[at]);
      claims.push_back({view_of(tensors[at]).buffer, is_written ? Use::ReadWrite : Use::Read});
    }
    context.materialize(lock, claims, cause);
  });
}

std::vector<at::Tensor> CapturedCall::call(std::vector<at::Tensor> inputs,
                                           std::vector<int64_t> streams, bool is_lazy) {
  TORCH_INTERNAL_ASSERT(inputs.size() == inputs_.size());
  for (size_t at = 0; at < inputs.size(); ++at) {
    check_layout(at, inputs[at], 0);
    mark_mutated(at, inputs[at]);
  }
  while (streams.size() < stream_count_) streams.push_back(draw_stream(device_.type()));

  if (Tracer* tracer = Tracer::current()) {
    return make_outputs(inputs, tracer->append(capture_, device_, inputs, inputs_, streams));
  }
  if (device_.type() == kKiln && (is_lazy || !can_replay_at_once(device_))) {
    return make_outputs(inputs, splice(capture_, inputs, streams));
  }
  const std::vector<c10::Storage> results = run(inputs, streams);
  return make_outputs(inputs, results);
}

// Leaves only the inputs that an output views.
std::vector<c10::Storage> CapturedCall::run(std::vector<at::Tensor>& inputs,
                                            std::span<const int64_t> streams) {
  const Context::TargetScope scope(device_);
  materialize(inputs, inputs.size());
  std::vector<c10::Storage> held;
  held.reserve(inputs.size());
  std::vector<c10::DataPtr> memory(inputs.size() + capture_.results().size());
  for (size_t at = 0; at < inputs.size(); ++at) {
    at::Tensor input = is_viewed_[at] ? inputs[at] : std::move(inputs[at]);
    memory[at] = lend(std::move(input), capture_.writes(capture_.inputs()[at]), held);
  }
  const std::span<c10::DataPtr> all(memory);
  const Capture::Binding binding{all.first(inputs.size()), all.subspan(inputs.size()), streams};
  std::vector<c10::Storage> results;
  results.reserve(binding.results.size());
  Context::hooks().without_gil([&] {
    const Context::Lock lock = Context::instance().lock();
    capture_.run(lock, binding, 1, [](int64_t) {});
    confirm_unless_kiln(lock, device_);
    for (size_t at = 0; at < binding.results.size(); ++at) {
      results.push_back(storage_over(lock, std::move(binding.results[at]),
                                     capture_.results()[at].bytes, device_));
    }
  });
  return results;
}

std::vector<at::Tensor> CapturedCall::make_outputs(std::span<const at::Tensor> inputs,
                                                   std::span<const c10::Storage> results) const {
  std::vector<at::Tensor> tensors;
  tensors.reserve(outputs_.size());
  c10::SmallVector<const at::Tensor*, 8> first_views(results.size());
  for (const Output& output : outputs_) {
    if (output.repeats >= 0 || output.is_input_itself) {
      tensors.push_back(output.repeats >= 0 ? tensors[output.repeats] : inputs[output.port]);
      continue;
    }
    const at::Tensor* base = output.is_of_input ? &inputs[output.port] : first_views[output.port];
    TensorView view = output.shape.view();
    view.byte_offset = output.byte_offset;
    if (output.is_of_input) view.byte_offset += base->storage_offset() * base->element_size();
    TORCH_CHECK(view.byte_offset % item_bytes(view.dtype) == 0, "kiln: a ", view.dtype,
                " tensor cannot start at byte ", view.byte_offset, " of a storage");
    const at::Tensor& tensor = tensors.emplace_back(
        native_tensor(output.is_of_input ? base->storage() : results[output.port], view));
    if (base == nullptr) {
      first_views[output.port] = &tensor;
    } else if (!base->is_inference() && !tensor.is_inference()) {
      // Autograd then notices a write through either.
      tensor.unsafeGetTensorImpl()->set_version_counter(
          base->unsafeGetTensorImpl()->version_counter());
    }
  }
  return tensors;
}

void CapturedCall::repeat(int64_t iterations, std::span<const Walk> inputs,
                          std::span<const Walk> outputs, std::span<const int64_t> streams) {
  TORCH_INTERNAL_ASSERT(iterations > 0 && inputs.size() == inputs_.size() &&
                        outputs.size() == capture_.results().size() &&
                        outputs.size() == outputs_.size());
  std::vector<at::Tensor> tensors;
  for (size_t at = 0; at < inputs.size(); ++at) {
    check_layout(at, inputs[at].tensor, inputs[at].step == 0 ? 0 : 1);
    mark_mutated(at, inputs[at].tensor);
    tensors.push_back(inputs[at].tensor);
  }
  for (size_t at = 0; at < outputs.size(); ++at) {
    const at::Tensor& rows = outputs[at].tensor;
    TORCH_INTERNAL_ASSERT(rows.is_contiguous() && std::cmp_equal(rows.nbytes() / rows.size(0),
                                                                 capture_.results()[at].bytes));
    tensors.push_back(rows);
  }
  const Context::TargetScope scope(device_);
  materialize(tensors, inputs.size());

  std::vector<Cursor> cursors;
  cursors.reserve(tensors.size());
  for (size_t at = 0; at < inputs.size(); ++at) {
    cursors.emplace_back(inputs[at], capture_.writes(capture_.inputs()[at]));
  }
  for (const Walk& walk : outputs) cursors.emplace_back(walk, true);

  std::vector<c10::DataPtr> memory(cursors.size());
  std::vector<int64_t> iteration_streams(stream_count_);
  const size_t given = streams.size() / iterations;
  TORCH_INTERNAL_ASSERT(given <= stream_count_);
  const c10::Device native = Context::instance().target().native_device();
  const auto prepare = [&](int64_t iteration) {
    for (size_t at = 0; at < cursors.size(); ++at) memory[at] = {cursors[at].next(), native};
    for (size_t at = 0; at < stream_count_; ++at) {
      iteration_streams[at] =
          at < given ? streams[iteration * given + at] : draw_stream(device_.type());
    }
  };
  const std::span<c10::DataPtr> all(memory);
  const Capture::Binding binding{all.first(inputs.size()), all.subspan(inputs.size()),
                                 iteration_streams};
  Context::hooks().without_gil([&] {
    const Context::Lock lock = Context::instance().lock();
    capture_.run(lock, binding, iterations, prepare);
    confirm_unless_kiln(lock, device_);
    for (const Walk& walk : outputs) {
      if (is_kiln(walk.tensor)) Context::instance().stamp(lock, *view_of(walk.tensor).buffer);
    }
  });
}

}  // namespace kiln
