#include "runtime/context.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <algorithm>
#include <iostream>

#include "cpu/cpu_target.h"
#include "runtime/executor.h"
#include "runtime/explain/journal.h"
#include "runtime/guards.h"
#include "support/metrics.h"

#include "runtime/recovery.h"
#include "runtime/region.h"

namespace kiln {
namespace {

constexpr size_t kSoftNodeLimit = 16'384;
constexpr int64_t kSoftPinnedLimit = int64_t{256} << 20;
constexpr int kHardLimitFactor = 4;

thread_local SourceLine current_line;
thread_local Trace* diverted_to = nullptr;

void refuse_if_diverted(const Cause& cause) { TORCH_CHECK(diverted_to == nullptr, cause.text()); }

std::unique_ptr<Target> make_target(const Settings& settings) {
  std::unique_ptr<Target> target = cpu::make_target(settings.isa, settings.dump_llvm);
  return settings.guards ? with_guards(std::move(target)) : std::move(target);
}

const StepRegion* find_full_graph(const std::vector<std::shared_ptr<StepRegion>>& regions) {
  const auto found = std::ranges::find_if(regions, &StepRegion::is_full_graph);
  return found == regions.end() ? nullptr : found->get();
}

void report_unraised(std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(std::exchange(error, nullptr));
  } catch (const std::exception& unraised) {
    std::cerr << "kiln: a thread ended before it learned of this error in its work: "
              << c10::GetExceptionString(unraised) << '\n';
  }
}

}  // namespace

Context::Hooks& Context::hooks() {
  static Hooks hooks;
  return hooks;
}

Context::Diversion::Diversion(Trace& trace) : outer_(std::exchange(diverted_to, &trace)) {}
Context::Diversion::~Diversion() { diverted_to = outer_; }
bool Context::Diversion::is_active() { return diverted_to != nullptr; }

Context& Context::instance() {
  static auto* const context = new Context;
  return *context;
}

Context::Context()
    : settings_(Settings::from_environment()),
      target_(make_target(settings_)),
      kernels_(*target_, settings_),
      plans_(kernels_, settings_),
      is_watched_(settings_.debug > 0) {
  // A forked child finds the locks free. These run before the handlers of the target and of the
  // metrics, as the lock order requires, because they are registered later.
  counter("ExecuteComputation");
  const auto take = [] {
    instance().acquire().release();
    Buffer::address_mutex().lock();
  };
  static constexpr auto kGiveBack = [] {
    Buffer::address_mutex().unlock();
    instance().mutex_.unlock();
  };
  const auto inherit = [] {
    for (Recording& each : instance().recordings_) each.is_inherited = !each.trace.empty();
    kGiveBack();
  };
  pthread_atfork(take, kGiveBack, inherit);
}

Context::Lock Context::acquire() {
  Lock lock(mutex_, std::try_to_lock);
  if (!lock) hooks().wait_for(lock);
  return lock;
}

Context::Lock Context::lock() {
  current_line = is_watched_.load(std::memory_order_relaxed) ? hooks().user_line() : SourceLine();
  return acquire();
}

SourceLine Context::line(const Lock& /*lock*/) { return current_line; }

Context::Recording& Context::own() {
  thread_local Recording* recording = nullptr;
  if (recording == nullptr) {
    recording = &recordings_.emplace_back();
    thread_local const auto at_end =
        c10::make_scope_exit([] { std::exchange(recording, nullptr)->has_ended = true; });
  }
  return *recording;
}

Trace& Context::trace(const Lock& /*lock*/) {
  if (diverted_to != nullptr) return *diverted_to;
  Recording& recording = own();
  if (recording.error) std::rethrow_exception(std::exchange(recording.error, nullptr));
  return recording.trace;
}

void Context::run(Recording& recording, const Cause& cause) {
  Trace& trace = recording.trace;
  if (trace.empty()) return;
  if (cause.count != nullptr) cause.count->add();

  Run run{.trace = trace, .cause = cause, .line = current_line, .start_ns = now_ns()};
  // OpenMP's threads do not exist in a forked child, and a parallel loop would wait for them for
  // ever. In eager the parent would have run this work, so the child must not hang on it.
  const int threads = std::exchange(recording.is_inherited, false) ? at::get_num_threads() : 1;
  if (threads > 1) at::set_num_threads(1);
  const auto finish = c10::make_scope_exit([&] {
    trace.clear();
    if (threads > 1) at::set_num_threads(threads);
  });
  try {
    plan_and_perform(run, recording);
  } catch (...) {
    ++failures_;
    if (is_out_of_memory(std::current_exception())) recording.undo_log.undo(*target_);
    recording.undo_log.clear();
    throw;
  }
  recording.undo_log.advance();
}

