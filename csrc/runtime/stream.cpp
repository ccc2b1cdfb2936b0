#include "runtime/stream.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "runtime/executor.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln {
namespace {

// For each buffer: whether it is the first result of a node that no tensor and no later node needs.
std::vector<bool> find_unused_results(const Trace& trace) {
  const Graph& graph = trace.graph;
  std::vector<bool> unused(graph.buffers.size());
  std::vector<bool> is_read_later(graph.buffers.size());
  const auto is_needed = [&](const Operand& operand) {
    return operand.writes() && (is_read_later[operand.buffer] ||
                                trace.bindings.buffers[operand.buffer]->is_reachable());
  };
  for (const Node& node : graph.nodes | std::views::reverse) {
    const std::span<const Operand> operands = graph.operands_of(node);
    const auto first = std::ranges::find_if(operands, &Operand::writes);
    if (first != operands.end() && std::ranges::none_of(operands, is_needed))
      unused[first->buffer] = true;
    for (const Operand& operand : operands) {
      if (operand.reads()) is_read_later[operand.buffer] = true;
    }
  }
  return unused;
}

}  // namespace

void Stream::take(Trace& trace, bool keeps_unused) {
  const std::vector<bool> unused = keeps_unused ? find_unused_results(trace) : std::vector<bool>();
  slots_.resize(trace.graph.buffers.size());
  for (int32_t index = 0; std::cmp_less(index, slots_.size()); ++index) {
    const BufferInfo& info = trace.graph.buffers[index];
    Slot& slot = slots_[index];
    BufferRef buffer = trace.take_buffer(index);
    slot.is_kept = info.awaits_run() && (buffer->is_reachable() || (keeps_unused && unused[index]));
    if (!info.is_input && !slot.is_kept) continue;
    slot.address = buffer->data();
    // All empty tensors may share one buffer, so several jobs could hold it.
    if (buffer->bytes() == 0) continue;
    if (!info.awaits_run()) slot.source = buffer.get();
    slot.hold = Hold(std::move(buffer), info.awaits_run());
  }
}

void Stream::announce(Run& run) const {
  made_once([] { return &counter("ExecuteComputation"); })->add();
  if (run.is_timed) run.step_ns.resize(run.choice.plan->steps.size());
  if (settings_.debug > 0) print_run(run, settings_.debug > 1);
}

Backlog::Turn Stream::take_turn(Engine& engine, const Run& run) {
  Backlog::Turn turn =
      engine.backlog ? engine.backlog->take_turn(*this, run.choice) : Backlog::Turn();
  last_ticket_ = turn.last_ticket;
  return turn;
}

void Stream::run_taken(Engine& engine, Run& run) {
  const Trace& trace = run.trace;
  Backlog::Turn turn;
  try {
    std::vector<bool> reachable(slots_.size());
    for (size_t slot = 0; slot < slots_.size(); ++slot) reachable[slot] = slots_[slot].is_kept;
    run.choice = engine.plans.plan_for(trace, std::move(reachable), PlanCache::Wish::Reachable,
                                       run.is_watched);
    announce(run);
    turn = take_turn(engine, run);
    execute({trace.graph, *run.choice.plan, trace.bindings.byte_offsets, trace.bindings.values},
            slots_, *engine.target, {settings_.guards, run.step_ns, &undo_log_, turn.first_ticket});
  } catch (...) {
    if (is_out_of_memory(std::current_exception())) undo_log_.undo(*engine.target);
    undo_log_.clear();
    land(run, turn.first_ticket, std::current_exception());
    throw;
  }
  undo_log_.advance();
  land(run, turn.first_ticket, nullptr);
}

// After an error, a new tensor that was not computed raises it. The others keep their values.
void Stream::land(const Run& run, int64_t first_ticket, const std::exception_ptr& error) {
  const Graph& graph = run.trace.graph;
  for (size_t index = 0; index < slots_.size(); ++index) {
    Slot& slot = slots_[index];
    if (first_ticket > 0 && slot.hold.buffer() && !graph.buffers[index].is_input) {
      // A recovery does not follow the plan's order.
      slot.hold.buffer()->ticket =
          error ? last_ticket_ : first_ticket + run.choice.plan->placements[index].last_write;
    }
    if (error && !graph.buffers[index].is_input && (slot.is_lost || !slot.memory)) {
      slot.hold.fail(error);
    } else {
      slot.hold.end(std::move(slot.memory));
    }
  }
  slots_.clear();
}

void Stream::rerun(Engine& engine, Run& run, const Rerun& rerun) {
  const Trace& trace = rerun.trace;
  rerun.bind(0);
  // Another thread may have learned of a failure since the inputs were claimed.
  for (const Slot& slot : engine.backlog ? rerun.slots : std::span<Slot>()) {
    if (slot.source != nullptr) slot.source->raise_if_failed();
  }
  if (run.choice.plan) {
    made_once([] { return &counter("CachedCompile"); })->add();
  } else {
    run.choice =
        engine.plans.plan_for(trace, rerun.held.kept, PlanCache::Wish::Exact, run.is_watched);
  }
  announce(run);
  std::optional<UndoLog> log;
  if (rerun.update_start) {
    log.emplace().begin_update(*rerun.update_start);
    log->end_update(/*is_pending=*/true);
  }
  // A graph can be neither guarded nor timed step by step.
  const bool may_use_graph = !settings_.guards && run.step_ns.empty();
  const Backlog::Turn turn = take_turn(engine, run);
  const ExecuteOptions options{settings_.guards,
                               run.step_ns,
                               log ? &*log : nullptr,
                               turn.first_ticket,
                               may_use_graph ? rerun.held.graph_replay.get() : nullptr,
                               &run.choice.plan};
  try {
    for (int64_t iteration = 0; iteration < rerun.iterations; ++iteration) {
      if (iteration > 0) rerun.bind(iteration);
      execute({trace.graph, *run.choice.plan, trace.bindings.byte_offsets, rerun.values},
              rerun.slots, *engine.target, options);
    }
  } catch (...) {
    if (log && is_out_of_memory(std::current_exception())) log->undo(*engine.target);
    throw;
  }
}

}  // namespace kiln
