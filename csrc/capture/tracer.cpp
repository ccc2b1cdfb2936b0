#include "capture/tracer.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "capture/splice.h"
#include "record/generator.h"
#include "record/signature.h"
#include "runtime/native.h"

namespace kiln {
namespace {

thread_local Tracer* active = nullptr;

constexpr const char* kNoMemory =
    "kiln: this tensor was made while a function was captured, and has no values. A pure function "
    "must not read values on the host, or leave tensors anywhere but in its result";

const c10::StorageImpl* impl_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl();
}

// is_alias_of() would ask for the data pointers.
bool uses_storage(const at::Tensor& tensor, const c10::Storage& storage) {
  return impl_of(tensor.storage()) == impl_of(storage);
}

Buffer* buffer_of(const c10::Storage& stand_in) {
  return Buffer::at_address(stand_in.data()).first;
}

// The trace treats a buffer that is ready as an input.
void mark_as_input(const c10::Storage& stand_in) {
  if (Buffer* buffer = buffer_of(stand_in)) buffer->fill({});
}

// A tensor like this one, over other memory.
at::Tensor seen_in(const c10::Storage& storage, const at::Tensor& like, int64_t storage_offset) {
  return native_tensor(storage,
                       {.dtype = like.scalar_type(),
                        .sizes = like.sizes(),
                        .strides = like.strides(),
                        .byte_offset = storage_offset * like.element_size(),
                        .is_conj = like.is_conj(),
                        .is_neg = like.is_neg()},
                       like._is_zerotensor());
}

bool is_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool is_device(const c10::Argument& argument) {
  const c10::TypePtr& type = argument.type();
  const bool is_optional = type->kind() == c10::TypeKind::OptionalType;
  return (is_optional ? type->containedType(0) : type)->kind() == c10::TypeKind::DeviceObjType;
}

// Whether running it once, now, is as good as running it on every replay.
bool has_no_effect(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (name.starts_with("profiler::")) return true;
  return name.starts_with("aten::") && name != "aten::_print" && !op.schema().is_mutable() &&
         !op.hasTag(at::Tag::nondeterministic_seeded);
}

// Arithmetic on zero tensors finds its result's sizes on the meta device, and reads no value.
bool involves_meta(std::span<const c10::IValue> args) {
  return std::ranges::any_of(args, [](const c10::IValue& arg) {
    return arg.isDevice() ? arg.toDevice().is_meta()
                          : arg.isTensor() && arg.toTensor().defined() && arg.toTensor().is_meta();
  });
}

void set_generator_state(c10::Device device, const at::Tensor& state) {
  at::Generator generator = generator_of(device.type());
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

at::Tensor generator_state(c10::Device device) {
  at::Generator generator = generator_of(device.type());
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

template <typename Visit>
void for_each_stream(const Trace& trace, const Visit& visit) {
  for (const Arg& arg : trace.graph.args) {
    if (arg.kind == ArgKind::RandomStream)
      visit(arg.index, trace.bindings.values[arg.index].toInt());
  }
}

}  // namespace

Tracer::~Tracer() {
  if (active == this) leave();
  trace_.clear();
}

Tracer* Tracer::current() { return active; }

Tracer::Entry& Tracer::add_entry(Kind kind, c10::Storage stand_in, DType dtype) {
  const auto bytes = static_cast<int64_t>(stand_in.nbytes());
  c10::Storage shown = native_storage({nullptr, device_}, bytes);
  shown.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(kNoMemory);
  if (kind != Kind::Made) mark_as_input(stand_in);
  Entry& entry = entries_.emplace_back(
      Entry{kind, entries_.size(), std::move(shown), std::move(stand_in), dtype});
  by_storage_[impl_of(entry.shown)] = by_storage_[impl_of(entry.stand_in)] = &entry;
  return entry;
}

at::Tensor Tracer::placeholder(const Shape& shape) {
  const c10::InferenceMode without_inference(false);
  Entry& entry = add_entry(Kind::Placeholder, new_tensor(shape).storage(), shape.dtype);
  entry.origin = native_tensor(entry.shown, shape.view());
  return entry.origin;
}

Tracer::Entry& Tracer::entry_of(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = tensor.has_storage() ? impl_of(tensor.storage()) : nullptr;
  const auto own = by_storage_.find(storage);
  // A zero tensor that was made here has zeros behind it.
  const bool is_own_zero = own != by_storage_.end() && tensor._is_zerotensor();
  TORCH_CHECK(is_own_zero || (is_capturable(tensor) && tensor.device() == device_),
              "a tensor is not an ordinary one on ", device_);
  if (own != by_storage_.end()) return *own->second;

  const auto is_same = [&](const at::Tensor& other) { return other.is_same(tensor); };
  if (tensor.requires_grad() && std::ranges::none_of(tracked_, is_same)) tracked_.push_back(tensor);
  const Shape shape = Shape::of(tensor);
  for (auto [known, end] = outside_.equal_range(storage); known != end; ++known) {
    const at::Tensor& origin = known->second->origin;
    if (origin.storage_offset() == tensor.storage_offset() && Shape::of(origin) == shape) {
      return *known->second;
    }
  }
  Entry& entry = add_entry(Kind::Outside, new_tensor(shape).storage(), shape.dtype);
  entry.origin = tensor;
  outside_.emplace(storage, &entry);
  return entry;
}

const at::Tensor& Tracer::origin_of(Entry& entry) {
  if (!entry.origin.defined()) {
    const c10::InferenceMode without_inference(false);
    const int64_t size = static_cast<int64_t>(entry.stand_in.nbytes()) / item_bytes(entry.dtype);
    const int64_t stride = 1;
    entry.origin =
        native_tensor(entry.shown, {.dtype = entry.dtype, .sizes = size, .strides = stride});
  }
  return entry.origin;
}

std::vector<at::Tensor> Tracer::outside_tensors() const {
  std::vector<at::Tensor> tensors;
  for (const Entry& entry : entries_) {
    if (entry.kind == Kind::Outside) tensors.push_back(entry.origin);
  }
  return tensors;
}

at::Tensor Tracer::stand_in(const at::Tensor& tensor, bool is_mutated) {
  Entry& entry = entry_of(tensor);
  entry.is_mutated |= is_mutated;
  // The memory of a tensor from outside starts at its first element.
  const bool is_shown = uses_storage(tensor, entry.shown);
  return seen_in(entry.stand_in, tensor, is_shown ? tensor.storage_offset() : 0);
}

at::Tensor Tracer::shown(const at::Tensor& stand_in) {
  TORCH_CHECK(is_kiln(stand_in) && (is_plain(stand_in) || stand_in._is_zerotensor()),
              "its result is not an ordinary tensor on ", device_);
  const auto known = by_storage_.find(impl_of(stand_in.storage()));
  const Entry& entry = known != by_storage_.end()
                           ? *known->second
                           : add_entry(Kind::Made, stand_in.storage(), stand_in.scalar_type());
  return seen_in(entry.shown, stand_in, stand_in.storage_offset());
}

// An operator may have resized or transposed its argument in place.
void Tracer::take_layout(const at::Tensor& tensor, const at::Tensor& stand_in) {
  const Entry& entry = entry_of(tensor);
  const bool is_shown = uses_storage(tensor, entry.shown);
  TORCH_CHECK(uses_storage(stand_in, entry.stand_in), "it replaces a tensor's storage");
  const bool has_grown = entry.stand_in.nbytes() != entry.shown.nbytes();
  if (!has_grown && tensor.sizes() == stand_in.sizes() && tensor.strides() == stand_in.strides() &&
      stand_in.storage_offset() == (is_shown ? tensor.storage_offset() : 0)) {
    return;
  }
  TORCH_CHECK(is_new(tensor) || (is_shown && !has_grown && !tensor.is_same(entry.origin)),
              "it changes the sizes or strides of an input");
  entry.shown.set_nbytes(entry.stand_in.nbytes());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides(),
                                                      stand_in.storage_offset());
}

void Tracer::begin() {
  TORCH_INTERNAL_ASSERT(!outer_);
  for (; first_entry_ < entries_.size(); ++first_entry_) {
    mark_as_input(entries_[first_entry_].stand_in);
  }
  const bool tracks_gradients = c10::GradMode::is_enabled();
  outer_.emplace(active, generator_state(device_), at::SavedTensorDefaultHooks::get_tls_state());
  // The InferenceMode in `outer_` restores these. A backward pass has to stay on this thread.
  c10::GradMode::set_enabled(tracks_gradients);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  c10::impl::tls_set_dispatch_key_included(kKey, true);
  // Hooks are for the tensors that a replay saves.
  at::SavedTensorDefaultHooks::set_tls_state({});
  // New draws must differ from the first part's.
  if (state_after_first_.defined()) set_generator_state(device_, state_after_first_);
  active = this;
}

void Tracer::leave() {
  TORCH_INTERNAL_ASSERT(active == this && outer_);
  bool has_drawn = state_after_first_.defined();
  for_each_stream(trace_, [&](uint32_t, int64_t) { has_drawn = true; });
  // Only then, since other threads draw from the generator too.
  if (has_drawn) {
    if (!has_parts_) state_after_first_ = generator_state(device_);
    set_generator_state(device_, outer_->generator_state);
  }
  at::SavedTensorDefaultHooks::set_tls_state(outer_->hooks);
  active = outer_->tracer;
  outer_.reset();
}

std::shared_ptr<Tracer::Part> Tracer::end() {
  // Leaving a FakeTensorMode can clear the key, after which operators would run unrecorded.
  if (refusal_.empty() && !c10::impl::tls_is_dispatch_key_included(kKey))
    refusal_ = "a function that enters a FakeTensorMode cannot be captured";
  leave();
  auto part = std::make_shared<Part>(trace_, first_entry_, first_streams_);
  for (Entry& entry : entries_) {
    const Buffer* buffer = buffer_of(entry.stand_in);
    const BufferInfo* info = buffer == nullptr ? nullptr : trace_.find(*buffer);
    if (info != nullptr && info->is_input) part->sources.push_back(origin_of(entry));
  }
  for_each_stream(trace_, [&](uint32_t, int64_t stream) {
    if (std::ranges::count(part->streams, stream) == 0) part->streams.push_back(stream);
  });
  if (!std::exchange(has_parts_, true)) first_streams_ = part->streams;
  {
    // Other traces may share a constant's buffer.
    const Context::Lock lock = Context::instance().lock();
    trace_.clear();
  }
  TORCH_CHECK(refusal_.empty(), std::exchange(refusal_, {}));
  return part;
}

CapturedCall Tracer::capture(const Part& part, std::span<const at::Tensor> inputs,
                             std::span<const at::Tensor> outputs) {
  std::unordered_map<const Buffer*, int32_t> slots;
  for (const BufferRef& buffer : part.trace.bindings.buffers) {
    slots.emplace(buffer.get(), slots.size());
  }
  std::unordered_map<const Entry*, int32_t> ports;
  const auto add_port = [&](std::vector<Capture::Port>& list, const Entry& entry) {
    const auto slot = slots.find(buffer_of(entry.stand_in));
    ports.emplace(&entry, list.size());
    list.push_back(
        {slot == slots.end() ? -1 : slot->second, static_cast<int64_t>(entry.stand_in.nbytes())});
  };

  std::vector<Capture::Port> input_ports;
  std::vector<CapturedCall::Input> uses;
  for (const at::Tensor& input : inputs) {
    const Entry& entry = entry_of(input);
    add_port(input_ports, entry);
    const int32_t slot = input_ports.back().slot;
    const bool is_written = slot >= 0 && part.trace.graph.buffers[slot].first_writer >= 0;
    uses.push_back({Shape::of(input), is_written && entry.is_mutated});
  }
  for (const at::Tensor& source : part.sources) {
    TORCH_INTERNAL_ASSERT(ports.contains(&entry_of(source)));
  }

  std::vector<Capture::Port> result_ports;
  std::vector<CapturedCall::Output> views;
  std::unordered_map<const c10::TensorImpl*, int32_t> positions;
  for (const at::Tensor& output : outputs) {
    const Entry& entry = entry_of(output);
    const bool is_result = entry.kind == Kind::Made && entry.index >= part.first_entry;
    if (is_result && !ports.contains(&entry)) add_port(result_ports, entry);
    const auto [first, is_first] = positions.emplace(output.unsafeGetTensorImpl(), views.size());
    views.push_back(
        {.is_of_input = !is_result,
         .port = ports.at(&entry),
         .shape = Shape::of(output),
         .byte_offset = stand_in(output, false).storage_offset() * output.element_size(),
         .repeats = is_first ? -1 : first->second,
         .is_input_itself = !is_result && output.is_same(entry.origin)});
  }

  std::vector<Capture::Draw> draws;
  for_each_stream(part.trace, [&](uint32_t value, int64_t stream) {
    const auto position = std::ranges::find(part.streams, stream) - part.streams.begin();
    draws.push_back({value, static_cast<uint32_t>(position)});
  });
  return {Capture(part.trace, std::move(input_ports), std::move(result_ports), std::move(draws)),
          device_, std::move(uses), std::move(views), part.streams.size()};
}

// Whether the call involves the traced device. If so, its `device` argument becomes the stand-ins'.
bool Tracer::is_diverted(const c10::FunctionSchema& schema, std::span<c10::IValue> args) const {
  bool has_tensor = false;
  bool is_on_device = false;
  for (const c10::IValue& arg : args) {
    for_each_tensor(arg, [&](const at::Tensor& tensor) {
      has_tensor = true;
      is_on_device |= tensor.device() == device_;
    });
  }
  for (size_t at = 0; at < args.size(); ++at) {
    const bool is_default = args[at].isNone() && !has_tensor && is_device(schema.arguments()[at]);
    if (args[at].isDevice() ? args[at].toDevice().type() == device_.type()
                            : is_default && device_.is_cpu()) {
      args[at] = kiln_device();
      is_on_device = true;
    } else if (args[at].isDevice() && device_.type() != kKiln) {
      TORCH_CHECK(!is_on_device, "it moves a tensor to another device");
    }
  }
  return is_on_device;
}

// Refuses what the recorder would take, but a replay would get wrong.
void Tracer::check(const c10::OperatorHandle& op, std::span<const c10::IValue> args) {
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK(schema.name().starts_with("aten::") || schema.name().starts_with("_kiln::"),
              "it is not one of ATen's operators");
  TORCH_CHECK(schema.name() != "aten::mkldnn_rnn_layer", "its results depend on the grad mode");
  bool has_tracked = false;
  bool writes_outside = false;
  for (size_t at = 0; at < args.size(); ++at) {
    const c10::Argument& argument = schema.arguments()[at];
    TORCH_CHECK(!args[at].isGenerator() || !args[at].toGenerator().defined(),
                "it has a generator of its own");
    TORCH_CHECK(!args[at].isStorage(), "it takes a storage");
    // An input may have another storage offset in the next call.
    TORCH_CHECK(!args[at].isInt() || argument.name() != "storage_offset" ||
                    entry_of(args[0].toTensor()).kind == Kind::Made,
                "it addresses the storage of an input");
    for_each_tensor(args[at], [&](const at::Tensor& tensor) {
      has_tracked |= tensor.requires_grad();
      writes_outside |= is_written(argument) && entry_of(tensor).kind == Kind::Outside;
    });
  }
  // Autograd would give that tensor a history of placeholders.
  TORCH_CHECK(!writes_outside || !has_tracked || !c10::GradMode::is_enabled(),
              "it writes a value with a gradient into a tensor from outside");
}

void Tracer::divert(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> args = std::span(stack).last(schema.arguments().size());
  const bool is_meta = involves_meta(args);
  if (is_meta || !is_diverted(schema, args)) {
    TORCH_CHECK(is_meta ? !schema.is_mutable() : has_no_effect(op), "it has an effect outside ",
                device_);
    const c10::impl::ExcludeDispatchKeyGuard for_real(kKey);
    op.callBoxed(stack);
    return;
  }
  check(op, args);

  struct Pair {
    at::Tensor given;
    at::Tensor stand_in;
    bool is_written;
  };
  c10::SmallVector<Pair, 4> pairs;
  for (size_t at = 0; at < args.size(); ++at) {
    const bool writes = is_written(schema.arguments()[at]);
    args[at] = map_tensors(args[at], [&](const at::Tensor& tensor) {
      if (is_number(tensor) || (tensor.is_cpu() && !device_.is_cpu())) return tensor;
      const bool writes_values = writes && !op.hasTag(at::Tag::inplace_view);
      return pairs.emplace_back(Pair{tensor, stand_in(tensor, writes_values), writes}).stand_in;
    });
  }
  {
    const NativeScope scope;
    const Context::TargetScope target(device_);
    const Context::Diversion diversion(trace_);
    const auto restore =
        c10::make_scope_exit([before = draw_for(device_.type())] { draw_for(before); });
    op.callBoxed(stack);
    // What torch.tensor() made belongs to one call, which may write it.
    if (schema.name() == "aten::lift_fresh") stack.back() = stack.back().toTensor().clone();
  }
  for (const Pair& pair : pairs) {
    if (pair.is_written) take_layout(pair.given, pair.stand_in);
  }
  for (c10::IValue& result : std::span(stack).last(schema.returns().size())) {
    result = map_tensors(result, [&](const at::Tensor& tensor) {
      const auto* same = std::ranges::find_if(
          pairs, [&](const Pair& pair) { return pair.stand_in.is_same(tensor); });
      return same == pairs.end() ? shown(tensor) : same->given;
    });
  }
}

void Tracer::call(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  try {
    divert(op, stack);
  } catch (const c10::Error& error) {
    const std::string refusal = op.schema().name() + " cannot be captured: " + error.msg();
    if (refusal_.empty()) refusal_ = refusal;
    TORCH_CHECK(false, refusal);
  }
}

std::vector<c10::Storage> Tracer::append(const Capture& capture, c10::Device device,
                                         std::span<const at::Tensor> inputs,
                                         std::span<const CapturedCall::Input> uses,
                                         std::span<const int64_t> streams) {
  TORCH_CHECK(device == device_, "a function on ", device_, " calls one on ", device);
  std::vector<at::Tensor> stand_ins;
  stand_ins.reserve(inputs.size());
  for (size_t at = 0; at < inputs.size(); ++at) {
    stand_ins.push_back(stand_in(inputs[at], uses[at].is_mutated));
  }
  const Context::Diversion diversion(trace_);
  std::vector<c10::Storage> results = splice(capture, stand_ins, streams);
  for (c10::Storage& result : results) result = add_entry(Kind::Made, result, DType::Byte).shown;
  return results;
}

}  // namespace kiln
