#include "record/effects.h"

#include <algorithm>

namespace kiln {
namespace {

using enum Effects::Flag;

// PyTorch's own tags mark most operators whose results' sizes depend on data.
constexpr auto kEffects = std::to_array<Effects>({
    {"native_batch_norm", 0, {3, 4}, 5},
    {"native_batch_norm.out", 0, {3, 4}, 5},
    {"batch_norm_update_stats", 0, {1, 2}},

    {"binary_cross_entropy", CanFail},
    {"embedding", CanFail | RecordWhole},
    {"embedding_dense_backward", CanFail},
    {"gather", CanFail},
    {"index_select", CanFail},
    {"nll_loss_forward", CanFail},
    {"nll_loss_backward", CanFail},
    {"nll_loss2d_forward", CanFail},
    {"nll_loss2d_backward", CanFail},
    {"scatter.src", CanFail},

    {"index.Tensor", CanFail | Indexes},
    {"index.Tensor_out", Indexes},
    {"_index_put_impl_", Indexes},

    {"_assert_async", CanFail},
    {"_assert_async.msg", CanFail},
    {"_jagged_to_padded_dense_forward", RunsAtOnce},
    {"_padded_dense_to_jagged_forward", RunsAtOnce},
    {"_validate_compressed_sparse_indices", RunsAtOnce},
    {"from_file", RunsAtOnce},

    {"addmm", PrefersOut},
    {"baddbmm", PrefersOut},
    {"bmm", PrefersOut},
    {"mm", PrefersOut},

    {"_convolution", RecordWhole},
    {"convolution", RecordWhole},
    {"convolution_backward", RecordWhole},

    {"dot", KeepsZero},
    {"vdot", KeepsZero},

    {"bucketize.Scalar", Promotes},
    {"searchsorted.Scalar", Promotes},
    {"isin.Scalar_Tensor", Promotes},
    {"isin.Tensor_Scalar", Promotes},
    {"mode.values", RecordWhole},
    {"_stack", Decompose},

});

}  // namespace

Effects find_effects(std::string_view name) {
  const auto* found = std::ranges::find(kEffects, name, &Effects::name);
  return found == kEffects.end() ? Effects{} : *found;
}

}  // namespace kiln
