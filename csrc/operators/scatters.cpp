// Operators that write where indices say. A first piece checks the indices, so that the writes can
// share a kernel with whatever computes their values.
#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <array>
#include <limits>
#include <optional>

#include "operators/picking.h"

namespace kiln {
namespace {

struct Combination {
  std::string_view name;
  Prim prim;
  double neutral;
};

constexpr auto kCombinations = std::to_array<Combination>({
    {"sum", Prim::ScatterAdd, 0},
    {"prod", Prim::ScatterMul, 1},
    {"amin", Prim::ScatterMin, std::numeric_limits<double>::infinity()},
    {"amax", Prim::ScatterMax, -std::numeric_limits<double>::infinity()},
});

// In place, eager refuses most overlaps.
bool give_scattered(ShapeCall& call) {
  const at::Tensor& target = call.tensor("self");
  if (call.written_arg < 0)
    return call.give_like(target) && call.mark_validated(target.scalar_type());
  const auto is_alias = [&](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().is_alias_of(target);
  };
  for (const c10::IValue& value : call.args.slice(1)) {
    if (value.isList() ? std::ranges::any_of(value.toListRef(), is_alias) : is_alias(value))
      return false;
  }
  return has_distinct_elements(target.sizes(), target.strides()) &&
         call.mark_validated(target.scalar_type()) &&
         call.give_strided(target.sizes(), target.strides(), target.scalar_type());
}

// Eager sums bfloat16 and float16 in float32 on some paths, and rounds each step on others.
bool can_scatter(const Lowerer& lowerer, Prim prim) {
  const DType dtype = lowerer.result().dtype;
  return lowerer.is_validated() &&
         (prim == Prim::Scatter || (math_dtype(dtype) == dtype && dtype != DType::Bool));
}

// `find` gives the destination in a piece of `sizes`. Checks it, and fills a new result from
// "self".
template <typename Find>
void prepare_scatter(Lowerer& lowerer, const Quantities& sizes, const Find& find) {
  lowerer.begin(sizes);
  find();
  if (lowerer.node().first_result == lowerer.node().end_operand) return;
  lowerer.begin(lowerer.result().sizes);
  lowerer.store(lowerer.result(), lowerer.load(lowerer.tensor("self")));
}

template <typename Find, typename Compute>
void write_scattered(Lowerer& lowerer, Prim prim, const Quantities& sizes, const Find& find,
                     const Compute& compute) {
  lowerer.begin(sizes);
  lowerer.follow_checks();
  const Picking place = find();
  lowerer.scatter(prim, place.first, place.offset, compute());
}

bool scatter_rule(ShapeCall& call) {
  if (!has_fitting_index(call)) return false;
  const at::Tensor& target = call.tensor("self");
  if (call.has("value")) {
    return !call.value("value").isComplexDouble() &&
           fits(call.value("value").toScalar(), target.scalar_type()) && give_scattered(call);
  }
  const at::Tensor& source = call.tensor("src");
  const bool knows_reduction =
      !call.has("reduce") || call.value("reduce").toStringView() == "mean" ||
      std::ranges::count(kCombinations, call.value("reduce").toStringView(), &Combination::name) >
          0;
  return knows_reduction && source.dtype() == target.dtype() &&
         std::ranges::equal(call.tensor("index").sizes(), source.sizes(), std::less_equal()) &&
         give_scattered(call);
}

// With `neutral`, the elements that are written start from that.
bool scatter_along(Lowerer& lowerer, Prim prim, std::optional<double> neutral = std::nullopt) {
  if (!can_scatter(lowerer, prim)) return false;
  const View target = lowerer.result();
  const View positions = lowerer.tensor("index");
  const size_t dim = wrap_dim(lowerer.integer("dim"), target.rank());
  const auto cropped = [&](View view) {
    view.sizes = positions.sizes;
    return view;
  };
  const auto find = [&] {
    return Picking{cropped(target).first_along(dim),
                   lowerer.checked_offset(target, dim, lowerer.load(positions))};
  };
  prepare_scatter(lowerer, positions.sizes, find);
  if (neutral) {
    write_scattered(lowerer, Prim::Scatter, positions.sizes, find,
                    [&] { return lowerer.constant(*neutral, target.dtype); });
  }
  write_scattered(lowerer, prim, positions.sizes, find, [&] {
    return lowerer.has("value") ? lowerer.operand("value", target.dtype)
                                : lowerer.load(cropped(lowerer.tensor("src")));
  });
  return true;
}

template <Prim kPrim>
bool lower_scatter(Lowerer& lowerer) {
  return scatter_along(lowerer, kPrim);
}

bool lower_scatter_reduce(Lowerer& lowerer) {
  const auto* found = std::ranges::find(kCombinations, lowerer.text("reduce"), &Combination::name);
  if (found == kCombinations.end()) return false;
  if (lowerer.flag("include_self")) return scatter_along(lowerer, found->prim);
  return (std::isfinite(found->neutral) || c10::isFloatingType(lowerer.result().dtype)) &&
         scatter_along(lowerer, found->prim, found->neutral);
}

// For index_add and index_copy.
bool slices_rule(ShapeCall& call) {
  const at::Tensor& target = call.tensor("self");
  const at::Tensor& index = call.tensor("index");
  return is_plain_along(call, target) && is_index(index) && index.dim() == 1 &&
         matches(call.tensor("source"), sizes_with(target, call.integer("dim"), index.numel()),
                 target) &&
         give_scattered(call);
}

bool index_add_rule(ShapeCall& call) {
  const at::Tensor& target = call.tensor("self");
  const c10::IValue& alpha = call.value("alpha");
  return (alpha.isInt() || (alpha.isDouble() && is_real(target))) &&
         is_lowerable(target.scalar_type()) && fits(alpha.toScalar(), target.scalar_type()) &&
         slices_rule(call);
}

bool index_copy_rule(ShapeCall& call) {
  return call.tensor("index").scalar_type() == DType::Long && slices_rule(call);
}

template <Prim kPrim>
bool lower_slices(Lowerer& lowerer) {
  if (!can_scatter(lowerer, kPrim)) return false;
  const View target = lowerer.result();
  const View source = lowerer.tensor("source");
  const size_t dim = wrap_dim(lowerer.integer("dim"), target.rank());
  const auto find = [&] {
    const Value position = lowerer.load(along(lowerer.tensor("index"), dim, target));
    return Picking{target.first_along(dim), lowerer.checked_offset(target, dim, position)};
  };
  prepare_scatter(lowerer, source.sizes, find);
  write_scattered(lowerer, kPrim, source.sizes, find, [&] {
    const Value written = lowerer.load(source);
    return lowerer.has("alpha") ? written * lowerer.operand("alpha", target.dtype) : written;
  });
  return true;
}

bool index_put_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = picked_sizes(call);
  const at::Tensor& values = call.tensor("values");
  return sizes && values.dtype() == call.tensor("self").dtype() &&
         at::is_expandable_to(values.sizes(), *sizes) && give_scattered(call);
}

// As picked_sizes() finds them.
Quantities sizes_of_picked(const View& target, const std::vector<View>& indices) {
  Quantities sizes;
  Quantities picked;
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    const View& index = indices[dim];
    if (!index) sizes.push_back(target.sizes[dim]);
    if (index.rank() > picked.size())
      picked.insert(picked.begin(), index.rank() - picked.size(), 1);
    for (size_t at = 0; at < index.rank(); ++at) {
      if (index.sizes[at] != 1) picked[picked.size() - index.rank() + at] = index.sizes[at];
    }
  }
  sizes.append(picked);
  sizes.append(target.sizes.begin() + indices.size(), target.sizes.end());
  return sizes;
}

