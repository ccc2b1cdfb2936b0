#include "runtime/graph_replay.h"

#include <algorithm>
#include <utility>

#include "runtime/aten_call.h"
#include "runtime/executor.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln {
namespace {

// A job whose ATen calls keep changing is not worth capturing.
constexpr int kMaxCaptures = 8;

}  // namespace

// False if the call cannot be part of a graph.
bool GraphReplay::note_call(const Frame& frame, const Node& node) {
  const Graph& graph = frame.job.graph;
  if (needs_checked_inputs(graph, node) || !frame.target.accelerator()->can_capture(*node.op))
    return false;
  for (const Arg& arg : graph.args_of(node)) {
    if (arg.kind == ArgKind::RandomStream) return false;
    const bool holds_value = arg.kind == ArgKind::Value || arg.kind == ArgKind::HostScalar ||
                             arg.kind == ArgKind::WrappedNumber;
    // Only numbers change between a recording's runs.
    if (holds_value && frame.job.values[arg.index].isScalar())
      arguments_.emplace_back(arg.index, frame.job.values[arg.index]);
  }
  for (const Operand& operand : graph.operands_of(node)) {
    if (!operand.defined() || variables_[operand.buffer].binding != Binding::Direct) continue;
    variables_[operand.buffer].binding =
        graph.buffers[operand.buffer].is_input ? Binding::Pinned : Binding::Staged;
  }
  return true;
}

bool GraphReplay::prepare(const Frame& frame) {
  graph_.reset();
  arguments_.clear();
  variables_.assign(frame.slots.size(), {});
  for (size_t slot = 0; slot < variables_.size(); ++slot) {
    const Place place = plan_->placements[slot].place;
    if (place == Place::Input || (place != Place::None && frame.slots[slot].is_kept))
      variables_[slot] = {Binding::Direct, frame.slots[slot].address};
  }
  return plan_->steps.size() > 1 && std::ranges::all_of(plan_->steps, [&](const Step& step) {
           return !step.is_call() || note_call(frame, frame.job.graph.nodes[step.nodes.front()]);
         });
}

// Whether the ATen calls differ from the last run's.
bool GraphReplay::note_changes(const Frame& frame) {
  bool has_changed = false;
  for (size_t slot = 0; slot < variables_.size(); ++slot) {
    Variable& variable = variables_[slot];
    if (variable.binding != Binding::Pinned || variable.address == frame.slots[slot].address)
      continue;
    variable.binding = Binding::Staged;
    has_changed = true;
  }
  for (auto& [index, value] : arguments_) {
    if (value.isSameIdentity(frame.job.values[index]) || value == frame.job.values[index]) continue;
    value = frame.job.values[index];
    has_changed = true;
  }
  return has_changed;
}

// `inner` has the addresses that the graph uses, and `frame` those of the caller.
void GraphReplay::launch_all(const Frame& frame, Frame& inner, Launcher& launcher,
                             bool is_capturing) {
  const std::vector<BufferInfo>& buffers = frame.job.graph.buffers;
  const auto copy_staged = [&](bool is_inward) {
    for (size_t slot = 0; slot < variables_.size(); ++slot) {
      const bool is_copied = is_inward ? buffers[slot].is_input : buffers[slot].awaits_run();
      if (variables_[slot].binding != Binding::Staged || !is_copied) continue;
      std::byte* outside = frame.slots[slot].address;
      std::byte* inside = variables_[slot].address;
      launcher.copy(is_inward ? inside : outside, is_inward ? outside : inside,
                    buffers[slot].bytes);
    }
  };
  copy_staged(/*is_inward=*/true);
  for (int32_t index = 0; std::cmp_less(index, plan_->steps.size()); ++index) {
    const Step& step = plan_->steps[index];
    if (!step.is_call() && !step.is_skipped) {
      with_launch(inner, index, first_ticket_,
                  [&](const Launch& launch) { launcher.enqueue(launch); });
    }
    if (!is_capturing) continue;
    if (step.is_call()) call_aten(inner, step.nodes.front());
    for (const int32_t slot : step.released) {
      variables_[slot].address = inner.slots[slot].address;
      inner.slots[slot].release();
    }
  }
  copy_staged(/*is_inward=*/false);
}

void GraphReplay::capture(Frame& frame) {
  graph_ = frame.target.accelerator()->capture([&](Launcher& launcher) {
    std::vector<Slot> slots(variables_.size());
    Frame inner{frame.job, frame.target, slots};
    const c10::DataPtr arena = frame.target.allocate(plan_->arena_bytes);
    for (int32_t slot = 0; std::cmp_less(slot, slots.size()); ++slot) {
      const Placement& placement = plan_->placements[slot];
      const Binding binding = variables_[slot].binding;
      slots[slot].is_kept = binding == Binding::Staged;
      if (placement.place == Place::Arena) {
        slots[slot].address = static_cast<std::byte*>(arena.get()) + placement.arena_offset;
      } else if (binding == Binding::Direct || binding == Binding::Pinned) {
        slots[slot].address = frame.slots[slot].address;
      } else if (placement.place == Place::Input || placement.place == Place::Kept) {
        inner.allocate(slot);
      }
      variables_[slot].address = slots[slot].address;
    }
    launch_all(frame, inner, launcher, /*is_capturing=*/true);
  });
  made_once([] { return &counter("LaunchGraphCapture"); })->add();
}

bool GraphReplay::run(Frame& frame, const std::shared_ptr<const Plan>& plan, int64_t first_ticket) {
  // A thread's first run is not captured, since libraries set themselves up in it.
  if (plan != plan_) {
    thread_ = std::this_thread::get_id();
    plan_ = plan;
    captures_left_ = prepare(frame) ? kMaxCaptures : 0;
    return false;
  }
  if (note_changes(frame)) graph_.reset();
  const std::thread::id last_thread = std::exchange(thread_, std::this_thread::get_id());
  if (!graph_ && (captures_left_ == 0 || last_thread != thread_)) return false;
  first_ticket_ = first_ticket;
  try {
    for (int32_t slot = 0; std::cmp_less(slot, variables_.size()); ++slot) {
      if (variables_[slot].binding != Binding::Own && !frame.job.graph.buffers[slot].is_input)
        frame.allocate(slot);
    }
    if (!graph_) {
      --captures_left_;
      capture(frame);
    }
  } catch (const std::exception&) {
    // The executor raises the error too, unless it came from capturing.
    if (!graph_) captures_left_ = 0;
    return false;
  }
  std::vector<Slot> slots(variables_.size());
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    const auto& [binding, address] = variables_[slot];
    slots[slot].address = binding == Binding::Direct ? frame.slots[slot].address : address;
  }
  Frame inner{frame.job, frame.target, slots};
  graph_->submit(
      [&](Launcher& launcher) { launch_all(frame, inner, launcher, /*is_capturing=*/false); });
  made_once([] { return &counter("LaunchGraphRun"); })->add();
  return true;
}

}  // namespace kiln
