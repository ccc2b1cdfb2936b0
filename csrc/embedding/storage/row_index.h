#pragma once

#include <vector>

#include "embedding/storage/lines.h"
#include "embedding/storage/row_pool.h"

namespace kiln::embedding {

// Finds one table's cached rows by their ids. It is a hash table with linear probing, whose entries
// can be prefetched: a step probes it far too often to wait for memory each time.
class RowIndex {
 public:
  void prefetch(int64_t id) const { request_line(&entries_[home_of(id)]); }

  // Null if the row is not cached.
  CachedRow* find(int64_t id) const { return entries_[place_of(id)].row; }

  // Afterwards, that many insert()s cannot fail.
  void reserve(int64_t count);

  void insert(int64_t id, CachedRow* row) {
    entries_[place_of(id)] = {id, row};
    ++size_;
  }

  void erase(int64_t id);

  template <typename Action>
  void for_each(const Action& action) const {
    for (const Entry& entry : entries_) {
      if (entry.row != nullptr) action(entry.row);
    }
  }

 private:
  struct Entry {
    int64_t id = -1;
    CachedRow* row = nullptr;
  };

  size_t home_of(int64_t id) const {
    return static_cast<uint64_t>(id) * 0x9e3779b97f4a7c15 >> shift_;
  }

  size_t after(size_t place) const { return (place + 1) & (entries_.size() - 1); }

  // Where the id is, or would go.
  size_t place_of(int64_t id) const {
    size_t place = home_of(id);
    while (entries_[place].id != id && entries_[place].row != nullptr) place = after(place);
    return place;
  }

  std::vector<Entry> entries_{2};
  int shift_ = 63;
  int64_t size_ = 0;
};

}  // namespace kiln::embedding
