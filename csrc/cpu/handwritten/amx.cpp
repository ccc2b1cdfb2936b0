#include "cpu/handwritten/amx.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "graph/layout.h"

namespace kiln::cpu {

#ifdef __x86_64__
namespace {

// A tile has this many rows, of this many words. Tiles 0 to 3 hold 2x2 tiles of accumulators, 4 and
// 5 the left operand and 6 and 7 the right one.
constexpr int64_t kSide = 16;
constexpr int64_t kSquare = 2 * kSide;
constexpr int64_t kAmxPanel = 64;
constexpr int64_t kCopiedK = 512;

struct alignas(64) TileConfig {
  uint8_t palette = 1;
  std::array<uint8_t, 15> reserved{};
  std::array<uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<uint8_t, 16> rows{kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
};

template <int kTile>
void load_tile(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"a"(from), "d"(stride), "i"(kTile) : "memory");
}

template <int kTile>
// NOLINTNEXTLINE(readability-non-const-parameter): the assembly writes it
void store_tile(float* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"a"(to), "d"(stride), "i"(kTile) : "memory");
}

template <Word kWord, int kSums>
void multiply_tiles() {
  constexpr int kLeft = 4 + kSums / 2;
  constexpr int kRight = 6 + kSums % 2;
  // NOLINTNEXTLINE(bugprone-branch-clone): it does not read the assembly
  if constexpr (kWord == Word::BFloat16Pair) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
  } else {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
  }
}

// Copies `from` into the top left corner of `to`, and fills the rest with zeros.
void copy_padded(const Matrix& from, int64_t rows, int64_t columns, const Block& to) {
  for (int64_t row = 0; row < to.rows; ++row) {
    float* line = to.data + row * to.row_stride;
    const int64_t count = row < rows ? columns : 0;
    if (from.column_stride == 1 && count > 0) {
      std::memcpy(line, from.data + row * from.row_stride, count * sizeof(float));
    } else {
      for (int64_t at = 0; at < count; ++at)
        std::memcpy(line + at, from.data + row * from.row_stride + at * from.column_stride,
                    sizeof(float));
    }
    std::fill(line + count, line + to.columns, 0.0F);
  }
}

// Up to two tiles down and two across. The left operand and the sums have whole tiles.
template <Word kWord>
void multiply_square(const Matrix& left, const Matrix& right, int64_t k, const Block& sums,
                     bool accumulates) {
  const bool is_tall = sums.rows > kSide;
  const bool is_wide = sums.columns > kSide;
  const auto for_sums = [&](const auto& visit) {
    visit.template operator()<0>(sums.data);
    if (is_wide) visit.template operator()<1>(sums.data + kSide);
    if (is_tall) visit.template operator()<2>(sums.data + kSide * sums.row_stride);
    if (is_tall && is_wide)
      visit.template operator()<3>(sums.data + kSide * sums.row_stride + kSide);
  };
  for_sums([&]<int kTile>(const float* at) {
    if (accumulates) {
      load_tile<kTile>(at, sums.row_stride);
    } else {
      asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
    }
  });
  alignas(64) std::array<float, kSide * kSquare> last;  // NOLINT(*-member-init)
  for (int64_t step = 0; step < k; step += kSide) {
    Matrix lines{right.data + step * right.row_stride, right.row_stride, 1};
    if (step + kSide > k) {
      copy_padded(lines, k - step, is_wide ? kSquare : kSide,
                  {last.data(), kSquare, kSide, kSquare});
      lines = {last.data(), kSquare, 1};
    }
    load_tile<4>(left.data + step, left.row_stride);
    load_tile<6>(lines.data, lines.row_stride);
    if (is_wide) load_tile<7>(lines.data + kSide, lines.row_stride);
    if (is_tall) load_tile<5>(left.data + kSide * left.row_stride + step, left.row_stride);
    for_sums([]<int kTile>(const float* /*at*/) { multiply_tiles<kWord, kTile>(); });
  }
  for_sums([&]<int kTile>(float* at) { store_tile<kTile>(at, sums.row_stride); });
}

// At most kSquare rows, of at most kCopiedK words. Edges go through padded copies, so that a
// sum's bits do not depend on where its row falls.
template <Word kWord>
void multiply_rows(Matrix left, const Panels& right, int64_t k, const Block& out,
                   bool accumulates) {
  alignas(64) std::array<float, kSquare*(kCopiedK + kSide)> copy;  // NOLINT(*-member-init)
  alignas(64) std::array<float, kSquare * kSquare> edge;           // NOLINT(*-member-init)
  const bool has_whole_rows = out.rows % kSide == 0;
  if (!has_whole_rows || k % kSide != 0 || left.column_stride != 1) {
    const Block padded{copy.data(), round_up(k, kSide) | kSide, round_up(out.rows, kSide),
                       round_up(k, kSide)};
    copy_padded(left, out.rows, k, padded);
    left = {padded.data, padded.row_stride, 1};
  }
  for (int64_t column = 0; column < out.columns; column += kSquare) {
    const Matrix lines{right.data + column / kAmxPanel * right.panel_stride + column % kAmxPanel,
                       right.k_stride, 1};
    const Block sums{out.data + column, out.row_stride, out.rows,
                     round_up(std::min(kSquare, out.columns - column), kSide)};
    if (has_whole_rows) {
      multiply_square<kWord>(left, lines, k, sums, accumulates);
      continue;
    }
    const Block padded{edge.data(), kSquare, round_up(out.rows, kSide), sums.columns};
    if (accumulates) copy_padded({sums.data, sums.row_stride, 1}, sums.rows, sums.columns, padded);
    multiply_square<kWord>(left, lines, k, padded, accumulates);
    copy_padded({padded.data, kSquare, 1}, sums.rows, sums.columns, sums);
  }
}

template <Word kWord>
void multiply_in_tiles(const Strips& left, const Panels& right, int64_t k, const Block& out,
                       bool accumulates, const Neighbours& /*neighbours*/) {
  // PyTorch's own kernels configure the tiles too, on the same threads.
  static constexpr TileConfig kConfig;
  asm volatile("ldtilecfg (%0)" ::"a"(&kConfig) : "memory");
  for (int64_t first = 0; first < k; first += kCopiedK) {
    for (int64_t row = 0; row < out.rows; row += kSquare) {
      multiply_rows<kWord>(
          {left.data + row * left.row_stride + first * left.k_stride, left.row_stride,
           left.k_stride},
          {right.data + first * right.k_stride, right.k_stride, right.panel_stride},
          std::min(kCopiedK, k - first),
          {out.data + row * out.row_stride, out.row_stride, std::min(kSquare, out.rows - row),
           out.columns},
          accumulates || first > 0);
    }
  }
  asm volatile("tilerelease");
}

}  // namespace

void use_amx(VectorLoops& loops) {
  loops.has_tiles = true;
  loops.multiply_bfloat16_pairs = multiply_in_tiles<Word::BFloat16Pair>;
  loops.multiply_int8_quads = multiply_in_tiles<Word::Int8Quad>;
  // Tiles multiply signed bytes as they are.
  loops.offset_bytes = [](float* /*words*/, int64_t /*count*/) {};
}
#else
void use_amx(VectorLoops& /*loops*/) {}
#endif

}  // namespace kiln::cpu
