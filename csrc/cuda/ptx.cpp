#include "cuda/ptx.h"

#include <c10/util/Exception.h>
#include <llvm/ADT/SmallString.h>
#include <llvm/IR/Constants.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>

#include <mutex>

#include "cuda/kernel_abi.h"

namespace kiln::cuda {
namespace {

constexpr const char* kTriple = "nvptx64-nvidia-cuda";

// The driver translates PTX for any later GPU. Version 8.1 allows arguments of more than 4 KB.
llvm::TargetMachine* make_machine() {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  std::string error;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(kTriple, error);
  TORCH_INTERNAL_ASSERT(target != nullptr, error);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Standard;
  // The driver optimises the code again.
  return target->createTargetMachine(kTriple, "sm_80", "+ptx81", options, std::nullopt,
                                     std::nullopt, llvm::CodeGenOptLevel::Less);
}

struct BackEnd {
  llvm::TargetMachine* machine = make_machine();
  std::mutex mutex;
};

// Never destroyed, because the last trace is compiled while the process exits.
BackEnd& back_end() {
  static auto* const made = new BackEnd;
  return *made;
}

}  // namespace

llvm::Function& declare_kernel(llvm::Module& module, size_t words) {
  module.setTargetTriple(kTriple);
  module.setDataLayout(back_end().machine->createDataLayout());
  llvm::LLVMContext& context = module.getContext();
  auto* type = llvm::FunctionType::get(llvm::Type::getVoidTy(context),
                                       {llvm::PointerType::getUnqual(context)}, false);
  auto* function =
      llvm::Function::Create(type, llvm::Function::ExternalLinkage, kKernelSymbol, module);
  auto* argument = llvm::ArrayType::get(llvm::Type::getInt64Ty(context), words);
  function->addParamAttr(0, llvm::Attribute::getWithByValType(context, argument));
  function->addParamAttr(0,
                         llvm::Attribute::getWithAlignment(context, llvm::Align(sizeof(int64_t))));
  function->setConvergent();

  const auto annotate = [&](const char* name, int64_t value) {
    auto* number = llvm::ConstantInt::get(llvm::Type::getInt32Ty(context), value);
    module.getOrInsertNamedMetadata("nvvm.annotations")
        ->addOperand(llvm::MDNode::get(
            context, {llvm::ValueAsMetadata::get(function), llvm::MDString::get(context, name),
                      llvm::ConstantAsMetadata::get(number)}));
  };
  annotate("kernel", 1);
  annotate("maxntidx", kMaxBlockThreads);
  // Or else the assembler may spill registers, to fit more blocks on a multiprocessor.
  annotate("minctasm", 1);
  return *function;
}

std::string compile_to_ptx(llvm::Module& module) {
  const std::scoped_lock lock(back_end().mutex);
  llvm::SmallString<0> text;
  llvm::raw_svector_ostream stream(text);
  llvm::legacy::PassManager passes;
  TORCH_INTERNAL_ASSERT(!back_end().machine->addPassesToEmitFile(
      passes, stream, nullptr, llvm::CodeGenFileType::AssemblyFile,
      /*DisableVerify=*/true));
  passes.run(module);
  return std::string(text);
}

}  // namespace kiln::cuda
