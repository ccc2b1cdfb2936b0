// The memory caches of graphs and of their plans.
#pragma once

#include <mutex>

#include "compiler/plan_family.h"
#include "runtime/explain/outline.h"
#include "runtime/kernel_cache.h"

namespace kiln {

struct NewKernel {
  c10::SmallVector<int32_t, 4> nodes;
  bool is_from_disk = false;
  int64_t duration_ns = 0;
};

// A plan, and what it took to get it.
struct PlanChoice {
  std::shared_ptr<const Plan> plan;
  std::shared_ptr<const Outline> graph;
  std::shared_ptr<const Outline> nearest;  // to a new graph, if it was asked for
  bool is_new_graph = false;
  bool is_new_plan = false;
  bool keeps_other_results = false;  // than in the graph's last run
  std::vector<NewKernel> new_kernels;
};

class PlanCache {
 public:
  PlanCache(KernelCache& kernels, const Settings& settings);

  // The plan keeps the buffers that are `wanted`. If that only says which ones the program can
  // reach, it may keep more. Any thread may call this.
  enum class Wish : uint8_t { Reachable, Exact };
  PlanChoice plan_for(const Trace& trace, std::vector<bool> wanted, Wish wish, bool finds_nearest);

  // These need the context's quiet lock.
  size_t graph_count() const { return graphs_.size(); }
  void clear();

 private:
  // Garbage that Python has not collected yet looks reachable. A result that was wanted is kept for
  // many runs more, and for longer each time that it comes back, so the collector's timing cannot
  // keep changing the plan.
  struct Demand {
    uint32_t runs_left = 0;
    uint32_t runs_granted = 0;
  };

  struct KnownGraph {
    std::shared_ptr<const Outline> outline;
    std::vector<Demand> demands;  // for each buffer
  };

  KnownGraph& find_graph(const Trace& trace, bool finds_nearest, PlanChoice& choice);
  static void keep_demanded(const Graph& graph, KnownGraph& known, std::vector<bool>& kept,
                            PlanChoice& choice);
  std::shared_ptr<const Plan> find_plan(const HashedKey& key, const Trace& trace);
  PlanFamily& find_family(const Outline& graph, const std::vector<bool>& kept);
  Plan build(const Trace& trace, const std::vector<bool>& kept, PlanChoice& choice);

  // One plan is built at a time, which also protects the kernels and the families. Look-ups do not
  // wait for it.
  std::mutex build_mutex_;
  KernelCache& kernels_;
  LruCache<PlanFamily> families_;
  const Settings& settings_;
  std::mutex mutex_;  // protects the rest
  LruCache<KnownGraph> graphs_;
  // The plans of one key differ in their offset checks.
  LruCache<std::vector<std::shared_ptr<const Plan>>> plans_;
};

}  // namespace kiln
