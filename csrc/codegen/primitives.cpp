#include "codegen/primitives.h"

#include <algorithm>
#include <bit>

#include "codegen/half_floats.h"
#include "codegen/vector_math.h"
#include "compiler/philox.h"

namespace kiln::codegen {
namespace {

using llvm::CmpInst;
using llvm::Instruction;
using llvm::Value;
namespace intrinsic = llvm::Intrinsic;

bool is_unsigned(DType dtype) { return dtype == DType::Byte || dtype == DType::Bool; }

struct BinaryOpcode {
  Prim prim;
  Instruction::BinaryOps on_floats;
  Instruction::BinaryOps on_integers;
  Instruction::BinaryOps on_bool;
};
constexpr auto kNever = Instruction::BinaryOpsEnd;
constexpr auto kBinaryOpcodes = std::to_array<BinaryOpcode>({
    {Prim::Add, Instruction::FAdd, Instruction::Add, Instruction::Or},
    {Prim::Sub, Instruction::FSub, Instruction::Sub, kNever},
    {Prim::Mul, Instruction::FMul, Instruction::Mul, Instruction::And},
    {Prim::And, kNever, Instruction::And, Instruction::And},
    {Prim::Or, kNever, Instruction::Or, Instruction::Or},
    {Prim::Xor, kNever, Instruction::Xor, Instruction::Xor},
});

struct Comparison {
  Prim prim;
  CmpInst::Predicate on_floats;
  CmpInst::Predicate on_signed;
  CmpInst::Predicate on_unsigned;
};
constexpr auto kComparisons = std::to_array<Comparison>({
    {Prim::Eq, CmpInst::FCMP_OEQ, CmpInst::ICMP_EQ, CmpInst::ICMP_EQ},
    {Prim::Ne, CmpInst::FCMP_UNE, CmpInst::ICMP_NE, CmpInst::ICMP_NE},
    {Prim::Lt, CmpInst::FCMP_OLT, CmpInst::ICMP_SLT, CmpInst::ICMP_ULT},
    {Prim::Le, CmpInst::FCMP_OLE, CmpInst::ICMP_SLE, CmpInst::ICMP_ULE},
});

struct FloatIntrinsic {
  Prim prim;
  intrinsic::ID id;
};
constexpr auto kFloatIntrinsics = std::to_array<FloatIntrinsic>({
    {Prim::MulAdd, intrinsic::fmuladd},
    {Prim::Abs, intrinsic::fabs},
    {Prim::CopySign, intrinsic::copysign},
    {Prim::Sqrt, intrinsic::sqrt},
    {Prim::Floor, intrinsic::floor},
    {Prim::Ceil, intrinsic::ceil},
    {Prim::Trunc, intrinsic::trunc},
    {Prim::Round, intrinsic::nearbyint},
});

struct MathFunction {
  Prim prim;
  Value* (*emit)(llvm::IRBuilder<>&, Features, Value*);
};
constexpr auto kMathFunctions = std::to_array<MathFunction>({
    {Prim::Exp, emit_exp},
    {Prim::Expm1, emit_expm1},
    {Prim::Log, emit_log},
    {Prim::Log1p, emit_log1p},
    {Prim::Tanh, emit_tanh},
    {Prim::Erf, emit_erf},
    {Prim::NormalCdf, emit_normal_cdf},
    {Prim::Sin, emit_sin},
    {Prim::Cos, emit_cos},
});

template <typename Entry, size_t kSize>
const Entry* find(const std::array<Entry, kSize>& table, Prim prim) {
  const auto* found = std::ranges::find(table, prim, &Entry::prim);
  return found == table.end() ? nullptr : found;
}

// On a tie the first operand wins, which keeps relu(-0.0) negative as in eager.
Value* emit_extreme(Builder& builder, bool is_max, DType dtype, Value* first, Value* second) {
  if (c10::isFloatingType(dtype)) {
    Value* is_better =
        is_max ? builder.CreateFCmpOGT(second, first) : builder.CreateFCmpOLT(second, first);
    Value* ordered = builder.CreateSelect(is_better, second, first);
    return builder.CreateSelect(builder.CreateFCmpUNO(second, second), second, ordered);
  }
  const intrinsic::ID for_signed = is_max ? intrinsic::smax : intrinsic::smin;
  const intrinsic::ID for_unsigned = is_max ? intrinsic::umax : intrinsic::umin;
  return builder.CreateBinaryIntrinsic(is_unsigned(dtype) ? for_unsigned : for_signed, first,
                                       second);
}

// The CPU traps on x / 0, and on the lowest number divided by -1.
Value* emit_integer_division(Builder& builder, Prim prim, DType dtype, Value* x, Value* y) {
  Value* one = llvm::ConstantInt::get(y->getType(), 1);
  Value* divisor = builder.CreateSelect(builder.CreateIsNull(y), one, y);
  if (is_unsigned(dtype)) {
    return prim == Prim::Div ? builder.CreateUDiv(x, divisor) : builder.CreateURem(x, divisor);
  }
  Value* negates = builder.CreateICmpEQ(y, llvm::Constant::getAllOnesValue(y->getType()));
  divisor = builder.CreateSelect(negates, one, divisor);
  if (prim == Prim::Rem) return builder.CreateSRem(x, divisor);
  return builder.CreateSelect(negates, builder.CreateNeg(x), builder.CreateSDiv(x, divisor));
}

// Exponentiation by squaring, for as many bits as the largest exponent has. A negative power is 0
// unless the base is 1 or -1.
Value* emit_integer_power(Builder& builder, DType dtype, Value* base, Value* exponent) {
  llvm::Type* type = base->getType();
  const auto number = [&](int value) { return llvm::ConstantInt::getSigned(type, value); };
  Value* is_negative = is_unsigned(dtype) ? builder.splat(builder.getFalse())
                                          : builder.CreateICmpSLT(exponent, number(0));
  Value* bits = builder.CreateSelect(is_negative, builder.CreateAnd(exponent, number(1)), exponent);
  Value* all_bits = builder.CreateZExt(builder.CreateOrReduce(bits), builder.getInt64Ty());
  Value* count = builder.CreateSub(
      builder.getInt64(64),
      builder.CreateBinaryIntrinsic(intrinsic::ctlz, all_bits, builder.getFalse()));

  Value* power = builder.variable(type);
  builder.CreateStore(number(1), power);
  builder.loop(count, [&](Value* iteration) {
    Value* shift = builder.CreateSub(builder.CreateSub(count, iteration), builder.getInt64(1));
    Value* bit =
        builder.CreateLShr(bits, builder.splat(builder.CreateTrunc(shift, type->getScalarType())));
    Value* factor = builder.CreateSelect(builder.CreateTrunc(bit, builder.type_of(DType::Bool)),
                                         base, number(1));
    Value* so_far = builder.CreateLoad(type, power);
    builder.CreateStore(builder.CreateMul(builder.CreateMul(so_far, so_far), factor), power);
  });
  Value* is_unit = builder.CreateOr(builder.CreateICmpEQ(base, number(1)),
                                    builder.CreateICmpEQ(base, number(-1)));
  return builder.CreateSelect(builder.CreateAnd(is_negative, builder.CreateNot(is_unit)), number(0),
                              builder.CreateLoad(type, power));
}

// The same steps as philox::uniform.
Value* emit_random(Builder& builder, const Instr& instr, Value* index, Value* stream) {
  llvm::Type* words = builder.type_of(DType::Int);
  llvm::Type* wide = builder.type_of(DType::Long);
  const auto low = [&](Value* pair) { return builder.CreateTrunc(pair, words); };
  const auto high = [&](Value* pair) { return low(builder.CreateLShr(pair, 32)); };

  Value* first = low(index);
  Value* second = builder.CreateXor(high(index), high(stream));
  uint32_t bump = philox::kDrawStep * static_cast<uint32_t>(instr.immediate);
  for (int round = 0; round < philox::kRounds; ++round, bump += philox::kKeyStep) {
    Value* key = builder.CreateAdd(low(stream), llvm::ConstantInt::get(words, bump));
    Value* product = builder.CreateMul(builder.CreateZExt(first, wide),
                                       llvm::ConstantInt::get(wide, philox::kMultiplier));
    Value* next = builder.CreateXor(high(product), builder.CreateXor(key, second));
    second = builder.CreateMul(first, llvm::ConstantInt::get(words, philox::kMultiplier));
    first = next;
  }

  llvm::Type* type = builder.type_of(instr.dtype);
  const auto scaled = [&](Value* word, int dropped_bits, double scale) {
    return builder.CreateFMul(builder.CreateSIToFP(builder.CreateLShr(word, dropped_bits), type),
                              llvm::ConstantFP::get(type, scale));
  };
  if (instr.dtype == DType::Float) return scaled(first, 8, 0x1p-24);
  return builder.CreateFAdd(scaled(first, 8, 0x1p-24), scaled(second, 3, 0x1p-53));
}

Value* emit_constant(Builder& builder, const Instr& instr) {
  llvm::Type* type = builder.type_of(instr.dtype);
  if (c10::isFloatingType(instr.dtype)) {
    return llvm::ConstantFP::get(type, std::bit_cast<double>(instr.immediate));
  }
  return llvm::ConstantInt::get(type, instr.immediate, !is_unsigned(instr.dtype));
}

Value* emit_from_tables(Builder& builder, Prim prim, DType dtype, const Operands& operands) {
  const bool is_float = c10::isFloatingType(dtype);
  if (const auto* entry = find(kBinaryOpcodes, prim)) {
    const auto on_whole_numbers = dtype == DType::Bool ? entry->on_bool : entry->on_integers;
    const auto opcode = is_float ? entry->on_floats : on_whole_numbers;
    TORCH_INTERNAL_ASSERT(opcode != kNever);
    return builder.CreateBinOp(opcode, operands[0], operands[1]);
  }
  if (const auto* entry = find(kComparisons, prim)) {
    const auto on_integers = is_unsigned(dtype) ? entry->on_unsigned : entry->on_signed;
    return builder.CreateCmp(is_float ? entry->on_floats : on_integers, operands[0], operands[1]);
  }
  TORCH_INTERNAL_ASSERT(is_float);
  if (const auto* entry = find(kMathFunctions, prim)) {
    return entry->emit(builder, builder.features(), operands[0]);
  }
  const auto* entry = find(kFloatIntrinsics, prim);
  TORCH_INTERNAL_ASSERT(entry != nullptr);
  const llvm::ArrayRef<Value*> present(operands.begin(), std::ranges::find(operands, nullptr));
  return builder.CreateIntrinsic(entry->id, {operands[0]->getType()}, present);
}

}  // namespace

Value* emit_cast(Builder& builder, Value* value, DType from, DType to) {
  if (from == to) return value;
  if (from == DType::Half) return emit_half_to_float(builder, builder.features(), value);
  if (from == DType::BFloat16) return emit_bfloat_to_float(builder, builder.features(), value);
  if (to == DType::Half) return emit_float_to_half(builder, builder.features(), value);
  if (to == DType::BFloat16) return emit_float_to_bfloat(builder, builder.features(), value);

  llvm::Type* type = builder.type_of(to);
  if (!c10::isFloatingType(from)) {
    if (to == DType::Bool) return builder.CreateIsNotNull(value);
    if (!c10::isFloatingType(to)) return builder.CreateIntCast(value, type, !is_unsigned(from));
    return is_unsigned(from) ? builder.CreateUIToFP(value, type)
                             : builder.CreateSIToFP(value, type);
  }
  if (c10::isFloatingType(to)) return builder.CreateFPCast(value, type);
  if (to == DType::Bool) {
    return builder.CreateFCmpUNE(value, llvm::Constant::getNullValue(value->getType()));
  }
  // c10 takes uint8 through int64, and C takes the other short integers through int.
  const DType wide = to == DType::Long || to == DType::Byte ? DType::Long : DType::Int;
  return builder.CreateTrunc(
      builder.CreateFreeze(builder.CreateFPToSI(value, builder.type_of(wide))), type);
}

Value* emit_primitive(Builder& builder, const Instr& instr, DType operand_dtype,
                      const Operands& operands) {
  const auto [x, y, z] = operands;
  const bool is_float = c10::isFloatingType(operand_dtype);
  switch (instr.prim) {
    case Prim::Constant:
      return emit_constant(builder, instr);
    case Prim::Cast:
      return emit_cast(builder, x, operand_dtype, instr.dtype);
    case Prim::Div:
    case Prim::Rem:
      if (!is_float) return emit_integer_division(builder, instr.prim, operand_dtype, x, y);
      return instr.prim == Prim::Div ? builder.CreateFDiv(x, y)
                                     : emit_fmod(builder, builder.features(), x, y);
    case Prim::Neg:
      return is_float ? builder.CreateFNeg(x) : builder.CreateNeg(x);
    case Prim::Abs:
      if (is_float) break;
      return is_unsigned(operand_dtype)
                 ? x
                 : builder.CreateBinaryIntrinsic(intrinsic::abs, x, builder.getFalse());
    case Prim::Min:
    case Prim::Max:
      return emit_extreme(builder, instr.prim == Prim::Max, operand_dtype, x, y);
    case Prim::Pow:
      return is_float ? emit_pow(builder, builder.features(), x, y)
                      : emit_integer_power(builder, operand_dtype, x, y);
    case Prim::Random:
      return emit_random(builder, instr, x, y);
    case Prim::Not:
      return builder.CreateNot(x);
    case Prim::Select:
      return builder.CreateSelect(x, y, z);
    default:
      break;
  }
  return emit_from_tables(builder, instr.prim, operand_dtype, operands);
}

Value* emit_identity(Builder& builder, Prim reduction, DType dtype) {
  llvm::Type* type = builder.type_of(dtype);
  if (reduction == Prim::ReduceSum) return llvm::Constant::getNullValue(type);
  const bool is_max = reduction == Prim::ReduceMax;
  if (c10::isFloatingType(dtype)) {
    return reduction == Prim::ReduceProd ? llvm::ConstantFP::get(type, 1)
                                         : llvm::ConstantFP::getInfinity(type, is_max);
  }
  if (reduction == Prim::ReduceProd) return llvm::ConstantInt::get(type, 1);
  const unsigned bits = type->getScalarSizeInBits();
  return llvm::ConstantInt::get(
      type, is_max ? llvm::APInt::getSignedMinValue(bits) : llvm::APInt::getSignedMaxValue(bits));
}

Value* emit_combination(Builder& builder, Prim prim, DType dtype, Value* left, Value* right) {
  constexpr std::array kSteps{Prim::Add, Prim::Mul, Prim::Min, Prim::Max};
  const Prim first = is_reduction(prim) ? Prim::ReduceSum : Prim::ScatterAdd;
  const Prim step = kSteps.at(static_cast<int>(prim) - static_cast<int>(first));
  return emit_primitive(builder, {.prim = step, .dtype = dtype}, dtype, {left, right, nullptr});
}

}  // namespace kiln::codegen
