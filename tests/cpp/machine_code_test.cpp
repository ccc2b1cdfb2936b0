#include "cpu/machine_code.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>

#include "vector_function.h"

namespace kiln::cpu::test {
namespace {

using IrBuilder = llvm::IRBuilder<>;
using llvm::Value;

template <typename Error>
void expect_error(const std::function<void()>& action, std::string_view text) {
  try {
    action();
    ADD_FAILURE() << "no error that mentions " << text;
  } catch (const Error& error) {
    EXPECT_NE(std::string_view(error.what()).find(text), std::string_view::npos) << error.what();
  }
}

class MaxIsa : public testing::Test {
 protected:
  static constexpr const char* kVariable = "KILN_MAX_ISA";

  static Isa selected_with(const char* value) {
    setenv(kVariable, value, /*replace=*/1);
    return selected_isa();
  }

  void SetUp() override {
    if (const char* value = std::getenv(kVariable)) {
      saved_ = value;
    }
    unsetenv(kVariable);
  }

  void TearDown() override { setenv(kVariable, saved_.c_str(), /*replace=*/1); }

 private:
  std::string saved_;
};

TEST_F(MaxIsa, UnsetOrEmptyIsNoCap) {
  EXPECT_EQ(selected_isa(), host_isa());
  EXPECT_EQ(selected_with(""), host_isa());
}

TEST_F(MaxIsa, LowersButNeverRaises) {
  EXPECT_EQ(selected_with("baseline"), Isa::Baseline);
  EXPECT_EQ(selected_with("avx2"), host_isa() == Isa::Baseline ? Isa::Baseline : Isa::Avx2);
  EXPECT_EQ(selected_with("avx512"), host_isa());
}

TEST_F(MaxIsa, UnknownValueIsExplained) {
  for (const char* text : {"KILN_MAX_ISA", "'sse9'", "avx512, avx2 or baseline"}) {
    expect_error<std::invalid_argument>([] { selected_with("sse9"); }, text);
  }
}

Value* emit_sum(IrBuilder& builder, Features, Value* x, Value* y) {
  return builder.CreateFAdd(x, y);
}

Emitter calling(const char* name) {
  return [name](IrBuilder& builder, Features, Value* x, Value*) {
    llvm::Type* type = builder.getFloatTy();
    const auto callee =
        builder.GetInsertBlock()->getModule()->getOrInsertFunction(name, type, type);
    return builder.CreateCall(callee, {builder.CreateExtractElement(x, uint64_t{0})});
  };
}

std::string sum_object() { return compile_loop<float>(emit_sum, Isa::Baseline, 4); }

TEST(MachineCode, ContractsOnlyFmuladd) {
  const Emitter separate = [](IrBuilder& builder, Features, Value* x, Value* y) {
    return builder.CreateFAdd(builder.CreateFMul(x, x), y);
  };
  const Emitter fused = [](IrBuilder& builder, Features, Value* x, Value* y) {
    return builder.CreateIntrinsic(llvm::Intrinsic::fmuladd, {x->getType()}, {x, x, y});
  };
  // The square's last term, 2^-26, survives only if the product is not rounded.
  const std::vector<float> x{1 + 0x1p-13F};
  const std::vector<float> y{-1 - 0x1p-12F};
  for (const Isa isa : runnable_isas()) {
    EXPECT_EQ(VectorFunction<float>(separate, isa)(x, y).front(), 0) << isa_name(isa);
    if (features_of(isa).has_fma) {
      EXPECT_EQ(VectorFunction<float>(fused, isa)(x, y).front(), 0x1p-26F) << isa_name(isa);
    }
  }
}

TEST(MachineCode, ObjectDoesNotDependOnWhatWasCompiledBefore) {
  const std::string first = sum_object();
  compile_loop<float>(calling("cbrtf"), Isa::Baseline, 1);
  EXPECT_EQ(sum_object(), first);
}

#ifdef __x86_64__
TEST(MachineCode, Avx512UsesWholeRegisters) {
  // vaddps on zmm registers: an EVEX prefix whose length field is 512 bits, then the opcode.
  const auto has_wide_add = [](const std::string& object) {
    for (size_t i = 0; i + 4 < object.size(); ++i) {
      if (object[i] == 0x62 && (object[i + 3] & 0x60) == 0x40 && object[i + 4] == 0x58) {
        return true;
      }
    }
    return false;
  };
  EXPECT_TRUE(has_wide_add(compile_loop<float>(emit_sum, Isa::Avx512, 16)));
  EXPECT_FALSE(has_wide_add(compile_loop<float>(emit_sum, Isa::Avx2, 16)));
}
#elif defined(__aarch64__)
TEST(MachineCode, BaselineUsesNeon) {
  // FADD on four floats, with any registers.
  const std::string object = sum_object();
  bool has_vector_add = false;
  for (size_t at = 0; at + 4 <= object.size(); at += 4) {
    uint32_t instruction = 0;
    std::memcpy(&instruction, &object[at], sizeof instruction);
    has_vector_add |= (instruction & 0xFFE0FC00) == 0x4E20D400;
  }
  EXPECT_TRUE(has_vector_add);
}
#endif

TEST(LoadedCode, CallsIntoLibm) {
  const VectorFunction<float> rounded_down(calling("floorf"), Isa::Baseline, 1);
  EXPECT_EQ(rounded_down({2.5, -0.5}), (std::vector<float>{2, -1}));
}

TEST(LoadedCode, KeepsGlobalsWritable) {
  const Emitter previous = [](IrBuilder& builder, Features, Value* x, Value*) {
    llvm::Module* module = builder.GetInsertBlock()->getModule();
    auto* last = llvm::cast<llvm::GlobalVariable>(module->getOrInsertGlobal("last", x->getType()));
    last->setInitializer(llvm::ConstantFP::get(x->getType(), 7));
    Value* before = builder.CreateLoad(x->getType(), last);
    builder.CreateStore(x, last);
    return before;
  };
  EXPECT_EQ(VectorFunction<float>(previous, Isa::Baseline, 1)({1, 2}), (std::vector<float>{7, 1}));
}

TEST(LoadedCode, AcceptsUnalignedBytesThatItOutlives) {
  const LoadedCode code(std::string_view(" " + sum_object()).substr(1), "loop");
  std::vector<float> x{1, 2, 3, 4};
  using Loop = void (*)(const float*, const float*, float*, size_t);
  reinterpret_cast<Loop>(code.entry())(x.data(), x.data(), x.data(), 1);
  EXPECT_EQ(x, (std::vector<float>{2, 4, 6, 8}));
}

TEST(LoadedCode, ReportsWhatItCannotLoad) {
  const auto expect_refusal = [](const std::string& object, const char* symbol, const char* text) {
    expect_error<std::runtime_error>([&] { const LoadedCode code(object, symbol); }, text);
  };
  const std::string object = sum_object();
  expect_refusal("", "loop", "cannot load");
  expect_refusal("not an object file", "loop", "cannot load");
  expect_refusal(object.substr(0, object.size() / 2), "loop", "cannot load");
  expect_refusal(object, "absent", "absent");
  expect_refusal(compile_loop<float>(calling("kiln_undefined"), Isa::Baseline, 1), "loop",
                 "kiln_undefined");

  std::string foreign = object;
  foreign[18] = 22;  // ELF's machine field, set to s390
  expect_refusal(foreign, "loop", "architecture");
}

// As the kernel lists them, such as "r-xp"; empty where nothing is mapped.
std::string permissions_at(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::string permissions;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> permissions;
    if (begin <= address && address < end) {
      return permissions;
    }
  }
  return "";
}

TEST(LoadedCode, IsNotWritableAndIsUnmappedAfterwards) {
  const void* entry = nullptr;
  {
    const LoadedCode code(sum_object(), "loop");
    entry = code.entry();
    EXPECT_EQ(permissions_at(entry), "r-xp");
  }
  EXPECT_NE(permissions_at(entry), "r-xp");
}

}  // namespace
}  // namespace kiln::cpu::test
