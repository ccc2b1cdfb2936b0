// All that Kiln knows about one operator, beyond its schema.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "graph/operator.h"

namespace c10 {
struct FunctionSchema;
}

namespace kiln {

class Lowerer;
class Value;
struct Pointwise;
struct ShapeCall;

enum Effect : uint16_t {
  // It can fail on its data, so it runs even if nothing uses its results. Operators that Kiln has
  // neither a shape rule nor a lowering for are assumed to be able to fail.
  CanFail = 1,
  // The sizes of its results depend on data, its caller expects its error at once, or it is not
  // safe to probe.
  RunsAtOnce = 2,
  // Its list of indices may be on the CPU. A mask among them makes it run at once.
  Indexes = 4,
  // Its `out` overload is as fast, and can write into the arena.
  PrefersOut = 8,
  // It has a composite kernel for every device, but is recorded whole instead of decomposed.
  RecordWhole = 16,
  // It has a CPU kernel, but its decomposition is used because that fuses.
  Decompose = 32,
  // PyTorch leaves zero tensors to its kernel, which returns one if it is given one.
  KeepsZero = 64,
  // Like a pointwise operator, it compares integers with a real number in the default dtype.
  UsesDefaultDtype = 128,
  // It writes its first argument without reading it.
  Overwrites = 256,
};

// Arguments that an operator writes without saying so, if the bool argument `condition` is true.
struct HiddenWrites {
  std::array<ArgName, 2> args;
  ArgName condition;
};

// A scalar argument whose value selects an algorithm if it is one of `cases`.
struct Baked {
  ArgName arg;
  std::span<const double> cases;
};

struct Entry {
  std::string_view name;               // with its overload, without "aten::"
  bool (*rule)(ShapeCall&) = nullptr;  // without one, the operator is probed
  bool (*lower)(Lowerer&) = nullptr;   // without one, ATen runs it
  int effects = 0;
  Role role = Role::Plain;
  // A matmul's operands, or a convolution's filter. The hand-written kernel casts these as it
  // reads.
  std::array<ArgName, 2> matmul_operands;
  HiddenWrites hidden_writes;
  Baked baked;
  const Pointwise* pointwise = nullptr;
  // For an operator that only moves elements: computes the result's element, which replaces a
  // reader's load.
  Value (*element)(Lowerer&) = nullptr;

  constexpr Entry baking(Baked scalar) const {
    Entry entry = *this;
    entry.baked = scalar;
    return entry;
  }
};

std::span<const Entry> all_entries();
// An operator that is in no table has an empty entry.
const Entry& find_entry(const c10::FunctionSchema& schema);

}  // namespace kiln
