#include "compiler/plan.h"

#include <algorithm>
#include <sstream>
#include <tuple>

#include "compiler/handwritten.h"

namespace kiln {

bool Step::operator==(const Step& other) const {
  // The structured binding stops compiling when a field is added, so none is missed.
  const auto by_value = [](const Step& step) {
    const auto& [nodes, inlined, kernel, handwritten, refusal, geometry, addresses, params,
                 released, overlays, is_skipped] = step;
    return std::tie(nodes, inlined, kernel, refusal, geometry, addresses, params, released,
                    overlays, is_skipped);
  };
  return by_value(*this) == by_value(other) &&
         (handwritten && other.handwritten ? *handwritten == *other.handwritten
                                           : handwritten == other.handwritten);
}

bool Plan::accepts(std::span<const int64_t> byte_offsets) const {
  return std::ranges::all_of(offset_checks, [&](const OffsetCheck& check) {
    return byte_offsets[check.left] - byte_offsets[check.right] == check.difference;
  });
}

std::string describe(const Graph& graph, const Plan& plan) {
  std::ostringstream out;
  out << "plan of " << plan.steps.size() << " steps, arena of " << plan.arena_bytes << " bytes\n";
  for (const Step& step : plan.steps) {
    if (!step.is_call()) {
      out << (step.handwritten ? "  hand-written kernel" : "  kernel") << " over "
          << IntArrayRef(step.geometry.sizes) << ", " << step.addresses.size() << " accesses\n";
    }
    for (const int32_t node : step.inlined) {
      out << "    inlined " << describe(graph, graph.nodes[node]) << '\n';
    }
    for (const int32_t node : step.nodes) {
      out << (step.is_call() ? "  ATen " : "    ") << describe(graph, graph.nodes[node]) << '\n';
    }
  }
  return out.str();
}

}  // namespace kiln
