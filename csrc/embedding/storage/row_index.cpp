#include "embedding/storage/row_index.h"

#include <bit>
#include <utility>

namespace kiln::embedding {

void RowIndex::reserve(int64_t count) {
  const size_t wanted = std::bit_ceil(static_cast<size_t>(2 * (size_ + count)));
  if (wanted <= entries_.size()) return;
  const std::vector<Entry> old = std::exchange(entries_, std::vector<Entry>(wanted));
  shift_ = 64 - std::countr_zero(wanted);
  for (const Entry& entry : old) {
    if (entry.row != nullptr) entries_[place_of(entry.id)] = entry;
  }
}

// Entries that had probed past the hole move back into it.
void RowIndex::erase(int64_t id) {
  const size_t mask = entries_.size() - 1;
  size_t hole = place_of(id);
  for (size_t place = after(hole); entries_[place].row != nullptr; place = after(place)) {
    if (((place - home_of(entries_[place].id)) & mask) < ((place - hole) & mask)) continue;
    entries_[hole] = entries_[place];
    hole = place;
  }
  entries_[hole] = {};
  --size_;
}

}  // namespace kiln::embedding