void Context::plan_and_perform(Run& run, Recording& recording) {
  Trace& trace = recording.trace;
  try {
    run.choice = plans_.plan_for(trace, is_watched_);
  } catch (...) {
    abandon(trace, std::current_exception());
  }
  perform(run, recording, [&] {
    execute(*run.choice.plan, trace, *target_,
            {settings_.guards, run.step_ns, &recording.undo_log});
  });
}

void Context::perform(Run& run, const Recording& recording, c10::function_ref<void()> work) {
  static Counter& computations = counter("ExecuteComputation");
  computations.add();
  for (const auto& region : recording.regions) region->note(run.choice.graph);

  if (!journals_.empty()) run.step_ns.resize(run.choice.plan->steps.size());
  if (settings_.debug > 0) print_run(run, settings_.debug > 1);
  const auto tell = c10::make_scope_exit([&] {
    for (const auto& journal : journals_) journal->add(run);
  });
  work();
}

bool Context::may_cut(const Lock& /*lock*/) { return find_full_graph(own().regions) == nullptr; }

void Context::replay(const Lock& /*lock*/, Trace& trace, HeldPlan& held, int64_t turns,
                     c10::function_ref<void(int64_t)> bind) {
  static Counter& hits = counter("CachedCompile");
  const Cause cause{Cause::Kind::Replay};
  Run run{.trace = trace,
          .cause = cause,
          .line = current_line,
          .start_ns = journals_.empty() ? 0 : now_ns(),
          .choice = {.plan = held.plan.lock(), .graph = held.graph}};
  bind(0);
  if (run.choice.plan && held.is_fused == settings_.fuse) {
    hits.add();
  } else {
    Key& shapes = trace.graph.shapes;
    const auto restore = c10::make_scope_exit([&, size = shapes.size()] { shapes.resize(size); });
    run.choice = plans_.plan_for(trace, is_watched_, &held.kept);
    held.plan = run.choice.plan;
    held.graph = run.choice.graph;
    held.is_fused = settings_.fuse;
  }
  perform(run, own(), [&] {
    std::vector<int64_t> turn_ns(run.step_ns.size());
    for (int64_t turn = 0; turn < turns; ++turn) {
      if (turn > 0) bind(turn);
      execute(*run.choice.plan, trace, *target_, {settings_.guards, turn_ns});
      std::ranges::transform(turn_ns, run.step_ns, run.step_ns.begin(), std::plus());
    }
  });
}

void Context::run_for_other(Recording& recording, Cause::Kind kind) {
  try {
    run(recording, {kind});
  } catch (...) {
    recording.error = std::current_exception();
  }
}

void Context::run_others(Cause::Kind kind, bool only_ended) {
  const Recording* mine = &own();
  recordings_.remove_if([&](Recording& other) {
    const bool has_ended = other.has_ended;
    if (&other != mine && (has_ended || !only_ended)) run_for_other(other, kind);
    if (has_ended) report_unraised(other.error);
    return has_ended;
  });
}

void Context::cut(const Lock& lock, const Cause& cause) {
  refuse_if_diverted(cause);
  run_others(Cause::Kind::OtherThread, /*only_ended=*/true);
  if (trace(lock).empty()) return;
  Recording& recording = own();
  if (cause.kind == Cause::Kind::OptimizerStep && !recording.regions.empty()) return;
  if (const StepRegion* region = find_full_graph(recording.regions)) {
    if (cause.kind == Cause::Kind::Region || cause.kind == Cause::Kind::NewWeights) return;
    region->refuse(cause);
  }
  run(recording, cause);
}

void Context::settle_new_state(const Lock& lock) {
  if (diverted_to == nullptr) cut(lock, {Cause::Kind::NewWeights});
}

void Context::begin_update() {
  const Lock lock = this->lock();
  own().undo_log.begin_update(own().trace);
}

