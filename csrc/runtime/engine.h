#pragma once

#include "runtime/backlog.h"
#include "runtime/plan_cache.h"

namespace kiln {

// A target, with what has been compiled for it.
struct Engine {
  Engine(std::unique_ptr<Target> given, const Settings& settings)
      : target(std::move(given)), kernels(*target, settings), plans(kernels, settings) {
    if (Accelerator* accelerator = target->accelerator())
      backlog = std::make_unique<Backlog>(*accelerator);
  }

  std::unique_ptr<Target> target;
  KernelCache kernels;
  PlanCache plans;
  std::unique_ptr<Backlog> backlog;  // only an accelerator has one
};

}  // namespace kiln
