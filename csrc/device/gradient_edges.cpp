#include "device/gradient_edges.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_map>
#include <unordered_set>

#include "record/tensor.h"

namespace kiln {

void redirect_gradients(std::span<const at::Tensor> outputs, std::span<const at::Tensor> outside,
                        std::span<const at::Tensor> leaves, uint64_t first_node) {
  namespace autograd = torch::autograd;
  std::unordered_map<autograd::Edge, autograd::Edge> redirections;
  for (size_t at = 0; at < outside.size(); ++at) {
    redirections.emplace(autograd::impl::gradient_edge(outside[at]),
                         autograd::impl::gradient_edge(leaves[at]));
  }

  // Change nothing until the whole history is known to be inside the traced function.
  std::vector<autograd::Edge*> crossings;
  std::unordered_set<autograd::Node*> seen{nullptr};
  std::vector<autograd::Node*> open;
  const auto visit = [&](autograd::Node* node) {
    if (seen.insert(node).second) open.push_back(node);
  };
  for (const at::Tensor& output : outputs) visit(output.grad_fn().get());
  while (!open.empty()) {
    autograd::Node* node = open.back();
    open.pop_back();
    const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(node);
    TORCH_CHECK(
        leaf == nullptr ? node->sequence_nr() >= first_node : is_placeholder(leaf->variable),
        "a gradient flows to a tensor that no operator read");
    for (autograd::Edge& edge : node->next_edges()) {
      if (redirections.contains(edge)) {
        crossings.push_back(&edge);
      } else {
        visit(edge.function.get());
      }
    }
  }
  for (autograd::Edge* edge : crossings) *edge = redirections.at(*edge);
}

}  // namespace kiln
