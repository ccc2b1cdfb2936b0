// Matrix products and attention.
#include <array>
#include <utility>

#include "compiler/lowering/lowering.h"

namespace kiln {
namespace {

View batched(const View& matrix) { return matrix.unsqueezed(matrix.rank() == 2 ? dim_bit(0) : 0); }

Value begin_matrices(Lowerer& lowerer, const View& left, const View& right) {
  const View result = lowerer.result();
  return lowerer.begin_product(
      result.sizes, {.kind = Routine::Kind::Matrices,
                     .dtype = result.dtype,
                     .arrays = {lowerer.array(batched(left)), lowerer.array(batched(right))},
                     .columns = result.sizes.back()});
}

// (left, right), or with kFirst = 1: (addend, left, right, beta, alpha)
template <int kFirst>
bool product(Lowerer& lowerer) {
  const View left = lowerer.tensor(kFirst);
  const View right = lowerer.tensor(kFirst + 1);
  const View result = lowerer.result();
  if (!suits_routine(left) || !suits_routine(right)) return false;
  Value value = begin_matrices(lowerer, left, right);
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

// A shape rule vouches for a call by setting its dtype.
bool is_vouched(const Lowerer& lowerer) { return lowerer.node().promoted != DType::Undefined; }

// (int8 or uint8 left, int8 right)
bool integer_product(Lowerer& lowerer) {
  if (!is_vouched(lowerer)) return false;
  lowerer.store(lowerer.result(), begin_matrices(lowerer, lowerer.tensor(0), lowerer.tensor(1)));
  return true;
}

// (left, int8 [columns, depth], scales [columns])
bool int8_product(Lowerer& lowerer) {
  if (!is_vouched(lowerer)) return false;
  const Value sum = begin_matrices(lowerer, lowerer.tensor(0), lowerer.tensor(1).transposed(0, 1));
  lowerer.store(lowerer.result(), sum * lowerer.load(lowerer.tensor(2)));
  return true;
}

// The weights and their scales are the arguments at these positions.
template <Routine::Kind kKind, int... kWeights>
bool scaled_product(Lowerer& lowerer) {
  if (!is_vouched(lowerer)) return false;
  if (kKind == Routine::Kind::ScaledNibbles && !lowerer.traits().reads_nibbles) return false;
  const View result = lowerer.result();
  lowerer.store(result, lowerer.begin_product(
                            result.sizes, {.kind = kKind,
                                           .dtype = result.dtype,
                                           .arrays = {lowerer.array(batched(lowerer.tensor(0))),
                                                      lowerer.array(lowerer.tensor(kWeights))...},
                                           .columns = result.sizes.back()}));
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
  const View query = lowerer.tensor(args.query);
  if (!is_vouched(lowerer) || !suits_routine(query)) return false;
  const View key = lowerer.tensor(args.query + 1);
  const bool has_seed = std::cmp_less(args.seed(), lowerer.node().arg_count);
  RoutineDraft routine{
      .kind = kind, .dtype = query.dtype, .is_causal = lowerer.flag(args.causal())};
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
    {"_int_mm", integer_product},
    {"_weight_int8pack_mm", int8_product},
    {"_grouped_int8_mm", scaled_product<Routine::Kind::ScaledBytes, 1, 2, 3>},
    {"_weight_int4pack_mm_for_cpu", scaled_product<Routine::Kind::ScaledNibbles, 1, 3>},
    {"_scaled_dot_product_flash_attention_for_cpu", attention},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward},
    {"_dropout_attention", attention},
    {"_dropout_attention_backward", attention_backward},
});

}  // namespace

std::span<const Lowering> product_operators() { return kProducts; }

}  // namespace kiln
