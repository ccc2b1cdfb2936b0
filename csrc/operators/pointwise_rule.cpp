// The rule for every entry of the pointwise tables: broadcasting, promotion and eager's strides.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "operators/pointwise.h"

namespace kiln {
namespace {

using Tensors = c10::SmallVector<const at::Tensor*, 4>;

bool is_either(const c10::IValue& value, std::string_view first, std::string_view second) {
  return value.isString() && (value.toStringView() == first || value.toStringView() == second);
}

// Negative if `inner` should stay inside `outer`. The first operand that moves along both decides.
int compare_loops(IntArrayRef sizes, const Tensors& tensors, int64_t inner, int64_t outer) {
  const auto stride = [&](const at::Tensor& tensor, int64_t dim) {
    const int64_t own = dim - (std::ssize(sizes) - tensor.dim());
    return own < 0 || tensor.sizes()[own] != sizes[dim] ? 0 : tensor.strides()[own];
  };
  for (const at::Tensor* tensor : tensors) {
    const int64_t first = stride(*tensor, inner);
    const int64_t second = stride(*tensor, outer);
    if (first == 0 || second == 0) continue;
    if (first != second) return first < second ? -1 : 1;
    if (sizes[inner] > sizes[outer]) return 1;
  }
  return 0;
}

// The order in which TensorIterator nests its loops, innermost first. It is an insertion sort.
Dims loop_order(IntArrayRef sizes, const Tensors& tensors) {
  const auto rank = std::ssize(sizes);
  Dims order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  for (int64_t next = 1; next < rank; ++next) {
    int64_t moving = next;
    for (int64_t at = next - 1; at >= 0; --at) {
      const int verdict = compare_loops(sizes, tensors, order[at], order[moving]);
      if (verdict < 0) break;
      if (verdict == 0) continue;
      std::swap(order[at], order[moving]);
      moving = at;
    }
  }
  return order;
}

Dims result_strides(IntArrayRef sizes, const Tensors& tensors, bool has_number) {
  const auto all = [&](const auto& predicate) {
    return std::ranges::all_of(tensors,
                               [&](const at::Tensor* tensor) { return predicate(*tensor); });
  };
  if (!has_number && all([&](const at::Tensor& tensor) { return tensor.sizes() == sizes; })) {
    if (all([](const at::Tensor& tensor) { return tensor.is_contiguous(); })) {
      return row_major_strides(sizes);
    }
    if (all([](const at::Tensor& tensor) {
          return tensor.is_contiguous(at::MemoryFormat::ChannelsLast);
        })) {
      return Dims(c10::get_channels_last_strides_2d(sizes));
    }
    const IntArrayRef first = tensors.front()->strides();
    if (all([&](const at::Tensor& tensor) {
          return tensor.is_non_overlapping_and_dense() && tensor.strides() == first;
        })) {
      return Dims(first);
    }
  }
  const Dims order = loop_order(sizes, tensors);
  if (std::ranges::is_sorted(order, std::greater<>())) return row_major_strides(sizes);
  Dims strides(sizes.size());
  int64_t stride = 1;
  for (const int64_t dim : order) {
    strides[dim] = stride;
    stride *= sizes[dim];
  }
  return strides;
}

class PointwiseRule {
 public:
  explicit PointwiseRule(ShapeCall& call) : call_(call), entry_(*call.op.lowering->pointwise) {}

  bool run() {
    for (size_t arg = 0; arg < entry_.signature.size(); ++arg) {
      if (!take(entry_.signature[arg], call_.args[arg])) return false;
    }
    if (tensors_.empty() || !promote() || !check_numbers()) return false;
    call_.inference.promoted = common_;
    call_.inference.can_fail = has(Pointwise::Divides) && !c10::isFloatingType(common_);
    const DType dtype = has(Pointwise::ToBool) ? DType::Bool : common_;
    return call_.written_arg >= 0 ? write_into(call_.written(), dtype) : give(dtype);
  }

 private:
  bool has(Pointwise::Trait trait) const { return (entry_.traits & trait) == trait; }

  bool give(DType dtype) {
    return call_.give_strided(sizes_, result_strides(sizes_, tensors_, has_number_), dtype);
  }

  bool broadcast(const at::Tensor& tensor) {
    const IntArrayRef sizes = tensor.sizes();
    if (sizes.size() > sizes_.size())
      sizes_.insert(sizes_.begin(), sizes.size() - sizes_.size(), 1);
    for (size_t back = 1; back <= sizes.size(); ++back) {
      int64_t& size = sizes_[sizes_.size() - back];
      const int64_t own = sizes[sizes.size() - back];
      if (size != 1 && own != 1 && own != size) return false;
      if (size == 1) size = own;
    }
    tensors_.push_back(&tensor);
    return true;
  }

