// Plans and runs one thread's jobs, one at a time. Several streams run at once.
#pragma once

#include <c10/util/FunctionRef.h>

#include "runtime/engine.h"
#include "runtime/explain/journal.h"
#include "runtime/undo_log.h"

namespace kiln {

class GraphReplay;

// A capture's plan, for as long as the cache has it. The context's lock protects it.
struct HeldPlan {
  std::vector<bool> kept;
  std::weak_ptr<const Plan> plan;
  std::shared_ptr<const Outline> graph;
  bool is_fused = false;
  std::shared_ptr<GraphReplay> graph_replay;  // set once, if at all
};

// A run of a capture's trace. Its caller waits for it, so no buffer is in flight.
struct Rerun {
  const Trace& trace;
  HeldPlan& held;
  std::span<const c10::IValue> values;
  std::span<Slot> slots;
  c10::function_ref<void(int64_t)> bind;  // fills in the values and the slots for an iteration
  int64_t iterations = 1;
  Cause::Kind kind = Cause::Kind::Replay;
  // With this, running out of memory undoes its writes. An optimizer's update begins at that node.
  std::optional<size_t> update_start;
};

class Stream {
 public:
  explicit Stream(const Settings& settings) : settings_(settings) {}

  UndoLog& undo_log() { return undo_log_; }

  // Under the context's lock: puts the trace's buffers in flight. With `keeps_unused`, work runs
  // even if nothing needs its results.
  void take(Trace& trace, bool keeps_unused = false);
  // Without the lock: runs what was taken. Whatever happens, no buffer stays in flight.
  void run_taken(Engine& engine, Run& run);
  // The run's choice has the held plan, if that is still good.
  void rerun(Engine& engine, Run& run, const Rerun& rerun);
  // On an accelerator: a ticket that is later than all of the last job's.
  int64_t last_ticket() const { return last_ticket_; }

 private:
  void announce(Run& run) const;
  Backlog::Turn take_turn(Engine& engine, const Run& run);
  void land(const Run& run, int64_t first_ticket, const std::exception_ptr& error);

  const Settings& settings_;
  UndoLog undo_log_;
  std::vector<Slot> slots_;
  int64_t last_ticket_ = 0;
};

}  // namespace kiln
