#include "cpu/machine_code.h"

#include <dlfcn.h>
#include <llvm/ADT/SmallString.h>
#include <llvm/ExecutionEngine/JITSymbol.h>
#include <llvm/ExecutionEngine/RuntimeDyld.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Object/ObjectFile.h>
#include <llvm/Support/Allocator.h>
#include <llvm/Support/Memory.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/Process.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>

#include <algorithm>
#include <array>
#include <stdexcept>

namespace kiln::cpu {
namespace {

const char* cpu_name(Isa isa) {
  static constexpr std::array kNames{"generic", "x86-64-v3", "x86-64-v4"};
  return kNames.at(static_cast<size_t>(isa));
}

std::unique_ptr<llvm::TargetMachine> make_target_machine(Isa isa) {
  llvm::InitializeNativeTarget();
  llvm::InitializeNativeTargetAsmPrinter();

  const llvm::Triple triple(llvm::sys::getProcessTriple());
  if (isa != Isa::Baseline && triple.getArch() != llvm::Triple::x86_64) {
    throw std::invalid_argument(std::string(isa_name(isa)) + " does not exist on " + triple.str());
  }
  std::string error;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(triple.str(), error);
  if (target == nullptr) {
    throw std::runtime_error("cannot generate code for " + triple.str() + ": " + error);
  }
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Standard;
  return std::unique_ptr<llvm::TargetMachine>(
      target->createTargetMachine(triple.str(), cpu_name(isa), "", options, llvm::Reloc::PIC_,
                                  llvm::CodeModel::Small, llvm::CodeGenOptLevel::Less));
}

// The passes are kept between modules, because setting them up is a large part of a small kernel.
class CodeGenerator {
 public:
  explicit CodeGenerator(Isa isa) : machine_(make_target_machine(isa)) {
    if (machine_->addPassesToEmitFile(passes_, stream_, nullptr, llvm::CodeGenFileType::ObjectFile,
                                      /*DisableVerify=*/true)) {
      throw std::runtime_error("LLVM cannot write object files for this architecture");
    }
  }

  std::string run(llvm::Module& module) {
    module.setTargetTriple(machine_->getTargetTriple().str());
    module.setDataLayout(machine_->createDataLayout());
    object_.clear();
    passes_.run(module);
    return std::string(object_);
  }

 private:
  std::unique_ptr<llvm::TargetMachine> machine_;
  llvm::SmallString<0> object_;
  llvm::raw_svector_ostream stream_{object_};
  llvm::legacy::PassManager passes_;
};

CodeGenerator& code_generator(Isa isa) {
  // Never destroyed, because the last trace is compiled while the process exits.
  static std::array<CodeGenerator*, 3> generators{};
  CodeGenerator*& generator = generators.at(static_cast<size_t>(isa));
  if (generator == nullptr) {
    generator = new CodeGenerator(isa);
  }
  return *generator;
}

void set_attributes(llvm::Function& function, Isa isa) {
  function.setDoesNotThrow();  // so that no unwind table is written
  function.addFnAttr("target-cpu", cpu_name(isa));
  if (isa == Isa::Avx512) {
    function.addFnAttr("prefer-vector-width", "512");
    function.addFnAttr("min-legal-vector-width", "512");
  }
}

class ProcessSymbols final : public llvm::LegacyJITSymbolResolver {
 public:
  llvm::JITSymbol findSymbolInLogicalDylib(const std::string& /*name*/) override { return nullptr; }

  llvm::JITSymbol findSymbol(const std::string& name) override {
    void* address = dlsym(RTLD_DEFAULT, name.c_str());
    if (address == nullptr) {
      return nullptr;
    }
    return {llvm::pointerToJITTargetAddress(address), llvm::JITSymbolFlags::Exported};
  }
};

[[noreturn]] void fail_to_load(const std::string& reason) {
  throw std::runtime_error("cannot load machine code: " + reason);
}

// RuntimeDyld aborts on an object of a kind that it does not know.
bool is_for_this_process(const llvm::object::ObjectFile& file) {
  const llvm::Triple process(llvm::sys::getProcessTriple());
  return file.isRelocatableObject() && file.getArch() == process.getArch() &&
         file.makeTriple().getObjectFormat() == process.getObjectFormat();
}

// An upper bound on the size of the global offset table. RuntimeDyld's own estimate leaves out
// the entries that calls need.
size_t offset_table_bytes(const llvm::object::ObjectFile& file) {
  size_t entries = 1;  // for alignment
  for (const llvm::object::SectionRef& section : file.sections()) {
    entries += std::distance(section.relocation_begin(), section.relocation_end());
  }
  return entries * sizeof(void*);
}

}  // namespace

std::string compile_to_object(llvm::Module& module, Isa isa) {
  for (llvm::Function& function : module) {
    if (!function.isDeclaration()) {
      set_attributes(function, isa);
    }
  }
  return code_generator(isa).run(module);
}

// Code and constants share the first pages of the mapping, so that a small kernel takes one page.
// Those become executable when they stop being writable. Writable data follows on its own pages.
class LoadedCode::Memory final : public llvm::RuntimeDyld::MemoryManager {
 public:
  explicit Memory(size_t table_bytes) : table_bytes_(table_bytes) {}

