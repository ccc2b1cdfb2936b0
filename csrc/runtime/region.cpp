#include "runtime/region.h"

#include <algorithm>
#include <utility>

namespace kiln {

void StepRegion::refuse(const Cause& cause) const {
  TORCH_CHECK(false, "kiln: ", name_, " has full_graph=True, but its trace must be cut because ",
              cause.text(), cause.advice().empty() ? "." : ". ", cause.advice());
}

void StepRegion::note(const std::shared_ptr<const Outline>& graph) {
  // By structure, since a graph that has left the cache comes back as another object.
  const auto is_same = [&](const auto& known) {
    return known == graph || known->graph.structure == graph->graph.structure;
  };
  if (!max_graphs_ || std::ranges::any_of(graphs_, is_same)) return;
  if (graphs_.size() < *max_graphs_) {
    graphs_.push_back(graph);
  } else if (!excess_) {
    excess_ = first_difference(*graph, *nearest(*graph, graphs_));
  }
}

void StepRegion::raise_if_too_many() {
  const std::optional<Difference> excess = std::exchange(excess_, std::nullopt);
  if (!excess) return;
  TORCH_CHECK(false, "kiln: ", name_, " has run more than max_different_graphs=", graphs_.size(),
              " graphs. In the new one, ", excess->text, excess->line.empty() ? "" : ", at ",
              excess->line, ". ", excess->advice);
}

}  // namespace kiln
