// The order in which rows are evicted.
//
// A use of a row adds an entry at the end of its rank's queue, and leaves the older entry behind to
// be skipped. Unlike a linked list, that lets threads record their tables' uses in parallel.
#pragma once

#include <c10/util/FunctionRef.h>

#include <deque>
#include <map>
#include <span>

#include "embedding/storage/row_pool.h"

namespace kiln::embedding {

// What one call does with one table's rows.
class alignas(64) Uses {
 public:
  // The most rows that the call will add.
  void expect(int64_t count) { expected_ = count; }

  void add(CachedRow* row) {
    if (last_ == nullptr || row->rank != last_rank_) turn_to(row->rank);
    last_->push_back(row);
  }

 private:
  friend class EvictionOrder;

  void turn_to(int64_t rank);

  int64_t expected_ = 0;
  std::map<int64_t, std::vector<CachedRow*>> by_rank_;
  std::vector<CachedRow*>* last_ = nullptr;
  int64_t last_rank_ = 0;
};

class EvictionOrder {
 public:
  // Takes the tables' uses, whose rows all have that `used_at`. `cached` rows are in the cache.
  void append(std::span<Uses> tables, int64_t used_at, int64_t cached);

  // Says that all the rows of that call have been used again.
  void forget(int64_t used_at);

  // Gives up to `count` rows to `evict`, sparing those that `lookup` or a later one needs. Returns
  // how many.
  int64_t evict(int64_t count, int64_t lookup, c10::function_ref<void(CachedRow*)> evict);

 private:
  struct Run {
    int64_t used_at;
    std::vector<CachedRow*> rows;
    // Those before it are gone.
    int64_t first = 0;
  };

  int64_t evict_from(Run& run, int64_t count, int64_t lookup,
                     c10::function_ref<void(CachedRow*)> evict);
  void drop_old_entries();

  std::map<int64_t, std::deque<Run>> ranks_;
  int64_t entries_ = 0;
};

}  // namespace kiln::embedding
