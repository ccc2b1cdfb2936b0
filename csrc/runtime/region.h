// A block of a program inside step() or compile(), and the promises made for it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/cause.h"
#include "runtime/explain/outline.h"

namespace kiln {

// The context's lock protects it.
class StepRegion {
 public:
  StepRegion(std::string name, bool is_full_graph, std::optional<size_t> max_graphs)
      : name_(std::move(name)), is_full_graph_(is_full_graph), max_graphs_(max_graphs) {}

  bool is_full_graph() const { return is_full_graph_; }
  [[noreturn]] void refuse(const Cause& cause) const;

  void note(const std::shared_ptr<const Outline>& graph);
  // Raises once for each time that the region went past its limit.
  void raise_if_too_many();

 private:
  std::string name_;
  bool is_full_graph_;
  std::optional<size_t> max_graphs_;
  std::vector<std::shared_ptr<const Outline>> graphs_;
  std::optional<Difference> excess_;
};

}  // namespace kiln
