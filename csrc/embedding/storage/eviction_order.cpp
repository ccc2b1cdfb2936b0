#include "embedding/storage/eviction_order.h"

#include <algorithm>
#include <utility>

#include "embedding/storage/lines.h"

namespace kiln::embedding {
namespace {

constexpr int64_t kEntriesPerRow = 4;
constexpr int64_t kEntriesAhead = 48;

}  // namespace

void Uses::turn_to(int64_t rank) {
  last_ = &by_rank_[rank];
  last_rank_ = rank;
  // Under LRU, every row has this rank.
  if (rank == 0) last_->reserve(expected_);
}

void EvictionOrder::append(std::span<Uses> tables, int64_t used_at, int64_t cached) {
  for (Uses& uses : tables) {
    for (auto& [rank, rows] : uses.by_rank_) {
      entries_ += std::ssize(rows);
      ranks_[rank].push_back({used_at, std::move(rows)});
    }
    uses = {};
  }
  if (entries_ > kEntriesPerRow * cached) drop_old_entries();
}

void EvictionOrder::forget(int64_t used_at) {
  for (auto rank = ranks_.begin(); rank != ranks_.end();) {
    std::deque<Run>& runs = rank->second;
    const auto old = std::ranges::equal_range(runs, used_at, {}, &Run::used_at);
    for (const Run& run : old) entries_ -= std::ssize(run.rows) - run.first;
    if (!old.empty()) runs.erase(old.begin(), old.end());
    rank = runs.empty() ? ranks_.erase(rank) : std::next(rank);
  }
}

void EvictionOrder::drop_old_entries() {
  entries_ = 0;
  for (auto& [rank, runs] : ranks_) {
    for (Run& run : runs) {
      run.rows.erase(run.rows.begin(), run.rows.begin() + std::exchange(run.first, 0));
      std::erase_if(run.rows, [&](const CachedRow* row) { return row->used_at != run.used_at; });
      run.rows.shrink_to_fit();
      entries_ += std::ssize(run.rows);
    }
    std::erase_if(runs, [](const Run& run) { return run.rows.empty(); });
  }
  std::erase_if(ranks_, [](const auto& rank) { return rank.second.empty(); });
}

int64_t EvictionOrder::evict_from(Run& run, int64_t count, int64_t lookup,
                                  c10::function_ref<void(CachedRow*)> evict) {
  const auto begin = run.rows.begin() + run.first;
  const auto end = run.rows.end();
  auto next = begin;
  auto spared = begin;
  int64_t evicted = 0;
  for (; next != end && evicted < count; ++next) {
    if (end - next > kEntriesAhead) request_line(next[kEntriesAhead]);
    CachedRow* row = *next;
    if (row->used_at != run.used_at) continue;
    if (row->needed_by >= lookup) {
      *spared++ = row;
    } else {
      evict(row);
      ++evicted;
    }
  }
  if (spared != next) std::move_backward(begin, spared, next);
  run.first += next - spared;
  entries_ -= next - spared;
  return evicted;
}

int64_t EvictionOrder::evict(int64_t count, int64_t lookup,
                             c10::function_ref<void(CachedRow*)> evict) {
  int64_t evicted = 0;
  for (auto rank = ranks_.begin(); evicted < count && rank != ranks_.end();) {
    std::deque<Run>& runs = rank->second;
    auto run = runs.begin();
    for (; evicted < count && run != runs.end(); ++run)
      evicted += evict_from(*run, count - evicted, lookup, evict);
    const auto is_spent = [](const Run& each) { return each.first == std::ssize(each.rows); };
    runs.erase(std::remove_if(runs.begin(), run, is_spent), run);
    rank = runs.empty() ? ranks_.erase(rank) : std::next(rank);
  }
  return evicted;
}

}  // namespace kiln::embedding
