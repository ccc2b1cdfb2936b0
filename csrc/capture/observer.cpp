#include "capture/observer.h"

#include <algorithm>
#include <utility>

#include "capture/splice.h"

namespace kiln {
namespace {

constexpr size_t kMaxObservedNodes = 100'000;
constexpr int64_t kMaxConstantBytes = int64_t{64} << 20;

int64_t bytes_spanned(const TensorView& view) {
  return element_span(view.sizes, view.strides) * item_bytes(view.dtype);
}

}  // namespace

Observer::Observer(std::span<const at::Tensor> tensors) {
  script_->segments.emplace_back();
  std::vector<std::pair<TensorView, int32_t>> views;
  for (int32_t index = 0; std::cmp_less(index, tensors.size()); ++index) {
    const at::Tensor& tensor = tensors[index];
    if (!is_kiln(tensor)) {
      host_tensors_.emplace(tensor.unsafeGetTensorImpl(), index);
    } else if (tensor.numel() > 0) {
      views.emplace_back(view_of(tensor), index);
    }
  }
  const auto place = [](const auto& each) {
    return std::pair(each.first.buffer->serial(), each.first.byte_offset);
  };
  std::ranges::stable_sort(views, {}, place);

  // Tensors that overlap share a window.
  std::vector<std::span<const std::pair<TensorView, int32_t>>> windows;
  int64_t end = 0;
  for (const auto& each : views) {
    const TensorView& view = each.first;
    if (windows.empty() || windows.back().front().first.buffer != view.buffer ||
        view.byte_offset >= end) {
      windows.emplace_back(&each, 0);
      end = 0;
    }
    windows.back() = {windows.back().data(), windows.back().size() + 1};
    end = std::max(end, view.byte_offset + bytes_spanned(view));
  }
  // Their numbers must not depend on the order in which the buffers were made.
  std::ranges::sort(windows, {}, [](const auto& window) { return window.front().second; });
  for (const auto& window : windows) {
    const auto& [first, first_index] = window.front();
    const int32_t variable = add_variable({.kind = Variable::Kind::Window, .tensor = first_index},
                                          *first.buffer, first.byte_offset);
    int64_t& bytes = script_->variables[variable].bytes;
    for (const auto& [view, index] : window) {
      const int64_t offset = view.byte_offset - first.byte_offset;
      bytes = std::max(bytes, offset + bytes_spanned(view));
      script_->anchors.push_back({index, variable, offset, tensors[index].requires_grad()});
      script_->variant.insert(script_->variant.end(), {index, variable, offset});
    }
  }
}

Observer::~Observer() {
  if (current() == this) exchange(nullptr);
}

void Observer::refuse(std::string text, SourceLine line) {
  if (!refusal_) refusal_ = {std::move(text), line};
}

int32_t Observer::add_variable(Variable variable, Buffer& buffer, int64_t first_byte) {
  const auto index = static_cast<int32_t>(script_->variables.size());
  script_->variables.push_back(std::move(variable));
  lives_.push_back({.buffer = c10::weak_intrusive_ptr(BufferRef::reclaim_copy(&buffer))});
  parts_[buffer.serial()].push_back({index, first_byte});
  return index;
}

int32_t Observer::add_unknown(Buffer& buffer, bool has_contents, SourceLine line) {
  Variable variable{.bytes = buffer.bytes()};
  if (buffer.serial() < first_serial_) {
    variable.serial = buffer.serial();
    if (buffer.is_reachable()) {
      variable.kind = Variable::Kind::Hidden;
      variable.hidden = c10::weak_intrusive_ptr(BufferRef::reclaim_copy(&buffer));
    } else {
      variable.kind = Variable::Kind::Constant;
      variable.constant = BufferRef::reclaim_copy(&buffer);
    }
  } else if (has_contents) {
    refuse("it uses a tensor that was computed meanwhile by other code", line);
  }
  return add_variable(std::move(variable), buffer, 0);
}

Observer::Part Observer::find_part(const TensorView& view, bool has_contents, SourceLine line) {
  const int64_t bytes = bytes_spanned(view);
  // An empty view touches no byte, so any buffer will do.
  if (bytes == 0) {
    const BufferRef nothing = c10::make_intrusive<Buffer>(0);
    return {add_variable({}, *nothing, 0), view.byte_offset};
  }
  const auto known = parts_.find(view.buffer->serial());
  if (known == parts_.end()) return {add_unknown(*view.buffer, has_contents, line), 0};
  for (const Part& part : known->second) {
    const int64_t offset = view.byte_offset - part.first_byte;
    if (offset >= 0 && offset + bytes <= script_->variables[part.variable].bytes) return part;
  }
  refuse("it reaches past a tensor, into the rest of its storage", line);
  return {add_variable({.bytes = view.buffer->bytes()}, *view.buffer, 0), 0};
}

void Observer::use(int32_t variable, SourceLine line) {
  Life& life = lives_[variable];
  const auto segment = static_cast<int32_t>(script_->segments.size() - 1);
  if (life.first_segment < 0) {
    life.first_segment = segment;
    life.line = line;
  }
  script_->variables[variable].is_used = true;
  if (life.first_segment != segment) script_->variables[variable].is_kept = true;
}

void Observer::on_node(const Trace& trace) {
  if (refusal_) return;
  Script::Segment& segment = script_->segments.back();
  const size_t node = trace.graph.nodes.size() - 1;
  const SourceLine line = line_of(trace.lines, node);
  copy_node(
      segment.trace, trace, node, trace.bindings.values, line, [&](int32_t slot, TensorView& view) {
        const BufferInfo& info = trace.graph.buffers[slot];
        view.buffer = trace.bindings.buffers[slot].get();
        const bool was_written = info.first_writer >= 0 && std::cmp_less(info.first_writer, node);
        const auto [index, first_byte] = find_part(view, info.is_input || was_written, line);
        use(index, line);
        const Variable& variable = script_->variables[index];
        BufferRef& stand_in = lives_[index].stand_in;
        if (!stand_in) {
          stand_in = c10::make_intrusive<Buffer>(variable.bytes);
          if (variable.kind != Variable::Kind::Fresh || variable.is_kept) stand_in->fill({});
          segment.variables.push_back(index);
        }
        view.buffer = stand_in.get();
        view.byte_offset -= first_byte;
      });

  const Graph& graph = segment.trace.graph;
  for (const Operand& operand : graph.operands_of(graph.nodes.back())) {
    if (!operand.writes()) continue;
    Variable& variable = script_->variables[segment.variables[operand.buffer]];
    variable.is_written = true;
    has_changed_state_ |= variable.kind != Variable::Kind::Fresh;
    if (variable.kind == Variable::Kind::Constant)
      refuse("it writes a tensor that is gone afterwards", line);
  }
  if (graph.nodes.size() > kMaxObservedNodes)
    refuse("it runs more than " + std::to_string(kMaxObservedNodes) + " operators", line);
}

void Observer::on_upload(Buffer& copy, const at::Tensor& source) {
  if (refusal_ || Context::Diversion::is_active()) return;
  Variable variable{.kind = Variable::Kind::Constant, .bytes = copy.bytes()};
  if (const auto known = host_tensors_.find(source.unsafeGetTensorImpl());
      known != host_tensors_.end()) {
    variable.kind = Variable::Kind::Upload;
    variable.tensor = known->second;
  } else {
    variable.constant = BufferRef::reclaim_copy(&copy);
  }
  add_variable(std::move(variable), copy, 0);
  if (copy.bytes() > kMaxConstantBytes && script_->variables.back().constant)
    refuse("it moves a large tensor to the device", Context::hooks().user_line());
}

void Observer::on_read(const TensorView& element, const c10::Scalar& value) {
  if (refusal_) return;
  const SourceLine line = Context::hooks().user_line();
  if (!value.isIntegral(/*includeBool=*/true)) {
    refuse("it reads a real number on the host", line);
  } else if (has_changed_state_) {
    refuse("it reads a value on the host after it has changed its state", line);
  } else {
    const auto [variable, first_byte] = find_part(element, /*has_contents=*/true, line);
    Script::Read read{variable, element.byte_offset - first_byte, item_bytes(element.dtype), 0,
                      line};
    Context::instance().target().copy(&read.bits, element.buffer->data() + element.byte_offset,
                                      read.bytes, Direction::ToHost);
    script_->segments.back().read = read;
    end_segment();
    use(variable, line);
  }
}

Script::Call::Argument Observer::describe(const c10::IValue& value, SourceLine line) {
  if (!value.isTensor()) return {value};
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined()) return {};
  if (is_kiln(tensor)) {
    const TensorView view = view_of(tensor);
    const auto [variable, first_byte] = find_part(view, /*has_contents=*/true, line);
    return {.on_device =
                Script::Result{variable, Shape::of(tensor), view.byte_offset - first_byte}};
  }
  const auto known = host_tensors_.find(tensor.unsafeGetTensorImpl());
  if (known == host_tensors_.end()) {
    refuse("it gives an embedding table a tensor that it has made on the CPU", line);
    return {};
  }
  passed_to_calls_.push_back(known->second);
  return {.host_tensor = known->second};
}

