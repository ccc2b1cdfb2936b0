// Joining, rolling, flipping and padding. Each element's source follows from its position, so a
// reader can compute it, and the result is never stored.
#include <ATen/ExpandUtils.h>
#include <c10/core/Contiguity.h>

#include <algorithm>
#include <array>
#include <optional>

#include "operators/tables.h"

namespace kiln {
namespace {

// Reads a tensor at positions that are computed along some of its dimensions.
class Displaced {
 public:
  Displaced(Lowerer& lowerer, View source) : lowerer_(lowerer), first_(std::move(source)) {}

  void move(size_t dim, Value position) {
    const Quantity stride = first_.strides[dim];
    const Value part = stride == 1 ? position : position * lowerer_.number(stride, DType::Long);
    offset_ = offset_ ? offset_ + part : part;
    first_.sizes[dim] = 1;
  }

  // Any value where `is_inside` is false.
  Value read(Value is_inside = {}) const {
    if (!offset_) return lowerer_.load(first_);
    return lowerer_.gather(first_, offset_,
                           is_inside ? is_inside : lowerer_.constant(1, DType::Bool));
  }

 private:
  Lowerer& lowerer_;
  View first_;
  Value offset_;
};

Value whole_number(Lowerer& lowerer, Quantity number) {
  return lowerer.number(number, DType::Long);
}

// Wraps a position that is less than one length out of bounds.
Value wrapped(Value position, Value size) {
  return select(position < 0, position + size, select(position < size, position, position - size));
}

Value reflected(Value position, Value size) {
  const Value last = size - 1;
  return last - abs(last - abs(position));
}

Value clamped(Value position, Value size) { return clamp(position, 0, size - 1); }

bool cat_rule(ShapeCall& call) {
  const int64_t dim = call.integer("dim");
  const at::Tensor* first = nullptr;
  DType dtype = DType::Bool;
  int64_t length = 0;
  bool is_channels_last = true;
  for (const c10::IValue& value : call.value("tensors").toListRef()) {
    const at::Tensor& part = value.toTensor();
    if (!is_lowerable(part.scalar_type()) || part.dim() > 4) return false;
    dtype = c10::promoteTypes(dtype, part.scalar_type());
    is_channels_last &= part.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
    // An empty vector goes with any sizes; key/value caches start as one.
    if (part.dim() == 1 && part.numel() == 0) continue;
    if (first == nullptr) first = &part;
    if (!is_dim_of(dim, part) || part.dim() != first->dim() ||
        sizes_with(part, dim, 0) != sizes_with(*first, dim, 0)) {
      return false;
    }
    length += part.size(dim);
  }
  return first != nullptr && call.give(sizes_with(*first, dim, length), dtype,
                                       is_channels_last ? at::MemoryFormat::ChannelsLast
                                                        : at::MemoryFormat::Contiguous);
}

// A copy into each range of the result, which fuses with that part's producer.
bool lower_cat(Lowerer& lowerer) {
  View range = lowerer.result();
  const size_t dim = wrap_dim(lowerer.integer("dim"), range.rank());
  for (const View& part : lowerer.tensors("tensors")) {
    if (element_count(part.sizes) == 0) continue;
    range.sizes[dim] = part.sizes[dim];
    lowerer.begin(range.sizes);
    lowerer.store(range, lowerer.load(part));
    range.extra_bytes += part.sizes[dim] * range.strides[dim] * item_bytes(range.dtype);
  }
  return true;
}

Value joined_element(Lowerer& lowerer) {
  const View result = lowerer.result();
  const size_t dim = wrap_dim(lowerer.integer("dim"), result.rank());
  std::vector<View> parts = lowerer.tensors("tensors");
  std::erase_if(parts, [](const View& part) { return element_count(part.sizes) == 0; });
  // A stack is not inlined, because its reader is faster with whole vectors than with an element of
  // each part.
  if (std::ranges::all_of(parts, [&](const View& part) { return part.sizes[dim] == 1; })) return {};
  Value position = lowerer.index_along(dim);
  Value element;
  for (const View& part : parts) {
    const Value rest = position - whole_number(lowerer, part.sizes[dim]);
    Displaced source(lowerer, part);
    source.move(dim, position);
    const Value is_inside = (position >= 0) & (rest < 0);
    const Value own = source.read(is_inside).rounded_to(result.dtype);
    element = element ? select(is_inside, own, element) : own;
    position = rest;
  }
  return element;
}

bool has_plain_dims(const ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  return input.numel() > 0 && input.dim() > 0 && input.dim() < int64_t{kMaxMaskedRank} &&
         is_lowerable(input.scalar_type()) &&
         std::ranges::all_of(
             call.integers("dims"), [&](int64_t dim) { return is_dim_of(dim, input); });
}

// Without dimensions, the tensor is rolled as one vector.
bool roll_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  return has_plain_dims(call) &&
         call.integers("shifts").size() == std::max<size_t>(call.integers("dims").size(), 1) &&
         (input.dim() < 4 || input.is_contiguous()) && call.give_like(input);
}

// For each dimension that is rolled, the position in the source of the result's first element.
using Rotations = c10::SmallVector<std::optional<Quantity>, 5>;

Rotations find_rotations(const Lowerer& lowerer, const View& input) {
  const Quantities shifts = lowerer.quantities("shifts");
  Dims dims = lowerer.integers("dims");
  dims.resize(shifts.size());
  Rotations rotations(input.rank());
  for (size_t at = 0; at < dims.size(); ++at) {
    const size_t dim = wrap_dim(dims[at], input.rank());
    const Quantity size = input.sizes[dim];
    rotations[dim] = (rotations[dim].value_or(0) - shifts[at] % size + size) % size;
  }
  return rotations;
}

// Copies the two ranges of each dimension from `dim` on. Without fusion, that is faster than
// computing positions.
void copy_rolled(Lowerer& lowerer, const View& from, const View& to, const Rotations& rotations,
                 size_t dim) {
  if (dim == from.rank()) {
    lowerer.begin(to.sizes);
    lowerer.store(to, lowerer.load(from));
    return;
  }
  const auto copy_range = [&](Quantity source, Quantity target, Quantity length) {
    if (length > 0)
      copy_rolled(lowerer, from.narrowed(dim, source, length), to.narrowed(dim, target, length),
                  rotations, dim + 1);
  };
  const Quantity rotation = rotations[dim].value_or(0);
  copy_range(rotation, 0, from.sizes[dim] - rotation);
  copy_range(0, from.sizes[dim] - rotation, rotation);
}

bool lower_roll(Lowerer& lowerer) {
  View input = lowerer.tensor("self");
  View result = lowerer.result();
  if (input.rank() == 0 || element_count(input.sizes) == 0) return false;
  if (lowerer.length("dims") == 0 && input.rank() > 1) {
    for (View* view : {&input, &result}) {
      if (view->strides != row_major_strides(view->sizes)) return false;
      view->sizes = {element_count(view->sizes)};
      view->strides = {1};
    }
  }
  copy_rolled(lowerer, input, result, find_rotations(lowerer, input), 0);
  return true;
}

Value rolled_element(Lowerer& lowerer) {
  const View input = lowerer.tensor("self");
  if (lowerer.length("dims") == 0 && input.rank() > 1) return {};
  const Rotations rotations = find_rotations(lowerer, input);
  Displaced source(lowerer, input);
  for (size_t dim = 0; dim < rotations.size(); ++dim) {
    const std::optional<Quantity> rotation = rotations[dim];
    if (!rotation) continue;
    const Value position = lowerer.index_along(dim, *rotation);
    const Value size = whole_number(lowerer, input.sizes[dim]);
    source.move(dim, select(position < size, position, position - size));
  }
  return source.read();
}

bool flip_rule(ShapeCall& call) {
  if (!has_plain_dims(call)) return false;
  const at::Tensor& input = call.tensor("self");
  DimMask seen = 0;
  for (const int64_t dim : call.integers("dims")) {
    if (has_dim(seen, wrap_dim(dim, input.dim()))) return false;
    seen |= dim_bit(wrap_dim(dim, input.dim()));
  }
  return call.give_strided(input.sizes(), Shape::dense_like(input).strides, input.scalar_type());
}

Value flipped_element(Lowerer& lowerer) {
  const View input = lowerer.tensor("self");
  if (input.rank() == 0) return {};
  Displaced source(lowerer, input);
  for (const int64_t given : lowerer.integers("dims")) {
    const size_t dim = wrap_dim(given, input.rank());
    source.move(dim, -lowerer.index_along(dim, 1 - input.sizes[dim]));
  }
  return source.read();
}

// It has two numbers for each dimension, from the last one back.
ArgName padding_of(const auto& call) { return call.has("pad") ? ArgName("pad") : "padding"; }

// If no amount is negative, or more than `slack` beyond its dimension's size.
std::optional<Dims> padded_sizes(const ShapeCall& call, std::optional<int64_t> slack) {
  const at::Tensor& input = call.tensor("self");
  const Dims amounts = call.integers(padding_of(call));
  Dims sizes(input.sizes());
  if (input.numel() == 0 || !is_lowerable(input.scalar_type()) || amounts.size() % 2 != 0 ||
      amounts.size() > 2 * sizes.size())
    return std::nullopt;
  for (size_t at = 0; at < amounts.size(); ++at) {
    const size_t dim = sizes.size() - 1 - at / 2;
    if (amounts[at] < 0 || (slack && amounts[at] > input.sizes()[dim] + *slack))
      return std::nullopt;
    sizes[dim] += amounts[at];
  }
  return sizes;
}

// Without an amount above 0, eager clones what is left of the input.
bool constant_pad_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const Dims amounts = call.integers("pad");
  if (amounts.size() % 2 != 0 || amounts.size() > 2 * input.sizes().size() ||
      !is_lowerable(input.scalar_type()))
    return false;
  Dims sizes(input.sizes());
  Dims left = sizes;
  for (size_t at = 0; at < amounts.size(); ++at) {
    sizes[sizes.size() - 1 - at / 2] += amounts[at];
    left[sizes.size() - 1 - at / 2] += std::min<int64_t>(amounts[at], 0);
  }
  if (std::ranges::any_of(left, [](int64_t size) { return size <= 0; })) return false;
  if (sizes == left) {
    const bool is_dense = c10::_compute_non_overlapping_and_dense<int64_t>(sizes, input.strides());
    return call.give_strided(
        sizes,
        is_dense ? Dims(input.strides()) : Dims(at::infer_dense_strides(sizes, input.strides())),
        input.scalar_type());
  }
  return !call.value("value").isComplexDouble() &&
         fits(call.value("value").toScalar(), input.scalar_type()) &&
         call.give(sizes, input.scalar_type(), input.suggest_memory_format());
}

