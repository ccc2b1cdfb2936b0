// Results that may have lost precision in the transforms.
//
// The transforms multiply each pixel of a window by each tap, and rely on the unwanted terms to
// cancel. Their rounding error stays, and can outweigh a result whose own terms are all small.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "cpu/handwritten/vector_loops.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln::cpu::winograd {

// Runs a transform, and then settle(doubt) for each of its doubts. False if the results have to be
// summed without the transforms: settle() said so, or that is quicker, or one is not finite.
bool collect_and_settle(Collect transform, const Squares<const float>& from,
                        const Squares<float>& to, int64_t count, int64_t channels,
                        const auto& settle) {
  // Ten times as many as typical data gives.
  constexpr int64_t kMost = 256;
  const int64_t capacity = std::min(16 + count * channels / 8, kMost);
  std::array<Doubt, kMost> doubts;
  const int64_t found = transform(from, to, count, channels, doubts.data(), capacity);
  const bool is_settled = found >= 0 && std::ranges::all_of(std::span(doubts).first(found), settle);
  if (!is_settled) made_once([] { return &counter("WinogradFallback"); })->add();
  return is_settled;
}

// A doubtful result's own terms. Most such results are small by chance, from terms of ordinary
// size, and a plain sum would be no more accurate. The first few terms show that.
class OwnTerms {
 public:
  explicit OwnTerms(const Doubt& doubt) : doubt_(doubt) {}

  void add(float left, float right) {
    const double term = double{left} * right;
    sum_ += term;
    magnitude_ += std::abs(term);
  }
  bool are_ordinary() const { return magnitude_ * kMaxExcess >= doubt_.magnitude; }
  // After all of them have been added, or enough to be ordinary.
  void settle() const {
    if (!are_ordinary()) *doubt_.result = static_cast<float>(sum_);
  }

 private:
  static constexpr double kMaxExcess = 16;

  const Doubt& doubt_;
  double sum_ = 0;
  double magnitude_ = 0;
};

}  // namespace kiln::cpu::winograd
