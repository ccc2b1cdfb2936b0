// One device's shared state: each thread's pending trace, the caches, and the lock over them.
#pragma once

#include <c10/util/FunctionRef.h>

#include <deque>
#include <memory>
#include <mutex>

#include "graph/trace.h"
#include "runtime/cause.h"
#include "runtime/engine.h"
#include "runtime/stream.h"

namespace kiln {

class StepRegion;

struct Claim {
  Buffer* buffer;
  Use use;
};

// The lock is held only briefly: members release it while they run a job or wait for one. Never run
// Python or drop a user's tensor while holding it: both can wait for the GIL.
class Context {
 public:
  // Members that take a Lock require the caller to hold it.
  using Lock = std::unique_lock<std::mutex>;

  // What the layers above provide.
  struct Hooks {
    // In a backward pass: arranges for a cut at its end, and returns true.
    bool (*cut_after_backward)() = [] { return false; };
    SourceLine (*user_line)() = [] { return SourceLine(); };
    // Runs `work` with the GIL released, if the thread holds it.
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

  // While it lives, the calling thread compiles for the tensors of `device`, which may be other
  // than the kiln device's own.
  class TargetScope {
   public:
    explicit TargetScope(c10::Device device);
    ~TargetScope();
    TargetScope(const TargetScope&) = delete;
    TargetScope& operator=(const TargetScope&) = delete;

   private:
    Engine* outer_;
  };

  // Made on first use and never destroyed.
  static Context& instance();

  Lock lock();
  // Also waits until no job is running, which the settings and the caches need.
  Lock quiet_lock();
  // Before the kiln device is registered: puts it on the current device of that type.
  void place_device(c10::DeviceType type);
  Target& target() { return *engine().target; }
  Settings& settings(const Lock& /*lock*/) { return settings_; }
  PlanCache& plans(const Lock& /*lock*/) { return engine().plans; }
  KernelCache& kernels(const Lock& /*lock*/) { return engine().kernels; }
  std::deque<Engine>& engines(const Lock& /*lock*/) { return engines_; }
  // The calling thread's trace. Raises any error in its work that another thread's cut ran into.
  Trace& trace(const Lock& lock);
  // The user's source line at which the calling thread took the lock, if lines are being collected.
  static SourceLine line(const Lock& lock);

  // Tells the thread's listener of the trace's last node.
  static void report_node(const Lock& lock, const Trace& trace);

  // Runs all that the calling thread has recorded.
  void cut(const Lock& lock, const Cause& cause);
  void cut(Cause::Kind kind) { cut(lock(), {kind}); }
  // Runs all that any thread has recorded. At exit, the other threads' errors are printed.
  void wait(bool is_exit = false);
  // Waits for an accelerator, and raises the error of a check that has failed there.
  void confirm(const Lock& lock);
  // For a buffer that the calling thread's last rerun has filled.
  void stamp(const Lock& /*lock*/, Buffer& buffer) { buffer.ticket = own().stream.last_ticket(); }
  // Cuts a trace that has grown too long or keeps too much memory alive. Unless the trace is far
  // past its limits, it waits for a boundary, which is at the same place in each iteration of a
  // loop.
  void cut_if_too_large(const Lock& lock, bool is_boundary);

  // Cuts, where that is allowed, so that pending weights or buffers exist before they are updated.
  // The claims hold again afterwards.
  void settle_new_state(const Lock& lock, std::span<const Claim> claims);

  // Around an optimizer's step. Running out of memory in between undoes all of its writes.
  void begin_update();
  void end_update();
  // The host ran out of memory while it recorded the update.
  void undo_update();

  // False inside a region that promises to be one graph.
  bool may_cut(const Lock& lock);
  void rerun(const Lock& lock, const Rerun& rerun);

  // Runs, or waits for, the work of other threads that has to precede these uses. That holds until
  // the lock is released.
  void claim(const Lock& lock, std::span<const Claim> claims);
  // Gives the buffers their memory and their final contents, or raises the error that one holds.
  void materialize(const Lock& lock, std::span<const Claim> claims, const Cause& cause);

  // Both cut, unless an enclosing region forbids it. A region that ends in an error does not cut.
  void enter(const std::shared_ptr<StepRegion>& region);
  void leave(bool has_failed);

  void watch(const Lock& lock, const std::shared_ptr<Journal>& journal, bool is_on);
  void raise_debug_level(const Lock& lock, int level);
  // The number of runs that have failed.
  int64_t failures() const { return failures_; }

 private:
  // What one thread has recorded. Separate traces keep a thread's graphs and errors its own.
  struct Recording {
    Stream stream;
    Trace trace;
    std::vector<std::shared_ptr<StepRegion>> regions;  // outermost first
    std::exception_ptr error;                          // not raised yet
    // some thread is running its stream, so the others must wait
    bool is_busy = false;
    bool is_inherited = false;           // the trace was pending when this process was forked
    std::atomic<bool> has_ended{false};  // the thread is gone
  };

  Context();
  Engine& engine();
  Engine& engine_for(c10::Device device);
  Recording& own();
  void acquire();
  void pause();
  void await(c10::function_ref<bool()> condition);
  Run begin_run(const Trace& trace, const Cause& cause) const;
  void perform(Run& run, Recording& recording, c10::function_ref<void()> work);
  void run(Recording& recording, const Cause& cause);
  void run_for_other(Recording& recording, Cause::Kind kind);
  void run_others(Cause::Kind kind, bool only_ended);
  bool clear_way(const Claim& claim);
  std::shared_ptr<Recording> find_reader_of_lost(int64_t ticket);

  Settings settings_;
  std::deque<Engine> engines_;
  Engine& host_engine_;
  std::atomic<Engine*> device_engine_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Recording>> recordings_;
  // Threads that wait for another's job. No thread starts new work until they have resumed.
  int waiters_ = 0;
  std::atomic<uint32_t> changes_{0};  // a job has ended, or the last waiter has resumed
  std::vector<std::shared_ptr<Journal>> journals_;
  std::atomic<bool> is_watched_;
  std::atomic<int64_t> failures_{0};
};

}  // namespace kiln