// Calls visit(dim, position) with the position in the input, for each dimension that is padded.
void for_each_padded(Lowerer& lowerer, size_t rank, const auto& visit) {
  const Quantities amounts = lowerer.quantities(padding_of(lowerer));
  for (size_t at = 0; at < amounts.size(); at += 2) {
    const size_t dim = rank - 1 - at / 2;
    if (amounts[at] != 0 || amounts[at + 1] != 0)
      visit(dim, lowerer.index_along(dim, 0 - amounts[at]));
  }
}

Value constant_padded_element(Lowerer& lowerer) {
  const View input = lowerer.tensor("self");
  if (element_count(input.sizes) == 0) return {};
  Displaced source(lowerer, input);
  Value is_inside;
  for_each_padded(lowerer, input.rank(), [&](size_t dim, Value position) {
    source.move(dim, position);
    const Value fits = (position >= 0) & (position < whole_number(lowerer, input.sizes[dim]));
    is_inside = is_inside ? is_inside & fits : fits;
  });
  const Value element = source.read(is_inside);
  return is_inside
             ? select(is_inside, element, lowerer.operand("value", input.dtype).to(element.dtype()))
             : element;
}

// Of a batch or a single sample with `kAxes` dimensions after the channels.
template <size_t kAxes, bool kReflects>
bool edge_pad_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const std::optional<Dims> sizes =
      padded_sizes(call, kReflects ? std::optional<int64_t>(-1) : std::nullopt);
  return sizes && call.integers("padding").size() == 2 * kAxes &&
         (sizes->size() == kAxes + 1 || sizes->size() == kAxes + 2) && is_real(input) &&
         input.is_contiguous() && input.suggest_memory_format() == at::MemoryFormat::Contiguous &&
         call.give(*sizes, input.scalar_type());
}

