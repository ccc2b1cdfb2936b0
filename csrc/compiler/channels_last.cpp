#include "compiler/channels_last.h"

#include <algorithm>
#include <span>
#include <utility>

#include "compiler/measures.h"
#include "graph/operator.h"

namespace kiln {
namespace {

// Whether both the lowering and ATen, which may still run the node, accept any layout. ATen's
// attention does not. Its upsampling does only if the shape rule found that all its kernels read
// the same pixels.
bool takes_any_layout(const Node& node, const Operand& operand) {
  if (node.op->role == Role::Upsampling)
    return node.promoted != DType::Undefined && operand.rank == 4;
  return node.op->lowering != nullptr && node.op->role != Role::Matmul;
}

// A sequence is an image with one axis.
bool has_image_rank(const Operand& operand) { return operand.rank == 3 || operand.rank == 4; }

// Calls visit(operand) for each operand that may hold a batch of images. Those of a lower rank than
// the node's others are broadcast.
template <typename Visit>
void for_each_image(const Graph& graph, const Node& node, const Visit& visit) {
  const std::span<const Operand> operands = graph.operands_of(node);
  if (operands.empty()) return;
  const uint16_t rank = std::ranges::max(operands, {}, &Operand::rank).rank;
  for (uint32_t index = node.first_operand; index < node.end_operand; ++index) {
    // A filter's gradient is the second result.
    const bool is_filter = node.op->role == Role::Convolution &&
                           (index == graph.args_of(node)[node.op->matmul_operands[0]].index ||
                            index == node.first_result + 1);
    const Operand& operand = graph.operands[index];
    if (!is_filter && operand.defined() && has_image_rank(operand) && operand.rank == rank)
      visit(operand);
  }
}

bool is_row_major(const Quantities& sizes, const Quantities& strides) {
  const Quantities expected = row_major_strides(sizes);
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] != expected[dim]) return false;
  }
  return true;
}

// The temporaries that are only ever accessed whole, as the same row-major batch of images.
std::vector<bool> find_movable(const Graph& graph, Measures& measures,
                               const std::vector<bool>& live, const std::vector<bool>& kept) {
  std::vector<bool> is_movable(graph.buffers.size());
  for (size_t buffer = 0; buffer < is_movable.size(); ++buffer) {
    is_movable[buffer] = !kept[buffer] && !graph.buffers[buffer].is_input;
  }
  std::vector<const Operand*> first_seen(graph.buffers.size());
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    if (!live[index]) continue;
    const Node& node = graph.nodes[index];
    for (const Operand& operand : graph.operands_of(node)) {
      if (!operand.defined() || !is_movable[operand.buffer]) continue;
      const Operand*& first = first_seen[operand.buffer];
      if (first == nullptr) first = &operand;
      is_movable[operand.buffer] = takes_any_layout(node, operand) && !node.is_order_dependent &&
                                   has_image_rank(operand) && operand.is_whole &&
                                   measures.sizes(operand) == measures.sizes(*first) &&
                                   measures.has_elements(operand) &&
                                   is_row_major(measures.sizes(operand), measures.strides(operand));
    }
  }
  return is_movable;
}

}  // namespace

std::vector<bool> choose_channels_last(const Graph& graph, Measures& measures,
                                       const std::vector<bool>& live,
                                       const std::vector<bool>& kept) {
  std::vector<bool> chosen(graph.buffers.size());
  std::vector<int32_t> pending;  // nodes whose images are to be chosen
  for (int32_t node = 0; std::cmp_less(node, graph.nodes.size()); ++node) {
    if (live[node] && graph.nodes[node].op->role == Role::Convolution) pending.push_back(node);
  }
  if (pending.empty()) return chosen;

  const std::vector<bool> is_movable = find_movable(graph, measures, live, kept);
  std::vector<c10::SmallVector<int32_t, 4>> users(graph.buffers.size());
  for (int32_t node = 0; std::cmp_less(node, graph.nodes.size()); ++node) {
    if (!live[node]) continue;
    for_each_image(graph, graph.nodes[node],
                   [&](const Operand& image) { users[image.buffer].push_back(node); });
  }
  while (!pending.empty()) {
    const Node& node = graph.nodes[pending.back()];
    pending.pop_back();
    for_each_image(graph, node, [&](const Operand& image) {
      if (!is_movable[image.buffer] || chosen[image.buffer]) return;
      chosen[image.buffer] = true;
      pending.insert(pending.end(), users[image.buffer].begin(), users[image.buffer].end());
    });
  }
  return chosen;
}

}  // namespace kiln
