// What an operator does beyond what its schema says.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace kiln {

struct Effects {
  enum Flag : uint8_t {
    // It can fail on its data, so it runs even if nothing uses its results. Operators that Kiln
    // has neither a shape rule nor a lowering for are taken to.
    CanFail = 1,
    // The sizes of its results depend on data, or its caller expects its error at once.
    RunsAtOnce = 2,
    // Its list of indices may be on the CPU. A mask among them makes it run at once.
    Indexes = 4,
    // Its `out` overload is as fast, and can write into the arena.
    PrefersOut = 8,
    // It has a kernel for every device, made of other operators, but is recorded whole.
    RecordWhole = 16,
    // It has a CPU kernel, but the one made of other operators fuses.
    Decompose = 32,
    // PyTorch leaves zero tensors to its kernel, which returns one if it is given one.
    KeepsZero = 64,
    // Like a pointwise operator, it compares integers with a real number in the default dtype.
    Promotes = 128,
  };

  std::string_view name;  // with its overload, without "aten::"
  int flags = 0;
  // Arguments that it writes without saying so, if the bool argument at `written_if` is true.
  std::array<int, 2> hidden_writes{-1, -1};
  int written_if = -1;

  bool has(Flag flag) const { return (flags & flag) != 0; }
};

Effects find_effects(std::string_view name);

}  // namespace kiln
