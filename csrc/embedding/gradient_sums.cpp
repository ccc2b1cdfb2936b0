#include "embedding/gradient_sums.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <numeric>

namespace kiln::embedding {

void GradientSums::locate(Groups& groups, int64_t dim) {
  const size_t most = places_.size() + groups.ids.size();
  TORCH_CHECK(most <= kMaxBatchSize, "embeddings: at most ", kMaxBatchSize,
              " rows of a table can wait for step()");
  // No sum moves while the addresses are taken.
  if (sums_.size() < most * dim) sums_.resize(most * dim);
  groups.rows.clear();
  for (const int64_t id : groups.ids) {
    const uint32_t place = places_.emplace(id, places_.size()).first->second;
    groups.rows.push_back({reinterpret_cast<std::byte*>(&sums_[place * dim]), nullptr});
  }
}

void GradientSums::as_groups(Groups& groups) const {
  std::vector<std::pair<int64_t, uint32_t>> sorted(places_.begin(), places_.end());
  std::ranges::sort(sorted);
  groups.ids.clear();
  groups.uses.clear();
  for (const auto& [id, place] : sorted) {
    groups.ids.push_back(id);
    groups.uses.push_back({0, place});
  }
  groups.starts.resize(sorted.size() + 1);
  std::iota(groups.starts.begin(), groups.starts.end(), 0);
}

}  // namespace kiln::embedding
