#include "compiler/passes.h"

#include <utility>

#include "compiler/channels_last.h"
#include "compiler/fusion.h"
#include "compiler/liveness.h"
#include "compiler/loop_nest.h"
#include "compiler/lowering/lowering.h"
#include "compiler/memory.h"
#include "graph/trace.h"

namespace kiln {

Plan make_plan(const Trace& trace, const std::vector<bool>& kept, const PlanOptions& options,
               const KernelSource& kernels) {
  const Graph& graph = trace.graph;
  Plan plan;

  // 1. Drop the nodes that nothing needs.
  const std::vector<bool> live = live_nodes(graph, kept);

  // 2. Choose the layout of the images between convolutions.
  plan.is_channels_last = options.fuse ? choose_channels_last(trace, live, kept)
                                       : std::vector<bool>(graph.buffers.size());

  // 3. Lower each node to pieces, and 4. fuse them as they come.
  Fuser fuser(graph, trace.bindings.byte_offsets, plan.guards);
  std::vector<Group> pieces;
  for (int32_t node = 0; std::cmp_less(node, graph.nodes.size()); ++node) {
    if (!live[node]) continue;
    pieces.clear();
    const Refusal refusal =
        options.fuse ? lower_node(trace, plan.is_channels_last, node, pieces) : Refusal::FusionOff;
    if (refusal == Refusal::None) {
      for (Group& piece : pieces) fuser.add_piece(std::move(piece));
    } else {
      fuser.add_call(node, refusal);
    }
  }
  std::vector<Work> work = fuser.finish();

  // 5. Keep in registers what no other step reads.
  remove_dead_stores(graph, kept, work);

  // 6. Choose each group's loops, and find or compile its kernel.
  plan.steps.reserve(work.size());
  for (Work& item : work) {
    Step& step = plan.steps.emplace_back();
    step.refusal = item.refusal;
    if (item.group) {
      const KernelSpec spec = make_loop_nest(std::move(*item.group), step);
      if (!spec.body.empty()) step.kernel = kernels(spec, step);
    } else {
      step.nodes.push_back(item.call);
    }
  }

  // 7. Place the buffers.
  plan_memory(graph, kept, options.guard_bytes, plan);
  return plan;
}

}  // namespace kiln
