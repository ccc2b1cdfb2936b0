#include "compiler/casts.h"

#include <algorithm>
#include <utility>

#include "graph/operator.h"

namespace kiln {
namespace {

bool is_matmul_operand_of(const Graph& graph, const Node& node, uint32_t position) {
  return std::ranges::any_of(node.op->matmul_operands, [&](int arg) {
    return arg >= 0 && graph.args_of(node)[arg].index == node.first_operand + position;
  });
}

// A narrowing cast is better fused with its producer, unless its source is a weight.
bool is_worth_folding(DType from, DType to, bool is_input) {
  const bool is_byte = from == DType::Char || from == DType::Byte;
  const bool is_half_float = from == DType::BFloat16 || from == DType::Half;
  if (to == DType::Float) return is_byte || is_half_float;
  if (to == DType::BFloat16) return is_byte || (from == DType::Float && is_input);
  return to == DType::Half && is_byte;
}

bool is_plain_cast(const Graph& graph, Measures& measures, const Node& node) {
  const std::span<const Operand> operands = graph.operands_of(node);
  if (operands.size() != 2 || operands[0].dtype == operands[1].dtype ||
      node.op->name != "aten::copy_")
    return false;
  const Operand& to = operands[0];
  const Operand& from = operands[1];
  if (!to.is_whole || !from.defined() || to.buffer == from.buffer || to.is_neg || from.is_neg ||
      !is_worth_folding(from.dtype, to.dtype, graph.buffers[from.buffer].is_input))
    return false;
  return measures.sizes(to) == measures.sizes(from) &&
         measures.strides(to) == measures.strides(from);
}

}  // namespace

std::vector<int32_t> find_casts(const Graph& graph, Measures& measures,
                                const std::vector<bool>& live, const std::vector<bool>& kept,
                                const std::vector<bool>& is_channels_last) {
  std::vector<int32_t> casts(graph.buffers.size(), -1);
  std::vector<int32_t> last_writers(graph.buffers.size(), -1);
  for (int32_t index = 0; std::cmp_less(index, graph.nodes.size()); ++index) {
    if (!live[index]) continue;
    const Node& node = graph.nodes[index];
    const std::span<const Operand> operands = graph.operands_of(node);
    for (uint32_t position = 0; position < operands.size(); ++position) {
      const Operand& operand = operands[position];
      if (!operand.defined() || casts[operand.buffer] < 0) continue;
      int32_t& cast = casts[operand.buffer];
      const std::span<const Operand> of_cast = graph.operands_of(graph.nodes[cast]);
      const int32_t source = of_cast[1].buffer;
      const auto writes_source = [&](const Operand& any) {
        return any.writes() && any.buffer == source;
      };
      if (!is_matmul_operand_of(graph, node, position) || !operand.is_whole ||
          operand.dtype != of_cast[0].dtype || last_writers[source] > cast ||
          std::ranges::any_of(operands, writes_source))
        cast = -1;
    }
    if (is_plain_cast(graph, measures, node)) {
      const int32_t to = operands[0].buffer;
      if (graph.buffers[to].first_writer == index && !graph.buffers[to].is_input && !kept[to] &&
          !is_channels_last[to] && !is_channels_last[operands[1].buffer])
        casts[to] = index;
    }
    for (const Operand& operand : operands) {
      if (operand.writes()) last_writers[operand.buffer] = index;
    }
  }
  return casts;
}

}  // namespace kiln