  bool take(char letter, const c10::IValue& value) {
    if (letter == '-') return true;
    if (letter == 'm') return is_either(value, "floor", "trunc");
    if (letter == 'a') return is_either(value, "none", "tanh");
    const bool promotes = letter == 'x' || letter == 'X' || letter == 'y' || letter == 'w';
    if (value.isNone()) return letter == 'y' && !std::exchange(has_none_, true);
    if (!value.isTensor()) {
      if (!value.isDouble() && !value.isInt() && !value.isBool()) return false;
      if (promotes) promotion_ = at::native::update_result_type_state(value.toScalar(), promotion_);
      has_number_ |= letter == 'x' || letter == 'X';
      return !(value.isBool() && has(Pointwise::NoBoolOperand));
    }

    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined() || !is_lowerable(tensor.scalar_type()) || !broadcast(tensor))
      return false;
    const bool is_bool = tensor.scalar_type() == DType::Bool;
    if (promotes) {
      promotion_ = at::native::update_result_type_state(tensor, promotion_);
      if (first_dtype_ == DType::Undefined) first_dtype_ = tensor.scalar_type();
      has_mixed_dtypes_ |= tensor.scalar_type() != first_dtype_;
      return !(is_bool && has(Pointwise::NoBoolOperand));
    }
    return letter == 'c' ? is_bool : letter == 'v' || (letter == 'f' && tensor.dim() == 0);
  }

  bool promote() {
    if (has_mixed_dtypes_ && !has(Pointwise::Promotes)) return false;
    common_ = at::native::result_type(promotion_);
    if (has(Pointwise::ToFloat) && !c10::isFloatingType(common_)) {
      common_ = c10::get_default_dtype_as_scalartype();
    }
    if (c10::isFloatingType(common_)) return has(Pointwise::OnFloats);
    return has(common_ == DType::Bool ? Pointwise::OnBool : Pointwise::OnIntegers);
  }

  bool check_numbers() const {
    std::array<double, 2> numbers{};
    size_t count = 0;
    for (size_t arg = 0; arg < entry_.signature.size(); ++arg) {
      const char letter = entry_.signature[arg];
      const c10::IValue& value = call_.args[arg];
      if (letter == 'x' || letter == 'X' || letter == '-' || !value.isScalar()) continue;
      const c10::Scalar number = value.toScalar();
      // A negative factor wraps around in uint8.
      const bool wraps = letter == 'p' && common_ == DType::Byte && number.isIntegral(false) &&
                         fits(-number, common_);
      if (letter != 'r' && !wraps && !fits(number, common_)) return false;
      const bool is_float_for_integers = number.isFloatingPoint() && !c10::isFloatingType(common_);
      const bool is_bool_for_numbers = number.isBoolean() && common_ != DType::Bool;
      if (letter == 'p' && (is_float_for_integers || is_bool_for_numbers)) return false;
      if (count < numbers.size()) numbers[count++] = number.toDouble();
    }
    return entry_.accepts == nullptr || entry_.accepts({numbers[0], numbers[1], common_});
  }

  bool write_into(const at::Tensor& out, DType dtype) {
    const bool is_in_place = call_.written_arg == 0;
    const bool may_cast = has(Pointwise::ToBool) || (is_in_place && has(Pointwise::Promotes));
    if (!is_lowerable(out.scalar_type()) ||
        (out.scalar_type() != dtype && !(may_cast && c10::canCast(dtype, out.scalar_type())))) {
      return false;
    }
    if (out.sizes() != IntArrayRef(sizes_)) {
      return !is_in_place && out.numel() == 0 && give(out.scalar_type());
    }
    if (at::has_internal_overlap(out) == at::MemOverlap::Yes) return false;
    for (const at::Tensor* tensor : tensors_) {
      if (at::get_overlap_status(out, *tensor) == at::MemOverlapStatus::Partial) return false;
    }
    return call_.give_strided(out.sizes(), out.strides(), out.scalar_type());
  }

  ShapeCall& call_;
  const Pointwise& entry_;
  Tensors tensors_;
  Dims sizes_;
  at::native::ResultTypeState promotion_;
  DType first_dtype_ = DType::Undefined;
  DType common_ = DType::Undefined;
  bool has_mixed_dtypes_ = false;
  bool has_number_ = false;
  bool has_none_ = false;
};

}  // namespace

bool pointwise_rule(ShapeCall& call) { return PointwiseRule(call).run(); }

}  // namespace kiln