void Observer::on_call(const c10::OperatorHandle& op, std::span<const c10::IValue> args,
                       std::span<const c10::IValue> results) {
  if (refusal_) return;
  const SourceLine line = Context::hooks().user_line();
  Script::Call call{op};
  for (const c10::IValue& arg : args) call.arguments.push_back(describe(arg, line));
  for (const c10::IValue& result : results) {
    Buffer& buffer = *view_of(result.toTensor()).buffer;
    call.results.push_back(add_variable({.bytes = buffer.bytes(), .is_kept = true}, buffer, 0));
  }
  script_->segments.back().call = call;
  end_segment();
  for (const auto& argument : call.arguments) {
    if (argument.on_device) use(argument.on_device->variable, line);
  }
  for (const int32_t variable : call.results) use(variable, line);
  has_changed_state_ = true;
}

void Observer::on_unrecorded(const Cause& cause, SourceLine line) { refuse(cause.text(), line); }

size_t Observer::end_segment() {
  Script::Segment& segment = script_->segments.back();
  if (segment.trace.empty() && !segment.read && !segment.call) return script_->segments.size() - 1;
  for (int32_t slot = 0; std::cmp_less(slot, segment.variables.size()); ++slot) {
    segment.trace.take_buffer(slot);
    lives_[segment.variables[slot]].stand_in.reset();
  }
  segment.trace.bindings.buffers.clear();
  script_->segments.emplace_back();
  return script_->segments.size() - 1;
}

