#include "runtime/context.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <algorithm>
#include <iostream>

#include "runtime/choose_target.h"
#include "runtime/graph_replay.h"
#include "runtime/listener.h"
#include "runtime/region.h"
#include "support/metrics.h"

namespace kiln {
namespace {

constexpr size_t kSoftNodeLimit = 16'384;
constexpr int64_t kSoftRetainedLimit = int64_t{256} << 20;
constexpr int kHardLimitFactor = 4;

thread_local SourceLine current_line;
thread_local Trace* diverted_to = nullptr;
thread_local Engine* scoped_engine = nullptr;

void refuse_if_diverted(const Cause& cause) { TORCH_CHECK(diverted_to == nullptr, cause.text()); }

void report_unrecorded(const Cause& cause) {
  if (Listener* listener = Listener::current()) listener->on_unrecorded(cause, current_line);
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

void Context::report_node(const Lock& /*lock*/, const Trace& trace) {
  Listener* listener = Listener::current();
  if (listener != nullptr && diverted_to == nullptr) listener->on_node(trace);
}

Context& Context::instance() {
  static auto* const context = new Context;
  return *context;
}

Context::Context()
    : settings_(Settings::from_environment()),
      host_engine_(engines_.emplace_back(choose_target(c10::kCPU, settings_), settings_)),
      device_engine_(&host_engine_),
      is_watched_(settings_.debug > 0) {
  // A forked child finds the locks free. These run before the handlers of the target and of the
  // metrics, as the lock order requires, because they are registered later.
  counter("ExecuteComputation");
  const auto take = [] {
    instance().quiet_lock().release();
    Buffer::address_mutex().lock();
  };
  static constexpr auto kGiveBack = [] {
    Buffer::address_mutex().unlock();
    instance().mutex_.unlock();
  };
  const auto inherit = [] {
    for (const auto& each : instance().recordings_) each->is_inherited = !each->trace.empty();
    instance().waiters_ = 0;
    kGiveBack();
  };
  pthread_atfork(take, kGiveBack, inherit);
}

Engine& Context::engine() { return scoped_engine != nullptr ? *scoped_engine : *device_engine_; }

Engine& Context::engine_for(c10::Device device) {
  if (device.is_cpu()) return host_engine_;
  const Lock lock = this->lock();
  for (Engine& engine : engines_) {
    if (engine.target->native_device() == device) return engine;
  }
  std::unique_ptr<Target> target = choose_target(device, settings_);
  // Only now is the index known, if there was none.
  for (Engine& engine : engines_) {
    if (engine.target->native_device() == target->native_device()) return engine;
  }
  Engine& engine = engines_.emplace_back(std::move(target), settings_);
  engine.kernels.disk() = host_engine_.kernels.disk();
  return engine;
}

void Context::place_device(c10::DeviceType type) { device_engine_ = &engine_for(type); }

Context::TargetScope::TargetScope(c10::Device device) : outer_(scoped_engine) {
  scoped_engine = has_target(device.type()) ? &instance().engine_for(device) : nullptr;
}

Context::TargetScope::~TargetScope() { scoped_engine = outer_; }

// Whoever holds the lock may be about to ask for the GIL.
void Context::acquire() {
  if (!mutex_.try_lock()) hooks().without_gil([&] { mutex_.lock(); });
}

// A futex, because a forked child could not use a condition variable that had waiters.
void Context::pause() {
  const uint32_t seen = changes_;
  mutex_.unlock();
  hooks().without_gil([&] {
    changes_.wait(seen);
    mutex_.lock();
  });
}

// Also waits until the calling thread's recording is its own again.
void Context::await(c10::function_ref<bool()> condition) {
  const Recording& mine = own();
  if (!mine.is_busy && condition()) return;
  ++waiters_;
  while (mine.is_busy || !condition()) pause();
  if (--waiters_ > 0) return;
  ++changes_;
  changes_.notify_all();
}

Context::Lock Context::lock() {
  const bool wants_line = is_watched_.load(std::memory_order_relaxed) || Listener::current();
  current_line = wants_line ? hooks().user_line() : SourceLine();
  acquire();
  Lock lock(mutex_, std::adopt_lock);
  while (waiters_ > 0 || own().is_busy) pause();
  return lock;
}

Context::Lock Context::quiet_lock() {
  acquire();
  Lock lock(mutex_, std::adopt_lock);
  await([&] { return std::ranges::none_of(recordings_, &Recording::is_busy); });
  return lock;
}

SourceLine Context::line(const Lock& /*lock*/) { return current_line; }

Context::Recording& Context::own() {
  thread_local Recording* recording = nullptr;
  if (recording == nullptr) {
    recording = recordings_.emplace_back(std::make_shared<Recording>(Stream(settings_))).get();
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

Run Context::begin_run(const Trace& trace, const Cause& cause) const {
  const bool is_timed = !journals_.empty();
  return {trace, cause, current_line, is_watched_, is_timed, is_timed ? now_ns() : 0};
}

void Context::perform(Run& run, Recording& recording, c10::function_ref<void()> work) {
  std::exception_ptr error;
  recording.is_busy = true;
  mutex_.unlock();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  acquire();
  recording.is_busy = false;
  ++changes_;
  changes_.notify_all();
  if (run.choice.plan) {
    for (const auto& region : recording.regions) region->note(run.choice.graph);
    if (run.is_timed && run.step_ns.size() == run.choice.plan->steps.size()) {
      for (const auto& journal : journals_) journal->add(run);
    }
  }
  if (error) std::rethrow_exception(error);
}

void Context::run(Recording& recording, const Cause& cause) {
  Trace& trace = recording.trace;
  if (trace.empty()) return;
  if (cause.count != nullptr) cause.count->add();
  Run run = begin_run(trace, cause);
  recording.stream.take(trace, /*keeps_unused=*/cause.kind == Cause::Kind::Timer);
  // OpenMP's threads do not exist in a forked child, and a parallel loop would wait for them
  // forever. In eager the parent would have run this work, so the child must not hang on it.
  const int threads = std::exchange(recording.is_inherited, false) ? at::get_num_threads() : 1;
  if (threads > 1) at::set_num_threads(1);
  const auto finish = c10::make_scope_exit([&] {
    trace.clear();
    if (threads > 1) at::set_num_threads(threads);
  });
  try {
    perform(run, recording, [&] { recording.stream.run_taken(*device_engine_, run); });
  } catch (...) {
    ++failures_;
    throw;
  }
}

bool Context::may_cut(const Lock& /*lock*/) { return find_full_graph(own().regions) == nullptr; }

void Context::rerun(const Lock& /*lock*/, const Rerun& rerun) {
  const Cause cause{rerun.kind};
  HeldPlan& held = rerun.held;
  Run run = begin_run(rerun.trace, cause);
  if (held.is_fused == settings_.fuse) run.choice = {.plan = held.plan.lock(), .graph = held.graph};
  const auto remember = c10::make_scope_exit([&, is_known = run.choice.plan != nullptr] {
    if (is_known) return;
    held.plan = run.choice.plan;
    held.graph = run.choice.graph;
    held.is_fused = settings_.fuse;
  });
  Recording& recording = own();
  Engine& engine = this->engine();
  if (engine.backlog && rerun.kind == Cause::Kind::ReplayedCall && !held.graph_replay)
    held.graph_replay = std::make_shared<GraphReplay>();
  perform(run, recording, [&] { recording.stream.rerun(engine, run, rerun); });
}

void Context::run_for_other(Recording& recording, Cause::Kind kind) {
  await([&] { return !recording.is_busy; });
  try {
    run(recording, {kind});
  } catch (...) {
    recording.error = std::current_exception();
  }
  await([] { return true; });
}

void Context::run_others(Cause::Kind kind, bool only_ended) {
  const Recording* mine = &own();
  std::vector<std::shared_ptr<Recording>> others;
  for (const auto& other : recordings_) {
    if (other.get() != mine && (other->has_ended || !only_ended)) others.push_back(other);
  }
  for (const auto& other : others) {
    const bool has_ended = other->has_ended;
    run_for_other(*other, kind);
    if (!has_ended) continue;
    report_unraised(other->error);
    std::erase(recordings_, other);
  }
}

void Context::cut(const Lock& lock, const Cause& cause) {
  refuse_if_diverted(cause);
  if (cause.kind == Cause::Kind::Operator) report_unrecorded(cause);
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

void Context::settle_new_state(const Lock& lock, std::span<const Claim> claims) {
  if (diverted_to != nullptr) return;
  cut(lock, {Cause::Kind::NewWeights});
  claim(lock, claims);
}

void Context::begin_update() {
  const Lock lock = this->lock();
  own().stream.undo_log().begin_update(own().trace.graph.nodes.size());
}

void Context::end_update() {
  const Lock lock = this->lock();
  own().stream.undo_log().end_update(!own().trace.empty());
}

// The recorded part of the update runs first, because earlier work in the trace needs its results.
void Context::undo_update() {
  const Lock lock = this->lock();
  Recording& recording = own();
  run(recording, {Cause::Kind::OptimizerStep});
  recording.stream.undo_log().undo(target());
}

void Context::wait(bool is_exit) {
  const Lock lock = this->lock();
  run_others(Cause::Kind::Wait, /*only_ended=*/false);
  for (const auto& recording : recordings_) {
    if (is_exit && recording.get() != &own()) report_unraised(recording->error);
  }
  cut(lock, {Cause::Kind::Wait});
  confirm(lock);
}

std::shared_ptr<Context::Recording> Context::find_reader_of_lost(int64_t ticket) {
  const auto found = std::ranges::find_if(recordings_, [&](const auto& recording) {
    return std::ranges::any_of(recording->trace.bindings.buffers,
                               [&](const BufferRef& buffer) { return buffer->ticket >= ticket; });
  });
  return found == recordings_.end() ? nullptr : *found;
}

void Context::confirm(const Lock& lock) {
  Backlog* backlog = engine().backlog.get();
  if (backlog == nullptr) return;
  const bool has_buffers = &engine() == device_engine_;
  std::optional<int64_t> failed;
  // Pending work on the lost results is submitted first, so that the failure cancels it too.
  for (;;) {
    await([&] { return std::ranges::none_of(recordings_, &Recording::is_busy); });
    failed = backlog->wait();
    const auto reader = failed && has_buffers ? find_reader_of_lost(*failed) : nullptr;
    if (!reader) break;
    run_for_other(*reader, Cause::Kind::Wait);
  }
  if (failed) {
    const std::exception_ptr error = backlog->error_of(*failed);
    if (has_buffers) Buffer::fail_from(*failed, error);
    ++failures_;
    own().error = error;
    for (const auto& each : recordings_) {
      if (!each->has_ended && backlog->has_cancelled(each->stream, *failed)) each->error = error;
    }
  }
  backlog->clear();
  trace(lock);
}

void Context::cut_if_too_large(const Lock& lock, bool is_boundary) {
  if (diverted_to != nullptr) return;
  const size_t nodes = own().trace.graph.nodes.size();
  const int64_t retained = Buffer::retained_bytes().load(std::memory_order_relaxed);
  const auto is_past = [&](int factor) {
    return nodes >= factor * kSoftNodeLimit || retained >= factor * kSoftRetainedLimit;
  };
  if (!is_past(1)) return;
  if (!is_past(kHardLimitFactor) &&
      (find_full_graph(own().regions) != nullptr || hooks().cut_after_backward() || !is_boundary)) {
    return;
  }
  cut(lock, {Cause::Kind::Size});
  if (Buffer::retained_bytes() >= kSoftRetainedLimit)
    run_others(Cause::Kind::Size, /*only_ended=*/false);
}

// Returns false if it had to release the lock.
bool Context::clear_way(const Claim& claim) {
  const Buffer& buffer = *claim.buffer;
  const bool writes = claim.use != Use::Read;
  // All empty tensors may share one buffer.
  if (buffer.bytes() == 0) return true;
  if (buffer.is_busy(writes)) {
    await([&] { return !buffer.is_busy(writes); });
    return false;
  }
  const Trace* mine = &own().trace;
  for (const auto& [trace, slot] : buffer.pending) {
    if (trace == mine || (!writes && !trace->graph.buffers[slot].awaits_run())) continue;
    const std::shared_ptr<Recording> other =
        *std::ranges::find(recordings_, trace, [](const auto& each) { return &each->trace; });
    run_for_other(*other, Cause::Kind::OtherThread);
    return false;
  }
  return true;
}

void Context::claim(const Lock& /*lock*/, std::span<const Claim> claims) {
  // No other thread can write what a diverted thread uses.
  if (diverted_to != nullptr) return;
  while (!std::ranges::all_of(claims, [&](const Claim& each) { return clear_way(each); })) {
  }
}

void Context::materialize(const Lock& lock, std::span<const Claim> claims, const Cause& cause) {
  refuse_if_diverted(cause);
  report_unrecorded(cause);
  claim(lock, claims);
  const Trace& pending = trace(lock);
  const auto needs_cut = [&](const Claim& each) {
    const BufferInfo* info = pending.find(*each.buffer);
    return info != nullptr && (each.use != Use::Read || info->awaits_run());
  };
  if (std::ranges::any_of(claims, needs_cut)) {
    cut(lock, cause);
    claim(lock, claims);
  }
  // A replay only launches more work, which a failure would cancel too.
  const Backlog* backlog = engine().backlog.get();
  if (backlog != nullptr && cause.kind != Cause::Kind::Region &&
      cause.kind != Cause::Kind::BeforeReplay) {
    do {
      confirm(lock);
      claim(lock, claims);
    } while (std::ranges::any_of(recordings_, &Recording::is_busy) || !backlog->is_empty());
  }
  bool writes = false;
  for (const auto& [buffer, use] : claims) {
    buffer->raise_if_failed();
    writes |= use != Use::Read;
    if (buffer->state() == Buffer::State::Empty) buffer->fill(target().allocate(buffer->bytes()));
  }
  // Such a write is not saved, and to undo only the others would split the update.
  if (writes) own().stream.undo_log().clear();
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
