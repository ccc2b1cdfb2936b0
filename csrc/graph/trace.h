// The operations recorded since the last cut: a graph, and the bindings that no cache depends on.
#pragma once

#include <ATen/core/ivalue.h>

#include <string_view>
#include <unordered_map>
#include <vector>

#include "graph/buffer.h"
#include "graph/graph.h"

namespace kiln {

// A tensor as the trace takes it. The sizes and strides are borrowed.
struct TensorView {
  Buffer* buffer = nullptr;  // null for an undefined tensor
  DType dtype = DType::Undefined;
  IntArrayRef sizes;
  IntArrayRef strides;
  int64_t byte_offset = 0;
  bool is_conj = false;
  bool is_neg = false;

  StridedRange range() const { return {sizes, strides, item_bytes(dtype), byte_offset}; }
  bool is_whole() const;
};

// Some elements of a buffer, or none.
struct BufferPart {
  Dims sizes;
  Dims strides;
  int64_t byte_offset = -1;

  bool exists() const { return byte_offset >= 0; }
};

struct Bindings {
  std::vector<BufferRef> buffers;
  std::vector<int64_t> byte_offsets;  // one for each operand
  std::vector<c10::IValue> values;    // never tensors: dropping one can run Python
};

// A place in the user's program. The text lives as long as the process.
using SourceLine = std::string_view;

class Trace {
 public:
  Graph graph;
  Bindings bindings;
  // One for each node, as far as the nodes were recorded while source lines were being collected.
  std::vector<SourceLine> lines;
  // The last node that can fail on its data, or is large enough to run out of memory.
  int32_t last_risky = -1;
  // For a node that adds a slice to a sum: the part of the sum that may then hold -0
  // (record/slice_sums.h).
  std::unordered_map<int32_t, BufferPart> negative_zeros;

  bool empty() const { return graph.nodes.empty(); }
  // Null if no node uses the buffer.
  const BufferInfo* find(const Buffer& buffer) const;
  // Whether the buffer gets its first contents from this trace, before a node that may fail. Only
  // a tensor that existed before the trace keeps its value when a write to it is cancelled.
  bool endangers(const Buffer& buffer) const;

  // A node is added by begin_node, an add_arg for each argument (each before its operands),
  // begin_results, and the results' operands. `node` brings the operator and the flags.
  void begin_node(Node node, SourceLine line);
  void add_arg(ArgKind kind, uint32_t operand_count);
  void add_value_arg(ArgKind kind, c10::IValue value, DType dtype = DType::Undefined);
  void begin_results();
  void add_operand(const TensorView& view, Use use);

  // Takes a buffer out of the trace, which must be complete.
  BufferRef take_buffer(int32_t slot);
  void clear();

 private:
  int32_t slot_of(Buffer& buffer);
};

}  // namespace kiln
