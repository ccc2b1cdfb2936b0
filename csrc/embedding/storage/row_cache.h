// Which rows are in RAM, and in what order they leave.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <list>
#include <map>

#include "embedding/storage/row_file.h"

namespace kiln::embedding {

struct CachedRow {
  Key key;
  std::vector<std::byte> record;
  // Rows leave by rising rank, and within a rank the least recent goes first.
  int64_t rank = 0;
  // The last lookup that is known to need the row.
  int64_t needed_by = 0;
  // The background job that fills the record.
  int64_t job = 0;
  bool is_dirty = false;
};

// A row keeps its address when it moves from one list to another.
using RowList = std::list<CachedRow>;

class RowCache {
 public:
  using Handle = RowList::iterator;

  int64_t size() const { return static_cast<int64_t>(index_.size()); }

  const Handle* find(Key key) const {
    const auto found = index_.find(key);
    return found == index_.end() ? nullptr : &found->second;
  }

  // Takes over a row of `from`, as the most recent of its rank.
  void insert(RowList& from, Handle row);

  // Makes the row the most recent of that rank.
  void touch(Handle row, int64_t rank);

  // Moves up to `count` rows to `victims`, sparing those that `lookup` or a later one needs.
  void evict(int64_t count, int64_t lookup, RowList& victims);

  std::vector<CachedRow*> dirty_rows();

 private:
  std::map<int64_t, RowList> ranks_;
  ska::flat_hash_map<Key, Handle> index_;
};

}  // namespace kiln::embedding
