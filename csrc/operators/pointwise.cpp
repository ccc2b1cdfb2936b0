// The one lowering behind every entry of the pointwise tables.
#include "operators/pointwise.h"

namespace kiln {
namespace {

Value convert(Lowerer& lowerer, ArgName arg, char letter) {
  const DType common = lowerer.node().promoted;
  const DType math = math_dtype(common);
  switch (letter) {
    case 'X':
      if (lowerer.tensor(arg).rank() == 0) return lowerer.operand(arg, math);
      [[fallthrough]];
    case 'x':
    case 'y':
    case 'f':
    case 'v':
      return lowerer.is_none(arg) ? Value() : lowerer.operand(arg, common).to(math);
    case 'p':
      return lowerer.operand(arg, math);
    case 'r':
      return lowerer.operand(arg, common == DType::Double ? DType::Double : DType::Float);
    case 'c':
      return lowerer.operand(arg, DType::Bool);
    default:
      return {};
  }
}

}  // namespace

bool lower_pointwise(Lowerer& lowerer) {
  const Node& node = lowerer.node();
  if (!lowerer.is_validated()) return false;
  const Pointwise& entry = *node.op->lowering->pointwise;
  const View result = lowerer.result();
  lowerer.begin(result.sizes);

  Inputs inputs{lowerer, {}};
  for (const char letter : entry.signature) {
    inputs.values.push_back(convert(lowerer, ArgName::at(inputs.values.size()), letter));
  }
  const Value value = entry.formula(inputs);
  if (!value) return false;
  lowerer.store(result, value.is_floating() ? value.to(node.promoted) : value);
  return true;
}

}  // namespace kiln
