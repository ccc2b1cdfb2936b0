#include "embedding/storage/row_cache.h"

namespace kiln::embedding {

void RowCache::insert(RowList& from, Handle row) {
  RowList& to = ranks_[row->rank];
  index_.emplace(row->key, row);
  to.splice(to.end(), from, row);
}

void RowCache::touch(Handle row, int64_t rank) {
  const auto from = ranks_.find(row->rank);
  RowList& to = ranks_[rank];
  to.splice(to.end(), from->second, row);
  row->rank = rank;
  if (from->second.empty()) ranks_.erase(from);
}

void RowCache::evict(int64_t count, int64_t lookup, RowList& victims) {
  for (auto rank = ranks_.begin(); count > 0 && rank != ranks_.end();) {
    RowList& rows = rank->second;
    for (auto next = rows.begin(); count > 0 && next != rows.end();) {
      const auto row = next++;
      if (row->needed_by >= lookup) continue;
      index_.erase(row->key);
      victims.splice(victims.end(), rows, row);
      --count;
    }
    rank = rows.empty() ? ranks_.erase(rank) : std::next(rank);
  }
}

std::vector<CachedRow*> RowCache::dirty_rows() {
  std::vector<CachedRow*> dirty;
  for (const auto& [key, row] : index_) {
    if (row->is_dirty) dirty.push_back(&*row);
  }
  return dirty;
}

}  // namespace kiln::embedding
