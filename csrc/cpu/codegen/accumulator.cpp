#include "cpu/codegen/accumulator.h"

#include "codegen/primitives.h"
#include "cpu/schedule.h"

namespace kiln::cpu {

using llvm::Value;

Accumulator::Accumulator(VectorBuilder& builder, const Instr& instr, Value* total, Value* error)
    : builder_(builder),
      prim_(instr.prim),
      dtype_(instr.dtype),
      wide_(accumulator_dtype(instr)),
      total_(total),
      error_(instr.prim == Prim::ReduceSum && instr.dtype == DType::Double ? error : nullptr) {}

Value* Accumulator::identity() { return emit_identity(builder_, prim_, wide_); }

Value* Accumulator::combine(Value* left, Value* right) {
  return emit_combination(builder_, prim_, wide_, left, right);
}

Value* Accumulator::read(Value* pointer) {
  return builder_.CreateAlignedLoad(builder_.type_of(wide_), pointer, llvm::Align());
}

void Accumulator::write(Value* pointer, Value* value) {
  builder_.CreateAlignedStore(value, pointer, llvm::Align());
}

void Accumulator::reset() {
  write(total_, identity());
  if (error_ != nullptr) write(error_, identity());
}

void Accumulator::add(Value* value, Value* mask) {
  add_wide(emit_cast(builder_, value, dtype_, wide_), mask);
}

void Accumulator::add_wide(Value* value, Value* mask) {
  if (mask != nullptr) value = builder_.CreateSelect(mask, value, identity());
  Value* before = read(total_);
  Value* after = combine(before, value);
  write(total_, after);
  if (error_ == nullptr) return;
  // Knuth's two-sum gives exactly what the addition lost.
  Value* taken = builder_.CreateFSub(after, before);
  Value* lost = builder_.CreateFAdd(builder_.CreateFSub(before, builder_.CreateFSub(after, taken)),
                                    builder_.CreateFSub(value, taken));
  write(error_, builder_.CreateFAdd(read(error_), lost));
}

Value* Accumulator::lanes() {
  Value* total = read(total_);
  if (error_ == nullptr) return total;
  // An infinite total makes its error NaN.
  Value* error = read(error_);
  return builder_.CreateSelect(builder_.CreateFCmpUNO(error, error), total,
                               builder_.CreateFAdd(total, error));
}

Value* Accumulator::across_lanes() {
  Value* value = lanes();
  const auto count = static_cast<int>(builder_.type_of(wide_)->getNumElements());
  for (int half = count / 2; half > 0; half /= 2) {
    llvm::SmallVector<int, 16> upper(count, llvm::PoisonMaskElem);
    for (int lane = 0; lane < half; ++lane) upper[lane] = half + lane;
    value = combine(value, builder_.CreateShuffleVector(value, upper));
  }
  return builder_.splat(builder_.first_lane(value));
}

Value* Accumulator::narrow(Value* value) { return emit_cast(builder_, value, wide_, dtype_); }

}  // namespace kiln::cpu
