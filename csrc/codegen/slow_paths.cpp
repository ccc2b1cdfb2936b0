#include "codegen/slow_paths.h"

#include <llvm/IR/Module.h>

#include <array>
#include <limits>
#include <numbers>

#include "codegen/polynomials.h"

namespace kiln::codegen {
namespace {

Lanes whole_number(Lanes like, uint64_t bits) {
  return {like.builder(), llvm::ConstantInt::get(like.value()->getType(), bits)};
}

Lanes apply(llvm::Instruction::BinaryOps opcode, Lanes left, Lanes right) {
  return {left.builder(), left.builder().CreateBinOp(opcode, left.value(), right.value())};
}

Lanes high_product(Lanes left, Lanes right) {
  return ((left.to_width(128) * right.to_width(128)) >> 64).to_width(64);
}

// 192 bits of 2/pi, from the bit at `position` of the table on. Selects need no memory.
std::array<Lanes, 3> window_at(Lanes position) {
  const auto& table = polynomials::kTwoOverPiWords;
  const Lanes first = position >> 6;
  const auto word = [&](size_t next) {
    Lanes found = first.like(0);
    for (size_t at = 0; at + 3 < table.size(); ++at) {
      found = found.unless(first.equals(static_cast<double>(at)),
                           whole_number(first, table.at(at + next)));
    }
    return found;
  };
  const std::array words{word(0), word(1), word(2), word(3)};
  const Lanes shift = position & 63;
  const auto shifted = [&](size_t at) {
    return apply(llvm::Instruction::Shl, words.at(at), shift) |
           apply(llvm::Instruction::LShr, words.at(at + 1) >> 1, shift ^ 63);
  };
  return {shifted(0), shifted(1), shifted(2)};
}

using Pair = std::array<Lanes, 2>;

// Applies `step` to the lanes for which `goes_on` holds, until it holds for none.
Pair repeat_while(Pair state, llvm::function_ref<Lanes(Pair)> goes_on,
                  llvm::function_ref<Pair(Pair)> step) {
  llvm::IRBuilder<>& builder = state[0].builder();
  llvm::BasicBlock* before = builder.GetInsertBlock();
  auto* loop = llvm::BasicBlock::Create(builder.getContext(), "", before->getParent());
  auto* done = llvm::BasicBlock::Create(builder.getContext(), "", before->getParent());
  builder.CreateBr(loop);
  builder.SetInsertPoint(loop);
  std::array<llvm::PHINode*, 2> phis{};
  for (size_t at = 0; at < state.size(); ++at) {
    phis.at(at) = builder.CreatePHI(state.at(at).value()->getType(), 2);
    phis.at(at)->addIncoming(state.at(at).value(), before);
    state.at(at) = {builder, phis.at(at)};
  }
  const Lanes is_active = goes_on(state);
  const Pair next = step(state);
  for (size_t at = 0; at < state.size(); ++at)
    phis.at(at)->addIncoming(state.at(at).unless(is_active, next.at(at)).value(), loop);
  builder.CreateCondBr(builder.CreateOrReduce(builder.CreateFreeze(is_active.value())), loop, done);
  builder.SetInsertPoint(done);
  return state;
}

}  // namespace

Lanes call_libm(const std::string& name, llvm::ArrayRef<Lanes> arguments) {
  const Lanes first = arguments.front();
  llvm::IRBuilder<>& builder = first.builder();
  llvm::Function* function = builder.GetInsertBlock()->getParent();
  auto* type = llvm::cast<llvm::FixedVectorType>(first.value()->getType());
  llvm::Type* element = type->getElementType();

  llvm::IRBuilder<> entry(&function->getEntryBlock(), function->getEntryBlock().begin());
  llvm::SmallVector<llvm::Value*, 2> slots;
  for (const Lanes argument : arguments) {
    slots.push_back(entry.CreateAlloca(type));
    builder.CreateStore(argument.value(), slots.back());
  }

  llvm::BasicBlock* before = builder.GetInsertBlock();
  auto* loop = llvm::BasicBlock::Create(builder.getContext(), "libm.lane", function);
  auto* done = llvm::BasicBlock::Create(builder.getContext(), "libm.done", function);
  builder.CreateBr(loop);
  builder.SetInsertPoint(loop);
  llvm::PHINode* lane = builder.CreatePHI(builder.getInt64Ty(), 2);
  llvm::SmallVector<llvm::Value*, 2> scalars;
  for (llvm::Value* slot : slots) {
    scalars.push_back(builder.CreateLoad(element, builder.CreateGEP(element, slot, lane)));
  }
  const llvm::SmallVector<llvm::Type*, 2> parameters(scalars.size(), element);
  const llvm::FunctionCallee callee = function->getParent()->getOrInsertFunction(
      first.is_double() ? name : name + "f", llvm::FunctionType::get(element, parameters, false));
  llvm::Value* result = builder.CreateCall(callee, scalars);
  builder.CreateStore(result, builder.CreateGEP(element, slots.front(), lane));
  llvm::Value* next = builder.CreateAdd(lane, builder.getInt64(1));
  lane->addIncoming(builder.getInt64(0), before);
  lane->addIncoming(next, loop);
  builder.CreateCondBr(builder.CreateICmpEQ(next, builder.getInt64(type->getNumElements())), done,
                       loop);

  builder.SetInsertPoint(done);
  return {builder, builder.CreateLoad(type, slots.front())};
}

// The angle is an integer times a power of two. The bits of 2/pi above the window would only add
// whole turns, so the product's top two bits are the quadrant.
ReducedAngle reduce_large_angle(Lanes angle) {
  llvm::IRBuilder<>& builder = angle.builder();
  const Lanes bits = angle.bits();
  const Lanes mantissa = (bits & (0x1p52 - 1)) | 0x1p52;
  constexpr int kFirstExponent = 1075 - 62;
  const auto [first, second, third] = window_at((bits >> 52) - kFirstExponent);

  const Lanes middle = mantissa * second;
  const Lanes low = middle + high_product(mantissa, third);
  const Lanes carry(builder, builder.CreateICmpULT(low.value(), middle.value()));
  const Lanes high = mantissa * first + high_product(mantissa, second) + carry.to_width(64);

  // As a signed number, the rest of the product is the distance to the nearest quadrant.
  const Lanes leading = ((high << 2) | (low >> 62)).to_double();
  const Lanes trailing = ((low << 2) >> 1).to_double();
  const Lanes fraction = mul_add(trailing, 0x1p-127, leading * 0x1p-64);
  return {.rest = mul_add(fraction, std::numbers::pi / 2, angle * 0.0),
          .quadrant = (high + 0x1p61) >> 62};
}

// Doubling and halving the divisor are exact, and so is each subtraction.
Lanes remainder_by_subtraction(Lanes dividend, Lanes divisor) {
  using Limits = std::numeric_limits<double>;
  const Lanes part = divisor.abs();
  const Lanes is_valid = (part > 0) & (dividend.abs() < Limits::infinity());
  const Lanes whole = dividend.abs().unless(~is_valid, Limits::quiet_NaN());
  const Pair largest = repeat_while(
      {whole, part}, [](Pair now) { return now[0] >= now[1] + now[1]; },
      [](Pair now) { return Pair{now[0], now[1] + now[1]}; });
  const Pair rest = repeat_while(
      largest, [&](Pair now) { return now[0] >= part; },
      [](Pair now) {
        return Pair{now[0].unless(now[0] >= now[1], now[0] - now[1]), now[1] * 0.5};
      });
  return rest[0].flip_sign(dividend.sign_bit());
}

}  // namespace kiln::codegen
