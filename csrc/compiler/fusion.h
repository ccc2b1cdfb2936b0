// Orders a graph's work into steps, fusing each lowered piece with those that it depends on.
//
// A group stays open until something that cannot join it depends on it. Open groups are independent
// of each other, so no merge can make a cycle. A group runs where its last piece was recorded:
// fusion only moves an operator later, and across at most two matmuls or ATen calls.
#pragma once

#include <optional>
#include <vector>

#include "compiler/merge.h"

namespace kiln {

// A fused group, or a node that ATen runs.
struct Work {
  std::optional<Group> group;
  int32_t call = -1;
  Refusal refusal = Refusal::None;
};

class Fuser {
 public:
  Fuser(const Graph& graph, Merger& merger);

  void add_piece(Group piece);
  void add_call(int32_t node, Refusal refusal);
  std::vector<Work> finish();

 private:
  using Positions = c10::SmallVector<int32_t, 4>;

  struct Entry {
    Work work;
    bool is_open = false;
    int32_t merged_into = -1;
    int32_t calls_before = 0;
  };

  // The last group that wrote a buffer, and the groups that have read it since.
  struct Users {
    int32_t writer = -1;
    Positions readers;
  };

  void add_if_open(int32_t position, Positions& found);
  void use(int32_t buffer, bool writes, Positions& dependencies);
  void close_fallible();
  void add_closed(Work work, const Positions& dependencies);
  bool is_near(const Entry& entry) const;

  const Graph& graph_;
  Merger& merger_;
  std::vector<Entry> entries_;
  std::vector<Users> users_;
  Positions fallible_;
  int32_t calls_ = 0;
};

}  // namespace kiln
