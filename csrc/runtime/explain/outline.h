// What is remembered of a graph, so that its difference from a later one can be described.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "graph/trace.h"

namespace kiln {

struct Outline {
  int64_t id = 0;
  Graph graph;
  std::vector<c10::IValue> values;
  std::vector<SourceLine> lines;
};

struct Difference {
  std::string text;
  std::string_view advice;
  SourceLine line;
};

// Empty for a node that was recorded while source lines were not collected.
SourceLine line_of(std::span<const SourceLine> lines, size_t node);

// The share of the two graphs' operators that they have in common, from 0 to 1.
double likeness(const Outline& left, const Outline& right);
// The most similar graph, with ties going to the longest common prefix. Null if `known` is empty.
std::shared_ptr<const Outline> nearest(const Outline& graph,
                                       std::span<const std::shared_ptr<const Outline>> known);
Difference first_difference(const Outline& fresh, const Outline& old);

}  // namespace kiln
