// One device's shared state: the pending trace, the caches, and the lock over both.
#pragma once

#include <memory>
#include <mutex>

#include "graph/trace.h"
#include "runtime/plan_cache.h"

namespace kiln {

class Counter;

// Never run Python or drop a user's tensor while holding the lock: both can wait for the GIL.
class Context {
 public:
  // Holding one of these is the right to use the members that take it.
  using Lock = std::unique_lock<std::mutex>;

  // What the layers above provide.
  struct Hooks {
    // Waits for the lock, and lets go of the GIL meanwhile if the thread has it.
    void (*wait_for)(Lock&) = [](Lock& lock) { lock.lock(); };
    // In a backward pass: arranges for sync() at its end, and returns true.
    bool (*sync_after_backward)() = [] { return false; };
  };
  static Hooks& hooks();

  // Made on first use and never destroyed.
  static Context& instance();

  Lock lock();
  Target& target() { return *target_; }
  Trace& trace(const Lock& /*lock*/) { return trace_; }
  PlanCache& plans(const Lock& /*lock*/) { return plans_; }

  // Runs all that is pending. `cause`, if given, counts the cut when there was something to run.
  void cut(const Lock& lock, Counter* cause = nullptr);
  void sync() { cut(lock()); }

  // Cuts a trace that has grown too long or pins too much memory. It waits for a boundary, which
  // comes at the same place in each turn of a loop, unless the trace is far past its limits.
  void cut_if_too_large(const Lock& lock, bool is_boundary);

  // Gives the buffer its memory and its final contents, or raises the error that it holds.
  void materialize(const Lock& lock, Buffer& buffer, Counter* cause);

 private:
  Context();

  Settings settings_;
  std::unique_ptr<Target> target_;
  std::mutex mutex_;
  Trace trace_;
  PlanCache plans_;
};

}  // namespace kiln
