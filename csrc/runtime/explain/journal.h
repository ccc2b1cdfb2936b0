// The record behind explain() and KILN_DEBUG: what each cut did and why, in words.
#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "runtime/cause.h"
#include "runtime/plan_cache.h"

namespace kiln {

// One cut, while its trace still exists.
struct Run {
  const Trace& trace;
  const Cause& cause;
  SourceLine line;
  bool is_watched = false;
  bool is_timed = false;
  int64_t start_ns = 0;
  PlanChoice choice;
  std::vector<int64_t> step_ns;
};

// Such as "kiln::add_tanh", or ATen's name for a node that it runs.
std::string step_name(const Graph& graph, std::span<const int32_t> nodes, bool is_kernel);

// To standard error: new graphs and compiles, and with `with_cut` the cut too.
void print_run(const Run& run, bool with_cut);

// The context's lock protects it. The fields are those of the classes in torch_kiln/_explain.
class Journal {
 public:
  struct Cut {
    std::string cause;
    std::string_view advice;
    SourceLine line;
    int64_t graph;
    int64_t operators;
    bool is_new_plan;
    bool ends_step;
    int64_t start_ns;
    int64_t duration_ns;
  };

  struct NewGraph {
    int64_t id;
    int64_t cut;
    Difference difference;
  };

  struct NewKernel {
    std::string name;
    std::string cause;
    SourceLine line;
    int64_t cut;
    bool is_from_disk;
    int64_t duration_ns;
  };

  // A step of a plan.
  struct Box {
    std::string name;
    bool is_kernel;
    std::vector<std::string_view> operators;
    std::string_view cause;  // why it is unfused, or separate from the previous kernel
    std::string_view advice;
    SourceLine line;
    std::vector<int32_t> inputs;  // the steps whose results it reads
  };

  // All runs of the steps that share a name, a line and a cause.
  struct Cost {
    Box box;
    int64_t runs = 0;
    int64_t duration_ns = 0;
  };

  void add(const Run& run);

  std::vector<Cut> cuts;
  std::vector<NewGraph> graphs;
  std::vector<NewKernel> kernels;
  std::map<int64_t, std::vector<Box>> drawings;  // each graph's first plan
  std::map<std::tuple<std::string, SourceLine, std::string_view>, Cost> costs;
};

}  // namespace kiln
