// Fuses two groups into one loop nest, if that changes no result.
#pragma once

#include <vector>

#include "compiler/blanks.h"
#include "compiler/group.h"
#include "compiler/measures.h"
#include "compiler/refusal.h"
#include "compiler/traits.h"

namespace kiln {

class Merger {
 public:
  Merger(const Graph& graph, Measures& measures, const Traits& traits)
      : graph_(graph), measures_(measures), traits_(traits) {}

  // On success `early` does the work of both. On a refusal neither changes.
  Refusal merge(Group& early, Group& late);
  // Records that the plan depends on the offset of a view through which an inlined node is read.
  void rely_on_offset(int32_t operand, int32_t whole_operand);
  // The relations between offsets that the merges so far rely on.
  std::vector<OffsetCheck> offset_checks(Blanks& blanks) const;

 private:
  struct Reliance {
    int32_t left;  // operands
    int32_t right;
    Quantity difference;
  };

  bool start_together(const Access& left, const Access& right) const;
  void rely_on(const Access& left, const Access& right);
  Refusal merge_through(Group& early, Group& late, const Access& early_link,
                        const Access& late_link);
  const Access* source_of(const Group& early, size_t access_count, const Access& load) const;
  void append(Group& early, Group& late);

  const Graph& graph_;
  Measures& measures_;
  const Traits& traits_;
  std::vector<Reliance> reliances_;
};

}  // namespace kiln
