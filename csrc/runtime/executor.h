// Runs a plan's steps on a trace's bindings.
#pragma once

#include "compiler/plan.h"

namespace kiln {

class Trace;
class UndoLog;

struct ExecuteOptions {
  bool checks_guards = false;
  std::span<int64_t> step_ns;  // if not empty, receives each step's duration
  UndoLog* undo_log = nullptr;
};

// If it throws, every buffer holds either a value that the program gave it, or the error.
void execute(const Plan& plan, Trace& trace, Target& target, const ExecuteOptions& options);

}  // namespace kiln
