#include "runtime/explain/journal.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <iostream>

#include "compiler/refusal.h"
#include "graph/operator.h"
#include "support/metrics.h"

namespace kiln {
namespace {

constexpr size_t kMaxNamedOperators = 5;
// Below this similarity, the difference between two graphs is not informative.
constexpr double kRelated = 0.5;

constexpr auto kRefusals = std::to_array<Wording>({
    {},
    {"fusion is off", "Unset KILN_FUSION."},
    {"Kiln has no kernel for this operator"},
    {"kernels take no complex or exotic dtype, and no lazy conjugate",
     "Use a real dtype, such as float32."},
    {"it writes over its own input, so the order of its loop matters", "Clone the input first."},
    {"it has no elements"},
    {"Kiln's kernel does not cover these arguments"},
    {"this target uses PyTorch's own kernel for it"},
    {"the kernel before it is full"},
    {"a check that can fail must not share a kernel with a write in place"},
    {"its loops differ from those of the kernel before it"},
    {"it sees the earlier kernel's memory through another view"},
    {"a matmul fuses only with pointwise operators that do not write its operands"},
    {"costly work for each row would run slower in one kernel with indexing"},
    {"its input was computed too many matmuls or ATen calls earlier"},
});
static_assert(kRefusals.size() == static_cast<size_t>(Refusal::TooFar) + 1);

Difference why_new(const Run& run) {
  const Outline& graph = *run.choice.graph;
  const auto& nearest = run.choice.nearest;
  if (nearest && likeness(graph, *nearest) >= kRelated) return first_difference(graph, *nearest);
  const SourceLine first = line_of(graph.lines, 0);
  return {"it is a new computation, unlike any known graph", {}, first.empty() ? run.line : first};
}

std::string why_compiled(const PlanChoice& choice) {
  const int64_t id = choice.graph->id;
  if (choice.is_new_graph) return c10::str("graph ", id, " is new");
  if (choice.keeps_other_results)
    return c10::str("the program holds on to other results of graph ", id);
  return c10::str("graph ", id,
                  " needs another variant: a size is 0 or 1, or strides or overlaps differ");
}

Journal::NewKernel describe(const Run& run, const NewKernel& kernel, int64_t cut) {
  return {step_name(run.trace.graph, kernel.nodes, true),
          why_compiled(run.choice),
          line_of(run.trace.lines, kernel.nodes.front()),
          cut,
          kernel.is_from_disk,
          kernel.duration_ns};
}

std::vector<Journal::Box> draw(const Run& run) {
  const Graph& graph = run.trace.graph;
  std::vector<int32_t> writers(graph.buffers.size(), -1);
  std::vector<Journal::Box> boxes;
  for (const Step& step : run.choice.plan->steps) {
    const auto position = static_cast<int32_t>(boxes.size());
    const Wording& refusal = kRefusals[static_cast<size_t>(step.refusal)];
    Journal::Box box{.name = step_name(graph, step.nodes, !step.is_call()),
                     .is_kernel = !step.is_call(),
                     .cause = refusal.text,
                     .advice = refusal.advice,
                     .line = line_of(run.trace.lines, step.nodes.front())};
    for (const int32_t node : step.nodes) {
      box.operators.emplace_back(graph.nodes[node].op->name);
      for (const Operand& operand : graph.operands_of(graph.nodes[node])) {
        const int32_t writer = operand.reads() ? writers[operand.buffer] : -1;
        if (writer >= 0 && writer != position && std::ranges::count(box.inputs, writer) == 0) {
          box.inputs.push_back(writer);
        }
        if (operand.writes()) writers[operand.buffer] = position;
      }
    }
    boxes.push_back(std::move(box));
  }
  return boxes;
}

std::string at(SourceLine line) { return line.empty() ? "" : c10::str(" at ", line); }

}  // namespace

std::string step_name(const Graph& graph, std::span<const int32_t> nodes, bool is_kernel) {
  if (!is_kernel) return graph.nodes[nodes.front()].op->name;
  std::vector<std::string_view> names;
  for (const int32_t node : nodes) {
    const std::string_view name = graph.nodes[node].op->short_name;
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  const size_t shown = std::min(names.size(), kMaxNamedOperators);
  return "kiln::" + c10::Join("+", std::span(names).first(shown)) +
         (shown < names.size() ? "+..." : "");
}

void print_run(const Run& run, bool with_cut) {
  std::ostringstream out;
  const int64_t id = run.choice.graph->id;
  if (with_cut) {
    out << "kiln: cut" << at(run.line) << " because " << run.cause.text() << "; graph " << id
        << ", " << run.trace.graph.nodes.size() << " operators\n";
  }
  if (run.choice.is_new_graph) {
    const Difference difference = why_new(run);
    out << "kiln: new graph " << id << at(difference.line) << ": " << difference.text << '\n';
  }
  for (const NewKernel& each : run.choice.new_kernels) {
    const Journal::NewKernel kernel = describe(run, each, 0);
    if (kernel.is_from_disk) continue;
    out << "kiln: compiled " << kernel.name << at(kernel.line) << " in " << std::fixed
        << std::setprecision(1) << static_cast<double>(kernel.duration_ns) / 1e6 << " ms because "
        << kernel.cause << '\n';
  }
  std::cerr << out.str();
}

void Journal::add(const Run& run) {
  const auto cut = std::ssize(cuts);
  const int64_t id = run.choice.graph->id;
  cuts.push_back({run.cause.text(), run.cause.advice(), run.line, id,
                  std::ssize(run.trace.graph.nodes), run.choice.is_new_plan, run.cause.ends_step(),
                  run.start_ns, now_ns() - run.start_ns});
  if (run.choice.is_new_graph) graphs.push_back({id, cut, why_new(run)});
  for (const auto& kernel : run.choice.new_kernels) kernels.push_back(describe(run, kernel, cut));

  std::vector<Box> boxes = draw(run);
  for (size_t step = 0; step < boxes.size(); ++step) {
    const Box& box = boxes[step];
    Cost& cost = costs.try_emplace({box.name, box.line, box.cause}, Cost{box}).first->second;
    ++cost.runs;
    cost.duration_ns += run.step_ns[step];
  }
  drawings.try_emplace(id, std::move(boxes));
}

}  // namespace kiln
