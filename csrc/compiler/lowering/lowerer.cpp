#include "compiler/lowering/lowerer.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "compiler/lowering/lowering.h"
#include "graph/trace.h"

namespace kiln {

View View::unsqueezed(DimMask dims) const {
  View view = *this;
  for (; dims != 0; dims &= dims - 1) {
    const size_t dim = std::min<size_t>(std::countr_zero(dims), view.rank());
    view.sizes.insert(view.sizes.begin() + dim, 1);
    view.strides.insert(view.strides.begin() + dim, 0);
  }
  return view;
}

View View::first_along(size_t dim) const {
  View view = *this;
  view.sizes[dim] = 1;
  return view;
}

View View::narrowed(size_t dim, Quantity first, Quantity length) const {
  View view = *this;
  view.extra_bytes += first * strides[dim] * item_bytes(dtype);
  view.sizes[dim] = length;
  return view;
}

View View::transposed(size_t dim, size_t other) const {
  View view = *this;
  std::swap(view.sizes[dim], view.sizes[other]);
  std::swap(view.strides[dim], view.strides[other]);
  return view;
}

View View::sliced(size_t dim, int64_t first, int64_t step) const {
  View view = *this;
  view.extra_bytes += first * strides[dim] * item_bytes(dtype);
  view.sizes[dim] = divide_up(std::max<Quantity>(sizes[dim] - first, 0), step);
  view.strides[dim] *= step;
  return view;
}

View View::split(size_t dim, Quantity inner) const {
  View view = *this;
  view.sizes.insert(view.sizes.begin() + dim, sizes[dim] / inner);
  view.strides.insert(view.strides.begin() + dim, strides[dim] * inner);
  view.sizes[dim + 1] = inner;
  return view;
}

bool suits_handwritten(const View& view) {
  return math_dtype(view.dtype) == DType::Float && element_count(view.sizes) > 0;
}

Lowerer::Lowerer(const LoweringContext& context, int32_t node, std::vector<Group>& pieces)
    : context_(context),
      trace_(context.trace),
      measures_(context.measures),
      node_index_(node),
      node_(trace_.graph.nodes[node]),
      args_(trace_.graph.args_of(node_)),
      pieces_(pieces) {}

const c10::IValue& Lowerer::value(ArgName arg) const {
  return trace_.bindings.values[find(arg).index];
}

bool Lowerer::is_none(ArgName arg) const {
  return find(arg).kind == ArgKind::Value && value(arg).isNone();
}

View Lowerer::view_of(uint32_t operand_index) const {
  const Operand& operand = trace_.graph.operands[operand_index];
  if (!operand.defined()) return {};
  return {.operand = static_cast<int32_t>(operand_index),
          .dtype = operand.dtype,
          .sizes = measures_.sizes(operand),
          .strides = context_.is_channels_last[operand.buffer]
                         ? channels_last_strides(measures_.sizes(operand))
                         : measures_.strides(operand)};
}

View Lowerer::tensor(ArgName arg) const {
  return find(arg).kind == ArgKind::Tensor ? view_of(find(arg).index) : View{};
}

std::vector<View> Lowerer::tensors(ArgName arg) const {
  std::vector<View> views;
  views.reserve(find(arg).count);
  for (uint32_t at = 0; at < find(arg).count; ++at) views.push_back(view_of(find(arg).index + at));
  return views;
}

Quantity Lowerer::quantity(ArgName arg) const { return measures_.element(find(arg), 0); }

Quantities Lowerer::quantities(ArgName arg) const {
  Quantities numbers;
  for (size_t at = 0; at < length(arg); ++at) numbers.push_back(measures_.element(find(arg), at));
  return numbers;
}

Dims Lowerer::integers(ArgName arg) const {
  Dims numbers(length(arg));
  for (size_t at = 0; at < numbers.size(); ++at)
    numbers[at] = measures_.element(find(arg), at).fixed();
  return numbers;
}

size_t Lowerer::length(ArgName arg) const { return measures_.length(find(arg)); }

bool Lowerer::flag(ArgName arg) const { return value(arg).toBool(); }

std::string_view Lowerer::text(ArgName arg) const { return value(arg).toStringView(); }

double Lowerer::baked() const {
  const Lowering& lowering = *node_.op->lowering;
  const bool is_scalar =
      lowering.baked_arg >= 0 && args_[lowering.baked_arg].kind == ArgKind::Value;
  const int chosen = is_scalar ? lowering.baked_case(value(ArgName::at(lowering.baked_arg))) : -1;
  return chosen < 0 ? std::numeric_limits<double>::quiet_NaN() : lowering.baked_cases[chosen];
}

View Lowerer::result(int index) const {
  if (node_.first_result < node_.end_operand) return view_of(node_.first_result + index);
  uint32_t operand = node_.first_operand;
  while (!trace_.graph.operands[operand].writes()) ++operand;
  return view_of(operand);
}

View Lowerer::temporary(int index, const Quantities& sizes, const Quantities& strides) const {
  View view = view_of(node_.end_operand - 1 - index);
  view.sizes = sizes;
  view.strides = strides;
  return view;
}

void Lowerer::begin(const Quantities& sizes, DimMask reduced) {
  Group& group = pieces_.emplace_back();
  group.sizes = sizes;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (has_dim(reduced, dim) && sizes[dim] != 1) group.reduced |= dim_bit(dim);
  }
  group.nodes.push_back(node_index_);
  group.accesses.reserve(4);
  group.body.reserve(16);
}

