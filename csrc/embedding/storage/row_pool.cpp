#include "embedding/storage/row_pool.h"

#include <algorithm>

#include "embedding/storage/row_file.h"

namespace kiln::embedding {
namespace {

int64_t next_multiple(int64_t value, int64_t of) { return (value + of - 1) / of * of; }

}  // namespace

RowPool::RowPool(int64_t record_bytes)
    : record_room_(next_multiple(record_bytes + kChecksumBytes, alignof(CachedRow))),
      stride_(next_multiple(record_room_ + int64_t{sizeof(CachedRow)}, 64)) {}

void RowPool::reserve(int64_t count) {
  if (count <= std::ssize(free_)) return;
  // Pages cost nothing until they are touched.
  const int64_t added = std::max(count - std::ssize(free_), size_ / 4);
  free_.reserve(size_ + added);
  std::byte* start = blocks_.emplace_back(added * stride_, "the cache. Lower cache_rows").start();
  size_ += added;
  // The rows that have been used before stay the first to be taken.
  free_.insert(free_.begin(), added, nullptr);
  for (int64_t at = 0; at < added; ++at)
    free_[added - 1 - at] = reinterpret_cast<CachedRow*>(start + at * stride_ + record_room_);
}

}  // namespace kiln::embedding
