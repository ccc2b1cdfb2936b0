#include "compiler/liveness.h"

#include <algorithm>
#include <ranges>
#include <span>

namespace kiln {
namespace {

// Whether each buffer's contents matter at the point that the backward walk has reached.
class Needs {
 public:
  Needs(const Graph& graph, const std::vector<bool>& kept)
      : graph_(graph), kept_(kept), needed_(kept) {}

  bool operator[](int32_t buffer) const { return needed_[buffer]; }
  void read(int32_t buffer) { needed_[buffer] = true; }

  void overwrite(int32_t buffer) {
    // A failure can cancel this write, and the user then sees the one before it.
    if (!(kept_[buffer] && graph_.buffers[buffer].is_input)) needed_[buffer] = false;
  }

  void pass(std::span<const Operand> operands) {
    for (const Operand& operand : operands) {
      if (operand.use == Use::Write && operand.is_whole) overwrite(operand.buffer);
    }
    for (const Operand& operand : operands) {
      if (operand.reads()) read(operand.buffer);
    }
  }

 private:
  const Graph& graph_;
  const std::vector<bool>& kept_;
  std::vector<bool> needed_;
};

bool covers_buffer(const Measures& measures, const Group& group, const Access& store) {
  Quantity bytes = item_bytes(store.dtype);
  for (size_t dim = 0; dim < group.sizes.size(); ++dim) {
    if (store.strides[dim] != 0) bytes *= group.sizes[dim];
  }
  return bytes == measures.bytes(store.buffer);
}

void pass_group(const Measures& measures, const Group& group, Needs& needs) {
  for (const Access& access : group.accesses) {
    if (access.prim == Prim::Store && covers_buffer(measures, group, access)) {
      needs.overwrite(access.buffer);
    }
  }
  for (const Access& access : group.accesses) {
    if (access.prim == Prim::Load || access.prim == Prim::Gather || is_scatter(access.prim))
      needs.read(access.buffer);
  }
  for (const ArrayDraft& array : group.arrays()) {
    if (array && !array.is_written) needs.read(array.buffer);
  }
}

}  // namespace

std::vector<bool> live_nodes(const Graph& graph, const Measures& measures,
                             const std::vector<bool>& kept) {
  Needs needs(graph, kept);
  std::vector<bool> live(graph.nodes.size());
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    const Node& node = graph.nodes[index];
    const std::span<const Operand> operands = graph.operands_of(node);
    live[index] =
        node.can_fail || std::ranges::any_of(operands, [&](const Operand& operand) {
          return operand.writes() && needs[operand.buffer] && measures.has_elements(operand);
        });
    if (live[index]) needs.pass(operands);
  }
  return live;
}

void remove_dead_stores(const Graph& graph, const Measures& measures, const std::vector<bool>& kept,
                        std::vector<Work>& work) {
  Needs needs(graph, kept);
  for (Work& item : std::views::reverse(work)) {
    if (!item.group) {
      needs.pass(graph.operands_of(graph.nodes[item.call]));
      continue;
    }
    Group& group = *item.group;
    for (Access& access : group.accesses) {
      if (writes(access.prim) && !needs[access.buffer]) access.buffer = -1;
    }
    remove_dead_code(group);
    simplify_loops(group);
    pass_group(measures, group, needs);
  }
  std::erase_if(work, [](const Work& item) {
    return item.group && item.group->body.empty() && !item.group->handwritten;
  });
}

}  // namespace kiln
