#include "runtime/context.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include "cpu/cpu_target.h"
#include "runtime/executor.h"
#include "runtime/metrics.h"
#include "runtime/recovery.h"

namespace kiln {
namespace {

constexpr size_t kSoftNodeLimit = 16'384;
constexpr int64_t kSoftPinnedLimit = int64_t{256} << 20;
constexpr int kHardLimitFactor = 4;

}  // namespace

Context::Hooks& Context::hooks() {
  static Hooks hooks;
  return hooks;
}

Context& Context::instance() {
  static auto* const context = new Context;
  return *context;
}

Context::Context()
    : settings_(Settings::from_environment()),
      target_(cpu::make_target(settings_.isa, settings_.dump_llvm)),
      plans_(*target_, settings_) {
  // A forked child finds the locks free. These run before the target's handlers, as the lock order
  // requires, because they are registered later.
  const auto take = [] {
    instance().lock().release();
    Buffer::address_mutex().lock();
  };
  const auto give_back = [] {
    Buffer::address_mutex().unlock();
    instance().mutex_.unlock();
  };
  pthread_atfork(take, give_back, give_back);
}

Context::Lock Context::lock() {
  Lock lock(mutex_, std::try_to_lock);
  if (!lock) hooks().wait_for(lock);
  return lock;
}

void Context::cut(const Lock& /*lock*/, Counter* cause) {
  static Counter& computations = counter("ExecuteComputation");
  if (trace_.empty()) return;
  if (cause != nullptr) cause->add();
  const auto clear = c10::make_scope_exit([this] { trace_.clear(); });
  const Plan* plan = nullptr;
  try {
    plan = &plans_.plan_for(trace_);
  } catch (...) {
    abandon(trace_, std::current_exception());
  }
  computations.add();
  execute(*plan, trace_, *target_);
}

void Context::cut_if_too_large(const Lock& lock, bool is_boundary) {
  const auto is_past = [this](int factor) {
    return trace_.graph.nodes.size() >= factor * kSoftNodeLimit ||
           Buffer::pinned_bytes().load(std::memory_order_relaxed) >= factor * kSoftPinnedLimit;
  };
  if (!is_past(1)) return;
  if (is_past(kHardLimitFactor) || (!hooks().sync_after_backward() && is_boundary)) cut(lock);
}

void Context::materialize(const Lock& lock, Buffer& buffer, Counter* cause) {
  if (buffer.slot >= 0) {
    const BufferInfo& info = trace_.graph.buffers[buffer.slot];
    if (!info.is_input || info.first_writer >= 0) cut(lock, cause);
  }
  if (buffer.error) std::rethrow_exception(buffer.error);
  if (!buffer.memory) buffer.memory = target_->allocate(buffer.bytes());
}

}  // namespace kiln
