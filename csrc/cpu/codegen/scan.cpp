#include "cpu/codegen/scan.h"

#include "codegen/primitives.h"

namespace kiln::cpu {

using llvm::Value;

Value* RunningValue::combine(Value* left, Value* right) {
  const Prim step = instr_.prim == Prim::ScanSum ? Prim::Add : Prim::Mul;
  return emit_primitive(builder_, {.prim = step, .dtype = instr_.dtype}, instr_.dtype,
                        {left, right, nullptr});
}

Value* RunningValue::last_results() {
  return builder_.CreateAlignedLoad(builder_.type_of(instr_.dtype), state_, llvm::Align());
}

Value* RunningValue::keep(Value* results) {
  builder_.CreateAlignedStore(results, state_, llvm::Align());
  return results;
}

void RunningValue::reset() {
  llvm::Type* type = builder_.type_of(instr_.dtype);
  const int identity = instr_.prim == Prim::ScanSum ? 0 : 1;
  keep(c10::isFloatingType(instr_.dtype) ? llvm::ConstantFP::get(type, identity)
                                         : llvm::ConstantInt::get(type, identity));
}

Value* RunningValue::step_each_lane(Value* value) { return keep(combine(last_results(), value)); }

Value* RunningValue::step_through_lanes(Value* value) {
  const unsigned lanes = builder_.type_of(instr_.dtype)->getNumElements();
  Value* running = builder_.CreateExtractElement(last_results(), lanes - 1);
  Value* results = value;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    running = combine(running, builder_.CreateExtractElement(value, lane));
    results = builder_.CreateInsertElement(results, running, lane);
  }
  return keep(results);
}

}  // namespace kiln::cpu
