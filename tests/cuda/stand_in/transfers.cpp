// The instructions that move data: between registers, between lanes, and to and from memory.
#include <cstring>
#include <stdexcept>

#include "memory.h"
#include "program.h"

namespace stand_in {
namespace {

enum class Space : uint8_t { Argument, Shared, Global };

class Address {
 public:
  Address(const Opcode& opcode, const Operand& operand, size_t bytes)
      : base_(operand.registers.at(0)), offset_(operand.offset), bytes_(bytes) {
    if (opcode.has("param")) {
      space_ = Space::Argument;
    } else if (opcode.has("shared")) {
      space_ = Space::Shared;
    } else if (!opcode.has("global")) {
      throw std::runtime_error("local and generic addresses are not emulated");
    }
  }

  std::byte* of(Machine& machine, int lane) const {
    const uint64_t address = machine.registers[base_][lane] + offset_;
    if ((address & (bytes_ - 1)) != 0) throw std::runtime_error("a misaligned address");
    if (space_ == Space::Global) return mirror_of(address, bytes_);
    const std::span<std::byte> memory = space_ == Space::Shared ? machine.shared : machine.argument;
    if (address >= memory.size() || address + bytes_ > memory.size())
      throw std::runtime_error("an address outside shared memory or the argument");
    return &memory[address];
  }

 private:
  Space space_ = Space::Global;
  int base_;
  int64_t offset_;
  size_t bytes_;
};

template <typename Word>
uint64_t read_as(const std::byte* place) {
  Word word = 0;
  std::memcpy(&word, place, sizeof(word));
  return word;
}

uint64_t read(const std::byte* place, Type type) {
  if (type.bits == 64) return read_as<uint64_t>(place);
  if (type.bits == 32) return type.read(read_as<uint32_t>(place));
  return type.read(type.bits == 16 ? read_as<uint16_t>(place) : read_as<uint8_t>(place));
}

Action decode_access(const Opcode& opcode, const Operand& values, const Operand& place) {
  const Type type(opcode.parts.back());
  const size_t item = type.bits / 8;
  return [type, item, is_load = opcode.parts[0] == "ld", registers = values.registers,
          address = Address(opcode, place, item * values.registers.size())](Machine& machine,
                                                                            Mask mask) {
    for_each_lane(mask, [&](int lane) {
      std::byte* next = address.of(machine, lane);
      for (const int each : registers) {
        uint64_t& value = machine.registers[each][lane];
        if (is_load) {
          value = read(next, type);
        } else {
          std::memcpy(next, &value, item);
        }
        next += item;
      }
    });
  };
}

Action decode_atomic(const Opcode& opcode, const std::vector<Operand>& operands) {
  if (!opcode.has("add") && !opcode.has("cas")) return {};
  const Type type(opcode.parts.back());
  const auto add = [type](uint64_t x, uint64_t y) -> uint64_t {
    if (type.kind != 'f') return x + y;
    if (type.bits == 64)
      return std::bit_cast<uint64_t>(std::bit_cast<double>(x) + std::bit_cast<double>(y));
    const auto real = [](uint64_t bits) {
      return std::bit_cast<float>(static_cast<uint32_t>(bits));
    };
    return std::bit_cast<uint32_t>(real(x) + real(y));
  };
  return [=, swaps = opcode.has("cas"), address = Address(opcode, operands[1], type.bits / 8)](
             Machine& machine, Mask mask) {
    for_each_lane(mask, [&](int lane) {
      const auto value = [&](size_t at) -> uint64_t& {
        return machine.registers[operands[at].registers[0]][lane];
      };
      std::byte* place = address.of(machine, lane);
      const uint64_t old = read(place, type);
      const uint64_t next = swaps ? value(3) : add(old, value(2));
      if (!swaps || old == type.read(value(2))) std::memcpy(place, &next, type.bits / 8);
      value(0) = old;
    });
  };
}

// It may pack or unpack a vector.
Action decode_move(const Opcode& opcode, const Operand& to, const Operand& from) {
  const int bits = Type(opcode.parts.back()).bits;
  return [=](Machine& machine, Mask mask) {
    const size_t from_bits = bits / from.registers.size();
    const size_t to_bits = bits / to.registers.size();
    for_each_lane(mask, [&](int lane) {
      uint64_t whole = 0;
      for (size_t at = 0; at < from.registers.size(); ++at) {
        const uint64_t part = machine.registers[from.registers[at]][lane];
        whole |= part << (64 - from_bits) >> (64 - from_bits) << (at * from_bits);
      }
      for (size_t at = 0; at < to.registers.size(); ++at)
        machine.registers[to.registers[at]][lane] = whole >> (at * to_bits);
    });
  };
}

Action decode_butterfly(const std::vector<Operand>& operands) {
  return [=](Machine& machine, Mask mask) {
    const auto operand = [&](size_t at) -> Register& {
      return machine.registers[operands[at].registers[0]];
    };
    const Register source = operand(1);
    for_each_lane(mask, [&](int lane) {
      if (operand(3)[lane] != kLanes - 1 || static_cast<Mask>(operand(4)[lane]) != kAllLanes)
        throw std::runtime_error("only shuffles of a whole warp are emulated");
      operand(0)[lane] = source.at(lane ^ (operand(2)[lane] % kLanes));
    });
  };
}

}  // namespace

Action decode_transfer(const Opcode& opcode, const std::vector<Operand>& operands) {
  const std::string& name = opcode.parts[0];
  if (name == "ld") return decode_access(opcode, operands[0], operands[1]);
  if (name == "st") return decode_access(opcode, operands[1], operands[0]);
  if (name == "atom") return decode_atomic(opcode, operands);
  if (name == "mov") return decode_move(opcode, operands[0], operands[1]);
  return name == "shfl" && opcode.has("bfly") ? decode_butterfly(operands) : Action();
}

}  // namespace stand_in
