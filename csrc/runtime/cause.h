// Why a trace is cut.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kiln {

class Counter;

// What happened, and what the user can do about it.
struct Wording {
  std::string_view text;
  std::string_view advice;
};

struct Cause {
  enum class Kind : uint8_t {
    // Those that end a step of the user's loop come first.
    Sync,
    OptimizerStep,
    Region,
    Timer,
    ReplayedCall,
    Wait,
    Read,
    Operator,
    SharedMemory,
    Collective,
    Size,
    OtherThread,
    BeforeReplay,
    Replay,
    NewWeights,
  };

  Kind kind = Kind::Sync;
  // For a read, an operator or a collective: its name, and the counter of the cuts that it forces.
  std::string_view name;
  Counter* count = nullptr;

  bool ends_step() const { return kind <= Kind::ReplayedCall; }
  std::string text() const;
  // Empty if the cut is nothing to avoid.
  std::string_view advice() const;
};

}  // namespace kiln