bool lower_index_put(Lowerer& lowerer) {
  const Prim prim = lowerer.flag("accumulate") ? Prim::ScatterAdd : Prim::Scatter;
  if (!can_scatter(lowerer, prim)) return false;
  const View target = lowerer.result();
  const Quantities sizes = sizes_of_picked(target, lowerer.tensors("indices"));
  const auto find = [&] { return pick(lowerer, target, sizes.size()); };
  prepare_scatter(lowerer, sizes, find);
  write_scattered(lowerer, prim, sizes, find,
                  [&] { return lowerer.load(lowerer.tensor("values")); });
  return true;
}

constexpr auto kScatters = std::to_array<Entry>({
    {"scatter.src", scatter_rule, lower_scatter<Prim::Scatter>, CanFail, Role::Scatter},
    {"scatter_.src", scatter_rule, lower_scatter<Prim::Scatter>, CanFail, Role::Scatter},
    {"scatter.value", scatter_rule, lower_scatter<Prim::Scatter>, CanFail, Role::Scatter},
    {"scatter_.value", scatter_rule, lower_scatter<Prim::Scatter>, CanFail, Role::Scatter},
    {"scatter_add", scatter_rule, lower_scatter<Prim::ScatterAdd>, CanFail, Role::Scatter},
    {"scatter_add_", scatter_rule, lower_scatter<Prim::ScatterAdd>, CanFail, Role::Scatter},
    {"scatter_reduce.two", scatter_rule, lower_scatter_reduce, CanFail, Role::Scatter},
    {"scatter_reduce_.two", scatter_rule, lower_scatter_reduce, CanFail, Role::Scatter},
    {"index_add", index_add_rule, lower_slices<Prim::ScatterAdd>, CanFail, Role::Scatter},
    {"index_add_", index_add_rule, lower_slices<Prim::ScatterAdd>, CanFail, Role::Scatter},
    {"index_copy", index_copy_rule, lower_slices<Prim::Scatter>, CanFail, Role::Scatter},
    {"index_copy_", index_copy_rule, lower_slices<Prim::Scatter>, CanFail, Role::Scatter},
    {"_index_put_impl_", index_put_rule, lower_index_put, CanFail | Indexes, Role::Scatter},
});

}  // namespace

std::span<const Entry> scatter_operators() { return kScatters; }

}  // namespace kiln