void Observer::begin_update() {
  Script::Segment& segment = script_->segments.back();
  segment.update_start = segment.trace.graph.nodes.size();
}

void Observer::note_gap() { has_changed_state_ = true; }

size_t Observer::add_result(const at::Tensor& tensor) {
  const TensorView view = view_of(tensor);
  const bool has_contents = [&] {
    const Context::Lock lock = Context::instance().lock();
    return view.buffer->state() != Buffer::State::Empty || !view.buffer->pending.empty();
  }();
  const auto [index, first_byte] = find_part(view, has_contents, {});
  Variable& variable = script_->variables[index];
  if (variable.kind != Variable::Kind::Window && variable.kind != Variable::Kind::Fresh)
    refuse("it gives back a tensor that is neither new, nor an argument, nor its state", {});
  variable.is_used = variable.is_kept = lives_[index].is_result = true;
  script_->results.push_back({index, Shape::of(tensor), view.byte_offset - first_byte});
  return script_->results.size() - 1;
}

std::optional<SourceLine> Observer::find_leak() const {
  for (size_t index = 0; index < lives_.size(); ++index) {
    if (script_->variables[index].kind != Variable::Kind::Fresh || lives_[index].is_result)
      continue;
    const BufferRef buffer = lives_[index].buffer.lock();
    if (buffer && buffer->is_reachable()) return lives_[index].line;
  }
  return std::nullopt;
}

std::vector<int32_t> Observer::tensors_of(Variable::Kind kind) const {
  std::vector<int32_t> tensors;
  if (kind == Variable::Kind::Window) {
    for (const Script::Anchor& anchor : script_->anchors) {
      if (script_->variables[anchor.variable].is_used) tensors.push_back(anchor.tensor);
    }
    return tensors;
  }
  if (kind == Variable::Kind::Upload) tensors = passed_to_calls_;
  for (const Variable& variable : script_->variables) {
    if (variable.kind == kind) tensors.push_back(variable.tensor);
  }
  return tensors;
}

// Checkpointing draws some streams twice.
void Observer::find_draws() {
  const Streams now = take_streams(0);
  const uint64_t count = now.first - streams_.first;
  if (now.seed != streams_.seed || count > kMaxObservedNodes) {
    refuse("it seeds the device's generator", {});
    return;
  }
  script_->stream_count = count;
  std::unordered_map<int64_t, uint32_t> indices;
  for (uint32_t index = 0; index < count; ++index) indices.emplace(streams_[index], index);
  for (Script::Segment& segment : script_->segments) {
    const Trace& trace = segment.trace;
    for (size_t node = 0; node < trace.graph.nodes.size(); ++node) {
      for (const Arg& arg : trace.graph.args_of(trace.graph.nodes[node])) {
        if (arg.kind != ArgKind::RandomStream) continue;
        const auto found = indices.find(trace.bindings.values[arg.index].toInt());
        if (found == indices.end()) {
          refuse("it draws from a generator of its own, or seeds one", line_of(trace.lines, node));
          return;
        }
        segment.draws.push_back({arg.index, found->second});
      }
    }
  }
}

std::shared_ptr<Script> Observer::finish() {
  end_segment();
  script_->segments.pop_back();
  if (!refusal_) find_draws();
  if (refusal_) return nullptr;
  std::erase_if(script_->anchors, [&](const Script::Anchor& anchor) {
    return !script_->variables[anchor.variable].is_used;
  });
  script_->complete();
  return script_;
}

}  // namespace kiln