bool circular_pad_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = padded_sizes(call, 0);
  const size_t axes = call.integers("pad").size() / 2;
  return sizes && (sizes->size() == axes + 1 || sizes->size() == axes + 2) &&
         call.give(*sizes, call.tensor("self").scalar_type());
}

template <Value (*kInside)(Value position, Value size)>
Value edge_padded_element(Lowerer& lowerer) {
  const View input = lowerer.tensor("self");
  if (element_count(input.sizes) == 0 ||
      std::ranges::any_of(lowerer.quantities(padding_of(lowerer)),
                          [](Quantity amount) { return amount < 0; }))
    return {};
  Displaced source(lowerer, input);
  for_each_padded(lowerer, input.rank(), [&](size_t dim, Value position) {
    source.move(dim, kInside(position, whole_number(lowerer, input.sizes[dim])));
  });
  return source.read();
}

constexpr auto kRearrangings = std::to_array<Entry>({
    {.name = "cat", .rule = cat_rule, .lower = lower_cat, .element = joined_element},
    {.name = "roll", .rule = roll_rule, .lower = lower_roll, .element = rolled_element},
    moving<flipped_element>("flip", flip_rule),
    moving<constant_padded_element>("constant_pad_nd", constant_pad_rule, RecordWhole),
    moving<edge_padded_element<wrapped>>("_pad_circular", circular_pad_rule, RecordWhole),
    moving<edge_padded_element<reflected>>("reflection_pad1d", edge_pad_rule<1, true>),
    moving<edge_padded_element<reflected>>("reflection_pad2d", edge_pad_rule<2, true>),
    moving<edge_padded_element<reflected>>("reflection_pad3d", edge_pad_rule<3, true>),
    moving<edge_padded_element<clamped>>("replication_pad1d", edge_pad_rule<1, false>),
    moving<edge_padded_element<clamped>>("replication_pad2d", edge_pad_rule<2, false>),
    moving<edge_padded_element<clamped>>("replication_pad3d", edge_pad_rule<3, false>),
});

}  // namespace

std::span<const Entry> rearranging_operators() { return kRearrangings; }

}  // namespace kiln
