#include "runtime/plan_cache.h"

#include <algorithm>
#include <iostream>

#include "compiler/passes.h"
#include "graph/trace.h"
#include "runtime/metrics.h"

namespace kiln {
namespace {

constexpr size_t kMaxEntries = 4096;
constexpr size_t kMaxKeyWords = size_t{2} << 20;
constexpr size_t kMaxPlansOfOneKey = 4;

// Garbage that Python has not collected yet looks reachable. A result that was wanted once is
// kept for this many runs, so that the collector's timing does not change the plan.
constexpr uint8_t kRunsRemembered = 64;

std::vector<bool> choose_kept(const Trace& trace, std::vector<uint8_t>& wanted) {
  std::vector<bool> kept(wanted.size());
  for (size_t slot = 0; slot < wanted.size(); ++slot) {
    const BufferInfo& info = trace.graph.buffers[slot];
    if (info.is_input && info.first_writer < 0) continue;
    if (trace.bindings.buffers[slot]->is_reachable()) {
      wanted[slot] = kRunsRemembered;
    } else if (wanted[slot] > 0) {
      --wanted[slot];
    }
    kept[slot] = wanted[slot] > 0;
  }
  return kept;
}

void append_bits(Key& key, const std::vector<bool>& bits) {
  constexpr size_t kBitsPerWord = 63;
  for (size_t at = 0; at < bits.size(); ++at) {
    if (at % kBitsPerWord == 0) key.push_back(0);
    key.back() = key.back() * 2 + int{bits[at]};
  }
}

Timing& compile_time() {
  static Timing& time = timing("CompileTime");
  return time;
}

}  // namespace

PlanCache::PlanCache(Target& target, const Settings& settings)
    : target_(target),
      settings_(settings),
      graphs_(kMaxEntries, kMaxKeyWords),
      plans_(kMaxEntries, kMaxKeyWords),
      kernels_(kMaxEntries, kMaxKeyWords) {}

const Plan& PlanCache::plan_for(Trace& trace) {
  static Counter& builds = counter("PlanBuild");
  static Timing& plan_time = timing("PlanTime");

  KnownGraph& known = find_graph(trace.graph);
  const std::vector<bool> kept = choose_kept(trace, known.wanted);
  Key& key = trace.graph.shapes;
  append_bits(key, kept);
  key.push_back(known.id);

  std::vector<Plan>* plans = plans_.find(key);
  if (plans == nullptr) plans = &plans_.insert(key, {});
  const auto found = std::ranges::find_if(
      *plans, [&](const Plan& plan) { return plan.accepts(trace.bindings.byte_offsets); });
  if (found != plans->end()) return *found;

  const Stopwatch stopwatch(plan_time, &compile_time());
  builds.add();
  if (plans->size() == kMaxPlansOfOneKey) plans->erase(plans->begin());
  plans->push_back(make_plan(trace, kept, settings_.fuse,
                             [this](const KernelSpec& spec) { return find_kernel(spec); }));
  if (settings_.dump_plans) std::cerr << describe(trace.graph, plans->back());
  return plans->back();
}

PlanCache::KnownGraph& PlanCache::find_graph(const Graph& graph) {
  static Counter& hits = counter("CachedCompile");
  static Counter& misses = counter("UncachedCompile");
  if (KnownGraph* known = graphs_.find(graph.structure)) {
    hits.add();
    return *known;
  }
  misses.add();
  if (settings_.dump_graphs) {
    std::cerr << "graph of " << graph.nodes.size() << " nodes\n";
    for (const Node& node : graph.nodes) std::cerr << "  " << describe(graph, node) << '\n';
  }
  return graphs_.insert(graph.structure,
                        {next_graph_id_++, std::vector<uint8_t>(graph.buffers.size())});
}

std::shared_ptr<const Kernel> PlanCache::find_kernel(const KernelSpec& spec) {
  static Counter& compiles = counter("KernelCompile");
  write_key(spec, kernel_key_);
  if (const auto* kernel = kernels_.find(kernel_key_)) return *kernel;
  if (settings_.dump_kernels) std::cerr << describe(spec);
  const Stopwatch stopwatch(compile_time());
  compiles.add();
  return kernels_.insert(kernel_key_, target_.compile(spec));
}

void PlanCache::clear() {
  graphs_.clear();
  plans_.clear();
  kernels_.clear();
}

}  // namespace kiln
