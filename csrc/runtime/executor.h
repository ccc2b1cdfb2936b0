// Runs a job's steps.
#pragma once

#include <c10/util/FunctionRef.h>

#include "runtime/job.h"

namespace kiln {

class GraphReplay;
class UndoLog;

struct ExecuteOptions {
  bool checks_guards = false;
  std::span<int64_t> step_ns;  // if not empty, each step's duration is added to it
  UndoLog* undo_log = nullptr;
  // For an accelerator.
  int64_t first_ticket = 0;
  GraphReplay* graph_replay = nullptr;
  const std::shared_ptr<const Plan>* plan = nullptr;  // the job's, which a graph keeps alive
};

// The inputs' slots must have their addresses. If it throws, every slot holds a value that the
// program gave it, or is lost.
void execute(const Job& job, std::span<Slot> slots, Target& target, const ExecuteOptions& options);

// Binds a step's kernel to the frame's addresses and the job's scalars.
void with_launch(const Frame& frame, int32_t index, int64_t first_ticket,
                 c10::function_ref<void(const Launch&)> use);

}  // namespace kiln
