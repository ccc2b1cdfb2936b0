#include "compiler/lowering/lowering.h"

#include <algorithm>
#include <array>

#include "compiler/lowering/lowerer.h"
#include "compiler/refusal.h"
#include "graph/operator.h"
#include "graph/trace.h"

namespace kiln {
namespace {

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

bool is_left_to_aten(const Group& piece, const Traits& traits) {
  return (piece.handwritten && !traits.has_handwritten_kernels) ||
         (!traits.has_scans && std::ranges::any_of(piece.body, is_scan, &Instr::prim));
}

}  // namespace

int Lowering::baked_case(const c10::IValue& scalar) const {
  if (!scalar.isDouble() && !scalar.isInt()) return -1;
  const auto found = std::ranges::find(baked_cases, scalar.toScalar().toDouble());
  return found == baked_cases.end() ? -1 : static_cast<int>(found - baked_cases.begin());
}

bool is_lowerable(DType dtype) {
  constexpr std::array kDtypes{DType::Float, DType::Long,   DType::Bool, DType::BFloat16,
                               DType::Half,  DType::Double, DType::Int,  DType::Short,
                               DType::Char,  DType::Byte};
  return std::ranges::find(kDtypes, dtype) != kDtypes.end();
}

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
    if (is_left_to_aten(piece, context.traits)) return Refusal::LeftToAten;
    if (piece.can_fail && piece.overwrites) return Refusal::FailureInPlace;
    if (piece.stands_alone()) piece.body.clear();
    simplify_loops(piece);
    if (!fits_loop_nest(piece)) return Refusal::Arguments;
  }
  return Refusal::None;
}

}  // namespace kiln
