// What the runtime needs from a target that has memory of its own, and whose work goes on after a
// job has returned.
//
// Each launch has a ticket, and tickets only grow. A failed check leaves its launch's ticket on the
// device, and later launches do nothing until the runtime has seen it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>
#include <vector>

namespace at {
struct Generator;
}

namespace c10 {
struct IValue;
class OperatorHandle;
}  // namespace c10

namespace kiln {

struct Launch;
struct Operator;

// Takes the launches of a LaunchGraph.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual void enqueue(const Launch& launch) = 0;
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
};

// Launches and ATen calls that were captured once, and are submitted as a whole.
class LaunchGraph {
 public:
  virtual ~LaunchGraph() = default;
  // `launches` gives the captured launches again, with this run's addresses and parameters. The
  // ATen calls stay as they were.
  virtual void submit(c10::function_ref<void(Launcher&)> launches) = 0;
};

class Accelerator {
 public:
  virtual ~Accelerator() = default;

  // Runs a call that was recorded for the CPU's kernels. A bad index raises.
  virtual void call(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack) = 0;
  virtual at::Generator make_generator(int64_t seed) = 0;

  virtual void wait() = 0;
  // Whether a check has been launched that is not known to have passed.
  virtual bool may_have_failed() const = 0;
  // The ticket of the first launch that failed. It waits only if one may have.
  virtual std::optional<int64_t> find_failure() = 0;
  virtual void forget_failure() = 0;

  virtual bool can_capture(const Operator& op) const = 0;
  // Runs nothing. What `work` allocates stays reserved for the graph, but does not keep its
  // contents between submissions.
  virtual std::unique_ptr<LaunchGraph> capture(c10::function_ref<void(Launcher&)> work) = 0;
};

}  // namespace kiln
