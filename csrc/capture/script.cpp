#include "capture/script.h"

#include <algorithm>
#include <limits>
#include <string>
#include <tuple>
#include <utility>

#include "compiler/lowering/lowering.h"
#include "record/signature.h"

namespace kiln {
namespace {

// An estimate that includes the node's share of the plan.
constexpr int64_t kBytesPerNode = 1024;

bool may_move(const Arg& arg, const c10::IValue& value) {
  return arg.count == 0 && arg.kind != ArgKind::RandomStream && !arg.is_structural &&
         !arg.is_size && (value.isDouble() || value.isInt());
}

bool holds_value(const Arg& arg) {
  return arg.kind != ArgKind::Tensor && arg.kind != ArgKind::Tensors &&
         arg.kind != ArgKind::OptionalTensors;
}

std::pair<double, double> range_of(DType dtype) {
  if (dtype == DType::Bool || dtype == DType::Double || dtype == DType::Undefined)
    return {-std::numeric_limits<double>::infinity(), std::numeric_limits<double>::infinity()};
  if (c10::isIntegralType(dtype, /*includeBool=*/false)) {
    // Below 2 ** 53 a double holds every integer exactly.
    const auto highest =
        static_cast<double>((int64_t{1} << std::min<int64_t>(item_bytes(dtype) * 8 - 1, 53)) - 1);
    return {c10::isSignedType(dtype) ? -highest : 0, highest};
  }
  double highest = dtype == DType::Half ? 65504 : 1;
  if (dtype == DType::Float || dtype == DType::BFloat16) highest = 3e38;
  return {-highest, highest};
}

void list_scalars(const Trace& trace, uint32_t segment, std::vector<Script::Scalar>& scalars) {
  const Graph& graph = trace.graph;
  for (uint32_t at = 0; at < graph.nodes.size(); ++at) {
    const Node& node = graph.nodes[at];
    auto [lowest, highest] = range_of(DType::Double);
    for (const Operand& operand : graph.operands_of(node)) {
      lowest = std::max(lowest, range_of(operand.dtype).first);
      highest = std::min(highest, range_of(operand.dtype).second);
    }
    const Lowering* lowering = node.op->lowering;
    for (uint32_t position = 0; position < node.arg_count; ++position) {
      const Arg& arg = graph.args_of(node)[position];
      if (!holds_value(arg) || !may_move(arg, trace.bindings.values[arg.index])) continue;
      const bool is_baked = lowering != nullptr && std::cmp_equal(lowering->baked_arg, position);
      scalars.push_back({segment, at, arg.index, lowest, highest, is_baked});
    }
  }
}

std::string contents_of(const Buffer& buffer) {
  std::string contents(buffer.bytes(), '\0');
  if (buffer.data() != nullptr)
    Context::instance().target().copy(contents.data(), buffer.data(), buffer.bytes(),
                                      Direction::ToHost);
  return contents;
}

bool same_variable(const Script::Variable& left, const Script::Variable& right) {
  const auto facts = [](const Script::Variable& it) {
    return std::tie(it.kind, it.bytes, it.tensor, it.serial);
  };
  return facts(left) == facts(right) &&
         (left.constant == right.constant ||
          contents_of(*left.constant) == contents_of(*right.constant));
}

Key key_of(const Script::Segment& segment, const Node& node) {
  const Graph& graph = segment.trace.graph;
  const Bindings& bindings = segment.trace.bindings;
  Key key{reinterpret_cast<intptr_t>(node.op), static_cast<int64_t>(node.promoted),
          static_cast<int64_t>(node.integers_become)};
  for (const Arg& arg : graph.args_of(node)) {
    key.insert(key.end(), {static_cast<int64_t>(arg.kind), arg.count});
    if (!holds_value(arg)) continue;
    const c10::IValue& value = bindings.values[arg.index];
    if (arg.kind == ArgKind::RandomStream) {
      key.push_back(std::ranges::find(segment.draws, arg.index, &Capture::Draw::value)->stream);
    } else if (may_move(arg, value)) {
      key.push_back(int64_t{value.isInt()});
    } else {
      append_to_key(key, value);
    }
  }
  for (uint32_t at = node.first_operand; at < node.end_operand; ++at) {
    const Operand& operand = graph.operands[at];
    key.insert(key.end(), {operand.defined() ? segment.variables[operand.buffer] : -1,
                           bindings.byte_offsets[at], static_cast<int64_t>(operand.dtype),
                           operand.rank, int64_t{operand.is_conj}, int64_t{operand.is_neg}});
    key.insert(key.end(), graph.sizes(operand).begin(), graph.sizes(operand).end());
    key.insert(key.end(), graph.strides(operand).begin(), graph.strides(operand).end());
  }
  return key;
}

// The index of the first node that differs, or that only one has.
std::optional<size_t> first_other_node(const Script& left, const Script& right, size_t index) {
  const Script::Segment& one = left.segments[index];
  const Script::Segment& other = right.segments[index];
  const std::vector<Node>& nodes = one.trace.graph.nodes;
  const size_t shared = std::min(nodes.size(), other.trace.graph.nodes.size());
  int32_t next_slot = 0;
  for (size_t at = 0; at < shared; ++at) {
    if (key_of(one, nodes[at]) != key_of(other, other.trace.graph.nodes[at])) return at;
    for (const Operand& operand : one.trace.graph.operands_of(nodes[at])) {
      if (operand.buffer != next_slot) continue;
      const int32_t variable = one.variables[next_slot++];
      if (!same_variable(left.variables[variable], right.variables[variable])) return at;
    }
  }
  if (nodes.size() != other.trace.graph.nodes.size()) return shared;
  return std::nullopt;
}

// All but the nodes and the variables that they use.
Key outline_of(const Script& script) {
  Key key{std::ssize(script.segments), static_cast<int64_t>(script.stream_count)};
  const auto append_view = [&](int32_t index, int64_t byte_offset) {
    const Script::Variable& variable = script.variables[index];
    key.insert(key.end(), {index, byte_offset, static_cast<int64_t>(variable.serial)});
  };
  for (const Script::Anchor& anchor : script.anchors)
    append_view(anchor.variable, anchor.byte_offset);
  const auto append_result = [&](const Script::Result& result) {
    const auto& [variable, shape, byte_offset] = result;
    append_view(variable, byte_offset);
    key.insert(key.end(), {static_cast<int64_t>(shape.dtype), std::ssize(shape.sizes)});
    key.insert(key.end(), shape.sizes.begin(), shape.sizes.end());
    key.insert(key.end(), shape.strides.begin(), shape.strides.end());
  };
  for (const Script::Segment& segment : script.segments) {
    if (segment.read) append_view(segment.read->variable, segment.read->byte_offset);
    if (!segment.call) continue;
    append_to_key(key, segment.call->op.schema().name());
    for (const auto& [value, host_tensor, on_device] : segment.call->arguments) {
      append_to_key(key, value);
      key.push_back(host_tensor);
      if (on_device) append_result(*on_device);
    }
  }
  std::ranges::for_each(script.results, append_result);
  return key;
}

}  // namespace

SourceLine Script::line_of(const Scalar& scalar) const {
  return kiln::line_of(segments[scalar.segment].trace.lines, scalar.node);
}

void Script::complete() {
  for (uint32_t index = 0; index < segments.size(); ++index) {
    Segment& segment = segments[index];
    list_scalars(segment.trace, index, scalars);
    for (size_t slot = 0; slot < segment.variables.size(); ++slot) {
      const Variable& variable = variables[segment.variables[slot]];
      segment.plan.kept.push_back(segment.trace.graph.buffers[slot].awaits_run() &&
                                  (variable.kind != Variable::Kind::Fresh || variable.is_kept));
    }
  }
  for (const Scalar& scalar : scalars) {
    const Node& node = segments[scalar.segment].trace.graph.nodes[scalar.node];
    if (scalar.is_baked) variant.push_back(node.op->lowering->baked_case(value_of(scalar)));
  }
}

int64_t Script::bytes() const {
  int64_t total = 0;
  for (const Variable& variable : variables) total += variable.constant ? variable.bytes : 0;
  for (const Segment& each : segments) total += std::ssize(each.trace.graph.nodes) * kBytesPerNode;
  return total;
}

std::optional<SourceLine> first_difference(const Script& left, const Script& right) {
  for (size_t index = 0; index < std::min(left.segments.size(), right.segments.size()); ++index) {
    const std::optional<size_t> node = first_other_node(left, right, index);
    if (!node) continue;
    const SourceLine line = kiln::line_of(left.segments[index].trace.lines, *node);
    return line.empty() ? kiln::line_of(right.segments[index].trace.lines, *node) : line;
  }
  if (outline_of(left) != outline_of(right)) return SourceLine();
  return std::nullopt;
}

}  // namespace kiln
