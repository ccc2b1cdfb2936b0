// Which of a graph's numbers have varied between its runs, and which of those were always equal.
// Thousands of sizes and strides come down to a few variables. A wrong guess costs only one more
// run of the passes.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace kiln {

// The positions of a graph's numbers: its shapes, each buffer's bytes, and each operand's form.
inline size_t bytes_position(const Graph& graph, int32_t buffer) {
  return graph.shapes.size() + buffer;
}
inline size_t form_position(const Graph& graph, size_t operand) {
  return graph.shapes.size() + graph.buffers.size() + operand;
}
int64_t number_at(const Graph& graph, size_t position);

class SizePattern {
 public:
  explicit SizePattern(const Graph& graph);

  // The graph must have the structure of the first.
  bool matches(const Graph& graph) const;
  // Generalizes the pattern to match this graph too. It starts over if the count of numbers
  // differs.
  void widen(const Graph& graph);

  // Negative for a number that has never varied.
  int32_t variable_at(size_t position) const { return ~codes_[position]; }
  // The first position of each.
  const std::vector<uint32_t>& variables() const { return variables_; }
  size_t size() const { return codes_.size(); }

 private:
  // Each is a constant, or the complement of a variable. A number that does not fit is a variable.
  std::vector<int32_t> codes_;
  std::vector<uint32_t> variables_;
};

}  // namespace kiln
