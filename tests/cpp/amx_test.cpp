#ifdef __x86_64__
#include "cpu/handwritten/amx.h"

#include <ATen/cpu/Utils.h>
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "graph/layout.h"
#include "tile_emulator.h"

namespace kiln::cpu {
namespace {

// Small integers, a number of them in each word.
class Words {
 public:
  Words(Word word, int64_t count) : steps_(steps_in(word)), bits_(count) {
    std::mt19937 random(count);
    for (int64_t at = 0; at < count * steps_; ++at) {
      const int value = word == Word::Int8Quad ? static_cast<int8_t>(random())
                                               : static_cast<int>(random() % 7) - 3;
      const uint32_t field = word == Word::Int8Quad
                                 ? static_cast<uint8_t>(value)
                                 : std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16U;
      values_.push_back(value);
      bits_[at / steps_] |= field << static_cast<uint32_t>(at % steps_ * 32 / steps_);
    }
  }

  const float* data() const { return reinterpret_cast<const float*>(bits_.data()); }
  int dot(int64_t at, const Words& other, int64_t other_at) const {
    int sum = 0;
    for (int64_t step = 0; step < steps_; ++step)
      sum += values_[at * steps_ + step] * other.values_[other_at * steps_ + step];
    return sum;
  }

 private:
  int64_t steps_;
  std::vector<uint32_t> bits_;
  std::vector<int> values_;
};

void check_tiles(Word word, int64_t rows, int64_t k, int64_t columns, int64_t gap) {
  VectorLoops loops{};
  use_amx(loops);
  const Multiply multiply =
      word == Word::Int8Quad ? loops.multiply_int8_quads : loops.multiply_bfloat16_pairs;
  const int64_t width = round_up(columns, 64);
  const Words left(word, rows * k * gap);
  const Words right(word, k * width);
  // The last row must stay as it is.
  std::vector<float> sums((rows + 1) * width, 7);
  for (const bool accumulates : {false, true}) {
    multiply({left.data(), k * gap, gap, kStripRows * k * gap}, {right.data(), 64, 64 * k}, k,
             {sums.data(), width, rows, columns}, accumulates, {});
  }
  for (int64_t at = 0; at < rows * columns; ++at) {
    const int64_t row = at / columns;
    const int64_t column = at % columns;
    int expected = 0;
    for (int64_t step = 0; step < k; ++step)
      expected +=
          left.dot((row * k + step) * gap, right, (column / 64 * k + step) * 64 + column % 64);
    const float sum = sums[row * width + column];
    ASSERT_EQ(word == Word::Int8Quad ? std::bit_cast<int>(sum) : static_cast<int>(sum),
              2 * expected)
        << rows << 'x' << k << 'x' << columns << " at " << row << ", " << column;
  }
  EXPECT_EQ(sums[rows * width], 7);
}

TEST(Amx, MultipliesWholeTilesAndEdges) {
  at::cpu::init_amx();
  const TileEmulator emulator;
  for (const Word word : {Word::BFloat16Pair, Word::Int8Quad}) {
    check_tiles(word, 1, 1, 1, 1);
    check_tiles(word, 48, 32, 80, 1);
    check_tiles(word, 32, 16, 32, 3);
    check_tiles(word, 53, 37, 130, 1);
    check_tiles(word, 7, 1030, 17, 1);
  }
}

}  // namespace
}  // namespace kiln::cpu
#endif
