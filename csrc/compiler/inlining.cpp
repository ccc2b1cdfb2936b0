#include "compiler/inlining.h"

#include <algorithm>
#include <utility>

#include "compiler/lowering/lowering.h"
#include "graph/operator.h"

namespace kiln {
namespace {

// Each input of a `cat` costs its reader a load, whichever input holds the element.
constexpr size_t kMaxInlinedOperands = 4;

// The outermost dimension whose stride is at most `distance`.
std::optional<size_t> dim_within(Quantity distance, const Quantities& sizes,
                                 const Quantities& strides) {
  std::optional<size_t> found;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1 && strides[dim] <= distance && (!found || strides[dim] > strides[*found]))
      found = dim;
  }
  return found;
}

bool loads_arguments(const Node& node) {
  const Lowering* lowering = node.op->lowering;
  return lowering != nullptr && (lowering->pointwise != nullptr || node.op->role == Role::Scatter);
}

// The buffers that reach a scatter through pointwise operators.
std::vector<bool> find_scattered(const Graph& graph, const std::vector<bool>& live) {
  std::vector<bool> is_scattered(graph.buffers.size());
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    const Node& node = graph.nodes[index];
    if (!live[index] || !loads_arguments(node)) continue;
    const std::span<const Operand> operands = graph.operands_of(node);
    const auto leads_on = [&](const Operand& any) {
      return any.writes() && is_scattered[any.buffer];
    };
    if (node.op->role != Role::Scatter && std::ranges::none_of(operands, leads_on)) continue;
    for (const Operand& operand : operands) {
      if (operand.reads()) is_scattered[operand.buffer] = true;
    }
  }
  return is_scattered;
}

class Inliner {
 public:
  Inliner(const Graph& graph, Measures& measures, const std::vector<bool>& live,
          const std::vector<bool>& kept)
      : graph_(graph),
        measures_(measures),
        live_(live),
        kept_(kept),
        is_scattered_(find_scattered(graph, live)),
        inlined_(graph.buffers.size(), -1),
        last_writers_(graph.buffers.size(), -1) {}

  std::vector<int32_t> run() && {
    for (int32_t index = 0; std::cmp_less(index, graph_.nodes.size()); ++index) {
      if (!live_[index]) continue;
      const Node& node = graph_.nodes[index];
      for (const Operand& operand : graph_.operands_of(node)) {
        if (operand.writes()) last_writers_[operand.buffer] = index;
      }
      for (const Operand& operand : graph_.operands_of(node)) {
        if (operand.defined() && inlined_[operand.buffer] >= 0 && !can_compute(node, operand))
          inlined_[operand.buffer] = -1;
      }
      if (is_candidate(node)) inlined_[graph_.operands[node.first_result].buffer] = index;
    }
    return std::move(inlined_);
  }

 private:
  // A gather fuses with its reader in the ordinary way. Only a scatter, which cannot share a kernel
  // with a check, gains from inlining it, and only if it takes whole rows.
  bool is_candidate(const Node& node) const {
    if (node.op->lowering == nullptr || node.op->lowering->element == nullptr ||
        node.first_result - node.first_operand > kMaxInlinedOperands)
      return false;
    const Operand& result = graph_.operands[node.first_result];
    return result.is_whole && !kept_[result.buffer] &&
           (!node.can_fail || (is_scattered_[result.buffer] && result.rank > 1));
  }

  bool can_compute(const Node& reader, const Operand& view) const {
    const int32_t source = inlined_[view.buffer];
    const Node& node = graph_.nodes[source];
    const Operand& result = graph_.operands[node.first_result];
    const auto has_changed = [&](const Operand& any) {
      return any.defined() && last_writers_[any.buffer] > source;
    };
    if (!loads_arguments(reader) || view.dtype != result.dtype ||
        std::ranges::any_of(graph_.operands_of(node), has_changed))
      return false;
    const Quantity offset =
        measures_.byte_offset(static_cast<int32_t>(&view - graph_.operands.data()));
    return measures_.has_elements(view) &&
           find_sight(measures_.sizes(view), measures_.strides(view),
                      offset / item_bytes(view.dtype), measures_.sizes(result),
                      measures_.strides(result));
  }

  const Graph& graph_;
  Measures& measures_;
  const std::vector<bool>& live_;
  const std::vector<bool>& kept_;
  std::vector<bool> is_scattered_;
  std::vector<int32_t> inlined_;
  std::vector<int32_t> last_writers_;
};

}  // namespace

std::optional<Sight> find_sight(const Quantities& sizes, const Quantities& strides, Quantity offset,
                                const Quantities& whole_sizes, const Quantities& whole_strides) {
  Sight sight;
  for (size_t dim = 0; dim < whole_sizes.size(); ++dim) {
    sight.starts.push_back(whole_sizes[dim] == 1 ? 0
                                                 : offset / whole_strides[dim] % whole_sizes[dim]);
    sight.steps.emplace_back(sizes.size());
  }
  Quantities lasts = sight.starts;
  for (size_t loop = 0; loop < sizes.size(); ++loop) {
    if (sizes[loop] == 1 || strides[loop] == 0) continue;
    const std::optional<size_t> dim = dim_within(strides[loop], whole_sizes, whole_strides);
    if (!dim || strides[loop] % whole_strides[*dim] != 0) return std::nullopt;
    sight.steps[*dim][loop] = strides[loop] / whole_strides[*dim];
    lasts[*dim] += sight.steps[*dim][loop] * (sizes[loop] - 1);
    if (lasts[*dim] >= whole_sizes[*dim]) return std::nullopt;
  }
  return sight;
}

std::vector<int32_t> find_inlined(const Graph& graph, Measures& measures,
                                  const std::vector<bool>& live, const std::vector<bool>& kept) {
  return Inliner(graph, measures, live, kept).run();
}

}  // namespace kiln
