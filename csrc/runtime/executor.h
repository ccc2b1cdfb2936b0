// Runs a job's steps.
#pragma once

#include "runtime/job.h"

namespace kiln {

class UndoLog;

struct ExecuteOptions {
  bool checks_guards = false;
  std::span<int64_t> step_ns;  // if not empty, each step's duration is added to it
  UndoLog* undo_log = nullptr;
};

// The inputs' slots must have their addresses. If it throws, every slot holds a value that the
// program gave it, or is lost.
void execute(const Job& job, std::span<Slot> slots, Target& target, const ExecuteOptions& options);

}  // namespace kiln
