// How to run one graph at one set of sizes: steps in order, and a place for every buffer.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/group.h"
#include "compiler/refusal.h"
#include "compiler/target.h"

namespace kiln {

// Offsets are bindings. A plan that takes two views for the same one records it here.
struct OffsetGuard {
  int32_t left = 0;  // operands
  int32_t right = 0;
  int64_t difference = 0;
};

// A kernel that writes `stored` element by element where it has read `loaded`.
struct Overlay {
  int32_t loaded = 0;  // buffers
  int32_t stored = 0;
};

struct Step {
  c10::SmallVector<int32_t, 4> nodes;
  std::shared_ptr<const Kernel> kernel;
  std::shared_ptr<const Routine> routine;
  Refusal refusal = Refusal::None;
  Geometry geometry;
  std::vector<Address> addresses;
  std::vector<Param> params;
  // Buffers outside the arena that no later step uses.
  c10::SmallVector<int32_t, 2> released;
  c10::SmallVector<Overlay, 2> overlays;

  // There is one node, and ATen runs it.
  bool is_call() const { return !kernel && !routine; }
};

enum class Place : uint8_t {
  None,     // never touches memory
  Input,    // has its memory already
  Kept,     // allocated before the first step, and outlives the run
  Adopted,  // takes over the memory that ATen returns
  Arena,
};

struct Placement {
  Place place = Place::None;
  int64_t arena_offset = 0;
  int32_t first_step = -1;
  int32_t last_step = -1;
};

// A node's write to a tensor that existed before the trace.
struct InputWrite {
  int32_t node = 0;
  int32_t operand = 0;
  bool precedes_allocation = false;  // the run may yet run out of memory
};

struct Plan {
  std::vector<OffsetGuard> guards;
  std::vector<Step> steps;
  std::vector<Placement> placements;
  // The buffers that are laid out with their channels innermost, whatever the graph's strides say.
  std::vector<bool> is_channels_last;
  int64_t arena_bytes = 0;
  // The arena, and the results that have memory of their own.
  int64_t new_bytes = 0;
  std::vector<InputWrite> input_writes;

  bool accepts(std::span<const int64_t> byte_offsets) const;
};

std::string describe(const Graph& graph, const Plan& plan);

}  // namespace kiln