  bool needsToReserveAllocationSpace() override { return true; }

  void reserveAllocationSpace(uintptr_t code_bytes, llvm::Align /*code_alignment*/,
                              uintptr_t constant_bytes, llvm::Align constant_alignment,
                              uintptr_t data_bytes, llvm::Align /*data_alignment*/) override {
    const size_t sealed_bytes =
        llvm::alignTo(code_bytes + constant_alignment.value() + constant_bytes + table_bytes_,
                      llvm::sys::Process::getPageSizeEstimate());
    mapping_ = llvm::sys::OwningMemoryBlock(llvm::sys::Memory::allocateMappedMemory(
        sealed_bytes + data_bytes, nullptr,
        llvm::sys::Memory::MF_READ | llvm::sys::Memory::MF_WRITE, error_));
    if (error_) {
      return;
    }
    auto* base = static_cast<uint8_t*>(mapping_.base());
    sealed_ = llvm::sys::MemoryBlock(base, sealed_bytes);
    code_ = {.next = base, .bytes = code_bytes};
    constants_ = {.next = base + code_bytes, .bytes = sealed_bytes - code_bytes};
    data_ = {.next = base + sealed_bytes, .bytes = mapping_.allocatedSize() - sealed_bytes};
  }

  uint8_t* allocateCodeSection(uintptr_t bytes, unsigned alignment, unsigned /*id*/,
                               llvm::StringRef /*name*/) override {
    return allocate(code_, bytes, alignment);
  }

  uint8_t* allocateDataSection(uintptr_t bytes, unsigned alignment, unsigned /*id*/,
                               llvm::StringRef name, bool read_only) override {
    // Symbols are bound while loading, so the offset table need not stay writable.
    return allocate(read_only || name == ".got" ? constants_ : data_, bytes, alignment);
  }

  // Nothing unwinds through a kernel.
  void registerEHFrames(uint8_t* /*frames*/, uint64_t /*address*/, size_t /*bytes*/) override {}
  void deregisterEHFrames() override {}

  bool finalizeMemory(std::string* /*message*/) override {
    // This also invalidates the instruction cache where the architecture needs it.
    error_ = llvm::sys::Memory::protectMappedMemory(
        sealed_, llvm::sys::Memory::MF_READ | llvm::sys::Memory::MF_EXEC);
    return static_cast<bool>(error_);
  }

  std::error_code error() const { return error_; }

 private:
  struct FreeSpace {
    void* next = nullptr;
    size_t bytes = 0;
  };

  uint8_t* allocate(FreeSpace& space, size_t bytes, size_t alignment) {
    alignment = std::max<size_t>(alignment, 1);
    if (space.next == nullptr || std::align(alignment, bytes, space.next, space.bytes) == nullptr) {
      // RuntimeDyld aborts on a null pointer, so let it finish on the heap and report afterwards.
      error_ = std::make_error_code(std::errc::not_enough_memory);
      return static_cast<uint8_t*>(overflow_.Allocate(bytes, alignment));
    }
    auto* section = static_cast<uint8_t*>(space.next);
    space = {.next = section + bytes, .bytes = space.bytes - bytes};
    return section;
  }

  size_t table_bytes_;
  llvm::sys::OwningMemoryBlock mapping_;
  llvm::sys::MemoryBlock sealed_;
  FreeSpace code_;
  FreeSpace constants_;
  FreeSpace data_;
  llvm::BumpPtrAllocator overflow_;
  std::error_code error_;
};

LoadedCode::LoadedCode(std::string_view object, const char* symbol) {
  // The parser needs aligned bytes, which a view into a cache file may not be.
  const auto bytes = llvm::MemoryBuffer::getMemBufferCopy(object);
  auto file = llvm::object::ObjectFile::createObjectFile(*bytes);
  if (!file) {
    fail_to_load(llvm::toString(file.takeError()));
  }
  if (!is_for_this_process(**file)) {
    fail_to_load("not an object file for this architecture");
  }

  memory_ = std::make_unique<Memory>(offset_table_bytes(**file));
  ProcessSymbols symbols;
  llvm::RuntimeDyld linker(*memory_, symbols);
  const auto check = [&] {
    if (linker.hasError()) {
      fail_to_load(linker.getErrorString().str());
    }
    if (memory_->error()) {
      fail_to_load(memory_->error().message());
    }
  };
  linker.loadObject(**file);
  check();
  linker.finalizeWithMemoryManagerLocking();
  check();

  entry_ = linker.getSymbolLocalAddress(symbol);
  if (entry_ == nullptr) {
    fail_to_load("the object does not define " + std::string(symbol));
  }
}

LoadedCode::~LoadedCode() = default;

}  // namespace kiln::cpu
