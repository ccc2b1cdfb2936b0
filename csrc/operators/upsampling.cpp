// Nearest and linear upsampling of images and of signals, which may also shrink them.
#include <algorithm>
#include <array>
#include <cmath>

#include "operators/resampling.h"

namespace kiln {
namespace {

// A signal is an image of one row.
ArgName scale_name(size_t rank, size_t axis) {
  if (rank == 3) return "scales";
  return axis == 0 ? "scales_h" : "scales_w";
}

// ATen chooses between two kernels by the layout and the sizes. One has shortcuts that ignore the
// scale, and the other computes in the image's dtype.
template <typename Real>
bool kernels_agree(const UpsampledAxis& upsampled) {
  const auto anchor = static_cast<Real>(anchor_of(upsampled.sampling));
  const int64_t ratio = upsampled.positions / upsampled.pixels;
  const bool has_shortcut = upsampled.sampling == Sampling::Nearest && ratio <= 2 &&
                            upsampled.positions % upsampled.pixels == 0;
  const Real step = upsampled.step<Real>();
  for (int64_t position = 0; position < upsampled.positions; ++position) {
    const int64_t pixel = upsampled.nearest(position);
    const Real place = std::fma(step, static_cast<Real>(position) + anchor, -anchor);
    if (pixel != upsampled.pixel_at(double{std::max<Real>(place, 0)} + anchor) ||
        (has_shortcut && pixel != position / ratio)) {
      return false;
    }
  }
  return true;
}

// Otherwise ATen runs the call, in eager's layout.
bool takes_known_pixels(const ShapeCall& call, Sampling sampling, DType dtype, IntArrayRef input,
                        IntArrayRef output) {
  for (size_t dim = 2; dim < input.size(); ++dim) {
    const c10::IValue& given = call.value(scale_name(input.size(), dim - 2));
    const UpsampledAxis upsampled{sampling, input[dim], output[dim],
                                  given.isNone() ? 0 : given.toDouble()};
    if (!(upsampled.step<double>() <= kMaxImageSide) || upsampled.positions > kMaxImageSide)
      return false;
    if (is_linear(sampling)) continue;
    if (!(dtype == DType::Double ? kernels_agree<double>(upsampled)
                                 : kernels_agree<float>(upsampled)))
      return false;
  }
  return true;
}

template <Sampling kSampling>
bool upsampling_rule(ShapeCall& call) {
  const bool is_gradient = call.has("grad_output");
  const at::Tensor& source = call.tensor(is_gradient ? "grad_output" : "self");
  const size_t rank = call.has("scales") ? 3 : 4;
  const Dims input = is_gradient ? call.integers("input_size") : Dims(source.sizes());
  if (!is_real(source) || input.size() != rank) return false;
  Dims output{input[0], input[1]};
  output.append(call.integers("output_size"));
  if (output.size() != rank || std::ranges::min(input) < 1 || std::ranges::min(output) < 1 ||
      (is_gradient && source.sizes() != IntArrayRef(output))) {
    return false;
  }
  call.give(is_gradient ? input : output, source.scalar_type(), source.suggest_memory_format());
  return !takes_known_pixels(call, kSampling, source.scalar_type(), input, output) ||
         validate_resampling(call, source);
}

// Empty if there is none.
Value read_scale(Lowerer& lowerer, size_t rank, size_t axis) {
  return rank == 3 && axis == 0 ? Value() : lowerer.operand(scale_name(rank, axis), DType::Double);
}

// The pixels on either side of a position, and the second one's weight.
struct Between {
  Value first;
  Value second;
  Value share;
};

// The arithmetic of UpsampledAxis, in a kernel.
Between locate(Lowerer& lowerer, Sampling sampling, size_t axis, DType dtype) {
  const Value pixels = lowerer.number(lowerer.tensor("self").sizes[2 + axis], dtype);
  const Value positions = lowerer.number(lowerer.result().sizes[2 + axis], dtype);
  Value step = pixels / positions;
  if (sampling == Sampling::LinearCorners) {
    step = (pixels - 1) / maximum(positions - 1, 1);
  } else if (const Value scale = read_scale(lowerer, 4, axis)) {
    step = select(scale > 0, (1 / scale).to(dtype), step);
  }
  const auto pixel_at = [&](Value place) {
    return unary(Prim::Floor, minimum(place.to(DType::Float), (pixels - 1).to(DType::Float)));
  };
  const auto widened = [](Value pixel) { return pixel.to(DType::Int).to(DType::Long); };
  const Value position = lowerer.index_along(2 + axis).to(DType::Int).to(dtype);
  const double anchor = anchor_of(sampling);
  if (!is_linear(sampling)) return {.first = widened(pixel_at((position + anchor) * step))};

  const Value copies = equal(pixels, positions);
  // A double holds the product of floats, so every CPU rounds it once, as eager's does.
  const Value wide_step = step.to(DType::Double);
  const Value exact =
      mul_add(wide_step, (position + anchor).to(DType::Double), wide_step.constant(-anchor));
  const Value place = select(copies, position, maximum(exact.to(dtype), 0));
  const Value first = pixel_at(place).to(dtype);
  const Value second = select(copies, first, minimum(first + 1, pixels - 1));
  return {widened(first), widened(second), clamp(place - first, 0, 1)};
}

// With the channels innermost, one pixel's coordinates serve whole vectors, and what follows can
// fuse.
void lower_by_pixels(Lowerer& lowerer, Sampling sampling) {
  const View result = lowerer.result();
  lowerer.begin(result.sizes);
  const DType dtype = is_linear(sampling) ? math_dtype(result.dtype) : DType::Float;
  const Between rows = locate(lowerer, sampling, 0, dtype);
  const Between columns = locate(lowerer, sampling, 1, dtype);
  const Pixels pixels(lowerer, lowerer.tensor("self"));
  if (!is_linear(sampling)) {
    lowerer.store(result, pixels.at(rows.first, columns.first));
    return;
  }
  const auto mix = [](Value first, Value second, Value share) {
    return mul_add(second, share, first * (1 - share));
  };
  const auto along = [&](Value row) {
    const Value left = pixels.at(row, columns.first);
    return mix(left, pixels.at(row, columns.second), columns.share);
  };
  const Value upper = along(rows.first);
  lowerer.store(result, mix(upper, along(rows.second), rows.share));
}

template <Sampling kSampling>
bool lower_upsampling(Lowerer& lowerer) {
  if (!lowerer.is_validated()) return false;
  const bool is_gradient = lowerer.has("grad_output");
  const View source = lowerer.tensor(is_gradient ? "grad_output" : "self");
  const Sampling sampling =
      is_linear(kSampling) && lowerer.flag("align_corners") ? Sampling::LinearCorners : kSampling;
  if (!is_gradient && source.rank() == 4 && has_channels_inside(source) &&
      has_channels_inside(lowerer.result())) {
    lower_by_pixels(lowerer, sampling);
    return true;
  }
  const auto kind = is_gradient ? Handwritten::Kind::ResampleBackward : Handwritten::Kind::Resample;
  lower_resampling(lowerer, {.kind = kind, .sampling = sampling}, source, {},
                   [&](size_t axis) { return read_scale(lowerer, source.rank(), axis); });
  return true;
}

template <Sampling kSampling>
constexpr Entry upsampling(std::string_view name) {
  return {.name = name,
          .rule = upsampling_rule<kSampling>,
          .lower = lower_upsampling<kSampling>,
          .role = Role::Upsampling};
}

constexpr auto kUpsamplings = std::to_array<Entry>({
    upsampling<Sampling::Nearest>("upsample_nearest1d"),
    upsampling<Sampling::Nearest>("upsample_nearest1d_backward"),
    upsampling<Sampling::Nearest>("upsample_nearest2d"),
    upsampling<Sampling::Nearest>("upsample_nearest2d_backward"),
    upsampling<Sampling::NearestCenter>("_upsample_nearest_exact1d"),
    upsampling<Sampling::NearestCenter>("_upsample_nearest_exact1d_backward"),
    upsampling<Sampling::NearestCenter>("_upsample_nearest_exact2d"),
    upsampling<Sampling::NearestCenter>("_upsample_nearest_exact2d_backward"),
    upsampling<Sampling::Linear>("upsample_linear1d"),
    upsampling<Sampling::Linear>("upsample_linear1d_backward"),
    upsampling<Sampling::Linear>("upsample_bilinear2d"),
    upsampling<Sampling::Linear>("upsample_bilinear2d_backward"),
});

}  // namespace

std::span<const Entry> upsampling_operators() { return kUpsamplings; }

}  // namespace kiln
