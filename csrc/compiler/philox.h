// What Prim::Random means on every target: Salmon et al.'s Philox2x32-10, keyed by the node's
// stream and counted by the element's index.
#pragma once

#include <cstdint>
#include <type_traits>

namespace kiln::philox {

inline constexpr int kRounds = 10;
inline constexpr uint32_t kMultiplier = 0xD256D193;
inline constexpr uint32_t kKeyStep = 0x9E3779B9;
// Separates the draws of a distribution that needs several for one element.
inline constexpr uint32_t kDrawStep = 0x68E31DA5;

// In [0, 1), with as many random bits as Real has digits.
template <typename Real>
Real uniform(uint64_t index, uint64_t stream, uint32_t draw) {
  auto first = static_cast<uint32_t>(index);
  auto second = static_cast<uint32_t>((index ^ stream) >> 32U);
  uint32_t key = static_cast<uint32_t>(stream) + kDrawStep * draw;
  for (int round = 0; round < kRounds; ++round, key += kKeyStep) {
    const uint64_t product = uint64_t{first} * kMultiplier;
    first = static_cast<uint32_t>(product >> 32U) ^ key ^ second;
    second = static_cast<uint32_t>(product);
  }
  const double fine = std::is_same_v<Real, double> ? (second >> 3U) * 0x1p-53 : 0;
  return static_cast<Real>((first >> 8U) * 0x1p-24 + fine);
}

}  // namespace kiln::philox
