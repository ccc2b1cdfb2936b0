#include "compiler/memory.h"

#include <algorithm>
#include <utility>

#include "compiler/arena.h"
#include "compiler/handwritten.h"
#include "graph/operator.h"

namespace kiln {
namespace {

// Calls visit(buffer, is_written, is_allocated_by_aten) for each use of a buffer.
template <typename Visit>
void for_each_buffer(const Graph& graph, const Step& step, const Visit& visit) {
  if (!step.is_call()) {
    for (const Address& address : step.addresses) {
      if (address.buffer >= 0) visit(address.buffer, address.is_written, false);
    }
    return;
  }
  const Node& node = graph.nodes[step.nodes.front()];
  for (uint32_t index = node.first_operand; index < node.end_operand; ++index) {
    const Operand& operand = graph.operands[index];
    if (operand.defined()) {
      visit(operand.buffer, operand.writes(),
            index >= node.first_result && node.op->out_variant == nullptr);
    }
  }
}

// Whether a temporary that the step first writes can reuse the memory of one that it last reads.
// That saves memory, and avoids fetching cache lines only to overwrite them.
bool can_overlay(const Graph& graph, const Plan& plan, int32_t step, const Overlay& overlay) {
  const Placement& loaded = plan.placements[overlay.loaded];
  const Placement& stored = plan.placements[overlay.stored];
  const auto is_whole = [&](int32_t buffer) {
    const auto& addresses = plan.steps[step].addresses;
    return graph.operands[std::ranges::find(addresses, buffer, &Address::buffer)->operand].is_whole;
  };
  return loaded.place == Place::Arena && loaded.last_step == step && stored.place == Place::Arena &&
         stored.first_step == step &&
         graph.buffers[overlay.loaded].bytes == graph.buffers[overlay.stored].bytes &&
         is_whole(overlay.loaded) && is_whole(overlay.stored);
}

// In the order of their first steps. Also tells each step which other buffers it releases.
std::vector<LiveRange> find_ranges(const Graph& graph, const PlanOptions& options, Plan& plan,
                                   std::vector<int32_t>& range_of) {
  std::vector<LiveRange> ranges;
  for (int32_t index = 0; std::cmp_less(index, plan.steps.size()); ++index) {
    Step& step = plan.steps[index];
    c10::SmallVector<int32_t, 2> handed_on;
    for (const Overlay& overlay : step.overlays) {
      if (range_of[overlay.loaded] < 0 || range_of[overlay.stored] >= 0 ||
          std::ranges::count(handed_on, overlay.loaded) > 0 ||
          !can_overlay(graph, plan, index, overlay))
        continue;
      range_of[overlay.stored] = range_of[overlay.loaded];
      ranges[range_of[overlay.stored]].last_step = plan.placements[overlay.stored].last_step;
      handed_on.push_back(overlay.loaded);
      step.is_skipped =
          step.nodes.size() == 1 && graph.nodes[step.nodes.front()].op->name == "aten::copy_";
    }
    for_each_buffer(graph, step, [&](int32_t buffer, bool, bool) {
      const Placement& placement = plan.placements[buffer];
      if (placement.place != Place::Arena) {
        if (placement.last_step == index && std::ranges::count(step.released, buffer) == 0)
          step.released.push_back(buffer);
      } else if (range_of[buffer] < 0) {
        range_of[buffer] = static_cast<int32_t>(ranges.size());
        const int64_t bytes = std::max<int64_t>(graph.buffers[buffer].bytes, 1);
        ranges.push_back({round_up(bytes + 2 * options.guard_bytes, options.traits.alignment),
                          index, placement.last_step});
      }
    });
  }
  return ranges;
}

int64_t result_bytes(const Graph& graph, const Plan& plan) {
  int64_t bytes = 0;
  for (size_t buffer = 0; buffer < graph.buffers.size(); ++buffer) {
    const Place place = plan.placements[buffer].place;
    if (place == Place::Kept || place == Place::Adopted) bytes += graph.buffers[buffer].bytes;
  }
  return bytes;
}

bool allocates(const Graph& graph, const Step& step) {
  if (step.is_call()) return graph.nodes[step.nodes.front()].op->allocates;
  return step.handwritten ? step.handwritten->may_allocate()
                          : step.kernel->allocates(step.geometry);
}

// The nodes before a failure still run, so a write counts as preceding an allocation if it does in
// either the plan's order or the graph's.
void find_input_writes(const Graph& graph, Plan& plan) {
  int32_t last_node = -1;
  const Step* end = plan.steps.data();
  for (const Step& step : plan.steps) {
    if (!allocates(graph, step)) continue;
    end = &step + 1;
    last_node = std::max(last_node, step.nodes.back());
  }
  for (const Step& step : plan.steps) {
    for (const int32_t node : step.nodes) {
      for (uint32_t index = graph.nodes[node].first_operand; index < graph.nodes[node].first_result;
           ++index) {
        const Operand& operand = graph.operands[index];
        if (operand.writes() && graph.buffers[operand.buffer].is_input) {
          plan.input_writes.push_back(
              {node, static_cast<int32_t>(index), &step < end || node <= last_node});
        }
      }
    }
  }
}

}  // namespace

void find_lifetimes(const Graph& graph, const std::vector<bool>& kept, Plan& plan) {
  plan.placements.assign(graph.buffers.size(), {});
  for (int32_t index = 0; std::cmp_less(index, plan.steps.size()); ++index) {
    for_each_buffer(graph, plan.steps[index],
                    [&](int32_t buffer, bool is_written, bool is_allocated_by_aten) {
                      Placement& placement = plan.placements[buffer];
                      placement.last_step = index;
                      if (is_written) placement.last_write = index;
                      if (placement.place != Place::None) return;
                      placement.first_step = index;
                      if (graph.buffers[buffer].is_input) {
                        placement.place = Place::Input;
                      } else if (is_allocated_by_aten) {
                        placement.place = Place::Adopted;
                      } else {
                        placement.place = kept[buffer] ? Place::Kept : Place::Arena;
                      }
                    });
  }
}

void place_buffers(const Graph& graph, const PlanOptions& options, Plan& plan) {
  std::vector<int32_t> range_of(graph.buffers.size(), -1);
  std::vector<LiveRange> ranges = find_ranges(graph, options, plan, range_of);
  std::vector<Host> hosts;
  for (int32_t buffer = 0; std::cmp_less(buffer, graph.buffers.size()); ++buffer) {
    const Placement& placement = plan.placements[buffer];
    if (placement.place != Place::Kept || !options.traits.lends_results) continue;
    hosts.push_back(
        {buffer, placement.first_step, graph.buffers[buffer].bytes - options.traits.alignment});
  }
  plan.arena_bytes = lay_out_arena(ranges, std::move(hosts));
  for (size_t buffer = 0; buffer < graph.buffers.size(); ++buffer) {
    if (range_of[buffer] < 0) continue;
    const LiveRange& range = ranges[range_of[buffer]];
    plan.placements[buffer].host = range.host;
    plan.placements[buffer].arena_offset = range.offset + options.guard_bytes;
  }
  plan.new_bytes = plan.arena_bytes + result_bytes(graph, plan);
  find_input_writes(graph, plan);
}

}  // namespace kiln
