#include "runtime/executor.h"
#include "compiler/traits.h"

#include <ATen/record_function.h>

#include <bit>
#include <utility>

#include "compiler/handwritten.h"
#include "runtime/aten_call.h"
#include "runtime/explain/journal.h"
#include "runtime/graph_replay.h"
#include "runtime/guards.h"
#include "runtime/native.h"
#include "runtime/recovery.h"
#include "runtime/undo_log.h"
#include "support/made_once.h"
#include "support/metrics.h"
#include "support/prefetch.h"

namespace kiln {
namespace {

int64_t bits_of(const Param& param, std::span<const c10::IValue> values) {
  if (param.value < 0) return param.bits;
  const c10::IValue& value = values[param.value];
  if (value.isDouble()) {
    return param.is_double ? std::bit_cast<int64_t>(value.toDouble())
                           : static_cast<int64_t>(value.toDouble());
  }
  const int64_t whole = value.isBool() ? int64_t{value.toBool()} : value.toInt();
  return param.is_double ? std::bit_cast<int64_t>(static_cast<double>(whole)) : whole;
}

class Executor {
 public:
  Executor(Frame& frame, const ExecuteOptions& options)
      : frame_(frame), job_(frame.job), options_(options) {}

  void run() {
    try {
      reserve_memory();
      if (options_.undo_log != nullptr) options_.undo_log->save(frame_);
    } catch (...) {
      recover_unstarted(frame_, std::current_exception());
    }
    const auto count = static_cast<int32_t>(job_.plan.steps.size());
    for (int32_t index = 0; index < count; ++index) {
      const int64_t start = options_.step_ns.empty() ? 0 : now_ns();
      prefetch_after(index);
      try {
        run_step(index);
      } catch (...) {
        settle(catch_up(), index);
        recover(frame_, index, std::current_exception());
      }
      settle(options_.step_ns.empty() ? queue_->poll() : queue_->wait(), index + 1);
      if (!options_.step_ns.empty()) options_.step_ns[index] += now_ns() - start;
    }
    settle(catch_up(), count);
  }

 private:
  // An accelerator orders ATen's work behind the launches, and reports a failure at the next read.
  Queue::Status catch_up() { return is_accelerated_ ? queue_->poll() : queue_->wait(); }

  // All at once, so that running out of memory cannot leave half an update.
  void reserve_memory() {
    const Plan& plan = job_.plan;
    queue_ = frame_.target.open_queue(plan.arena_bytes);
    std::byte* arena = queue_->arena();
    for (int32_t slot = 0; std::cmp_less(slot, plan.placements.size()); ++slot) {
      const Placement& placement = plan.placements[slot];
      if (placement.place == Place::Arena) {
        std::byte* start = placement.host < 0 ? arena : start_of_host(placement.host);
        frame_.slots[slot].address = start + placement.arena_offset;
      } else if (placement.place == Place::Kept) {
        frame_.allocate(slot);
      }
    }
  }

  // A replay may have placed the result inside another tensor, so its start may be unaligned.
  std::byte* start_of_host(int32_t slot) {
    frame_.allocate(slot);
    std::byte* start = frame_.slots[slot].address;
    const auto address = reinterpret_cast<intptr_t>(start);
    return start + (round_up(address, frame_.target.traits().alignment) - address);
  }

  // Acts on what is known of the steps before `end`. Their inputs are released only once they have
  // passed their checks, since a recovery reads them again.
  void settle(Queue::Status status, int32_t end) {
    if (status.failed_step >= 0) end = status.failed_step;
    for (; released_ < end && (status.is_idle || status.failed_step >= 0); ++released_) {
      for (const int32_t slot : job_.plan.steps[released_].released) frame_.slots[slot].release();
    }
    if (status.failed_step >= 0) recover(frame_, status.failed_step, nullptr);
  }

