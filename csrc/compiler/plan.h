// How to run one graph at one set of sizes: steps in order, and a place for every buffer.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/address.h"
#include "compiler/target.h"

namespace kiln {

enum class Refusal : uint8_t;

// Offsets are bindings, so a plan that assumes that two views coincide records the assumption here.
struct OffsetCheck {
  int32_t left = 0;  // operands
  int32_t right = 0;
  int64_t difference = 0;

  bool operator==(const OffsetCheck&) const = default;
};

// A kernel reads `loaded` and writes `stored` element by element, so they can share memory.
struct Overlay {
  int32_t loaded = 0;  // buffers
  int32_t stored = 0;

  bool operator==(const Overlay&) const = default;
};

// A run-time scalar, passed as a double or an int64.
struct Param {
  int32_t value = -1;  // in the bindings; if none, `bits` holds what the sizes determine
  bool is_double = false;
  int64_t bits = 0;

  bool operator==(const Param&) const = default;
};

// Most fit their inline storage, so copying a plan takes few allocations.
struct Step {
  c10::SmallVector<int32_t, 4> nodes;
  // Nodes whose results it recomputes instead of loading them.
  c10::SmallVector<int32_t, 2> inlined;
  std::shared_ptr<const Kernel> kernel;
  std::shared_ptr<const Handwritten> handwritten;
  Refusal refusal{};
  Geometry geometry;
  c10::SmallVector<Address, 6> addresses;
  c10::SmallVector<Param, 3> params;
  // Buffers outside the arena that no later step uses.
  c10::SmallVector<int32_t, 2> released;
  c10::SmallVector<Overlay, 2> overlays;
  // The step would copy a temporary onto itself.
  bool is_skipped = false;

  // There is one node, and ATen runs it.
  bool is_call() const { return !kernel && !handwritten; }
  // Hand-written kernels are compared by value.
  bool operator==(const Step& other) const;
};

using KernelSource = std::function<std::shared_ptr<const Kernel>(const KernelSpec&, const Step&)>;

enum class Place : uint8_t {
  None,     // never touches memory
  Input,    // has its memory already
  Kept,     // allocated before the first step, and outlives the run
  Adopted,  // takes over the memory that ATen returns
  Arena,
};

struct Placement {
  Place place = Place::None;
  // A temporary may reuse the memory of a kept result that is written only later. Its offset then
  // counts from that result's first aligned byte.
  int32_t host = -1;
  int64_t arena_offset = 0;
  int32_t first_step = -1;
  int32_t last_step = -1;
  int32_t last_write = -1;

  bool operator==(const Placement&) const = default;
};

// A node's write to a tensor that existed before the trace.
struct InputWrite {
  int32_t node = 0;
  int32_t operand = 0;
  bool precedes_allocation = false;  // the run may yet run out of memory

  bool operator==(const InputWrite&) const = default;
};

struct Plan {
  std::vector<OffsetCheck> offset_checks;
  std::vector<Step> steps;
  std::vector<Placement> placements;
  // The buffers that are laid out with their channels innermost, whatever the graph's strides say.
  std::vector<bool> is_channels_last;
  int64_t arena_bytes = 0;
  // The arena, and the results that have memory of their own.
  int64_t new_bytes = 0;
  std::vector<InputWrite> input_writes;

  bool accepts(std::span<const int64_t> byte_offsets) const;
  bool operator==(const Plan&) const = default;
};

std::string describe(const Graph& graph, const Plan& plan);

}  // namespace kiln
