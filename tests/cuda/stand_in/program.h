// A PTX module of one kernel, decoded for the interpreter. It covers what LLVM emits for Kiln's
// kernels, and refuses anything else.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace stand_in {

inline constexpr int kLanes = 32;
using Mask = uint32_t;
inline constexpr Mask kAllLanes = ~Mask{0};
// An instruction reads only as many low bits as its type has.
using Register = std::array<uint64_t, kLanes>;

// What one warp's instructions work on.
struct Machine {
  std::span<Register> registers;
  std::span<std::byte> argument;
  std::span<std::byte> shared;
};

// Numbers and symbols' addresses are constant registers.
struct Operand {
  std::vector<int> registers;  // several for {a, b}
  int64_t offset = 0;          // of an address
};

using Action = std::function<void(Machine&, Mask)>;

struct Instruction {
  enum class Flow : uint8_t { Next, Branch, Return, Barrier, WholeWarp };

  Flow flow = Flow::Next;
  int guard = -1;
  bool is_guard_negated = false;
  size_t target = 0;
  Action action;
  std::string text;
};

// The first registers of every program.
enum Special : uint8_t { ThreadX, BlockX, BlockY, SpecialCount };

struct Program {
  std::string name;
  size_t argument_bytes = 0;
  size_t shared_bytes = 0;
  unsigned max_threads = 1024;
  size_t register_count = SpecialCount;
  std::vector<std::pair<int, uint64_t>> constants;
  std::vector<Instruction> instructions;
};

// Throws std::runtime_error.
Program parse(const std::string& ptx);

// An instruction's name, such as {"ld", "global", "v4", "f32"}.
struct Opcode {
  std::vector<std::string> parts;

  bool has(std::string_view part) const;
};

// Both return nothing for an instruction that they do not know.
Action decode_arithmetic(const Opcode& opcode, const std::vector<Operand>& operands);
Action decode_transfer(const Opcode& opcode, const std::vector<Operand>& operands);

// Such as s32.
struct Type {
  explicit Type(const std::string& name);

  // Extends a register's low bits.
  uint64_t read(uint64_t value) const {
    const int unused = 64 - bits;
    return kind == 's' ? static_cast<uint64_t>(static_cast<int64_t>(value << unused) >> unused)
                       : value << unused >> unused;
  }

  char kind;
  int bits;
};

void for_each_lane(Mask mask, const auto& visit) {
  for (; mask != 0; mask &= mask - 1) visit(std::countr_zero(mask));
}

}  // namespace stand_in
