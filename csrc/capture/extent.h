// A recording for separate tensors is valid only while no written tensor overlaps another.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

namespace kiln {

// A tensor's range of addresses.
struct Extent {
  const void* space;
  intptr_t begin;
  intptr_t end;
  bool is_written;
};

// Sorts them.
inline bool are_writes_apart(std::span<Extent> extents) {
  std::ranges::sort(extents, {}, [](const Extent& it) { return std::pair(it.space, it.begin); });
  for (auto first = extents.begin(); first != extents.end(); ++first) {
    for (auto next = first + 1;
         next != extents.end() && next->space == first->space && next->begin < first->end; ++next) {
      if (first->is_written || next->is_written) return false;
    }
  }
  return true;
}

}  // namespace kiln
