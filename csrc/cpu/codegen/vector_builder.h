// Ways to load and store the CPU's vectors.
#pragma once

#include "codegen/builder.h"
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

class VectorBuilder : public codegen::Builder {
 public:
  VectorBuilder(llvm::Function& function, Isa isa)
      : Builder(function, features_of(isa)), isa_(isa), lanes_(float_lanes(isa)) {}

  Isa isa() const { return isa_; }
  llvm::Constant* lane_numbers(llvm::Type* element) const;
  llvm::Value* offset(llvm::Value* pointer, llvm::Value* steps, llvm::Value* stride);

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
  llvm::Value* load_stored(const Line& line, const Position& at, llvm::Value* elements);
  void store_stored(const Line& line, const Position& at, llvm::Value* value);
  bool moves_whole_vectors(const Line& line, const Position& at) const;

  Isa isa_;
  unsigned lanes_;
};

}  // namespace kiln::cpu
