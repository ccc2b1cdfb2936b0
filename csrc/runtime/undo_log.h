// Copies of what one thread's runs overwrite, so that running out of memory changes no tensor.
//
// A run reserves its results and temporaries before it writes, but ATen and some hand-written
// kernels allocate as they go, and an optimizer that reads values on the host takes several runs
// for one update.
#pragma once

#include <exception>
#include <optional>
#include <unordered_map>
#include <vector>

#include "runtime/job.h"

namespace kiln {

bool is_out_of_memory(const std::exception_ptr& error);

class UndoLog {
 public:
  // An optimizer's update is all that is recorded between these two. Its copies are kept until the
  // last of it has run.
  void begin_update(size_t first_node);
  void end_update(bool is_pending);

  // Before a run's first step.
  void save(const Frame& frame);
  // After a run that succeeded.
  void advance();
  void undo(Target& target);
  void clear();

 private:
  struct Bytes {
    int64_t first = INT64_MAX;
    int64_t end = 0;

    int64_t count() const { return end > first ? end - first : 0; }
    bool covers(const Bytes& other) const { return first <= other.first && other.end <= end; }
  };

  struct Copy {
    BufferRef buffer;  // null in a replay, whose caller keeps the memory alive
    std::byte* original;
    std::byte* saved;
    int64_t bytes;
  };

  static int64_t total_of(const std::vector<Bytes>& spans);
  std::vector<Bytes> choose(const Frame& frame) const;

  std::vector<Copy> copies_;                        // oldest first
  std::unordered_map<const Buffer*, Bytes> saved_;  // by an earlier run of this update
  std::vector<c10::DataPtr> memory_;
  std::optional<size_t> update_start_;  // the first pending node that belongs to an update
  bool is_updating_ = false;            // more of it may be recorded
};

}  // namespace kiln
