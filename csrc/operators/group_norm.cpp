// Group norm, which instance norm also decomposes to. With the channels innermost a group is too
// narrow for vectors, so sums go by channel, a small kernel combines them, and a pointwise one
// follows.
#include <algorithm>
#include <array>

#include "operators/resampling.h"

namespace kiln {
namespace {

constexpr int kForwardTemporaries = 4;
constexpr int kBackwardTemporaries = 6;
// Of the loops [samples, groups, channels of a group, pixels...].
constexpr DimMask kMembers = 4;

// The dtype of the parameters and the statistics, or Undefined if the call is not a plain one.
DType statistics_dtype(const ShapeCall& call, ArgNames vectors) {
  const at::Tensor& input = call.tensor("input");
  const int64_t groups = call.integer("group");
  if (!is_real(input) || input.dim() < 2 || input.numel() == 0 ||
      !input.is_contiguous(input.suggest_memory_format()) ||
      input.suggest_memory_format() == at::MemoryFormat::ChannelsLast3d ||
      call.integer("N") != input.size(0) || call.integer("C") != input.size(1) ||
      call.integer("HxW") != element_count(input.sizes().slice(2)) || groups < 1 ||
      input.size(1) % groups != 0) {
    return DType::Undefined;
  }
  const auto are_all = [&](DType dtype) {
    return std::ranges::all_of(vectors, [&](ArgName arg) {
      const at::Tensor& vector = call.tensor(arg);
      return !vector.defined() ||
             (vector.scalar_type() == dtype && vector.sizes() == IntArrayRef(input.size(1)));
    });
  };
  for (const DType dtype : {input.scalar_type(), math_dtype(input.scalar_type())}) {
    if (are_all(dtype)) return dtype;
  }
  return DType::Undefined;
}

bool validate_with_channel_tables(ShapeCall& call, int count) {
  const at::Tensor& input = call.tensor("input");
  for (int table = 0; table < count; ++table)
    call.give_temporary(input.size(0) * input.size(1), math_dtype(input.scalar_type()));
  return call.mark_validated(input.scalar_type());
}

// Views of a call's tensors that line up with the loops.
class Groups {
 public:
  explicit Groups(Lowerer& lowerer)
      : lowerer_(lowerer),
        members_(lowerer.tensor("input").sizes[1] / lowerer.quantity("group")),
        input_(batch(lowerer.tensor("input"))),
        pixel_dims_(first_dims(input_.rank()) & ~first_dims(3)),
        dtype_(math_dtype(input_.dtype)) {}

  const View& input() const { return input_; }
  View batch(const View& view) const { return view.split(1, members_); }
  View per_group(const View& view) const { return view.unsqueezed(kMembers | pixel_dims_); }
  View per_channel(const View& view) const {
    return view.split(0, members_).unsqueezed(pixel_dims_ >> 1U);
  }
  // A temporary with a number for each channel of each sample.
  View table(int index) const {
    const Quantities sizes = first_pixels().sizes;
    return lowerer_.temporary(index, sizes, row_major_strides(sizes));
  }
  View first_pixels() const {
    View view = input_;
    for (size_t dim = 3; dim < view.rank(); ++dim) view = view.first_along(dim);
    return view;
  }

  void begin_groups() const { lowerer_.begin(input_.sizes, kMembers | pixel_dims_); }
  void begin_channels() const { lowerer_.begin(input_.sizes, pixel_dims_); }
  void begin_elements() const { lowerer_.begin(input_.sizes); }
  void begin_tables(DimMask reduced) const { lowerer_.begin(first_pixels().sizes, reduced); }

  Value load(const View& view) const { return lowerer_.load(view, dtype_); }
  Value statistic(ArgName arg) const { return load(per_group(lowerer_.tensor(arg))); }
  Value weighted(Value value) const {
    const View weight = lowerer_.tensor("weight");
    return weight ? value * load(per_channel(weight)) : value;
  }
  Value pixel_count() const {
    return lowerer_.number(element_count(input_.sizes) / element_count(first_pixels().sizes),
                           dtype_);
  }

