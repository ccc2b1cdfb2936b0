#include "operators/shape_call.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "compiler/lowering/lowering.h"
#include "support/made_once.h"

namespace kiln {
namespace {

struct Range {
  DType dtype;
  double lowest;
  double highest;
};

template <typename T>
constexpr Range range_of() {
  return {c10::CppTypeToScalarType<T>(), std::numeric_limits<T>::lowest(),
          std::numeric_limits<T>::max()};
}

constexpr std::array kRanges{range_of<float>(),
                             range_of<int32_t>(),
                             range_of<int16_t>(),
                             range_of<int8_t>(),
                             range_of<uint8_t>(),
                             Range{DType::Long, -0x1p63, 0x1.fffffffffffffp62},
                             Range{DType::Half, -65504, 65504},
                             Range{DType::BFloat16, -0x1.fep127, 0x1.fep127}};

}  // namespace

const at::Tensor& ShapeCall::tensor(ArgName arg) const {
  const c10::IValue& given = value(arg);
  return given.isTensor() ? given.toTensor() : made_once([] { return at::Tensor(); });
}

Dims ShapeCall::integers(ArgName arg) const { return dims_argument(value(arg)); }

bool ShapeCall::wants_next(ArgName mask) const {
  return value(mask).toListRef()[inference.results.size()].toBool();
}

bool ShapeCall::give(IntArrayRef sizes, DType dtype, c10::MemoryFormat format) {
  if (format == c10::MemoryFormat::ChannelsLast) {
    return give_strided(sizes, c10::get_channels_last_strides_2d(sizes), dtype);
  }
  return format == c10::MemoryFormat::Contiguous &&
         give_strided(sizes, row_major_strides(sizes), dtype);
}

bool ShapeCall::give_strided(IntArrayRef sizes, IntArrayRef strides, DType dtype) {
  Shape& shape = inference.results.emplace_back();
  shape.sizes.append(sizes.begin(), sizes.end());
  shape.strides.append(strides.begin(), strides.end());
  shape.dtype = dtype;
  return true;
}

bool is_real(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() && is_lowerable(tensor.scalar_type());
}

bool matches(const at::Tensor& tensor, IntArrayRef sizes, const at::Tensor& like) {
  return tensor.defined() && tensor.sizes() == sizes && tensor.scalar_type() == like.scalar_type();
}

bool fits(const c10::Scalar& number, DType dtype) {
  const double value = number.toDouble();
  if (c10::isFloatingType(dtype) && !std::isfinite(value)) return true;
  if (dtype == DType::Long && !number.isFloatingPoint()) return true;
  const auto* range = std::ranges::find(kRanges, dtype, &Range::dtype);
  return range == kRanges.end() || (value >= range->lowest && value <= range->highest);
}

bool is_index(const at::Tensor& tensor) {
  return tensor.scalar_type() == DType::Long || tensor.scalar_type() == DType::Int;
}

bool is_plain_along(const ShapeCall& call, const at::Tensor& tensor) {
  return tensor.numel() > 0 && is_lowerable(tensor.scalar_type()) &&
         is_dim_of(call.integer("dim"), tensor);
}

Dims sizes_with(const at::Tensor& tensor, int64_t dim, int64_t size) {
  Dims sizes(tensor.sizes());
  sizes[wrap_dim(dim, sizes.size())] = size;
  return sizes;
}

}  // namespace kiln
