// What a lowering works with: one node's arguments, and the pieces that it is turned into.
#pragma once

#include <string_view>
#include <vector>

#include "compiler/inlining.h"
#include "compiler/lowering/value.h"
#include "compiler/measures.h"
#include "compiler/traits.h"
#include "graph/operator.h"

namespace c10 {
struct IValue;
}

namespace kiln {

class Trace;

// An operand, perhaps reshaped. It is broadcast to the piece's sizes where it is used.
struct View {
  int32_t operand = -1;
  DType dtype = DType::Undefined;
  Quantities sizes;
  Quantities strides;
  Quantity extra_bytes;

  explicit operator bool() const { return operand >= 0; }
  size_t rank() const { return sizes.size(); }

  // With new dimensions of size 1, at the positions that `dims` marks in the result.
  View unsqueezed(DimMask dims) const;
  // The first element along `dim`, with that dimension kept at size 1.
  View first_along(size_t dim) const;
  View narrowed(size_t dim, Quantity first, Quantity length) const;
  View transposed(size_t dim, size_t other) const;
  // Every `step`th element along `dim`, from `first` on.
  View sliced(size_t dim, int64_t first, int64_t step) const;
  // With `dim` split in two, of which the second has `inner` elements.
  View split(size_t dim, Quantity inner) const;
};

// Whether hand-written kernels accept it: it is non-empty, and float32, bfloat16 or float16.
bool suits_handwritten(const View& view);

// What all nodes of a plan share.
struct LoweringContext {
  const Trace& trace;
  Measures& measures;
  const Traits& traits;
  const std::vector<bool>& is_channels_last;
  const std::vector<int32_t>& casts;    // as find_casts() gives them
  const std::vector<int32_t>& inlined;  // as find_inlined() does
};

class Lowerer {
 public:
  Lowerer(const LoweringContext& context, int32_t node, std::vector<Group>& pieces);

  const Node& node() const { return node_; }
  const Traits& traits() const { return context_.traits; }
  // Whether the shape rule found the call a valid and ordinary one.
  bool is_validated() const { return node_.promoted != DType::Undefined; }
  // False once a view did not fit its piece: ATen then runs the node.
  bool succeeded() const { return succeeded_; }

  // Arguments, by their names in the schema. Only what the graph or the plan is keyed on can
  // be read as a C++ value; scalars stay run-time parameters.
  bool has(ArgName arg) const { return node_.op->has(arg); }
  bool is_none(ArgName arg) const;
  View tensor(ArgName arg) const;  // empty unless it is a device tensor
  View matmul_operand(size_t index) const {
    return tensor(ArgName::at(node_.op->matmul_operands[index]));
  }
  std::vector<View> tensors(ArgName arg) const;
  // An int to pass to number(). Reading it with integer() or integers() instead specializes the
  // plan on its value.
  Quantity quantity(ArgName arg) const;
  Quantities quantities(ArgName arg) const;
  int64_t integer(ArgName arg) const { return quantity(arg).fixed(); }
  Dims integers(ArgName arg) const;
  size_t length(ArgName arg) const;  // of a list of ints
  bool flag(ArgName arg) const;
  std::string_view text(ArgName arg) const;
  // The scalar that selects the algorithm if it is one of the lowering's cases; otherwise NaN.
  double baked() const;
  // A new tensor that the node returns (empty if undefined), or else the argument that it writes.
  View result(int index = 0) const;
  // A temporary that the shape rule added, viewed with the same number of elements.
  View temporary(int index, const Quantities& sizes, const Quantities& strides) const;

  // Starts a piece. Values of earlier pieces must not be used after this.
  void begin(const Quantities& sizes, DimMask reduced = 0);
  void begin_full_reduction(const Quantities& sizes);
  // Starts a piece over a matmul's elements, in row-major order. Returns the element.
  Value begin_matmul(const Quantities& sizes, HandwrittenDraft handwritten);
  // Starts a stand-alone hand-written kernel. Its parameters are the ones that are read next.
  void begin_handwritten(HandwrittenDraft handwritten);
  // An absent view gives an absent array. A matmul operand whose cast is folded gives its source.
  ArrayDraft array(const View& view, bool is_written = false) const;

  Value load(const View& view);  // in its math dtype
  Value load(const View& view, DType dtype) { return load(view).to(dtype); }
  // The element `position` steps along `dim` from view.first_along(dim). Checks the bounds.
  Value gather(const View& view, size_t dim, Value position);
  // The two halves of that gather, for indexing several dimensions at once.
  Value checked_offset(const View& view, size_t dim, Value position);
  // With `is_wanted`, the offset mostly steps by one or minus one, and may be anything where that
  // is false.
  Value gather(const View& first, Value offset, Value is_wanted = {});
  // The sum of each loop's index times its stride, and `first`.
  Value index(const Quantities& strides, Quantity first = 0);
  Value index_along(size_t dim, Quantity first = 0);
  // A scalar argument or a device tensor, converted to `dtype`; empty for None.
  Value operand(ArgName arg, DType dtype);
  Value constant(double number, DType dtype) { return make_constant(piece(), dtype, number); }
  // A number that depends on sizes, and so must not be baked into the kernel.
  Value number(Quantity number, DType dtype);
  Value reduced_count(DType dtype);
  // Uniform in [0, 1), from the node's random stream and the element's position.
  Value random(DType dtype, int draw = 0);

  // False if each result of a reduction comes from one element.
  bool reduces() { return piece().reduced != 0; }
  Value reduce(Prim prim, Value value);
  Value sum(Value value) { return reduce(Prim::ReduceSum, value); }
  Value mean(Value value) { return sum(value) / reduced_count(value.dtype()); }
  void check(Value condition);
  void store(const View& view, Value value);
  // The counterpart of gather(). An earlier piece must have checked the offset.
  void scatter(Prim prim, const View& first, Value offset, Value value);
  // Makes check() do nothing from here on: earlier pieces have done it, and must run first.
  void follow_checks();

 private:
  Group& piece() { return pieces_.back(); }
  const Arg& find(ArgName arg) const { return args_[node_.op->position(arg)]; }
  const c10::IValue& value(ArgName arg) const;
  View view_of(uint32_t operand) const;
  Value param(const ParamDraft& param, DType dtype);
  // The view's strides when it is broadcast to `sizes`.
  Quantities strides_in(const View& view, const Quantities& sizes);
  // Converts strides along the node's own dimensions to strides along the loops and a start offset.
  std::pair<Quantities, Quantity> through_sight(const Quantities& strides) const;
  Value access(Prim prim, const View& view, Value operand = {}, Value second = {});
  Value compute_inlined(const View& view);
  const Quantities& sizes() { return sight_ ? result_sizes_ : piece().sizes; }

  const LoweringContext& context_;
  const Trace& trace_;
  Measures& measures_;
  int32_t node_index_;
  const Node& node_;
  std::span<const Arg> args_;
  std::vector<Group>& pieces_;
  bool succeeded_ = true;
  bool follows_checks_ = false;
  // For an inlined node: how the reader's loops map onto its result.
  std::optional<Sight> sight_;
  Quantities result_sizes_;
};

}  // namespace kiln
