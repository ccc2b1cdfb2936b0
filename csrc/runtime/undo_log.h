// Copies of what one thread's runs overwrite, so that running out of memory changes no tensor.
//
// A run reserves its results and temporaries before it writes, but ATen and some routines allocate
// as they go, and an optimizer that reads values on the host takes several runs for one update.
#pragma once

#include <exception>
#include <optional>
#include <vector>

#include "compiler/plan.h"
#include "graph/trace.h"

namespace kiln {

bool is_out_of_memory(const std::exception_ptr& error);

class UndoLog {
 public:
  // An optimizer's update is all that is recorded between these two. Its copies are kept until the
  // last of it has run.
  void begin_update(const Trace& trace);
  void end_update(const Trace& trace);

  // Before a run's first step.
  void save(const Plan& plan, const Trace& trace, Target& target);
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
    BufferRef buffer;
    Bytes bytes;
    std::byte* saved;

    std::byte* original() const {
      return static_cast<std::byte*>(buffer->memory.get()) + bytes.first;
    }
  };

  static int64_t total_of(const std::vector<Bytes>& spans);
  std::vector<Bytes> choose(const Plan& plan, const Trace& trace) const;

  std::vector<Copy> copies_;  // oldest first
  std::vector<c10::DataPtr> memory_;
  std::optional<size_t> update_start_;  // the first pending node that belongs to an update
  bool is_updating_ = false;            // more of it may be recorded
};

}  // namespace kiln
