// The three memory caches: graphs, their plans, and the kernels that plans share.
#pragma once

#include <memory>
#include <vector>

#include "compiler/plan.h"
#include "runtime/lru_cache.h"
#include "runtime/settings.h"

namespace kiln {

class Trace;

class PlanCache {
 public:
  PlanCache(Target& target, const Settings& settings);

  // Valid until the next call. Extends the trace's `shapes` to the plan's whole key.
  const Plan& plan_for(Trace& trace);

  size_t graph_count() const { return graphs_.size(); }
  void clear();

 private:
  struct KnownGraph {
    int64_t id = 0;
    // For each buffer, the number of runs for which it will still be kept.
    std::vector<uint8_t> wanted;
  };

  KnownGraph& find_graph(const Graph& graph);
  std::shared_ptr<const Kernel> find_kernel(const KernelSpec& spec);

  Target& target_;
  const Settings& settings_;
  LruCache<KnownGraph> graphs_;
  LruCache<std::vector<Plan>> plans_;  // those of one key differ in their guards
  LruCache<std::shared_ptr<const Kernel>> kernels_;
  int64_t next_graph_id_ = 0;
  Key kernel_key_;
};

}  // namespace kiln
