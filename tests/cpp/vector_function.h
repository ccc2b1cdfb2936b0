// Compiles one emitter into a loop over arrays, so that tests can call it.
#pragma once

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Support/MathExtras.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "cpu/isa.h"
#include "cpu/machine_code.h"

namespace kiln::cpu::test {

using namespace codegen;

using UnaryEmitter = llvm::Value* (*)(llvm::IRBuilder<>&, Features, llvm::Value*);
using Emitter =
    std::function<llvm::Value*(llvm::IRBuilder<>&, Features, llvm::Value*, llvm::Value*)>;

inline Emitter unary(UnaryEmitter emit) {
  return [emit](llvm::IRBuilder<>& builder, Features features, llvm::Value* x, llvm::Value* /*y*/) {
    return emit(builder, features, x);
  };
}

inline std::vector<Isa> runnable_isas() {
  std::vector<Isa> isas{Isa::Baseline, Isa::Avx2, Isa::Avx512};
  std::erase_if(isas, [](Isa isa) { return isa > host_isa(); });
  return isas;
}

// The object file of `void loop(const In* x, const In* y, Out* out, int64_t vectors)`.
template <typename In>
std::string compile_loop(const Emitter& emit, Isa isa, int lanes) {
  llvm::LLVMContext context;
  llvm::Module module("test", context);
  llvm::IRBuilder<> builder(context);
  llvm::Type* pointer = builder.getPtrTy();
  auto* signature = llvm::FunctionType::get(
      builder.getVoidTy(), {pointer, pointer, pointer, builder.getInt64Ty()}, false);
  auto* function =
      llvm::Function::Create(signature, llvm::Function::ExternalLinkage, "loop", module);
  auto* entry = llvm::BasicBlock::Create(context, "entry", function);
  auto* body = llvm::BasicBlock::Create(context, "body", function);
  auto* exit = llvm::BasicBlock::Create(context, "exit", function);
  builder.SetInsertPoint(entry);
  builder.CreateBr(body);

  builder.SetInsertPoint(body);
  llvm::PHINode* index = builder.CreatePHI(builder.getInt64Ty(), 2);
  llvm::Type* element = builder.getIntNTy(8 * sizeof(In));
  if constexpr (std::is_floating_point_v<In>) {
    element = llvm::Type::getScalarTy<In>(context);
  }
  llvm::Type* type = llvm::FixedVectorType::get(element, lanes);
  const auto load = [&](unsigned argument) {
    llvm::Value* address = builder.CreateGEP(type, function->getArg(argument), index);
    return builder.CreateAlignedLoad(type, address, llvm::Align(1));
  };
  llvm::Value* result = emit(builder, features_of(isa), load(0), load(1));
  llvm::Value* address = builder.CreateGEP(result->getType(), function->getArg(2), index);
  builder.CreateAlignedStore(result, address, llvm::Align(1));
  llvm::Value* next = builder.CreateAdd(index, builder.getInt64(1));
  index->addIncoming(builder.getInt64(0), entry);
  index->addIncoming(next, builder.GetInsertBlock());
  builder.CreateCondBr(builder.CreateICmpEQ(next, function->getArg(3)), exit, body);
  builder.SetInsertPoint(exit);
  builder.CreateRetVoid();

  if (llvm::verifyModule(module, &llvm::errs())) {
    throw std::logic_error("the emitted IR is invalid");
  }
  return compile_to_object(module, isa);
}

template <typename In, typename Out = In>
class VectorFunction {
 public:
  VectorFunction(const Emitter& emit, Isa isa, int lanes)
      : lanes_(lanes), code_(compile_loop<In>(emit, isa, lanes), "loop") {}
  VectorFunction(const Emitter& emit, Isa isa) : VectorFunction(emit, isa, float_lanes(isa)) {}

  std::vector<Out> operator()(std::vector<In> x, std::vector<In> y = {}) const {
    const size_t count = x.size();
    const size_t padded = llvm::alignTo(count, lanes_);
    x.resize(padded);
    y.resize(padded);
    std::vector<Out> out(padded);
    using Loop = void (*)(const In*, const In*, Out*, size_t);
    reinterpret_cast<Loop>(code_.entry())(x.data(), y.data(), out.data(), padded / lanes_);
    out.resize(count);
    return out;
  }

 private:
  size_t lanes_;
  LoadedCode code_;
};

}  // namespace kiln::cpu::test
