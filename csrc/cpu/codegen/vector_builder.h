// An IR builder for vectors of one length: their types, loops, and ways to load and store them.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>
#include <llvm/IR/IRBuilder.h>

#include "compiler/ir.h"
#include "cpu/isa.h"

namespace kiln::cpu {

// The position of one vector in the inner loop.
struct Position {
  llvm::Value* index = nullptr;
  // Only for the last, partial vector: how many lanes are active, and which.
  llvm::Value* count = nullptr;
  llvm::Value* mask = nullptr;
};

// One access in one iteration of the outer loops.
struct Line {
  llvm::Value* start = nullptr;
  llvm::Value* stride = nullptr;  // in bytes
  InnerStride pattern = InnerStride::Unit;
  DType dtype = DType::Undefined;
  // If given, tells at run time that the lanes are contiguous in spite of the pattern.
  llvm::Value* is_dense = nullptr;
};

class VectorBuilder : public llvm::IRBuilder<> {
 public:
  VectorBuilder(llvm::Function& function, Isa isa);

  Isa isa() const { return isa_; }
  // Bool is i1, and bfloat16 and float16 are i16.
  llvm::FixedVectorType* type_of(DType dtype);
  llvm::Value* splat(llvm::Value* scalar) { return CreateVectorSplat(lanes_, scalar); }
  llvm::Value* first_lane(llvm::Value* vector) { return CreateExtractElement(vector, uint64_t{0}); }
  llvm::Constant* lane_numbers(llvm::Type* element) const;
  llvm::Value* offset(llvm::Value* pointer, llvm::Value* steps, llvm::Value* stride);

  // A stack variable. Those that are only loaded and stored whole end up in registers.
  llvm::AllocaInst* variable(llvm::Type* type);
  void promote_variables();

  void when(llvm::Value* condition, llvm::function_ref<void()> body);
  // The value of the branch that runs, if they have one.
  llvm::Value* either(llvm::Value* condition, llvm::function_ref<llvm::Value*()> if_true,
                      llvm::function_ref<llvm::Value*()> if_false);
  void loop(llvm::Value* end, llvm::function_ref<void(llvm::Value*)> body, int64_t step = 1);
  // Emits `body` twice: for whole vectors, and for the masked tail.
  void vector_loop(llvm::Value* end, llvm::function_ref<void(const Position&)> body);

  // Of the first lane, if `lane` is null.
  llvm::Value* lane_address(const Line& line, const Position& at, llvm::Value* lane);
  // `elements`, if given, moves each lane by its own number of elements.
  llvm::Value* load(const Line& line, const Position& at, llvm::Value* elements = nullptr);
  void store(const Line& line, const Position& at, llvm::Value* value);

  // Into the second-level cache. Any address will do.
  void prefetch(llvm::Value* address);

 private:
  llvm::FixedVectorType* stored_type(DType dtype);
  llvm::Value* load_stored(const Line& line, const Position& at, llvm::Value* elements);
  void store_stored(const Line& line, const Position& at, llvm::Value* value);
  bool moves_whole_vectors(const Line& line, const Position& at) const;

  llvm::Function& function_;
  Isa isa_;
  unsigned lanes_;
};

}  // namespace kiln::cpu