  // Prefetches the next steps, because weights evict the plan from the caches between runs. Each
  // stage follows the pointers that the previous stage fetched.
  [[gnu::always_inline]] void prefetch_after(int32_t index) const {
    const auto steps = std::span(job_.plan.steps).subspan(index);
    if (steps.size() > 3) prefetch(&steps[3], sizeof(Step));
    if (steps.size() > 2) {
      const Step& step = steps[2];
      if (step.handwritten) prefetch(step.handwritten.get(), sizeof(Handwritten));
      prefetch(step.addresses.data(), step.addresses.size_in_bytes());
      prefetch(step.geometry.strides.data(), step.geometry.strides.size() * sizeof(int64_t));
    }
    if (steps.size() <= 1) return;
    const Step& step = steps[1];
    if (step.handwritten)
      prefetch(step.handwritten->arrays.data(), step.handwritten->arrays.size() * sizeof(Array));
    for (const Address& address : step.addresses) {
      if (address.buffer < 0) continue;
      __builtin_prefetch(&frame_.slots[address.buffer]);
      __builtin_prefetch(&job_.byte_offsets[address.operand]);
    }
  }

  void run_step(int32_t index) {
    const Step& step = job_.plan.steps[index];
    if (step.is_skipped) return;
    if (step.is_call()) {
      // ATen's kernels know nothing of a failed check.
      if (catch_up().failed_step < 0) call_aten(frame_, step.nodes.front());
      return;
    }
    std::optional<at::RecordFunction> profiled;
    if (is_profiled_) {
      profiled.emplace(at::RecordScope::FUNCTION);
      if (profiled->isActive()) profiled->before(step_name(job_.graph, step.nodes, true));
    }
    if (options_.checks_guards) set_guards(step, frame_);
    with_launch(frame_, index, options_.first_ticket,
                [&](const Launch& launch) { queue_->enqueue(launch); });
    if (!options_.checks_guards) return;
    queue_->wait();
    check_guards(step, frame_);
  }

  Frame& frame_;
  const Job& job_;
  const ExecuteOptions& options_;
  std::unique_ptr<Queue> queue_;
  int32_t released_ = 0;  // steps
  bool is_profiled_ = at::hasCallbacks();
  bool is_accelerated_ = frame_.target.accelerator() != nullptr;
};

}  // namespace

void with_launch(const Frame& frame, int32_t index, int64_t first_ticket,
                 c10::function_ref<void(const Launch&)> use) {
  const Job& job = frame.job;
  const Step& step = job.plan.steps[index];
  c10::SmallVector<int64_t, 32> addresses;
  for (const Address& address : step.addresses) {
    addresses.push_back(address.buffer < 0
                            ? address.extra_bytes
                            : reinterpret_cast<intptr_t>(frame.slots[address.buffer].address) +
                                  job.byte_offsets[address.operand] + address.extra_bytes);
  }
  c10::SmallVector<int64_t, 32> params;
  for (const Param& param : step.params) params.push_back(bits_of(param, job.values));

  made_once([] { return &counter("KernelLaunch"); })->add();
  if (!step.inlined.empty()) made_once([] { return &counter("InlinedLaunch"); })->add();
  Launch launch{index, step.kernel.get(), step.handwritten.get(), step.geometry, addresses, params};
  launch.ticket = first_ticket + index;
  for (size_t at = 0;
       step.handwritten && step.handwritten->is_matmul() && at < launch.sources.size(); ++at)
    launch.sources[at] = frame.slots[step.handwritten->arrays[at].address.buffer].source;
  use(launch);
}

void execute(const Job& job, std::span<Slot> slots, Target& target, const ExecuteOptions& options) {
  const Stopwatch stopwatch(*made_once([] { return &timing("ExecuteTime"); }));
  const NativeScope scope;
  Frame frame{job, target, slots};
  if (options.graph_replay != nullptr &&
      options.graph_replay->run(frame, *options.plan, options.first_ticket))
    return;
  Executor(frame, options).run();
}

}  // namespace kiln
