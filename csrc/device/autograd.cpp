// What the device needs from autograd's engine.
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>

#include <thread>

#include "device/device.h"
#include "runtime/context.h"

namespace kiln {
namespace {

using torch::autograd::Engine;

// The engine makes one queue and thread for each device at its first backward pass, and has no
// public way to add one later.
struct EngineAccess : Engine {
  static void add_missing_queue(Engine& engine) {
    if (!(engine.*&EngineAccess::thread_pool_shared_)) return;
    auto& queues = engine.*&EngineAccess::device_ready_queues_;
    if (!queues.empty()) return;
    queues.push_back(std::make_shared<torch::autograd::ReadyQueue>());
    std::thread(&torch::autograd::Engine::thread_init, &engine, 0, queues.front(), true).detach();
  }
};

bool cut_after_backward() {
  thread_local int arranged_for = -1;
  const int task = torch::autograd::get_current_graph_task_id();
  if (task < 0) return false;
  if (std::exchange(arranged_for, task) != task) {
    torch::autograd::Engine::get_default_engine().queue_callback(
        [] { Context::instance().cut(Cause::Kind::Size); });
  }
  return true;
}

}  // namespace

void prepare_autograd() {
  EngineAccess::add_missing_queue(torch::autograd::Engine::get_default_engine());
  Context::hooks().cut_after_backward = cut_after_backward;
}

}  // namespace kiln
