#pragma once

#include <c10/util/flat_hash_map.h>

#include "embedding/groups.h"

namespace kiln::embedding {

// The gradients that one table's rows have gathered since the last step, in deferred mode.
class GradientSums {
 public:
  // Points the groups' rows at their sums, which start at zero.
  void locate(Groups& groups, int64_t dim);

  // Makes a group of each row, whose one use has that row's sum as its gradient.
  void as_groups(Groups& groups) const;

  const float* data() const { return sums_.data(); }

 private:
  ska::flat_hash_map<int64_t, uint32_t> places_;
  std::vector<float> sums_;
};

}  // namespace kiln::embedding
