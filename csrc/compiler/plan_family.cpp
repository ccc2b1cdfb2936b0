#include "compiler/plan_family.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <utility>

#include "compiler/blanks.h"
#include "compiler/ir.h"
#include "compiler/measures.h"
#include "compiler/memory.h"
#include "compiler/passes.h"
#include "graph/trace.h"

namespace kiln {
namespace {

// A model's run leaves nothing of a blueprint in the CPU's caches, so it should lie in few pieces.
void gather_routines(Plan& plan) {
  std::vector<int32_t> steps;
  for (int32_t step = 0; std::cmp_less(step, plan.steps.size()); ++step) {
    if (plan.steps[step].routine) steps.push_back(step);
  }
  copy_routines(steps, plan);
}

}  // namespace

struct PlanFamily::Blueprint {
  std::vector<Reading> readings;
  Formulas formulas;
  Plan plan;  // at the sizes that were planned, with nothing placed
  Blanks blanks;
  // A kernel that its cache has dropped comes back as another object, so verifying goes by these.
  std::vector<std::pair<std::shared_ptr<const Kernel>, KernelSpec>> kernels;
};

PlanFamily::PlanFamily(const Graph& earlier) : pattern_(earlier) {}
PlanFamily::PlanFamily(PlanFamily&&) noexcept = default;
PlanFamily& PlanFamily::operator=(PlanFamily&&) noexcept = default;
PlanFamily::~PlanFamily() = default;

std::optional<Plan> PlanFamily::reuse(const Trace& trace, const PlanOptions& options) {
  if (blueprints_.empty() || !pattern_.matches(trace.graph)) return std::nullopt;
  std::vector<int64_t> inputs;
  for (auto at = blueprints_.begin(); at != blueprints_.end(); ++at) {
    const Blueprint& blueprint = **at;
    inputs.clear();
    inputs.reserve(blueprint.readings.size());
    for (const Reading& reading : blueprint.readings) inputs.push_back(reading.from(trace));
    const std::optional<std::vector<int64_t>> values = blueprint.formulas.evaluate(inputs);
    if (!values) continue;
    std::rotate(blueprints_.begin(), at, at + 1);
    Plan plan = blueprint.plan;
    blueprint.blanks.fill(*values, plan);
    place_buffers(trace.graph, options, plan);
    return plan;
  }
  return std::nullopt;
}

Plan PlanFamily::make(const Trace& trace, const std::vector<bool>& kept, const PlanOptions& options,
                      const KernelSource& kernels) {
  if (!pattern_.matches(trace.graph)) {
    blueprints_.clear();
    pattern_.widen(trace.graph);
  }
  if (pattern_.variables().empty()) return make_plan(trace, kept, options, kernels);

  auto blueprint = std::make_unique<Blueprint>();
  const auto find_kernel = [&](const KernelSpec& spec, const Step& step) {
    std::shared_ptr<const Kernel> kernel = kernels(spec, step);
    auto& known = blueprint->kernels;
    if (std::ranges::none_of(known, [&](const auto& entry) { return entry.first == kernel; }))
      known.emplace_back(kernel, spec);
    return kernel;
  };
  Measures measures(trace, pattern_, blueprint->formulas, blueprint->readings);
  Plan plan = make_steps(trace, kept, options, find_kernel, measures, blueprint->blanks);
  gather_routines(plan);
  blueprint->plan = plan;
  if (blueprints_.size() == kMaxBlueprints) blueprints_.pop_back();
  blueprints_.insert(blueprints_.begin(), std::move(blueprint));
  place_buffers(trace.graph, options, plan);
  return plan;
}

void PlanFamily::verify_reuse(const Trace& trace, const std::vector<bool>& kept,
                              const PlanOptions& options, const Plan& reused) const {
  const auto& known = blueprints_.front()->kernels;
  auto next = reused.steps.begin();
  const auto same_kernel = [&](const KernelSpec& spec, const Step& /*step*/) {
    next = std::find_if(next, reused.steps.end(), [](const Step& step) { return step.kernel; });
    const bool is_same =
        next != reused.steps.end() && std::ranges::any_of(known, [&](const auto& entry) {
          return entry.first == next->kernel && entry.second == spec;
        });
    TORCH_CHECK(is_same, "kiln: a reused plan lacks this ", describe(spec),
                describe(trace.graph, reused));
    return (next++)->kernel;
  };
  const Plan fresh = make_plan(trace, kept, options, same_kernel);
  TORCH_CHECK(fresh == reused, "kiln: a reused plan differs from a fresh one.\n",
              describe(trace.graph, reused), describe(trace.graph, fresh));
}

}  // namespace kiln
