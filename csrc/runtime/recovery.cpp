#include "runtime/recovery.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "compiler/handwritten.h"
#include "runtime/aten_call.h"

namespace kiln {
namespace {

class Recovery {
 public:
  Recovery(Frame& frame, size_t failed_step, std::exception_ptr step_error)
      : plan_(frame.job.plan),
        frame_(frame),
        graph_(frame.job.graph),
        failed_step_(failed_step),
        step_error_(std::move(step_error)),
        is_lost_(graph_.buffers.size()) {}

  // With an `earlier` error, no tensor that existed before the trace is written.
  std::exception_ptr run(std::exception_ptr earlier = nullptr) {
    error_ = std::move(earlier);
    const std::vector<uint8_t> progress = find_progress();
    std::vector<int32_t> last_users(graph_.buffers.size());
    for (int32_t node = 0; std::cmp_less(node, progress.size()); ++node) {
      for (const Operand& operand : graph_.operands_of(graph_.nodes[node])) {
        if (operand.defined()) last_users[operand.buffer] = node;
      }
    }
    leave_arena();
    for (int32_t node = 0; std::cmp_less(node, progress.size()); ++node) {
      if ((progress[node] & kUnfinished) != 0) replay(node, (progress[node] & kBegun) != 0);
      for (const Operand& operand : graph_.operands_of(graph_.nodes[node])) {
        if (operand.defined() && last_users[operand.buffer] == node)
          release_if_dropped(operand.buffer);
      }
    }
    if (!error_)
      error_ = std::make_exception_ptr(std::runtime_error("kiln: a kernel's check failed"));
    for (size_t slot = 0; slot < is_lost_.size(); ++slot) {
      Slot& place = frame_.slots[slot];
      place.is_lost = is_lost_[slot] && !place.is_done && !graph_.buffers[slot].is_input;
    }
    return error_;
  }

 private:
  static constexpr uint8_t kBegun = 1;
  static constexpr uint8_t kUnfinished = 2;

  std::vector<uint8_t> find_progress() const {
    std::vector<uint8_t> progress(graph_.nodes.size());
    for (size_t step = 0; step < plan_.steps.size(); ++step) {
      for (const int32_t node : plan_.steps[step].nodes) {
        progress[node] |= step < failed_step_ ? kBegun : kUnfinished;
      }
    }
    // ATen needs what these steps would have computed or cast as they read.
    for (const Step& step : std::span(plan_.steps).subspan(failed_step_)) {
      for (const int32_t node : step.inlined) progress[node] = kUnfinished;
      if (!step.handwritten) continue;
      for (const Array& array : step.handwritten->arrays) {
        if (array.cast_node >= 0) progress[array.cast_node] = kUnfinished;
      }
    }
    return progress;
  }

  void release_if_dropped(int32_t slot) const {
    if (!frame_.slots[slot].is_kept) frame_.slots[slot].release();
  }

  // The arena's layout only holds for the plan's order.
  void leave_arena() {
    for (int32_t slot = 0; std::cmp_less(slot, plan_.placements.size()); ++slot) {
      const int64_t bytes = graph_.buffers[slot].bytes;
      const Placement& placement = plan_.placements[slot];
      if (placement.place != Place::Arena) continue;
      const std::byte* old = std::exchange(frame_.slots[slot].address, nullptr);
      if (std::cmp_less(placement.first_step, failed_step_) &&
          std::cmp_greater_equal(placement.last_step, failed_step_)) {
        is_lost_[slot] = !attempt([&] {
          frame_.allocate(slot);
          frame_.target.copy(frame_.slots[slot].address, old, bytes, Direction::OnDevice);
        });
      }
    }
  }

  template <typename Action>
  bool attempt(const Action& action) {
    try {
      action();
      return true;
    } catch (...) {
      if (!error_) error_ = std::current_exception();
      return false;
    }
  }

  // A node that has begun ran some of its pieces, after which its inputs may have changed. It is
  // run for the error that it may raise, but its results are not trusted.
  void replay(int32_t node, bool has_begun) {
    const std::span<const Operand> operands = graph_.operands_of(graph_.nodes[node]);
    const bool is_blocked = std::ranges::any_of(operands, [&](const Operand& operand) {
      return (operand.reads() && is_lost_[operand.buffer]) ||
             (operand.writes() && error_ && graph_.buffers[operand.buffer].is_input);
    });
    const bool is_computed = !is_blocked && attempt([&] {
      const c10::SmallVector<int32_t, 4>& failed = plan_.steps[failed_step_].nodes;
      if (step_error_ && std::ranges::find(failed, node) != failed.end()) {
        std::rethrow_exception(step_error_);
      }
      call_aten(frame_, node);
    });
    for (const Operand& operand : operands) {
      if (!operand.writes()) continue;
      if (!is_computed || has_begun) {
        is_lost_[operand.buffer] = true;
      } else if (operand.is_whole) {
        is_lost_[operand.buffer] = false;
      }
    }
  }

  const Plan& plan_;
  Frame& frame_;
  const Graph& graph_;
  size_t failed_step_;
  std::exception_ptr step_error_;
  std::exception_ptr error_;  // the first in the program's order
  // An input that is lost keeps its last good value, but no later node may build on that.
  std::vector<bool> is_lost_;
};

}  // namespace

void recover_unstarted(Frame& frame, const std::exception_ptr& error) {
  std::rethrow_exception(Recovery(frame, 0, nullptr).run(error));
}

void recover(Frame& frame, size_t failed_step, const std::exception_ptr& error) {
  std::rethrow_exception(Recovery(frame, failed_step, error).run());
}

}  // namespace kiln
