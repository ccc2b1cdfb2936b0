// Running sums and products along one dimension.
#include <array>

#include "operators/tables.h"

namespace kiln {
namespace {

bool scan_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  DType dtype = is_real(input) ? input.scalar_type() : DType::Long;
  if (!call.value("dtype").isNone()) dtype = call.value("dtype").toScalarType();
  return is_plain_along(call, input) && is_lowerable(dtype) && dtype != DType::Bool &&
         call.give(input.sizes(), dtype);
}

// The same steps in the same dtype as eager's, which gives its bits.
template <Prim kPrim>
bool lower_scan(Lowerer& lowerer) {
  const View input = lowerer.tensor("self");
  const View result = lowerer.result();
  if (input.rank() == 0) return false;
  lowerer.begin(input.sizes, dim_bit(wrap_dim(lowerer.integer("dim"), input.rank())));
  Value x = lowerer.load(input).rounded_to(result.dtype);
  if (result.dtype == DType::Float) x = x.to(DType::Double);
  if (lowerer.reduces()) {
    x = unary(kPrim, x);
  } else if (kPrim == Prim::ScanSum) {
    x = x + 0;  // which turns -0 into +0
  }
  lowerer.store(result, x);
  return true;
}

constexpr auto kScans = std::to_array<Entry>({
    {"cumsum", scan_rule, lower_scan<Prim::ScanSum>},
    {"cumprod", scan_rule, lower_scan<Prim::ScanProd>},
});

}  // namespace

std::span<const Entry> scan_operators() { return kScans; }

}  // namespace kiln
