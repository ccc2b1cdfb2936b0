#include "compiler/memory.h"

#include <algorithm>
#include <utility>

#include "compiler/routine.h"
#include "graph/operator.h"

namespace kiln {
namespace {

// Best fit over the gaps, which are kept in order of address.
class ArenaLayout {
 public:
  int64_t size() const { return size_; }

  int64_t take(int64_t bytes) {
    auto best = gaps_.end();
    for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
      if (gap->bytes >= bytes && (best == gaps_.end() || gap->bytes < best->bytes)) best = gap;
    }
    if (best == gaps_.end()) {
      if (gaps_.empty() || gaps_.back().end() != size_) gaps_.push_back({size_, 0});
      best = gaps_.end() - 1;
      best->bytes = bytes;
      size_ = best->end();
    }
    const int64_t offset = best->offset;
    *best = {offset + bytes, best->bytes - bytes};
    if (best->bytes == 0) gaps_.erase(best);
    return offset;
  }

  void give_back(int64_t offset, int64_t bytes) {
    auto gap =
        gaps_.insert(std::ranges::lower_bound(gaps_, offset, {}, &Gap::offset), {offset, bytes});
    join_with_next(gap);
    if (gap != gaps_.begin()) join_with_next(gap - 1);
  }

 private:
  struct Gap {
    int64_t offset;
    int64_t bytes;
    int64_t end() const { return offset + bytes; }
  };

  void join_with_next(std::vector<Gap>::iterator gap) {
    const auto next = gap + 1;
    if (next == gaps_.end() || gap->end() != next->offset) return;
    gap->bytes += next->bytes;
    gaps_.erase(next);
  }

  std::vector<Gap> gaps_;
  int64_t size_ = 0;
};

// Calls visit(buffer, is_allocated_by_aten) for each use of a buffer.
template <typename Visit>
void for_each_buffer(const Graph& graph, const Step& step, const Visit& visit) {
  if (!step.is_call()) {
    for (const Address& address : step.addresses) {
      if (address.buffer >= 0) visit(address.buffer, false);
    }
    return;
  }
  const Node& node = graph.nodes[step.nodes.front()];
  for (uint32_t index = node.first_operand; index < node.end_operand; ++index) {
    const Operand& operand = graph.operands[index];
    if (operand.defined()) {
      visit(operand.buffer, index >= node.first_result && node.op->out_variant == nullptr);
    }
  }
}

// Whether a temporary that the step begins can lie over one that it ends. That saves the memory,
// and the fetch of every line that is about to be overwritten.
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
  return step.routine ? step.routine->may_allocate() : step.kernel->allocates(step.geometry);
}

// The nodes before a failure still run, so a write precedes it in the plan's order or the graph's.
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
    for_each_buffer(graph, plan.steps[index], [&](int32_t buffer, bool is_allocated_by_aten) {
      Placement& placement = plan.placements[buffer];
      placement.last_step = index;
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
  const int64_t guard_bytes = options.guard_bytes;
  const auto padded = [&](int32_t buffer) {
    return round_up(std::max<int64_t>(graph.buffers[buffer].bytes, 1) + 2 * guard_bytes,
                    options.traits.alignment);
  };
  ArenaLayout arena;
  std::vector<bool> is_live(graph.buffers.size());
  for (int32_t index = 0; std::cmp_less(index, plan.steps.size()); ++index) {
    Step& step = plan.steps[index];
    c10::SmallVector<int32_t, 2> handed_on;
    for (const Overlay& overlay : step.overlays) {
      if (!is_live[overlay.loaded] || is_live[overlay.stored] ||
          std::ranges::count(handed_on, overlay.loaded) > 0 ||
          !can_overlay(graph, plan, index, overlay))
        continue;
      plan.placements[overlay.stored].arena_offset = plan.placements[overlay.loaded].arena_offset;
      is_live[overlay.stored] = true;
      handed_on.push_back(overlay.loaded);
      step.is_skipped =
          step.nodes.size() == 1 && graph.nodes[step.nodes.front()].op->name == "aten::copy_";
    }
    for_each_buffer(graph, step, [&](int32_t buffer, bool) {
      if (is_live[buffer]) return;
      is_live[buffer] = true;
      Placement& placement = plan.placements[buffer];
      if (placement.place != Place::Arena) return;
      placement.arena_offset = arena.take(padded(buffer)) + guard_bytes;
    });
    for (const int32_t buffer : handed_on) is_live[buffer] = false;
    for_each_buffer(graph, step, [&](int32_t buffer, bool) {
      const Placement& placement = plan.placements[buffer];
      if (placement.last_step != index || !is_live[buffer]) return;
      is_live[buffer] = false;
      if (placement.place == Place::Arena) {
        arena.give_back(placement.arena_offset - guard_bytes, padded(buffer));
      } else {
        step.released.push_back(buffer);
      }
    });
  }
  plan.arena_bytes = arena.size();
  plan.new_bytes = plan.arena_bytes + result_bytes(graph, plan);
  find_input_writes(graph, plan);
}

}  // namespace kiln
