// Plans and runs one thread's jobs, one at a time. Several streams run at once.
#pragma once

#include <c10/util/FunctionRef.h>

#include "runtime/explain/journal.h"
#include "runtime/undo_log.h"

namespace kiln {

// A capture's plan, for as long as the cache has it. The context's lock protects it.
struct HeldPlan {
  std::vector<bool> kept;
  std::weak_ptr<const Plan> plan;
  std::shared_ptr<const Outline> graph;
  bool is_fused = false;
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
  Stream(Target& target, PlanCache& plans, const Settings& settings)
      : target_(target), plans_(plans), settings_(settings) {}

  UndoLog& undo_log() { return undo_log_; }

  // Under the context's lock: puts the trace's buffers in flight. With `keeps_unused`, work runs
  // even if nothing needs its results.
  void take(Trace& trace, bool keeps_unused = false);
  // Without the lock: runs what was taken. Whatever happens, no buffer stays in flight.
  void run_taken(Run& run);
  // The run's choice has the held plan, if that is still good.
  void rerun(Run& run, const Rerun& rerun);

 private:
  void announce(Run& run) const;
  void land(const Graph& graph, const std::exception_ptr& error);

  Target& target_;
  PlanCache& plans_;
  const Settings& settings_;
  UndoLog undo_log_;
  std::vector<Slot> slots_;
};

}  // namespace kiln
