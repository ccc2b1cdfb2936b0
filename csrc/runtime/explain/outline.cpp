#include "runtime/explain/outline.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "compiler/lowering/lowering.h"
#include "graph/operator.h"

namespace kiln {
namespace {

constexpr std::string_view kSamePath =
    "Python took another path, or the trace was cut elsewhere. Each path is one graph, so act only "
    "if new ones keep coming.";
constexpr std::string_view kSameDtype = "Convert the inputs to one dtype before the step.";
constexpr std::string_view kSameRank =
    "Keep the number of dimensions fixed. Their sizes may change freely.";
constexpr std::string_view kSameTensors =
    "Pass tensors in the same roles on every step. A first step often differs, as it creates "
    "state.";
constexpr std::string_view kSameValue =
    "This argument selects the code, so each of its values is one graph.";

// One side's words for each property of a node that is part of a graph's identity.
struct Fact {
  std::string subject;
  std::string value;
  std::string_view advice;
};

std::string dtype_name(DType dtype) {
  return dtype == DType::Undefined ? "no dtype" : std::string(c10::getDtypeNames(dtype).first);
}

class Facts {
 public:
  Facts(const Outline& outline, size_t index) : outline_(outline), graph_(outline.graph) {
    if (index == graph_.nodes.size()) {
      add(c10::str("operator ", index + 1), "is missing", kSamePath);
      return;
    }
    const Node& node = graph_.nodes[index];
    const Operator& op = *node.op;
    add(c10::str("operator ", index + 1), "is " + op.name, kSamePath);
    for (size_t arg = 0; arg < node.arg_count; ++arg) {
      add_arg(node, arg, c10::str("argument '", op.arg_names[arg], "' of ", op.name));
    }
    for (uint32_t result = node.first_result; result < node.end_operand; ++result) {
      add_operand(graph_.operands[result], "the result of " + op.name);
    }
    add(op.name, "computes in " + dtype_name(node.promoted), kSameDtype);
    add(op.name,
        node.is_order_dependent ? "writes over its own input" : "writes apart from its inputs",
        kSameTensors);
  }

  const std::vector<Fact>& all() const { return facts_; }

 private:
  void add(std::string subject, std::string value, std::string_view advice) {
    facts_.push_back({std::move(subject), std::move(value), advice});
  }

  void add_arg(const Node& node, size_t position, const std::string& subject) {
    const Arg& arg = graph_.args_of(node)[position];
    if (arg.kind == ArgKind::Tensor || arg.kind == ArgKind::Tensors ||
        arg.kind == ArgKind::OptionalTensors) {
      add(subject,
          arg.kind == ArgKind::Tensor ? "is a tensor" : c10::str("has ", arg.count, " tensors"),
          kSameTensors);
      for (uint32_t at = 0; at < arg.count; ++at)
        add_operand(graph_.operands[arg.index + at], subject);
      return;
    }
    const c10::IValue& value = outline_.values[arg.index];
    const Lowering* lowering = node.op->lowering;
    const bool is_baked = lowering != nullptr && std::cmp_equal(lowering->baked_arg, position) &&
                          lowering->baked_case(value) >= 0;
    if (arg.kind == ArgKind::HostScalar) {
      add(subject, "is a CPU tensor of " + dtype_name(arg.dtype), kSameTensors);
    } else if (arg.is_structural || is_baked || value.isNone()) {
      add(subject, c10::str("is ", value), kSameValue);
    } else {
      add(subject, "is a number", kSameTensors);
    }
  }

  void add_operand(const Operand& operand, const std::string& subject) {
    add(subject, operand.defined() ? "is " + dtype_name(operand.dtype) : "is None", kSameDtype);
    if (!operand.defined()) return;
    const BufferInfo& buffer = graph_.buffers[operand.buffer];
    add(subject, c10::str("has rank ", operand.rank), kSameRank);
    add(subject, buffer.is_input ? "existed before the trace" : "is made in the trace",
        kSameTensors);
    add(subject, c10::str("is the trace's tensor ", operand.buffer + 1), kSameTensors);
    add(subject, operand.is_conj || operand.is_neg ? "is lazily conjugated or negated" : "is plain",
        kSameTensors);
  }

  const Outline& outline_;
  const Graph& graph_;
  std::vector<Fact> facts_;
};

}  // namespace

SourceLine line_of(std::span<const SourceLine> lines, size_t node) {
  return node < lines.size() ? lines[node] : SourceLine();
}

double likeness(const Outline& left, const Outline& right) {
  std::unordered_map<const Operator*, int> unmatched;
  for (const Node& node : left.graph.nodes) ++unmatched[node.op];
  const auto shared = std::ranges::count_if(
      right.graph.nodes, [&](const Node& node) { return unmatched[node.op]-- > 0; });
  return 2 * static_cast<double>(shared) /
         static_cast<double>(left.graph.nodes.size() + right.graph.nodes.size());
}

std::shared_ptr<const Outline> nearest(const Outline& graph,
                                       std::span<const std::shared_ptr<const Outline>> known) {
  std::shared_ptr<const Outline> best;
  std::pair<double, ptrdiff_t> best_score{-1, 0};
  const Key& key = graph.graph.structure;
  for (const auto& other : known) {
    const std::pair score{likeness(graph, *other),
                          std::ranges::mismatch(key, other->graph.structure).in1 - key.begin()};
    if (score <= best_score) continue;
    best = other;
    best_score = score;
  }
  return best;
}

Difference first_difference(const Outline& fresh, const Outline& old) {
  const size_t count = fresh.graph.nodes.size();
  for (size_t node = 0; node <= std::min(count, old.graph.nodes.size()); ++node) {
    const Facts mine(fresh, node);
    const Facts theirs(old, node);
    const auto [is, was] =
        std::ranges::mismatch(mine.all(), theirs.all(), {}, &Fact::value, &Fact::value);
    if (is == mine.all().end() || was == theirs.all().end()) continue;
    return {c10::str(is->subject, ' ', is->value, ", while in graph ", old.id, " it ", was->value),
            is->advice, line_of(fresh.lines, std::min(node, count - 1))};
  }
  return {c10::str("an operator's lazy bits or its chance of failure differ from graph ", old.id),
          kSameTensors, line_of(fresh.lines, 0)};
}

}  // namespace kiln
