#include "runtime/executor.h"

#include <ATen/record_function.h>

#include <bit>
#include <utility>

#include "runtime/aten_call.h"
#include "runtime/explain/journal.h"
#include "runtime/guards.h"
#include "runtime/native.h"
#include "runtime/recovery.h"
#include "runtime/undo_log.h"
#include "support/metrics.h"

namespace kiln {
namespace {

void find_inputs(Frame& frame) {
  for (const BufferRef& buffer : frame.trace.bindings.buffers) {
    frame.addresses.push_back(static_cast<std::byte*>(buffer->memory.get()));
  }
}

// All at once, so that running out of memory cannot leave half an update. Returns the arena.
c10::DataPtr reserve_memory(const Plan& plan, Frame& frame) {
  c10::DataPtr arena = frame.target.arena(plan.arena_bytes);
  for (int32_t slot = 0; std::cmp_less(slot, plan.placements.size()); ++slot) {
    const Placement& placement = plan.placements[slot];
    if (placement.place == Place::Arena) {
      frame.addresses[slot] = static_cast<std::byte*>(arena.get()) + placement.arena_offset;
    } else if (placement.place == Place::Kept) {
      frame.allocate(slot);
    }
  }
  return arena;
}

int64_t bits_of(const Param& param, const Bindings& bindings) {
  if (param.value < 0) return param.bits;
  const c10::IValue& value = bindings.values[param.value];
  if (value.isDouble()) {
    return param.is_double ? std::bit_cast<int64_t>(value.toDouble())
                           : static_cast<int64_t>(value.toDouble());
  }
  const int64_t whole = value.isBool() ? int64_t{value.toBool()} : value.toInt();
  return param.is_double ? std::bit_cast<int64_t>(static_cast<double>(whole)) : whole;
}

bool launch(const Step& step, const Frame& frame, bool checks_guards) {
  static Counter& launches = counter("KernelLaunch");
  const Bindings& bindings = frame.trace.bindings;
  c10::SmallVector<int64_t, 32> addresses;
  for (const Address& address : step.addresses) {
    addresses.push_back(address.buffer < 0
                            ? 0
                            : reinterpret_cast<intptr_t>(frame.addresses[address.buffer]) +
                                  bindings.byte_offsets[address.operand] + address.extra_bytes);
  }
  c10::SmallVector<int64_t, 32> params;
  for (const Param& param : step.params) params.push_back(bits_of(param, bindings));
  launches.add();
  at::RecordFunction profiled(at::RecordScope::FUNCTION);
  if (profiled.isActive()) profiled.before(step_name(frame.trace.graph, step.nodes, true));
  if (checks_guards) set_guards(step, frame);
  const bool passed_checks = step.routine ? frame.target.run(*step.routine, step.kernel.get(),
                                                             step.geometry, addresses, params)
                                          : step.kernel->launch(step.geometry, addresses, params);
  if (checks_guards) check_guards(step, frame);
  return passed_checks;
}

}  // namespace

void execute(const Plan& plan, Trace& trace, Target& target, const ExecuteOptions& options) {
  static Timing& execute_time = timing("ExecuteTime");
  const Stopwatch stopwatch(execute_time);
  const NativeScope scope;
  Frame frame{trace, target, plan.is_channels_last};
  find_inputs(frame);
  c10::DataPtr arena;
  try {
    arena = reserve_memory(plan, frame);
    if (options.undo_log != nullptr) options.undo_log->save(plan, trace, target);
  } catch (...) {
    recover_unstarted(plan, frame, std::current_exception());
  }

  for (size_t index = 0; index < plan.steps.size(); ++index) {
    const Step& step = plan.steps[index];
    const int64_t start = options.step_ns.empty() ? 0 : now_ns();
    bool passed_checks = true;
    try {
      if (step.is_call()) {
        call_aten(frame, step.nodes.front());
      } else {
        passed_checks = launch(step, frame, options.checks_guards);
      }
    } catch (...) {
      recover(plan, frame, index, std::current_exception());
    }
    if (!passed_checks) recover(plan, frame, index, nullptr);
    if (!options.step_ns.empty()) options.step_ns[index] = now_ns() - start;
    for (const int32_t slot : step.released) {
      trace.release_buffer(slot);
      frame.addresses[slot] = nullptr;
    }
  }
}

}  // namespace kiln
