#include "codegen/builder.h"

#include <llvm/IR/Dominators.h>
#include <llvm/Transforms/Utils/PromoteMemToReg.h>

namespace kiln::codegen {

using llvm::BasicBlock;
using llvm::Value;

Builder::Builder(llvm::Function& function, Features features)
    : IRBuilder(BasicBlock::Create(function.getContext(), "", &function)),
      function_(function),
      features_(features) {}

llvm::FixedVectorType* Builder::stored_type(DType dtype) {
  llvm::Type* element = getIntNTy(8 * item_bytes(dtype));
  if (dtype == DType::Float) element = getFloatTy();
  if (dtype == DType::Double) element = getDoubleTy();
  return llvm::FixedVectorType::get(element, features_.lanes);
}

llvm::FixedVectorType* Builder::type_of(DType dtype) {
  return dtype == DType::Bool ? llvm::FixedVectorType::get(getInt1Ty(), features_.lanes)
                              : stored_type(dtype);
}

llvm::AllocaInst* Builder::variable(llvm::Type* type) {
  BasicBlock& entry = function_.getEntryBlock();
  return llvm::IRBuilder<>(&entry, entry.begin()).CreateAlloca(type);
}

void Builder::promote_variables() {
  llvm::SmallVector<llvm::AllocaInst*> variables;
  for (llvm::Instruction& instruction : function_.getEntryBlock()) {
    auto* variable = llvm::dyn_cast<llvm::AllocaInst>(&instruction);
    if (variable != nullptr && llvm::isAllocaPromotable(variable)) variables.push_back(variable);
  }
  llvm::DominatorTree dominators(function_);
  llvm::PromoteMemToReg(variables, dominators);
}

void Builder::when(Value* condition, llvm::function_ref<void()> body) {
  BasicBlock* inside = BasicBlock::Create(getContext(), "", &function_);
  BasicBlock* after = BasicBlock::Create(getContext(), "", &function_);
  CreateCondBr(condition, inside, after);
  SetInsertPoint(inside);
  body();
  if (GetInsertBlock()->getTerminator() == nullptr) CreateBr(after);
  SetInsertPoint(after);
}

Value* Builder::either(Value* condition, llvm::function_ref<Value*()> if_true,
                       llvm::function_ref<Value*()> if_false) {
  BasicBlock* first = BasicBlock::Create(getContext(), "", &function_);
  BasicBlock* second = BasicBlock::Create(getContext(), "", &function_);
  BasicBlock* after = BasicBlock::Create(getContext(), "", &function_);
  CreateCondBr(condition, first, second);
  llvm::PHINode* result = nullptr;
  for (const auto& [block, body] : {std::pair(first, if_true), std::pair(second, if_false)}) {
    SetInsertPoint(block);
    if (Value* value = body()) {
      if (result == nullptr) result = llvm::PHINode::Create(value->getType(), 2, "", after);
      result->addIncoming(value, GetInsertBlock());
    }
    CreateBr(after);
  }
  SetInsertPoint(after);
  return result;
}

void Builder::loop(Value* first, Value* end, Value* step, llvm::function_ref<void(Value*)> body) {
  when(CreateICmpSGT(end, first), [&] {
    BasicBlock* before = GetInsertBlock();
    BasicBlock* head = BasicBlock::Create(getContext(), "", &function_);
    CreateBr(head);
    SetInsertPoint(head);
    llvm::PHINode* index = CreatePHI(getInt64Ty(), 2);
    index->addIncoming(first, before);
    body(index);
    Value* next = CreateNSWAdd(index, step);
    index->addIncoming(next, GetInsertBlock());
    BasicBlock* after = BasicBlock::Create(getContext(), "", &function_);
    CreateCondBr(CreateICmpSLT(next, end), head, after);
    SetInsertPoint(after);
  });
}

}  // namespace kiln::codegen
