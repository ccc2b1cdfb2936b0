// Memory for cached rows.
#pragma once

#include <deque>
#include <vector>

#include "embedding/storage/key.h"
#include "embedding/storage/pages.h"

namespace kiln::embedding {

// A row's metadata. It follows the record, mostly in the rest of the record's last cache line.
struct CachedRow {
  Key key;
  // Rows are evicted by ascending rank, and within a rank the least recently used goes first.
  int64_t rank;
  // Counts the lookups and prefetches up to the last that used the row.
  int64_t used_at;
  // The last lookup that is known to need the row.
  int64_t needed_by;
  // The background job that fills the record.
  int64_t job;
  bool is_dirty;
};

// For records of one size. Its memory is kept until it is destroyed, and no row ever moves.
class RowPool {
 public:
  explicit RowPool(int64_t record_bytes);

  std::byte* record_of(CachedRow* row) const {
    return reinterpret_cast<std::byte*>(row) - record_room_;
  }

  // Afterwards, that many take()s cannot fail. A give_back() never does.
  void reserve(int64_t count);

  CachedRow* take() {
    CachedRow* row = free_.back();
    free_.pop_back();
    return row;
  }

  void give_back(CachedRow* row) { free_.push_back(row); }

 private:
  int64_t record_room_;
  int64_t stride_;
  int64_t size_ = 0;
  std::deque<Pages> blocks_;
  std::vector<CachedRow*> free_;
};

}  // namespace kiln::embedding
