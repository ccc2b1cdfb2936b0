// Operators that ATen runs, but whose results or effects Kiln knows.
#include <array>

#include "operators/tables.h"

namespace kiln {
namespace {

bool topk_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const int64_t count = call.integer("k");
  if (!is_real(input) || !is_plain_along(call, input) || count < 0 ||
      count > input.size(call.integer("dim"))) {
    return false;
  }
  const Dims sizes = sizes_with(input, call.integer("dim"), count);
  return call.give(sizes, input.scalar_type()) && call.give(sizes, DType::Long);
}

bool sort_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  return is_plain_along(call, input) && input.is_contiguous() && call.give_like(input) &&
         call.give(input.sizes(), DType::Long);
}

bool histogram_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const at::Tensor& out = call.tensor("out");
  const c10::IValue& low = call.value("min");
  const c10::IValue& high = call.value("max");
  // A bound may overflow 16 bits.
  return is_real(input) && input.element_size() > 2 && low.isInt() && high.isInt() &&
         low.toInt() <= high.toInt() && out.numel() > 0 &&
         matches(out, call.integer("bins"), input) && out.is_contiguous() && call.give_like(out);
}

bool isin_rule(ShapeCall& call) {
  return is_index(call.tensor("elements")) && is_index(call.tensor("test_elements")) &&
         call.give(call.tensor("elements").sizes(), DType::Bool);
}

constexpr auto kUnlowered = std::to_array<Entry>({
    {"topk", topk_rule},
    {"sort.stable", sort_rule},
    {"histc.out", histogram_rule, nullptr, CanFail},
    {"isin.Tensor_Tensor", isin_rule},

    {.name = "index.Tensor_out", .effects = Indexes},

    {.name = "_jagged_to_padded_dense_forward", .effects = RunsAtOnce},
    {.name = "_padded_dense_to_jagged_forward", .effects = RunsAtOnce},
    {.name = "_validate_compressed_sparse_indices", .effects = RunsAtOnce},
    {.name = "from_file", .effects = RunsAtOnce},

    // Before 2.13, PyTorch does not tag their sizes as depending on data.
    {.name = "_unique", .effects = RunsAtOnce},
    {.name = "_unique.out", .effects = RunsAtOnce},

    // Pivots count from 1. Given a probe's zeros, LAPACK writes outside its matrices.
    {.name = "linalg_ldl_solve", .effects = RunsAtOnce},
    {.name = "linalg_ldl_solve.out", .effects = RunsAtOnce},
    {.name = "linalg_lu_solve", .effects = RunsAtOnce},
    {.name = "linalg_lu_solve.out", .effects = RunsAtOnce},
    {.name = "lu_unpack", .effects = RunsAtOnce},
    {.name = "lu_unpack.out", .effects = RunsAtOnce},

    {.name = "dot", .effects = KeepsZero},
    {.name = "vdot", .effects = KeepsZero},

    {.name = "bucketize.Scalar", .effects = UsesDefaultDtype},
    {.name = "searchsorted.Scalar", .effects = UsesDefaultDtype},
    {.name = "isin.Scalar_Tensor", .effects = UsesDefaultDtype},
    {.name = "isin.Tensor_Scalar", .effects = UsesDefaultDtype},

    {.name = "mode.values", .effects = RecordWhole},
    {.name = "_stack", .effects = Decompose},
});

}  // namespace

std::span<const Entry> unlowered_operators() { return kUnlowered; }

}  // namespace kiln
