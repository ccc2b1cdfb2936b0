// The jobs that an accelerator has been given since the host last waited for it.
#pragma once

#include <deque>
#include <exception>
#include <map>
#include <mutex>

#include "compiler/accelerator.h"
#include "runtime/plan_cache.h"

namespace kiln {

class Stream;

class Backlog {
 public:
  explicit Backlog(Accelerator& accelerator) : accelerator_(accelerator) {}

  // The right to submit a job. Jobs take turns, so that tickets are in the order of the launches.
  struct Turn {
    std::unique_lock<std::mutex> lock;
    int64_t first_ticket = 0;  // each step has the next
    int64_t last_ticket = 0;   // later than all of those
  };
  Turn take_turn(const Stream& stream, const PlanChoice& job);

  // The rest needs the context's quiet lock.
  bool is_empty() const { return last_tickets_.empty(); }
  // Waits for the device. Returns the ticket of the launch that failed, if one did.
  std::optional<int64_t> wait();
  std::exception_ptr error_of(int64_t ticket) const;
  // Whether some of the stream's work was cancelled by that failure.
  bool has_cancelled(const Stream& stream, int64_t ticket) const;
  void clear();

 private:
  struct Entry {
    int64_t first_ticket;
    std::shared_ptr<const Plan> plan;
    std::shared_ptr<const Outline> graph;
  };

  void trim();

  Accelerator& accelerator_;
  std::mutex mutex_;
  int64_t next_ticket_ = 1;
  std::deque<Entry> jobs_;  // those that may hold the first failure
  std::map<const Stream*, int64_t> last_tickets_;
};

}  // namespace kiln
