// One device's shared state: each thread's pending trace, the caches, and the lock over them.
#pragma once

#include <c10/util/FunctionRef.h>

#include <list>
#include <memory>
#include <mutex>

#include "graph/trace.h"
#include "runtime/cause.h"
#include "runtime/plan_cache.h"
#include "runtime/undo_log.h"

namespace kiln {

class Journal;
class StepRegion;
struct Run;

// Never run Python or drop a user's tensor while holding the lock: both can wait for the GIL.
class Context {
 public:
  // Holding one of these is the right to use the members that take it.
  using Lock = std::unique_lock<std::mutex>;

  // What the layers above provide.
  struct Hooks {
    // Waits for the lock, and lets go of the GIL meanwhile if the thread has it.
    void (*wait_for)(Lock&) = [](Lock& lock) { lock.lock(); };
    // In a backward pass: arranges for a cut at its end, and returns true.
    bool (*cut_after_backward)() = [] { return false; };
    SourceLine (*user_line)() = [] { return SourceLine(); };
    void (*without_gil)(c10::function_ref<void()>) = [](c10::function_ref<void()> work) { work(); };
  };
  static Hooks& hooks();

  // While it lives, the calling thread records into `trace`, and whatever would cut raises.
  class Diversion {
   public:
    explicit Diversion(Trace& trace);
    ~Diversion();
    Diversion(const Diversion&) = delete;
    Diversion& operator=(const Diversion&) = delete;

    static bool is_active();

   private:
    Trace* outer_;
  };

  // A capture's plan, for as long as the cache has it.
  struct HeldPlan {
    std::vector<bool> kept;
    std::weak_ptr<const Plan> plan;
    std::shared_ptr<const Outline> graph;
    bool is_fused = false;
  };

  // Made on first use and never destroyed.
  static Context& instance();

  Lock lock();
  Target& target() { return *target_; }
  Settings& settings(const Lock& /*lock*/) { return settings_; }
  PlanCache& plans(const Lock& /*lock*/) { return plans_; }
  KernelCache& kernels(const Lock& /*lock*/) { return kernels_; }
  // The calling thread's. Raises an error in its work that another thread's cut came upon.
  Trace& trace(const Lock& lock);
  // Where the calling thread took the lock, if anyone is watching.
  static SourceLine line(const Lock& lock);

  // Runs all that the calling thread has recorded.
  void cut(const Lock& lock, const Cause& cause);
  void cut(Cause::Kind kind) { cut(lock(), {kind}); }
  // Runs all that any thread has recorded. At exit, the other threads' errors are printed.
  void wait(bool is_exit = false);
  // Cuts a trace that has grown too long or pins too much memory. It waits for a boundary, which
  // comes at the same place in each turn of a loop, unless the trace is far past its limits.
  void cut_if_too_large(const Lock& lock, bool is_boundary);

  // Cuts, where that is allowed, so that pending weights or buffers exist before they are updated.
  void settle_new_state(const Lock& lock);

  // Around an optimizer's step. Running out of memory in between undoes all of its writes.
  void begin_update();
  void end_update();
  // The host ran out of memory while it recorded the update.
  void undo_update();

  // False inside a region that promises to be one graph.
  bool may_cut(const Lock& lock);
  // Runs a capture's trace `turns` times, with bind(turn) before each.
  void replay(const Lock& lock, Trace& trace, HeldPlan& held, int64_t turns,
              c10::function_ref<void(int64_t)> bind);

  // Runs the traces of other threads that have to precede this use.
  void claim(const Lock& lock, Buffer& buffer, Use use);
  // Gives the buffer its memory and its final contents, or raises the error that it holds.
  void materialize(const Lock& lock, Buffer& buffer, Use use, const Cause& cause);

  // Both cut, unless a region around this one forbids it. One that ends in an error does not.
  void enter(const std::shared_ptr<StepRegion>& region);
  void leave(bool has_failed);

  void watch(const Lock& lock, const std::shared_ptr<Journal>& journal, bool is_on);
  void raise_debug_level(const Lock& lock, int level);
  // The number of runs that have failed.
  int64_t failures() const { return failures_; }

 private:
  // What one thread has recorded. Separate traces keep a thread's graphs and errors its own.
  struct Recording {
    Trace trace;
    UndoLog undo_log;
    std::vector<std::shared_ptr<StepRegion>> regions;  // outermost first
    std::exception_ptr error;                          // not raised yet
    bool is_inherited = false;           // the trace was pending when this process was forked
    std::atomic<bool> has_ended{false};  // the thread is gone
  };

  Context();
  Lock acquire();
  Recording& own();
  void run(Recording& recording, const Cause& cause);
  void plan_and_perform(Run& run, Recording& recording);
  void perform(Run& run, const Recording& recording, c10::function_ref<void()> work);
  void run_for_other(Recording& recording, Cause::Kind kind);
  void run_others(Cause::Kind kind, bool only_ended);

  Settings settings_;
  std::unique_ptr<Target> target_;
  std::mutex mutex_;
  std::list<Recording> recordings_;
  KernelCache kernels_;
  PlanCache plans_;
  std::vector<std::shared_ptr<Journal>> journals_;
  std::atomic<bool> is_watched_;
  std::atomic<int64_t> failures_{0};
};

}  // namespace kiln
