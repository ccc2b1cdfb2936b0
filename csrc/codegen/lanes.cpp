#include "codegen/lanes.h"

#include <cmath>

namespace kiln::codegen {

using llvm::CmpInst;
using llvm::Instruction;

Lanes Lanes::like(Operand operand) const {
  if (operand.value_ != nullptr) {
    return with(operand.value_);
  }
  llvm::Type* type = value_->getType();
  return with(is_integer()
                  ? llvm::ConstantInt::getSigned(type, static_cast<int64_t>(operand.number_))
                  : llvm::ConstantFP::get(type, operand.number_));
}

Lanes Lanes::bits() const {
  auto* type = llvm::cast<llvm::VectorType>(value_->getType());
  return with(builder_->CreateBitCast(value_, llvm::VectorType::getInteger(type)));
}

Lanes Lanes::as_floats() const {
  llvm::Type* type = value_->getType();
  llvm::Type* element =
      type->getScalarSizeInBits() == 64 ? builder_->getDoubleTy() : builder_->getFloatTy();
  return with(builder_->CreateBitCast(value_, type->getWithNewType(element)));
}

Lanes Lanes::to_float() const { return convert(builder_->getFloatTy()); }

Lanes Lanes::to_double() const { return convert(builder_->getDoubleTy()); }

Lanes Lanes::to_width(unsigned bits) const {
  return with(builder_->CreateZExtOrTrunc(value_, value_->getType()->getWithNewBitWidth(bits)));
}

Lanes Lanes::operator-() const {
  return with(is_integer() ? builder_->CreateNeg(value_) : builder_->CreateFNeg(value_));
}

Lanes Lanes::operator+(Operand other) const {
  return binary(is_integer() ? Instruction::Add : Instruction::FAdd, other);
}

Lanes Lanes::operator-(Operand other) const {
  return binary(is_integer() ? Instruction::Sub : Instruction::FSub, other);
}

Lanes Lanes::operator*(Operand other) const {
  return binary(is_integer() ? Instruction::Mul : Instruction::FMul, other);
}

Lanes Lanes::operator/(Operand other) const { return binary(Instruction::FDiv, other); }

Lanes Lanes::operator&(Operand other) const { return binary(Instruction::And, other); }

Lanes Lanes::operator|(Operand other) const { return binary(Instruction::Or, other); }

Lanes Lanes::operator^(Operand other) const { return binary(Instruction::Xor, other); }

Lanes Lanes::operator~() const { return with(builder_->CreateNot(value_)); }

Lanes Lanes::operator<<(int count) const { return binary(Instruction::Shl, count); }

Lanes Lanes::operator>>(int count) const { return binary(Instruction::LShr, count); }

Lanes Lanes::signed_shift_right(int count) const { return binary(Instruction::AShr, count); }

Lanes Lanes::operator<(Operand other) const {
  return compare(is_integer() ? CmpInst::ICMP_SLT : CmpInst::FCMP_OLT, other);
}

Lanes Lanes::operator>(Operand other) const {
  return compare(is_integer() ? CmpInst::ICMP_SGT : CmpInst::FCMP_OGT, other);
}

Lanes Lanes::operator>=(Operand other) const {
  return compare(is_integer() ? CmpInst::ICMP_SGE : CmpInst::FCMP_OGE, other);
}

Lanes Lanes::equals(Operand other) const {
  return compare(is_integer() ? CmpInst::ICMP_EQ : CmpInst::FCMP_OEQ, other);
}

Lanes Lanes::unless(Lanes mask, Operand replacement) const {
  return with(builder_->CreateSelect(mask.value_, like(replacement).value_, value_));
}

// With the bound on the left, each of these matches one max or min instruction.
Lanes Lanes::at_least(Operand bound) const { return unless(like(bound) > *this, bound); }

Lanes Lanes::at_most(Operand bound) const { return unless(like(bound) < *this, bound); }

Lanes Lanes::abs() const {
  return with(builder_->CreateUnaryIntrinsic(llvm::Intrinsic::fabs, value_));
}

Lanes Lanes::trunc() const {
  return with(builder_->CreateUnaryIntrinsic(llvm::Intrinsic::trunc, value_));
}

Lanes Lanes::sign_bit() const { return bits() & like(-0.0).bits(); }

Lanes Lanes::flip_sign(Lanes sign) const { return (bits() ^ sign).as_floats(); }

Lanes Lanes::convert(llvm::Type* element) const {
  llvm::Type* type = value_->getType()->getWithNewType(element);
  return with(is_integer() ? builder_->CreateSIToFP(value_, type)
                           : builder_->CreateFPCast(value_, type));
}

Lanes Lanes::binary(Instruction::BinaryOps opcode, Operand other) const {
  return with(builder_->CreateBinOp(opcode, value_, like(other).value_));
}

Lanes Lanes::compare(CmpInst::Predicate predicate, Operand other) const {
  return with(builder_->CreateCmp(predicate, value_, like(other).value_));
}

Lanes mul_add(Lanes a, Lanes::Operand b, Lanes::Operand c) {
  return {a.builder(),
          a.builder().CreateIntrinsic(llvm::Intrinsic::fmuladd, {a.value()->getType()},
                                      {a.value(), a.like(b).value(), a.like(c).value()})};
}

Lanes polynomial(Lanes x, std::span<const double> coefficients) {
  constexpr size_t kMaxChain = 12;
  constexpr size_t kLeadingTerms = 2;
  size_t power = coefficients.size() - 1;
  Lanes sum = x.like(coefficients[power]);
  // The CPU would wait on a longer chain, so all but the leading terms then come in pairs.
  if (power > kMaxChain) {
    const Lanes square = x * x;
    for (; power >= kLeadingTerms + 2; power -= 2) {
      sum = mul_add(square, sum, mul_add(x, coefficients[power - 1], coefficients[power - 2]));
    }
  }
  for (; power > 0; --power) sum = mul_add(x, sum, coefficients[power - 1]);
  return sum;
}

Rounded round_product(Lanes x, Lanes::Operand factor, int offset) {
  const double shift = std::ldexp(1.5, x.mantissa_bits()) + offset;
  const Lanes shifted = mul_add(x, factor, shift);
  return {.value = shifted - shift, .low_bits = shifted.bits()};
}

}  // namespace kiln::codegen