void Lowerer::begin_full_reduction(const Quantities& sizes) {
  begin(sizes, first_dims(sizes.size()));
  piece().is_full_reduction = true;
}

Value Lowerer::begin_matmul(const Quantities& sizes, HandwrittenDraft handwritten) {
  begin(sizes);
  Group& group = piece();
  const DType dtype = math_dtype(handwritten.dtype);
  group.handwritten = std::make_unique<const HandwrittenDraft>(std::move(handwritten));
  const Value value(group, {.prim = Prim::Matmul, .dtype = dtype});
  group.accesses.push_back({.prim = Prim::Matmul,
                            .dtype = dtype,
                            .strides = row_major_strides(sizes),
                            .instr = value.id()});
  return value;
}

void Lowerer::begin_handwritten(HandwrittenDraft handwritten) {
  begin({});
  piece().handwritten = std::make_unique<const HandwrittenDraft>(std::move(handwritten));
}

ArrayDraft Lowerer::array(const View& view, bool is_written) const {
  if (!view) return {};
  const Graph& graph = trace_.graph;
  const int32_t cast = context_.casts[graph.operands[view.operand].buffer];
  const auto index =
      cast < 0 ? view.operand : static_cast<int32_t>(graph.nodes[cast].first_operand + 1);
  const Operand& operand = graph.operands[index];
  const Quantity extra_bytes =
      cast < 0 ? view.extra_bytes
               : view.extra_bytes / item_bytes(view.dtype) * item_bytes(operand.dtype);
  return {operand.buffer, index,        extra_bytes,   is_written,
          view.sizes,     view.strides, operand.dtype, cast};
}

Quantities Lowerer::strides_in(const View& view, const Quantities& sizes) {
  const size_t rank = sizes.size();
  Quantities strides(rank);
  for (size_t back = 1; back <= view.rank(); ++back) {
    const Quantity size = view.sizes[view.rank() - back];
    if (size == 1) continue;
    if (back > rank || size != sizes[rank - back]) {
      succeeded_ = false;
      break;
    }
    strides[rank - back] = view.strides[view.rank() - back];
  }
  return strides;
}

std::pair<Quantities, Quantity> Lowerer::through_sight(const Quantities& strides) const {
  if (!sight_) return {strides, 0};
  Quantities along_loops(pieces_.back().sizes.size());
  Quantity start;
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    start += strides[dim] * sight_->starts[dim];
    for (size_t loop = 0; loop < along_loops.size(); ++loop)
      along_loops[loop] += strides[dim] * sight_->steps[dim][loop];
  }
  return {along_loops, start};
}

Value Lowerer::access(Prim prim, const View& view, Value operand, Value second) {
  Group& group = piece();
  auto [strides, start] = through_sight(strides_in(view, sizes()));
  Access access{.prim = prim, .strides = std::move(strides)};
  if (view) {
    access.dtype = view.dtype;
    access.buffer = trace_.graph.operands[view.operand].buffer;
    access.operand = view.operand;
    access.extra_bytes = view.extra_bytes + start * item_bytes(view.dtype);
  } else {
    succeeded_ = false;
  }
  const Value value(group, {.prim = prim,
                            .dtype = access.dtype,
                            .operands = {operand.id(), second.id(), -1},
                            .immediate = static_cast<int64_t>(group.accesses.size())});
  access.instr = value.id();
  group.accesses.push_back(std::move(access));
  return value;
}

