// Joins two groups into one loop nest, where that leaves every result as it was.
#pragma once

#include <span>
#include <vector>

#include "compiler/group.h"
#include "compiler/plan.h"

namespace kiln {

class Merger {
 public:
  // Relations between offsets that a merge relies on are added to `guards`.
  Merger(const Graph& graph, std::span<const int64_t> byte_offsets,
         std::vector<OffsetGuard>& guards)
      : graph_(graph), byte_offsets_(byte_offsets), guards_(guards) {}

  // On success `early` does the work of both. On a refusal neither changes.
  Refusal merge(Group& early, Group& late);

 private:
  bool start_together(const Access& left, const Access& right) const;
  void rely_on(const Access& left, const Access& right);
  Refusal merge_through(Group& early, Group& late, const Access& early_link,
                        const Access& late_link);
  const Access* source_of(const Group& early, size_t access_count, const Access& load) const;
  void append(Group& early, Group& late);

  const Graph& graph_;
  std::span<const int64_t> byte_offsets_;
  std::vector<OffsetGuard>& guards_;
};

}  // namespace kiln
