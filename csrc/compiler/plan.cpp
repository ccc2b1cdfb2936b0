#include "compiler/plan.h"

#include <algorithm>
#include <sstream>
#include <tuple>

#include "compiler/routine.h"

namespace kiln {

bool Step::operator==(const Step& other) const {
  // A field that is added must be named here.
  const auto by_value = [](const Step& step) {
    const auto& [nodes, inlined, kernel, routine, refusal, geometry, addresses, params, released,
                 overlays, is_skipped] = step;
    return std::tie(nodes, inlined, kernel, refusal, geometry, addresses, params, released,
                    overlays, is_skipped);
  };
  return by_value(*this) == by_value(other) &&
         (routine && other.routine ? *routine == *other.routine : routine == other.routine);
}

bool Plan::accepts(std::span<const int64_t> byte_offsets) const {
  return std::ranges::all_of(guards, [&](const OffsetGuard& guard) {
    return byte_offsets[guard.left] - byte_offsets[guard.right] == guard.difference;
  });
}

std::string describe(const Graph& graph, const Plan& plan) {
  std::ostringstream out;
  out << "plan of " << plan.steps.size() << " steps, arena of " << plan.arena_bytes << " bytes\n";
  for (const Step& step : plan.steps) {
    if (!step.is_call()) {
      out << (step.routine ? "  routine" : "  kernel") << " over "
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
