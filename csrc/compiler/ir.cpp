#include "compiler/ir.h"

#include <algorithm>
#include <bit>
#include <sstream>

namespace kiln {
namespace {

constexpr std::array kPrimNames{
    "load",        "gather",      "index",       "matmul",      "store",      "scatter",
    "scatter_add", "scatter_mul", "scatter_min", "scatter_max", "param",      "constant",
    "check",       "cast",        "add",         "sub",         "mul",        "div",
    "rem",         "muladd",      "neg",         "abs",         "min",        "max",
    "copysign",    "sqrt",        "floor",       "ceil",        "trunc",      "round",
    "exp",         "expm1",       "log",         "log1p",       "tanh",       "erf",
    "normal_cdf",  "sin",         "cos",         "pow",         "random",     "eq",
    "ne",          "lt",          "le",          "and",         "or",         "xor",
    "not",         "select",      "scan_sum",    "scan_prod",   "reduce_sum", "reduce_prod",
    "reduce_min",  "reduce_max"};
static_assert(kPrimNames.size() == static_cast<size_t>(Prim::ReduceMax) + 1);

constexpr std::array kLoopNames{"pointwise", "rows", "columns", "full reduction"};
constexpr std::array kStrideNames{"unit", "broadcast", "strided"};

}  // namespace

void write_key(const KernelSpec& spec, Key& key) {
  key.clear();
  key.push_back(static_cast<int64_t>(spec.kind));
  key.push_back(static_cast<int64_t>(spec.accesses.size()));
  for (const AccessPattern& access : spec.accesses) {
    key.push_back(static_cast<int64_t>(access.inner) * 2 + int{access.spans_reduced});
  }
  for (const Instr& instr : spec.body) {
    const auto head =
        static_cast<int16_t>(static_cast<int>(instr.prim) * 256 + static_cast<int>(instr.dtype));
    key.push_back(std::bit_cast<int64_t>(
        std::array{head, instr.operands[0], instr.operands[1], instr.operands[2]}));
    key.push_back(instr.immediate);
  }
}

std::string describe(const KernelSpec& spec) {
  std::ostringstream out;
  out << kLoopNames[static_cast<size_t>(spec.kind)] << " kernel\n";
  for (size_t id = 0; id < spec.body.size(); ++id) {
    const Instr& instr = spec.body[id];
    out << "  %" << id << " = " << kPrimNames[static_cast<size_t>(instr.prim)] << ' '
        << instr.dtype;
    for (const int operand : instr.operands) {
      if (operand >= 0) out << " %" << operand;
    }
    if (uses_access(instr.prim)) {
      const InnerStride inner = spec.accesses[instr.immediate].inner;
      out << " @" << instr.immediate << ' ' << kStrideNames[static_cast<size_t>(inner)];
    } else if (instr.prim == Prim::Constant && c10::isFloatingType(instr.dtype)) {
      out << ' ' << std::bit_cast<double>(instr.immediate);
    } else if (instr.prim == Prim::Constant || instr.prim == Prim::Param) {
      out << ' ' << instr.immediate;
    }
    out << '\n';
  }
  return out.str();
}

std::vector<int> passes_before(const std::vector<Instr>& body) {
  std::vector<int> passes(body.size());
  for (size_t id = 0; id < body.size(); ++id) {
    for (const int operand : body[id].operands) {
      if (operand >= 0) passes[id] = std::max(passes[id], passes[operand]);
    }
    if (is_reduction(body[id].prim)) ++passes[id];
  }
  return passes;
}

}  // namespace kiln