void Context::end_update() {
  const Lock lock = this->lock();
  own().undo_log.end_update(own().trace);
}

// The part that was recorded runs first, as it has to for the results of the work before it.
void Context::undo_update() {
  const Lock lock = this->lock();
  Recording& recording = own();
  run(recording, {Cause::Kind::OptimizerStep});
  recording.undo_log.undo(*target_);
}

void Context::wait(bool is_exit) {
  const Lock lock = this->lock();
  run_others(Cause::Kind::Wait, /*only_ended=*/false);
  for (Recording& recording : recordings_) {
    if (is_exit && &recording != &own()) report_unraised(recording.error);
  }
  cut(lock, {Cause::Kind::Wait});
}

void Context::cut_if_too_large(const Lock& lock, bool is_boundary) {
  if (diverted_to != nullptr) return;
  const size_t nodes = own().trace.graph.nodes.size();
  const int64_t pinned = Buffer::pinned_bytes().load(std::memory_order_relaxed);
  const auto is_past = [&](int factor) {
    return nodes >= factor * kSoftNodeLimit || pinned >= factor * kSoftPinnedLimit;
  };
  if (!is_past(1)) return;
  if (!is_past(kHardLimitFactor) &&
      (find_full_graph(own().regions) != nullptr || hooks().cut_after_backward() || !is_boundary)) {
    return;
  }
  cut(lock, {Cause::Kind::Size});
  if (Buffer::pinned_bytes() >= kSoftPinnedLimit)
    run_others(Cause::Kind::Size, /*only_ended=*/false);
}

void Context::claim(const Lock& /*lock*/, Buffer& buffer, Use use) {
  // No other thread can write what a diverted one uses, and all empty tensors share one buffer.
  if (diverted_to != nullptr || buffer.bytes() == 0) return;
  const Trace* mine = &own().trace;
  const auto is_in_the_way = [&](const Buffer::PendingUse& pending) {
    return pending.trace != mine &&
           (use != Use::Read || pending.trace->graph.buffers[pending.slot].awaits_run());
  };
  while (std::ranges::any_of(buffer.pending, is_in_the_way)) {
    const Trace* other = std::ranges::find_if(buffer.pending, is_in_the_way)->trace;
    run_for_other(
        *std::ranges::find(recordings_, other, [](Recording& each) { return &each.trace; }),
        Cause::Kind::OtherThread);
  }
}

void Context::materialize(const Lock& lock, Buffer& buffer, Use use, const Cause& cause) {
  refuse_if_diverted(cause);
  claim(lock, buffer, use);
  const BufferInfo* info = trace(lock).find(buffer);
  if (info != nullptr && (use != Use::Read || info->awaits_run())) cut(lock, cause);
  if (buffer.error) std::rethrow_exception(buffer.error);
  // Such a write is not saved, and to undo only the others would split the update.
  if (use != Use::Read) own().undo_log.clear();
  if (!buffer.memory) buffer.memory = target_->allocate(buffer.bytes());
}

void Context::enter(const std::shared_ptr<StepRegion>& region) {
  const Lock lock = this->lock();
  cut(lock, {Cause::Kind::Region});
  own().regions.push_back(region);
}

void Context::leave(bool has_failed) {
  const Lock lock = this->lock();
  Recording& recording = own();
  TORCH_CHECK(!recording.regions.empty(), "kiln: step() or compile() began on another thread");
  const std::shared_ptr<StepRegion> region = recording.regions.back();
  recording.regions.pop_back();
  if (has_failed || find_full_graph(recording.regions) != nullptr) return;
  {
    recording.regions.push_back(region);
    const auto pop = c10::make_scope_exit([&] { recording.regions.pop_back(); });
    trace(lock);
    run(recording, {Cause::Kind::Region});
  }
  region->raise_if_too_many();
}

void Context::raise_debug_level(const Lock& /*lock*/, int level) {
  settings_.debug = std::max(settings_.debug, level);
  if (level > 0) is_watched_ = true;
}

void Context::watch(const Lock& /*lock*/, const std::shared_ptr<Journal>& journal, bool is_on) {
  std::erase(journals_, journal);
  if (is_on) journals_.push_back(journal);
  is_watched_ = settings_.debug > 0 || !journals_.empty();
}

}  // namespace kiln
