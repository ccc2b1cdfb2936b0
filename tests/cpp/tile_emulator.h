// Runs the AMX instructions that Kiln uses, on a CPU that has none, from the signal that they
// raise. The encodings and meanings are those of Intel's manual. Addresses are in rax, and strides
// in rdx.
#pragma once

#include <ucontext.h>

#include <array>
#include <bit>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace kiln::cpu {

class TileEmulator {
 public:
  TileEmulator() {
    struct sigaction action{};
    action.sa_sigaction = execute;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGILL, &action, &earlier_);
  }
  ~TileEmulator() { sigaction(SIGILL, &earlier_, nullptr); }
  TileEmulator(const TileEmulator&) = delete;
  TileEmulator& operator=(const TileEmulator&) = delete;

 private:
  using Tile = std::array<std::array<uint32_t, 16>, 16>;

  static uint32_t add_pairs(uint32_t sum, uint32_t left, uint32_t right) {
    const auto real = [](uint32_t bits) { return std::bit_cast<float>(bits); };
    return std::bit_cast<uint32_t>(real(sum) + real(left << 16U) * real(right << 16U) +
                                   real(left & 0xFFFF0000) * real(right & 0xFFFF0000));
  }

  static uint32_t add_quads(uint32_t sum, uint32_t left, uint32_t right) {
    for (uint32_t shift = 0; shift < 32; shift += 8)
      sum += static_cast<int8_t>(left >> shift) * static_cast<int8_t>(right >> shift);
    return sum;
  }

  static void multiply(Tile& sums, const Tile& left, const Tile& right, decltype(&add_pairs) add) {
    for (size_t row = 0; row < 16; ++row) {
      for (size_t step = 0; step < 16; ++step) {
        for (size_t column = 0; column < 16; ++column)
          sums[row][column] = add(sums[row][column], left[row][step], right[step][column]);
      }
    }
  }

  // Palette 1, with eight tiles of 16 rows of 64 bytes.
  static bool is_whole_config(const uint8_t* config) {
    std::array<uint8_t, 64> expected{1};
    for (size_t tile = 0; tile < 8; ++tile) {
      expected[16 + 2 * tile] = 64;
      expected[48 + tile] = 16;
    }
    return std::memcmp(config, expected.data(), expected.size()) == 0;
  }

  static void execute(int /*signal*/, siginfo_t* /*info*/, void* context) {
    thread_local std::array<Tile, 8> tiles;
    thread_local bool is_configured = false;
    greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
    const auto* code = std::bit_cast<const uint8_t*>(registers[REG_RIP]);
    auto* memory = std::bit_cast<uint8_t*>(registers[REG_RAX]);
    const unsigned operation = (code[2] & 3U) << 8U | code[3];  // the prefix and the opcode
    if (code[0] != 0xC4 || code[1] != 0xE2 || (!is_configured && operation != 0x049)) std::abort();
    Tile& tile = tiles[code[4] >> 3U & 7U];
    registers[REG_RIP] += 5;
    if (operation == 0x049) {  // ldtilecfg, tilerelease
      is_configured = code[4] != 0xC0 && is_whole_config(memory);
      tiles = {};
    } else if (operation == 0x349) {  // tilezero
      tile = {};
    } else if (operation == 0x34B || operation == 0x24B) {  // tileloadd, tilestored
      const int64_t stride = registers[REG_RDX] << (code[5] >> 6U);
      for (auto& row : tile) {
        operation == 0x34B ? std::memcpy(row.data(), memory, 64)
                           : std::memcpy(memory, row.data(), 64);
        memory += stride;
      }
      ++registers[REG_RIP];
    } else if (operation == 0x25C || operation == 0x35E) {  // tdpbf16ps, tdpbssd
      multiply(tile, tiles[code[4] & 7U], tiles[~code[2] >> 3U & 7U],
               operation == 0x25C ? add_pairs : add_quads);
    } else {
      std::abort();
    }
  }

  struct sigaction earlier_{};
};

}  // namespace kiln::cpu