Value Lowerer::compute_inlined(const View& view) {
  const int32_t node = view ? context_.inlined[trace_.graph.operands[view.operand].buffer] : -1;
  if (node < 0) return {};
  Lowerer source(context_, node, pieces_);
  const View whole = source.result();
  const Quantity offset =
      (measures_.byte_offset(view.operand) + view.extra_bytes) / item_bytes(view.dtype);
  source.sight_ =
      find_sight(sizes(), strides_in(view, sizes()), offset, whole.sizes, whole.strides);
  if (!source.sight_) return {};
  source.result_sizes_ = whole.sizes;
  if (source.node_.can_fail) source.follow_checks();
  const Value element = source.node_.op->lowering->element(source);
  succeeded_ &= source.succeeded_;
  if (!element) return {};
  piece().inlined.push_back(node);
  return element.to(view.dtype);
}

Value Lowerer::load(const View& view) {
  Value value = compute_inlined(view);
  if (!value) value = access(Prim::Load, view);
  return value.to(math_dtype(value.dtype()));
}

Value Lowerer::gather(const View& view, size_t dim, Value position) {
  return gather(view.first_along(dim), checked_offset(view, dim, position));
}

Value Lowerer::checked_offset(const View& view, size_t dim, Value position) {
  if (view.sizes[dim] == 0) succeeded_ = false;
  const Value wide = position.to(DType::Long);
  const Value is_inside = (wide >= 0) & (wide < number(view.sizes[dim], DType::Long));
  check(is_inside);
  return select(is_inside, wide, 0) * number(view.strides[dim], DType::Long);
}

Value Lowerer::gather(const View& first, Value offset, Value is_wanted) {
  return access(Prim::Gather, first, offset, is_wanted).to(math_dtype(first.dtype));
}

Value Lowerer::index(const Quantities& strides, Quantity first) {
  Group& group = piece();
  const Value value(group, {.prim = Prim::Index,
                            .dtype = DType::Long,
                            .immediate = static_cast<int64_t>(group.accesses.size())});
  auto [along_loops, start] = through_sight(strides);
  group.accesses.push_back({.prim = Prim::Index,
                            .extra_bytes = start + first,
                            .strides = std::move(along_loops),
                            .instr = value.id()});
  return value;
}

Value Lowerer::index_along(size_t dim, Quantity first) {
  Quantities strides(sizes().size());
  strides[dim] = 1;
  return index(strides, first);
}

Value Lowerer::param(const ParamDraft& param, DType dtype) {
  Group& group = piece();
  group.params.push_back(param);
  return Value(group, {.prim = Prim::Param,
                       .dtype = param.is_double ? DType::Double : DType::Long,
                       .immediate = static_cast<int64_t>(group.params.size()) - 1})
      .to(dtype);
}

Value Lowerer::operand(ArgName arg, DType dtype) {
  if (is_none(arg)) return {};
  if (find(arg).kind == ArgKind::Tensor) return load(tensor(arg), dtype);
  return param({.value = static_cast<int32_t>(find(arg).index),
                .is_double = c10::isFloatingType(dtype) || dtype == DType::Bool},
               dtype);
}

Value Lowerer::number(Quantity number, DType dtype) { return param({.bits = number}, dtype); }

Value Lowerer::reduced_count(DType dtype) {
  Quantity count = 1;
  for (size_t dim = 0; dim < piece().sizes.size(); ++dim) {
    if (has_dim(piece().reduced, dim)) count *= piece().sizes[dim];
  }
  return number(count, dtype);
}

Value Lowerer::random(DType dtype, int draw) {
  const auto stream = std::ranges::find(args_, ArgKind::RandomStream, &Arg::kind);
  const Value key = operand(ArgName::at(stream - args_.begin()), DType::Long);
  const Value position = index(row_major_strides(piece().sizes));
  return {piece(),
          {.prim = Prim::Random,
           .dtype = dtype,
           .operands = {position.id(), key.id(), -1},
           .immediate = draw}};
}

Value Lowerer::reduce(Prim prim, Value value) {
  if (reduces()) return value.apply(prim, value.dtype());
  // A sum starts from +0, which turns a lone -0 into +0.
  return prim == Prim::ReduceSum ? value + 0 : value;
}

void Lowerer::follow_checks() {
  follows_checks_ = true;
  piece().follows_checks = true;
}

void Lowerer::check(Value condition) {
  if (follows_checks_) return;
  condition.apply(Prim::Check, DType::Bool);
  piece().can_fail = true;
}

void Lowerer::scatter(Prim prim, const View& first, Value offset, Value value) {
  access(prim, first, value.to(first.dtype), offset);
  piece().overwrites = true;
}

void Lowerer::store(const View& view, Value value) {
  access(Prim::Store, view, value.to(view.dtype));
  const BufferInfo& buffer = trace_.graph.buffers[piece().accesses.back().buffer];
  if (buffer.is_input || buffer.first_writer != node_index_) piece().overwrites = true;
}

}  // namespace kiln
