#include "runtime/plan_cache.h"

#include <algorithm>
#include <atomic>
#include <iostream>
#include <optional>

#include "compiler/passes.h"
#include "compiler/verify.h"
#include "runtime/guards.h"
#include "support/metrics.h"

namespace kiln {
namespace {

constexpr size_t kMaxEntries = 4096;
constexpr size_t kMaxKeyWords = size_t{2} << 20;
constexpr size_t kMaxPlansOfOneKey = 4;
constexpr size_t kBitsPerWord = 63;
constexpr uint32_t kFirstGrant = 64;
constexpr uint32_t kLongestGrant = 1U << 28U;

// Reports name graphs by these, whichever target ran them.
std::atomic<int64_t> next_graph_id{1};

// All that a plan is keyed on but the sizes.
void append_family(Key& key, const Outline& graph, const std::vector<bool>& kept, bool fuses) {
  for (size_t at = 0; at < kept.size(); ++at) {
    if (at % kBitsPerWord == 0) key.push_back(0);
    key.back() = key.back() * 2 + int{kept[at]};
  }
  key.push_back(graph.id * 2 + int{fuses});
}

}  // namespace

PlanCache::PlanCache(KernelCache& kernels, const Settings& settings)
    : kernels_(kernels),
      families_(kMaxEntries / PlanFamily::kMaxPlanTemplates,
                kMaxKeyWords / PlanFamily::kMaxPlanTemplates),
      settings_(settings),
      graphs_(kMaxEntries, kMaxKeyWords),
      plans_(kMaxEntries, kMaxKeyWords) {}

std::shared_ptr<const Plan> PlanCache::find_plan(const HashedKey& key, const Trace& trace) {
  const std::scoped_lock lock(mutex_);
  const auto* plans = plans_.find(key);
  if (plans == nullptr) return nullptr;
  const auto found = std::ranges::find_if(
      *plans, [&](const auto& plan) { return plan->accepts(trace.bindings.byte_offsets); });
  return found == plans->end() ? nullptr : *found;
}

PlanChoice PlanCache::plan_for(const Trace& trace, std::vector<bool> wanted, Wish wish,
                               bool finds_nearest) {
  PlanChoice choice;
  std::vector<bool> kept = std::move(wanted);
  {
    const std::scoped_lock lock(mutex_);
    KnownGraph& known = find_graph(trace, finds_nearest, choice);
    choice.graph = known.outline;
    if (wish == Wish::Reachable) keep_demanded(trace.graph, known, kept, choice);
  }
  Key words;
  words.reserve(trace.graph.shapes.size() + kept.size() / kBitsPerWord + 2);
  words = trace.graph.shapes;
  append_family(words, *choice.graph, kept, settings_.fuse);
  const HashedKey key(words);

  choice.plan = find_plan(key, trace);
  if (!choice.plan) {
    const std::scoped_lock building(build_mutex_);
    // Another thread may have built it meanwhile.
    choice.plan = find_plan(key, trace);
    if (!choice.plan) {
      choice.plan = std::make_shared<const Plan>(build(trace, kept, choice));
      const std::scoped_lock lock(mutex_);
      auto* plans = plans_.find(key);
      if (plans == nullptr) plans = &plans_.insert(key, {});
      if (plans->size() == kMaxPlansOfOneKey) plans->erase(plans->begin());
      plans->push_back(choice.plan);
    }
  }
  // On a hit too, since the offsets are new.
  if (settings_.verifies) {
    static Counter& verified = counter("PlanVerify");
    verified.add();
    verify_plan(trace.graph, trace.bindings.byte_offsets, kept, *choice.plan);
  }
  return choice;
}

PlanCache::KnownGraph& PlanCache::find_graph(const Trace& trace, bool finds_nearest,
                                             PlanChoice& choice) {
  static Counter& hits = counter("CachedCompile");
  static Counter& misses = counter("UncachedCompile");
  const Graph& graph = trace.graph;
  if (KnownGraph* known = graphs_.find(graph.structure)) {
    hits.add();
    return *known;
  }
  misses.add();
  choice.is_new_graph = true;
  if (settings_.dump_graphs) {
    std::cerr << "graph of " << graph.nodes.size() << " nodes\n";
    for (const Node& node : graph.nodes) std::cerr << "  " << describe(graph, node) << '\n';
  }
  auto outline = std::make_shared<const Outline>(
      Outline{next_graph_id++, graph, trace.bindings.values, trace.lines});
  if (finds_nearest) {
    std::vector<std::shared_ptr<const Outline>> others;
    graphs_.for_each([&](const KnownGraph& other) { others.push_back(other.outline); });
    choice.nearest = nearest(*outline, others);
  }
  return graphs_.insert(graph.structure,
                        {std::move(outline), std::vector<Demand>(graph.buffers.size())});
}

void PlanCache::keep_demanded(const Graph& graph, KnownGraph& known, std::vector<bool>& kept,
                              PlanChoice& choice) {
  for (size_t slot = 0; slot < kept.size(); ++slot) {
    if (!graph.buffers[slot].awaits_run()) continue;
    Demand& demand = known.demands[slot];
    const bool was_kept = demand.runs_left > 0;
    if (kept[slot]) {
      if (!was_kept)
        demand.runs_granted = std::clamp(demand.runs_granted * 8, kFirstGrant, kLongestGrant);
      demand.runs_left = demand.runs_granted;
    } else if (was_kept) {
      --demand.runs_left;
    }
    kept[slot] = demand.runs_left > 0;
    choice.keeps_other_results |= kept[slot] != was_kept;
  }
}

PlanFamily& PlanCache::find_family(const Outline& graph, const std::vector<bool>& kept) {
  Key key;
  append_family(key, graph, kept, settings_.fuse);
  if (PlanFamily* family = families_.find(key)) return *family;
  return families_.insert(key, PlanFamily(graph.graph), graph.graph.shapes.size());
}

Plan PlanCache::build(const Trace& trace, const std::vector<bool>& kept, PlanChoice& choice) {
  static Counter& builds = counter("PlanBuild");
  static Counter& reuses = counter("PlanReuse");
  static Timing& plan_time = timing("PlanTime");
  builds.add();
  choice.is_new_plan = true;
  const auto find_kernel = [&](const KernelSpec& spec, const Step& step) {
    KernelCache::Found found = kernels_.find(spec);
    if (found.source != KernelCache::Source::Memory) {
      choice.new_kernels.push_back(
          {step.nodes, found.source == KernelCache::Source::Disk, found.duration_ns});
    }
    return std::move(found.kernel);
  };

  const int64_t start = now_ns();
  const PlanOptions options{kernels_.traits(), settings_.fuse, settings_.guards ? kGuardBytes : 0};
  // Most graphs never meet a second size, and need no family.
  PlanFamily* family = choice.is_new_graph ? nullptr : &find_family(*choice.graph, kept);
  std::optional<Plan> plan = family != nullptr ? family->reuse(trace, options) : std::nullopt;
  const bool is_reused = plan.has_value();
  if (!plan) {
    plan = family != nullptr ? family->make(trace, kept, options, find_kernel)
                             : make_plan(trace, kept, options, find_kernel);
  }
  int64_t duration = now_ns() - start;
  for (const NewKernel& kernel : choice.new_kernels) duration -= kernel.duration_ns;
  plan_time.add(duration);
  if (settings_.dump_plans) std::cerr << describe(trace.graph, *plan);
  if (is_reused) {
    reuses.add();
    if (settings_.verifies) family->verify_reuse(trace, kept, options, *plan);
  }
  return std::move(*plan);
}

void PlanCache::clear() {
  graphs_.clear();
  plans_.clear();
  families_.clear();
}

}  // namespace kiln
