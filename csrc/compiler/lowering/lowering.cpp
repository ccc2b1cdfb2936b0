#include "compiler/lowering/lowering.h"

#include <algorithm>
#include <array>
#include <limits>
#include <string>

#include "graph/operator.h"
#include "graph/trace.h"
#include "support/made_once.h"

namespace kiln {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::array kExponents{1.0, 2.0, 3.0, -1.0, -2.0, 0.5, -0.5};
constexpr std::array kNormOrders{0.0, 1.0, 2.0, kInfinity, -kInfinity};

struct BakedArgument {
  std::string_view name;
  int arg;
  std::span<const double> cases;
};

constexpr std::array kBakedArguments{
    BakedArgument{"pow", 1, kExponents},
    BakedArgument{"linalg_vector_norm", 1, kNormOrders},
};

std::vector<Lowering> collect_lowerings() {
  std::vector<Lowering> all;
  for (const auto table : {arithmetic_operators(), activation_operators(), fill_operators()}) {
    for (const Pointwise& entry : table) {
      all.push_back({.name = entry.name, .lower = lower_pointwise, .pointwise = &entry});
    }
  }
  for (const Reduction& entry : reduction_operators()) {
    all.push_back({.name = entry.name, .lower = lower_reduction, .reduction = &entry});
  }
  for (const auto table : {normalization_operators(), loss_operators(), indexing_operators(),
                           pooling_operators(), cell_operators()}) {
    all.insert(all.end(), table.begin(), table.end());
  }
  for (const auto table : {product_operators(), convolution_operators()}) {
    for (const Lowering& entry : table) all.emplace_back(entry).is_heavy = true;
  }
  for (const BakedArgument& baked : kBakedArguments) {
    Lowering& lowering = *std::ranges::find(all, baked.name, &Lowering::name);
    lowering.baked_arg = baked.arg;
    lowering.baked_cases = baked.cases;
  }
  return all;
}

std::string join(std::string_view name, std::string_view overload) {
  return overload.empty() ? std::string(name) : std::string(name) + '.' + std::string(overload);
}

std::string_view without_suffix(std::string_view text, std::string_view suffix) {
  return text.ends_with(suffix) ? text.substr(0, text.size() - suffix.size()) : text;
}

bool is_plain(const Operand& operand) {
  return !operand.defined() || (is_lowerable(operand.dtype) && !operand.is_conj &&
                                !operand.is_neg && operand.rank < kMaxMaskedRank);
}

// The pointwise shape rule checks its own arguments, and takes CPU scalars for tensors.
bool has_plain_args(const Trace& trace, const Node& node) {
  return std::ranges::all_of(trace.graph.args_of(node), [&](const Arg& arg) {
    if (arg.kind == ArgKind::Tensor) return trace.graph.operands[arg.index].defined();
    return arg.kind == ArgKind::Tensors || arg.kind == ArgKind::OptionalTensors ||
           arg.kind == ArgKind::Value;
  });
}

}  // namespace

int Lowering::baked_case(const c10::IValue& scalar) const {
  if (!scalar.isDouble() && !scalar.isInt()) return -1;
  const auto found = std::ranges::find(baked_cases, scalar.toScalar().toDouble());
  return found == baked_cases.end() ? -1 : static_cast<int>(found - baked_cases.begin());
}

std::span<const Lowering> all_lowerings() {
  return made_once([] { return collect_lowerings(); });
}

const Lowering* find_lowering(std::string_view name, std::string_view overload, size_t arg_count) {
  const std::span<const Lowering> all = all_lowerings();
  const std::string exact = join(name, overload);
  const std::string_view family = without_suffix(name, "_");
  const std::string branch = join(family, without_suffix(overload, "_out"));
  const auto found = std::ranges::find_if(all, [&](const Lowering& lowering) {
    if (lowering.pointwise == nullptr) return lowering.name == exact;
    return (lowering.name == family || lowering.name == branch) &&
           lowering.pointwise->signature.size() == arg_count;
  });
  return found == all.end() ? nullptr : &*found;
}

bool is_lowerable(DType dtype) {
  constexpr std::array kDtypes{DType::Float, DType::Long,   DType::Bool, DType::BFloat16,
                               DType::Half,  DType::Double, DType::Int,  DType::Short,
                               DType::Char,  DType::Byte};
  return std::ranges::find(kDtypes, dtype) != kDtypes.end();
}

bool suits_routine(const View& view) {
  return math_dtype(view.dtype) == DType::Float && element_count(view.sizes) > 0;
}

Window::Pair pair_argument(const Dims& numbers) { return {numbers.front(), numbers.back()}; }

Dims dims_argument(const c10::IValue& value) {
  Dims dims;
  if (value.isInt()) {
    dims.push_back(value.toInt());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) dims.push_back(element.toInt());
  }
  return dims;
}

Refusal lower_node(const LoweringContext& context, int32_t node_index, std::vector<Group>& pieces) {
  const Trace& trace = context.trace;
  const Node& node = trace.graph.nodes[node_index];
  const Lowering* lowering = node.op->lowering;
  if (lowering == nullptr) return Refusal::NoLowering;
  if (node.is_order_dependent) return Refusal::OrderDependent;
  if (!std::ranges::all_of(trace.graph.operands_of(node), is_plain)) return Refusal::Dtype;
  if (lowering->pointwise == nullptr && !has_plain_args(trace, node)) return Refusal::Arguments;

  Lowerer lowerer(context, node_index, pieces);
  if (!lowering->lower(lowerer)) return Refusal::Arguments;
  for (Group& piece : pieces) {
    if (element_count(piece.sizes) == 0) return Refusal::Empty;
    if (!lowerer.succeeded()) return Refusal::Arguments;
    if (piece.can_fail && piece.overwrites) return Refusal::FailureInPlace;
    if (piece.stands_alone()) piece.body.clear();
    simplify_loops(piece);
    if (!fits_loop_nest(piece)) return Refusal::Arguments;
  }
  return Refusal::None;
}

}  // namespace kiln
