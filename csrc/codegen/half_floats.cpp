#include "codegen/half_floats.h"

#include "codegen/lanes.h"

namespace kiln::codegen {
namespace {

constexpr int kHalfSign = 0x8000;
constexpr int kHalfInfinity = 0x7c00;
constexpr int kHalfNan = 0x7e00;
constexpr int kHalfSmallestNormal = 0x0400;
constexpr int kHalfDroppedBits = 23 - 10;
constexpr int kHalfBiasDifference = (127 - 15) << 23;
constexpr int kBfloatNan = 0x7fc0;

llvm::Type* with_element(llvm::Value* vector, llvm::Type* element) {
  return vector->getType()->getWithNewType(element);
}

Lanes is_nan(Lanes x) { return {x.builder(), x.builder().CreateFCmpUNO(x.value(), x.value())}; }

// Rounds to nearest even. A carry out of the mantissa raises the exponent, as it should.
Lanes drop_low_bits(Lanes bits, int count) {
  const Lanes is_odd = (bits >> count) & 1;
  return (bits + ((1 << (count - 1)) - 1) + is_odd) >> count;
}

}  // namespace

// Without an instruction for the conversion, LLVM would call a runtime function for each lane.
llvm::Value* emit_half_to_float(llvm::IRBuilder<>& builder, Features features, llvm::Value* bits) {
  if (features.has_half_conversion) {
    llvm::Value* half = builder.CreateBitCast(bits, with_element(bits, builder.getHalfTy()));
    return Lanes(builder, half).to_float().value();
  }
  const Lanes half = Lanes(builder, bits).to_width(32);
  const Lanes magnitude = half & (kHalfSign - 1);
  const Lanes normal = (magnitude << kHalfDroppedBits) + kHalfBiasDifference;
  const Lanes not_finite = normal + kHalfBiasDifference;
  const Lanes denormal = magnitude.to_float() * 0x1p-24;
  return normal.unless(magnitude >= kHalfInfinity, not_finite)
      .as_floats()
      .unless(magnitude < kHalfSmallestNormal, denormal)
      .flip_sign((half & kHalfSign) << 16)
      .value();
}

llvm::Value* emit_bfloat_to_float(llvm::IRBuilder<>& builder, Features /*features*/,
                                  llvm::Value* bits) {
  return (Lanes(builder, bits).to_width(32) << 16).as_floats().value();
}

llvm::Value* emit_float_to_half(llvm::IRBuilder<>& builder, Features features, llvm::Value* x) {
  if (features.has_half_conversion) {
    return Lanes(builder, builder.CreateFPTrunc(x, with_element(x, builder.getHalfTy())))
        .bits()
        .value();
  }
  const Lanes wide(builder, x);
  const Lanes magnitude = wide.abs();
  const Lanes normal = drop_low_bits(magnitude.bits() - kHalfBiasDifference, kHalfDroppedBits);
  // Floats next to 0.5 are as far apart as half's denormals, so the addition does the rounding.
  const Lanes denormal = (magnitude + 0.5).bits() - wide.like(0.5).bits();
  const Lanes half = normal.at_most(kHalfInfinity)
                         .unless(magnitude < 0x1p-14, denormal)
                         .unless(is_nan(wide), kHalfNan);
  return (half | (wide.sign_bit() >> 16)).to_width(16).value();
}

llvm::Value* emit_float_to_bfloat(llvm::IRBuilder<>& builder, Features /*features*/,
                                  llvm::Value* x) {
  const Lanes wide(builder, x);
  return drop_low_bits(wide.bits(), 16).unless(is_nan(wide), kBfloatNan).to_width(16).value();
}

}  // namespace kiln::codegen