 private:
  Lowerer& lowerer_;
  Quantity members_;
  View input_;
  DimMask pixel_dims_;
  DType dtype_;
};

bool group_norm_rule(ShapeCall& call) {
  const DType dtype = statistics_dtype(call, {"weight", "bias"});
  if (dtype == DType::Undefined) return false;
  const at::Tensor& input = call.tensor("input");
  const Dims groups{input.size(0), call.integer("group")};
  return call.give_strided(input.sizes(), input.strides(), input.scalar_type()) &&
         call.give(groups, dtype) && call.give(groups, dtype) &&
         validate_with_channel_tables(call, kForwardTemporaries);
}

// Stores a group's statistics, and returns the scale of each of its channels.
Value finish_statistics(Lowerer& lowerer, const Groups& groups, Value mean, Value variance) {
  const Value rstd = 1 / sqrt(variance + lowerer.operand("eps", mean.dtype()));
  lowerer.store(groups.per_group(lowerer.result(1)), mean);
  lowerer.store(groups.per_group(lowerer.result(2)), rstd);
  return groups.weighted(rstd);
}

void store_normalized(Lowerer& lowerer, const Groups& groups, Value centered, Value factor) {
  const View bias = lowerer.tensor("bias");
  lowerer.store(
      groups.batch(lowerer.result(0)),
      bias ? mul_add(centered, factor, groups.load(groups.per_channel(bias))) : centered * factor);
}

// Each variance is computed from centered values, so a large mean loses no precision.
void normalize_by_channels(Lowerer& lowerer, const Groups& groups) {
  const View means = groups.table(0);
  const View variances = groups.table(1);
  const View centers = groups.table(2);
  const View factors = groups.table(3);
  groups.begin_channels();
  const Value x = groups.load(groups.input());
  const Value own_mean = lowerer.mean(x);
  lowerer.store(means, own_mean);
  lowerer.store(variances, lowerer.mean(square(x - own_mean)));

  groups.begin_tables(kMembers);
  const Value part = groups.load(means);
  const Value mean = lowerer.mean(part);
  const Value variance = lowerer.mean(groups.load(variances) + square(part - mean));
  lowerer.store(factors, finish_statistics(lowerer, groups, mean, variance));
  lowerer.store(centers, mean);

  groups.begin_elements();
  const Value element = groups.load(groups.input());
  const Value centered = element - groups.load(centers);
  store_normalized(lowerer, groups, centered, groups.load(factors));
}

bool lower_group_norm(Lowerer& lowerer) {
  if (!lowerer.is_validated()) return false;
  const Groups groups(lowerer);
  if (has_channels_inside(lowerer.tensor("input")) || has_channels_inside(lowerer.result(0))) {
    normalize_by_channels(lowerer, groups);
    return true;
  }
  groups.begin_groups();
  const Value x = groups.load(groups.input());
  const Value mean = lowerer.mean(x);
  const Value centered = x - mean;
  const Value variance = lowerer.mean(square(centered));
  store_normalized(lowerer, groups, centered, finish_statistics(lowerer, groups, mean, variance));
  return true;
}

bool group_norm_backward_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("input");
  const DType dtype = statistics_dtype(call, {"weight"});
  if (dtype == DType::Undefined || !matches(call.tensor("grad_out"), input)) return false;
  const at::Tensor& mean = call.tensor("mean");
  const Dims groups{input.size(0), call.integer("group")};
  if (mean.scalar_type() != dtype || !matches(mean, groups, mean) ||
      !matches(call.tensor("rstd"), mean)) {
    return false;
  }
  call.wants_next("output_mask")
      ? call.give_strided(input.sizes(), input.strides(), input.scalar_type())
      : call.give_undefined();
  for (int parameter = 0; parameter < 2; ++parameter) {
    call.wants_next("output_mask") ? call.give(input.size(1), dtype) : call.give_undefined();
  }
  return validate_with_channel_tables(call, kBackwardTemporaries);
}

bool lower_group_norm_backward(Lowerer& lowerer) {
  if (!lowerer.is_validated()) return false;
  const Groups groups(lowerer);
  const View grads = groups.batch(lowerer.tensor("grad_out"));
  const View sums = groups.table(0);
  const View moments = groups.table(1);

  // Center on each channel's first pixel, because using the mean would split the loop into groups.
  groups.begin_channels();
  const Value grad = groups.load(grads);
  const Value x = groups.load(groups.input());
  lowerer.store(sums, lowerer.sum(grad));
  lowerer.store(moments, lowerer.sum(grad * (x - groups.load(groups.first_pixels()))));

  Value sum;
  Value mean;
  Value rstd;
  Value along_normalized;
  const auto begin_tables = [&](DimMask reduced) {
    groups.begin_tables(reduced);
    sum = groups.load(sums);
    mean = groups.statistic("mean");
    rstd = groups.statistic("rstd");
    const Value shift = groups.load(groups.first_pixels()) - mean;
    along_normalized = mul_add(shift, sum, groups.load(moments)) * rstd;
  };
  // The input's gradient is grad * factor - (x - center) * slope - offset.
  const View result = lowerer.result(0);
  const std::array terms{groups.table(2), groups.table(3), groups.table(4), groups.table(5)};
  const auto& [factors, centers, slopes, offsets] = terms;
  if (result) {
    begin_tables(kMembers);
    const Value scale = rstd / groups.pixel_count();
    lowerer.store(factors, groups.weighted(rstd));
    lowerer.store(centers, mean);
    lowerer.store(slopes, lowerer.mean(groups.weighted(along_normalized)) * scale * rstd);
    lowerer.store(offsets, lowerer.mean(groups.weighted(sum)) * scale);
  }
  // The parameters go first, which leaves the input's gradient open to fuse with what follows.
  if (lowerer.result(1) || lowerer.result(2)) {
    begin_tables(dim_bit(0));
    if (const View weight = lowerer.result(1))
      lowerer.store(groups.per_channel(weight), lowerer.sum(along_normalized));
    if (const View bias = lowerer.result(2))
      lowerer.store(groups.per_channel(bias), lowerer.sum(sum));
  }
  if (!result) return true;
  groups.begin_elements();
  const Value element = groups.load(groups.input());
  const Value centered = element - groups.load(centers);
  const Value slope = groups.load(slopes);
  const Value taken = mul_add(centered, slope, groups.load(offsets));
  const Value incoming = groups.load(grads);
  lowerer.store(groups.batch(result), mul_add(incoming, groups.load(factors), -taken));
  return true;
}

constexpr auto kGroupNorms = std::to_array<Entry>({
    {"native_group_norm", group_norm_rule, lower_group_norm},
    {"native_group_norm_backward", group_norm_backward_rule, lower_group_norm_backward},
});

}  // namespace

std::span<const Entry> group_norm_operators() { return kGroupNorms; }

}  // namespace kiln
