#include "device/packed_sequences.h"

#include <ATen/ops/_pack_padded_sequence_backward_native.h>
#include <ATen/ops/_pack_padded_sequence_native.h>
#include <ATen/ops/_pad_packed_sequence_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <numeric>

#include "capture/captured_call.h"
#include "device/kernels.h"
#include "record/host_operands.h"
#include "support/torch_versions.h"

namespace kiln {
namespace {

using at::Tensor;
using Counts = std::vector<int64_t>;

// Lengths or batch sizes. Empty unless they are positive and never grow.
Counts descending_counts(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || !is_plain(tensor) || is_placeholder(tensor) ||
      tensor.dim() != 1 || tensor.scalar_type() != at::kLong || tensor.is_neg())
    return {};
  Counts counts(tensor.size(0));
  for (int64_t at = 0; at < std::ssize(counts); ++at)
    counts[at] = tensor.const_data_ptr<int64_t>()[at * tensor.stride(0)];
  if (counts.empty() || counts.back() <= 0 || !std::ranges::is_sorted(counts, std::greater<>()))
    return {};
  return counts;
}

// From lengths to batch sizes, and back.
Counts conjugate(const Counts& counts) {
  Counts others(counts.front());
  auto longer = std::ssize(counts);
  for (int64_t at = 0; at < std::ssize(others); ++at) {
    while (counts[longer - 1] <= at) --longer;
    others[at] = longer;
  }
  return others;
}

Tensor host_tensor(const Counts& numbers) {
  Tensor tensor = at::empty({std::ssize(numbers)}, at::kLong);
  std::ranges::copy(numbers, tensor.mutable_data_ptr<int64_t>());
  return tensor;
}

// ATen's kernels handle all other calls, including the invalid ones.
bool can_gather(const Tensor& tensor) {
  return is_kiln(tensor) && is_plain(tensor) && tensor.numel() > 0 &&
         !torch_versions::is_subclass_like(tensor) && !tensor._fw_grad(0).defined() &&
         !is_transforming();
}

// For each packed row, its row in a padded batch that has these strides.
Counts padded_rows(const Counts& batch_sizes, int64_t time_stride, int64_t member_stride) {
  Counts rows;
  for (int64_t time = 0; time < std::ssize(batch_sizes); ++time) {
    for (int64_t member = 0; member < batch_sizes[time]; ++member)
      rows.push_back(time * time_stride + member * member_stride);
  }
  return rows;
}

// A batch that is transposed in memory is gathered in place, without a copy first.
Tensor packed_rows(const Tensor& by_time, const Counts& batch_sizes) {
  const bool is_transposed = by_time.stride(0) < by_time.stride(1);
  const Counts rows = is_transposed ? padded_rows(batch_sizes, 1, by_time.size(0))
                                    : padded_rows(batch_sizes, by_time.size(1), 1);
  // The vmap behind `is_grads_batched` has no rule for flatten().
  Dims sizes(by_time.sizes().slice(1));
  sizes[0] *= by_time.size(0);
  return (is_transposed ? by_time.transpose(0, 1) : by_time)
      .reshape(sizes)
      .index_select(0, host_tensor(rows).to(by_time.device()));
}

// Its gradient is a gather too, where autograd would scatter.
class PadFunction : public torch::autograd::Function<PadFunction> {
 public:
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& data,
                        const Counts& batch_sizes, int64_t steps, const at::Scalar& padding) {
    context->saved_data["batch_sizes"] = batch_sizes;
    const int64_t batch = batch_sizes.front();
    Counts sources(steps * batch, -1);
    int64_t source = 0;
    for (const int64_t row : padded_rows(batch_sizes, batch, 1)) sources[row] = source++;

    const Tensor indices = host_tensor(sources).to(data.device());
    const Tensor rows = data.index_select(0, indices.clamp_min(0)).unflatten(0, {steps, batch});
    Dims sizes(rows.dim(), 1);
    sizes[0] = steps;
    sizes[1] = batch;
    return at::where(indices.view(sizes).lt(0), at::full({}, padding, data.options()), rows);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& grads) {
    return {packed_rows(grads[0], context->saved_data["batch_sizes"].toIntVector()), {}, {}, {}};
  }
};

std::tuple<Tensor, Tensor> pack_sequences(const Tensor& input, const Tensor& given_lengths,
                                          bool is_batch_first) {
  const Tensor lengths = operand_on_host(given_lengths);
  const Counts counts = descending_counts(lengths);
  if (counts.empty() || !can_gather(input) || input.dim() < 2 ||
      std::ssize(counts) != input.size(is_batch_first ? 0 : 1) ||
      counts.front() > input.size(is_batch_first ? 1 : 0))
    return at::native::_pack_padded_sequence(input, lengths, is_batch_first);
  const Counts batch_sizes = conjugate(counts);
  return {packed_rows(is_batch_first ? input.transpose(0, 1) : input, batch_sizes),
          host_tensor(batch_sizes)};
}

Tensor pack_sequences_backward(const Tensor& grad, c10::SymIntArrayRef input_sizes,
                               const Tensor& batch_sizes, bool is_batch_first) {
  const Counts counts = valid_batch_sizes(batch_sizes, grad);
  const size_t time = is_batch_first ? 1 : 0;
  if (counts.empty() || !can_gather(grad) || input_sizes.size() < 2 ||
      input_sizes[time] < std::ssize(counts) || input_sizes[1 - time] != counts.front() ||
      input_sizes.slice(2) != grad.sym_sizes().slice(1)) {
    return at::native::_pack_padded_sequence_backward_symint(grad, input_sizes, batch_sizes,
                                                             is_batch_first);
  }
  const Tensor padded = PadFunction::apply(grad, counts, input_sizes[time].expect_int(), 0);
  return is_batch_first ? padded.transpose(0, 1) : padded;
}

std::tuple<Tensor, Tensor> pad_sequences(const Tensor& data, const Tensor& batch_sizes,
                                         bool is_batch_first, const at::Scalar& padding,
                                         int64_t total_length) {
  const Counts counts = valid_batch_sizes(batch_sizes, data);
  const int64_t steps = total_length > 0 ? total_length : std::ssize(counts);
  if (counts.empty() || !can_gather(data) || steps < std::ssize(counts)) {
    return at::native::_pad_packed_sequence(data, batch_sizes, is_batch_first, padding,
                                            total_length);
  }
  const Tensor padded = PadFunction::apply(data, counts, steps, padding);
  return {is_batch_first ? padded.transpose(0, 1) : padded, host_tensor(conjugate(counts))};
}

}  // namespace

std::vector<int64_t> valid_batch_sizes(const Tensor& batch_sizes, const Tensor& data) {
  Counts counts = descending_counts(batch_sizes);
  if (counts.empty() || !is_plain(data) || data.dim() == 0 || counts.front() > data.size(0) ||
      std::reduce(counts.begin(), counts.end()) != data.size(0))
    return {};
  return counts;
}

void register_packed_sequences(torch::Library& library) {
  library.impl("_pack_padded_sequence", TORCH_FN(pack_sequences));
  // These two have no derivatives of their own.
  for (torch::Library* level :
       {&library, &new_library("aten", c10::DispatchKey::AutogradPrivateUse1)}) {
    level->impl("_pack_padded_sequence_backward", TORCH_FN(pack_sequences_backward));
    level->impl("_pad_packed_sequence", TORCH_FN(pad_sequences));
  }
}

}  // namespace kiln
