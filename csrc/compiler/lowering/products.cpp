// Matrix products and attention.
#include <array>
#include <utility>

#include "compiler/lowering/lowering.h"

namespace kiln {
namespace {

View batched(const View& matrix) { return matrix.unsqueezed(matrix.rank() == 2 ? dim_bit(0) : 0); }

// (left, right), or with kFirst = 1: (addend, left, right, beta, alpha)
template <int kFirst>
bool product(Lowerer& lowerer) {
  const View left = batched(lowerer.tensor(kFirst));
  const View right = batched(lowerer.tensor(kFirst + 1));
  const View result = lowerer.result();
  if (!suits_routine(left) || !suits_routine(right)) return false;
  Value value =
      lowerer.begin_product(result.sizes, {.kind = Routine::Kind::Matrices,
                                           .arrays = {lowerer.array(left), lowerer.array(right)},
                                           .columns = result.sizes.back()});
  if (kFirst == 1) {
    // A factor of zero ignores what it multiplies, NaN included.
    const auto scaled = [&](Value term, int factor_arg) {
      const Value factor = lowerer.operand(factor_arg, DType::Float);
      return select(equal(factor, 0), 0, term * factor);
    };
    const Value addend = scaled(lowerer.operand(0, DType::Float), 3);
    value = scaled(value, 4) + addend;
  }
  lowerer.store(result, value);
  return true;
}

// The arguments of attention and of its gradient, by position. Kiln's own operators for dropout
// take a seed after the scale.
struct AttentionArgs {
  int query;
  int dropout;

  int causal() const { return dropout + 1; }
  int mask() const { return dropout + 2; }
  int scale() const { return dropout + 3; }
  int seed() const { return dropout + 4; }
};

// With its sizes broadcast to those of the scores.
View expanded_mask(const View& mask, const View& query, const View& key) {
  if (!mask) return mask;
  View expanded = mask.unsqueezed(first_dims(4 - mask.rank()));
  const Quantities sizes{query.sizes[0], query.sizes[1], query.sizes[2], key.sizes[2]};
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (expanded.sizes[dim] == 1) expanded.strides[dim] = 0;
  }
  expanded.sizes = sizes;
  return expanded;
}

bool is_dense_along(const View& view, size_t dim) {
  return view.strides[dim] == 1 || view.sizes[dim] == 1;
}

bool begin_attention(Lowerer& lowerer, Routine::Kind kind, AttentionArgs args,
                     std::span<const View> read, int results) {
  // The shape rule vouches for a call by setting this.
  if (lowerer.node().promoted != DType::Float) return false;
  const View query = lowerer.tensor(args.query);
  const View key = lowerer.tensor(args.query + 1);
  const bool has_seed = std::cmp_less(args.seed(), lowerer.node().arg_count);
  RoutineDraft routine{.kind = kind, .is_causal = lowerer.flag(args.causal())};
  routine.arrays = {lowerer.array(query), lowerer.array(key),
                    lowerer.array(lowerer.tensor(args.query + 2)),
                    lowerer.array(expanded_mask(lowerer.tensor(args.mask()), query, key)),
                    lowerer.array(has_seed ? lowerer.tensor(args.seed()) : View())};
  for (const View& view : read) routine.arrays.push_back(lowerer.array(view));
  for (int index = 0; index < results; ++index) {
    const View result = lowerer.result(index);
    if (result.rank() == 4 && !is_dense_along(result, 2) && !is_dense_along(result, 3))
      return false;
    routine.arrays.push_back(lowerer.array(result, /*is_written=*/true));
  }
  lowerer.begin_routine(std::move(routine));
  lowerer.operand(args.dropout, DType::Double);
  lowerer.operand(args.scale(), DType::Double);
  return true;
}

// (query, key, value, dropout, is_causal, mask?, scale?) -> (output, logsumexp)
bool attention(Lowerer& lowerer) {
  return begin_attention(lowerer, Routine::Kind::Attention, {0, 3}, {}, 2);
}

// (grad, query, key, value, output, logsumexp, dropout, is_causal, mask?, scale?)
bool attention_backward(Lowerer& lowerer) {
  const std::array read{lowerer.tensor(4), lowerer.tensor(5), lowerer.tensor(0)};
  return begin_attention(lowerer, Routine::Kind::AttentionBackward, {1, 6}, read, 3);
}

constexpr auto kProducts = std::to_array<Lowering>({
    {"mm", product<0>},
    {"mm.out", product<0>},
    {"bmm", product<0>},
    {"bmm.out", product<0>},
    {"addmm", product<1>},
    {"addmm.out", product<1>},
    {"baddbmm", product<1>},
    {"_scaled_dot_product_flash_attention_for_cpu", attention},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward},
    {"_dropout_attention", attention},
    {"_dropout_attention_backward", attention_backward},
});

}  // namespace

std::span<const Lowering> product_operators() { return kProducts; }

}  // namespace kiln
