// Plans one graph at new sizes without lowering or fusing it again.
//
// When its sizes first change, the graph is planned with formulas for those that did. The steps are
// kept as a plan template, which serves all later sizes that meet its conditions: they cost a copy,
// some arithmetic and the arena's layout. The plan is the one that make_plan would give.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "compiler/plan.h"
#include "compiler/size_pattern.h"

namespace kiln {

class Trace;
struct PlanOptions;

// Every call must bring the same graph, `kept` and options. One thread may use it at a time.
class PlanFamily {
 public:
  // Sizes of 1 and the like take another path through the passes.
  static constexpr size_t kMaxPlanTemplates = 4;

  explicit PlanFamily(const Graph& earlier);
  PlanFamily(PlanFamily&&) noexcept;
  PlanFamily& operator=(PlanFamily&&) noexcept;
  ~PlanFamily();

  // Empty unless a plan template matches.
  std::optional<Plan> reuse(const Trace& trace, const PlanOptions& options);
  // Runs the passes, and keeps the result as a plan template.
  Plan make(const Trace& trace, const std::vector<bool>& kept, const PlanOptions& options,
            const KernelSource& kernels);

  // Raises unless make_plan gives the plan that `reuse` has just returned.
  void verify_reuse(const Trace& trace, const std::vector<bool>& kept, const PlanOptions& options,
                    const Plan& reused) const;

 private:
  struct PlanTemplate;

  SizePattern pattern_;
  std::vector<std::unique_ptr<PlanTemplate>> templates_;  // most recently used first
};

}  // namespace kiln
