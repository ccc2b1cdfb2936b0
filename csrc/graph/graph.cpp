#include "graph/graph.h"

#include <sstream>

#include "graph/operator.h"

namespace kiln {
namespace {

void print_operands(std::ostream& out, const Graph& graph, uint32_t first, uint32_t end) {
  for (uint32_t index = first; index < end; ++index) {
    const Operand& operand = graph.operands[index];
    if (index != first) out << ", ";
    if (!operand.defined()) {
      out << "None";
      continue;
    }
    out << 'b' << operand.buffer << ' ' << operand.dtype << graph.sizes(operand);
  }
}

}  // namespace

std::string describe(const Graph& graph, const Node& node) {
  std::ostringstream out;
  out << node.op->name << '(';
  const char* separator = "";
  for (const Arg& arg : graph.args_of(node)) {
    out << separator << (arg.count == 0 ? "_" : "");
    print_operands(out, graph, arg.index, arg.index + arg.count);
    separator = ", ";
  }
  out << (node.first_result == node.end_operand ? ")" : ") -> ");
  print_operands(out, graph, node.first_result, node.end_operand);
  return out.str();
}

}  // namespace kiln
