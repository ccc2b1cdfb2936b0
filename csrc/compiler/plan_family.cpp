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

// Running a model evicts a plan template from the CPU's caches, so keep it in few allocations.
void gather_handwritten(Plan& plan) {
  std::vector<int32_t> steps;
  for (int32_t step = 0; std::cmp_less(step, plan.steps.size()); ++step) {
    if (plan.steps[step].handwritten) steps.push_back(step);
  }
  copy_handwritten(steps, plan);
}

}  // namespace

struct PlanFamily::PlanTemplate {
  std::vector<Reading> readings;
  Formulas formulas;
  Plan plan;  // at the sizes that were planned, with nothing placed
  Blanks blanks;
  // A kernel that was evicted from its cache comes back as another object, so verification uses
  // these.
  std::vector<std::pair<std::shared_ptr<const Kernel>, KernelSpec>> kernels;
};

PlanFamily::PlanFamily(const Graph& earlier) : pattern_(earlier) {}
PlanFamily::PlanFamily(PlanFamily&&) noexcept = default;
PlanFamily& PlanFamily::operator=(PlanFamily&&) noexcept = default;
PlanFamily::~PlanFamily() = default;

std::optional<Plan> PlanFamily::reuse(const Trace& trace, const PlanOptions& options) {
  if (templates_.empty() || !pattern_.matches(trace.graph)) return std::nullopt;
  std::vector<int64_t> inputs;
  for (auto at = templates_.begin(); at != templates_.end(); ++at) {
    const PlanTemplate& plan_template = **at;
    inputs.clear();
    inputs.reserve(plan_template.readings.size());
    for (const Reading& reading : plan_template.readings) inputs.push_back(reading.from(trace));
    const std::optional<std::vector<int64_t>> values = plan_template.formulas.evaluate(inputs);
    if (!values) continue;
    std::rotate(templates_.begin(), at, at + 1);
    Plan plan = plan_template.plan;
    plan_template.blanks.fill(*values, plan);
    place_buffers(trace.graph, options, plan);
    return plan;
  }
  return std::nullopt;
}

Plan PlanFamily::make(const Trace& trace, const std::vector<bool>& kept, const PlanOptions& options,
                      const KernelSource& kernels) {
  if (!pattern_.matches(trace.graph)) {
    templates_.clear();
    pattern_.widen(trace.graph);
  }
  if (pattern_.variables().empty()) return make_plan(trace, kept, options, kernels);

  auto plan_template = std::make_unique<PlanTemplate>();
  const auto find_kernel = [&](const KernelSpec& spec, const Step& step) {
    std::shared_ptr<const Kernel> kernel = kernels(spec, step);
    auto& known = plan_template->kernels;
    if (std::ranges::none_of(known, [&](const auto& entry) { return entry.first == kernel; }))
      known.emplace_back(kernel, spec);
    return kernel;
  };
  Measures measures(trace, pattern_, plan_template->formulas, plan_template->readings);
  Plan plan = make_steps(trace, kept, options, find_kernel, measures, plan_template->blanks);
  gather_handwritten(plan);
  plan_template->plan = plan;
  if (templates_.size() == kMaxPlanTemplates) templates_.pop_back();
  templates_.insert(templates_.begin(), std::move(plan_template));
  place_buffers(trace.graph, options, plan);
  return plan;
}

void PlanFamily::verify_reuse(const Trace& trace, const std::vector<bool>& kept,
                              const PlanOptions& options, const Plan& reused) const {
  const auto& known = templates_.front()->kernels;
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
