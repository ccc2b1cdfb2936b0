#include "compiler/channels_last.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <string_view>
#include <utility>

#include "compiler/measures.h"
#include "graph/operator.h"

namespace kiln {
namespace {

// ATen runs these, in the layout that it is given. It has a kernel for each layout, and the two
// may take other pixels unless the resampling is of this kind.
struct Follower {
  enum class Resampling : uint8_t {
    Any,
    AsSizes,  // a scale, if one is given, is the ratio of the sizes
    Exact,    // and that ratio is a power of two, so that no position is rounded
  };

  std::string_view name;
  Resampling resampling = Resampling::Any;
  bool is_gradient = false;
};

constexpr auto kFollowers = std::to_array<Follower>({
    {"aten::_adaptive_avg_pool2d"},
    {"aten::_adaptive_avg_pool2d_backward"},
    {"aten::upsample_bilinear2d", Follower::Resampling::AsSizes},
    {"aten::upsample_bilinear2d_backward", Follower::Resampling::AsSizes, true},
    {"aten::upsample_nearest2d", Follower::Resampling::Exact},
    {"aten::upsample_nearest2d_backward", Follower::Resampling::Exact, true},
});

// A whole ratio holds for other sizes too.
double ratio_of(Quantity output, Quantity input) {
  if (input > 0 && output % input == 0) return static_cast<double>((output / input).fixed());
  return static_cast<double>(output.fixed()) / static_cast<double>(input.fixed());
}

// The last two arguments are the scales of the height and the width, which are in the plan's key.
bool resamples_alike(const Graph& graph, Measures& measures, const Node& node,
                     const Follower& follower) {
  Quantities input = measures.sizes(graph.operands_of(node).front());
  Quantities output = measures.sizes(graph.operands_of(node).back());
  if (follower.is_gradient) std::swap(input, output);
  return std::ranges::all_of(std::array<size_t, 2>{0, 1}, [&](size_t axis) {
    const double ratio = ratio_of(output[2 + axis], input[2 + axis]);
    const std::optional<double> scale = measures.real(graph.args_of(node).last(2)[axis]);
    int exponent = 0;
    return (!scale || *scale == ratio) && (follower.resampling != Follower::Resampling::Exact ||
                                           std::frexp(ratio, &exponent) == 0.5);
  });
}

bool follows_layout(const Graph& graph, Measures& measures, const Node& node) {
  const auto* follower = std::ranges::find(kFollowers, node.op->name, &Follower::name);
  return follower != kFollowers.end() &&
         c10::isFloatingType(graph.operands_of(node).front().dtype) &&
         (follower->resampling == Follower::Resampling::Any ||
          resamples_alike(graph, measures, node, *follower));
}

// Its lowering does, and so must ATen, which may yet run the node. ATen's attention does not.
bool takes_any_layout(const Graph& graph, Measures& measures, const Node& node) {
  if (node.op->lowering == nullptr) return follows_layout(graph, measures, node);
  return node.op->role != Role::Product;
}

// Calls visit(operand) for each that may hold a batch of images.
template <typename Visit>
void for_each_image(const Graph& graph, const Node& node, const Visit& visit) {
  for (uint32_t index = node.first_operand; index < node.end_operand; ++index) {
    // A filter's gradient is the second result.
    const bool is_filter =
        node.op->role == Role::Convolution &&
        (index == graph.args_of(node)[node.op->factors[0]].index || index == node.first_result + 1);
    const Operand& operand = graph.operands[index];
    if (!is_filter && operand.defined() && operand.rank == 4) visit(operand);
  }
}

bool is_row_major(const Quantities& sizes, const Quantities& strides) {
  const Quantities expected = row_major_strides(sizes);
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] != expected[dim]) return false;
  }
  return true;
}

// The temporaries that are only ever seen whole, as the same row-major batch of images.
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
    const bool is_indifferent = takes_any_layout(graph, measures, node);
    for (const Operand& operand : graph.operands_of(node)) {
      if (!operand.defined() || !is_movable[operand.buffer]) continue;
      const Operand*& first = first_seen[operand.buffer];
      if (first == nullptr) first = &operand;
      is_movable[operand.buffer] =
          is_indifferent && !node.is_order_dependent && operand.rank == 4 && operand.is_whole &&
          measures.sizes(operand) == measures.sizes(*first) && measures.has_elements(operand) &&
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
