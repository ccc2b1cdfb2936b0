#include "compiler/passes.h"

#include <utility>

#include "compiler/blanks.h"
#include "compiler/casts.h"
#include "compiler/channels_last.h"
#include "compiler/fusion.h"
#include "compiler/inlining.h"
#include "compiler/liveness.h"
#include "compiler/loop_nest.h"
#include "compiler/lowering/lowerer.h"
#include "compiler/lowering/lowering.h"
#include "compiler/memory.h"
#include "graph/trace.h"

namespace kiln {
namespace {

void rely_on_inlined_views(const Graph& graph, int32_t reader, const std::vector<int32_t>& inlined,
                           Merger& merger) {
  const Node& node = graph.nodes[reader];
  for (uint32_t index = node.first_operand; index < node.first_result; ++index) {
    const Operand& view = graph.operands[index];
    if (!view.defined() || view.is_whole || inlined[view.buffer] < 0) continue;
    merger.rely_on_offset(static_cast<int32_t>(index),
                          static_cast<int32_t>(graph.nodes[inlined[view.buffer]].first_result));
  }
}

// ATen stores what it computes, so the readers load it.
void stop_inlining_results(const Graph& graph, int32_t node, std::vector<int32_t>& inlined) {
  for (const Operand& operand : graph.operands_of(graph.nodes[node])) {
    if (operand.writes()) inlined[operand.buffer] = -1;
  }
}

}  // namespace

Plan make_steps(const Trace& trace, const std::vector<bool>& kept, const PlanOptions& options,
                const KernelSource& kernels, Measures& measures, Blanks& blanks) {
  const Graph& graph = trace.graph;
  Plan plan;

  // 1. Drop the nodes that nothing needs.
  const std::vector<bool> live = live_nodes(graph, measures, kept);

  // 2. Choose the layout of the images between convolutions, the casts that matmuls apply, and the
  // nodes that are inlined into their readers.
  plan.is_channels_last = options.fuse ? choose_channels_last(graph, measures, live, kept)
                                       : std::vector<bool>(graph.buffers.size());
  const std::vector<int32_t> casts = find_casts(graph, measures, live, kept, plan.is_channels_last);
  std::vector<int32_t> inlined = find_inlined(graph, measures, live, kept);

  // 3. Lower each node to pieces, and 4. fuse them as they come.
  const LoweringContext context{trace, measures, options.traits, plan.is_channels_last,
                                casts, inlined};
  Merger merger(graph, measures, options.traits);
  Fuser fuser(graph, merger);
  std::vector<Group> pieces;
  for (int32_t node = 0; std::cmp_less(node, graph.nodes.size()); ++node) {
    if (!live[node]) continue;
    pieces.clear();
    const Refusal refusal = options.fuse ? lower_node(context, node, pieces) : Refusal::FusionOff;
    if (refusal == Refusal::None) {
      for (Group& piece : pieces) fuser.add_piece(std::move(piece));
      rely_on_inlined_views(graph, node, inlined, merger);
    } else {
      stop_inlining_results(graph, node, inlined);
      fuser.add_call(node, refusal);
    }
  }
  std::vector<Work> work = fuser.finish();
  plan.offset_checks = merger.offset_checks(blanks);

  // 5. Keep in registers what no other step reads.
  remove_dead_stores(graph, measures, kept, work);

  // 6. Choose each group's loops, and find or compile its kernel.
  plan.steps.reserve(work.size());
  for (Work& item : work) {
    blanks.begin_step(static_cast<int32_t>(plan.steps.size()));
    Step& step = plan.steps.emplace_back();
    step.refusal = item.refusal;
    if (item.group) {
      const KernelSpec spec = make_loop_nest(std::move(*item.group), step, blanks);
      if (!spec.body.empty()) step.kernel = kernels(spec, step);
    } else {
      step.nodes.push_back(item.call);
    }
  }

  // 7. Find each buffer's lifetime, and the kind of its place.
  find_lifetimes(graph, kept, plan);
  return plan;
}

Plan make_plan(const Trace& trace, const std::vector<bool>& kept, const PlanOptions& options,
               const KernelSource& kernels) {
  Measures measures(trace);
  Blanks blanks;
  Plan plan = make_steps(trace, kept, options, kernels, measures, blanks);
  // 8. Place the buffers.
  place_buffers(trace.graph, options, plan);
  return plan;
}

}  // namespace kiln
