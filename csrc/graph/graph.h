// A recorded program without its data: nodes, the views that they use, and the buffers' sizes.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "graph/layout.h"

namespace kiln {

struct Operator;
using DType = c10::ScalarType;

// What a cache compares in full before it reports a hit.
using Key = std::vector<int64_t>;

inline int64_t item_bytes(DType dtype) { return static_cast<int64_t>(c10::elementSize(dtype)); }

enum class Use : uint8_t { Read, Write, ReadWrite };

// One node's use of one view. An undefined tensor has no buffer.
struct Operand {
  int32_t buffer = -1;
  uint32_t first_dim = 0;  // its sizes, then its strides, in Graph::shapes
  uint16_t rank = 0;
  DType dtype = DType::Undefined;
  Use use = Use::Read;
  bool is_conj = false;
  bool is_neg = false;
  bool is_whole = false;  // covers every byte of the buffer, so its offset is 0

  bool defined() const { return buffer >= 0; }
  bool reads() const { return defined() && use != Use::Write; }
  bool writes() const { return defined() && use != Use::Read; }
};

enum class ArgKind : uint8_t {
  Value,            // any argument that holds no tensor
  Tensor,           // one operand
  Tensors,          // a list of operands
  OptionalTensors,  // the same, with undefined operands for None
  HostScalar,       // a 0-d CPU tensor, kept as its value
  WrappedNumber,    // a Python number that arrived as a tensor
  RandomStream,     // in place of a generator: the value that seeds this node
};

struct Arg {
  ArgKind kind = ArgKind::Value;
  DType dtype = DType::Undefined;  // of a host scalar or wrapped number
  bool is_structural = false;      // a value that is part of the graph's identity
  bool is_size = false;            // a value that is part of a plan's identity
  uint32_t index = 0;              // of the first operand, or of the value in the bindings
  uint32_t count = 0;              // of operands
};

struct Node {
  const Operator* op = nullptr;
  uint32_t first_arg = 0;
  uint32_t arg_count = 0;
  // The arguments' operands come first, then the new tensors that the node returns, and then its
  // lowering's temporaries, the first of them last.
  uint32_t first_operand = 0;
  uint32_t first_result = 0;
  uint32_t end_operand = 0;
  DType promoted = DType::Undefined;  // the common dtype, if the shape rule validated the call
  // The default dtype or its complex counterpart, if the node promotes integer tensors to that.
  DType integers_become = DType::Undefined;
  bool can_fail = false;
  // A written operand overlaps itself or another operand, so the result depends on ATen's loop
  // order.
  bool is_order_dependent = false;
};

struct BufferInfo {
  int64_t bytes = 0;
  bool is_input = false;  // it had contents before the trace
  int32_t first_writer = -1;
  int32_t last_writer = -1;
  int32_t previous_writer = -1;  // the one before the last

  // Whether its contents are valid only after the trace has run.
  bool awaits_run() const { return !is_input || first_writer >= 0; }
};

struct Graph {
  std::vector<Node> nodes;
  std::vector<Arg> args;
  std::vector<Operand> operands;
  std::vector<BufferInfo> buffers;

  // The graph's identity: operators, wiring, dtypes, ranks and structural arguments.
  Key structure;
  // What a plan adds to that: sizes, strides and arguments that are sizes.
  Key shapes;

  IntArrayRef sizes(const Operand& operand) const {
    return {shapes.data() + operand.first_dim, operand.rank};
  }
  IntArrayRef strides(const Operand& operand) const {
    return {shapes.data() + operand.first_dim + operand.rank, operand.rank};
  }
  std::span<const Arg> args_of(const Node& node) const {
    return {args.data() + node.first_arg, node.arg_count};
  }
  std::span<const Operand> operands_of(const Node& node) const {
    return {operands.data() + node.first_operand, node.end_operand - node.first_operand};
  }
};

// One line, such as `aten::add.Tensor(b0 Float[4, 4], b1 Float[4], _) -> b2 Float[4, 4]`.
std::string describe(const Graph& graph, const Node& node);

}  // namespace kiln
