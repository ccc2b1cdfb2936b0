// Tiles are transposed within pieces of 16 bytes, whose shuffles are cheap on every CPU.
#include "cpu/strided_copy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/simd.h"
#include "support/prefetch.h"

namespace kiln::cpu {
namespace {

constexpr int kPieceBytes = 16;
// Matrices of at most this many bytes have too few tiles to make the inner loop.
constexpr int64_t kTinyMatrix = 256;
// The hardware prefetcher does not follow rows that are this many bytes apart.
constexpr int64_t kDistantRows = 1024;
constexpr int64_t kRowsAhead = 16;

template <typename Item, int kPieces = 1>
struct Register {
  static constexpr int kItems = kPieceBytes / sizeof(Item);  // in a piece
  using Type = simd::Vector<Item, kPieces * kItems>;

  // Alternates the items of each piece's low or high halves.
  template <int kHalf, int... kAt>
  static void zip(Type& result, const Type& left, const Type& right,
                  std::integer_sequence<int, kAt...> /*items*/) {
    result = __builtin_shufflevector(left, right,
                                     (kAt / kItems * kItems + (kHalf * kItems + kAt % kItems) / 2 +
                                      kAt % 2 * kPieces * kItems)...);
  }
};

template <size_t kBytes>
using Unsigned =
    std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>;

// A copy into a part of a vector would go through the stack. A second piece is `apart` bytes on.
template <size_t kBytes, typename Vector>
void load_pieces(Vector& vector, const std::byte* from, int64_t apart) {
  if constexpr (sizeof(Vector) > kPieceBytes) {
    Register<uint64_t>::Type low;
    Register<uint64_t>::Type high;
    load_pieces<kBytes>(low, from, 0);
    load_pieces<kBytes>(high, from + apart, 0);
    vector = reinterpret_cast<Vector>(__builtin_shufflevector(low, high, 0, 1, 2, 3));
  } else if constexpr (kBytes == kPieceBytes) {
    std::memcpy(&vector, from, kBytes);
  } else {
    Unsigned<kBytes> part = 0;
    std::memcpy(&part, from, kBytes);
    vector = reinterpret_cast<Vector>(typename Register<Unsigned<kBytes>>::Type{part});
  }
}

template <size_t kBytes, typename Vector>
void store_part(std::byte* to, const Vector& vector, int index) {
  if constexpr (kBytes == sizeof(Vector)) {
    std::memcpy(to, &vector, kBytes);
  } else {
    const Unsigned<kBytes> part = reinterpret_cast<Register<Unsigned<kBytes>>::Type>(vector)[index];
    std::memcpy(to, &part, kBytes);
  }
}

// Each round of zips moves one bit of an item's position from its row to its column. A tile of
// more rows than a piece has items keeps its lower half in a second piece.
template <typename Item, int kRows, int kColumns>
void transpose_tile(const std::byte* from, int64_t row_stride, std::byte* to,
                    int64_t column_stride) {
  constexpr int kLines = std::min(kRows, Register<Item>::kItems);
  using Vectors = Register<Item, kRows / kLines>;
  using Vector = Vectors::Type;
  constexpr auto kItems = std::make_integer_sequence<int, sizeof(Vector) / sizeof(Item)>();
  Vector lines[kLines];  // NOLINT(modernize-avoid-c-arrays): std::array drops the vector's size
#pragma GCC unroll 8
  for (int line = 0; line < kLines; ++line) {
    load_pieces<kColumns * sizeof(Item)>(lines[line], from + line * row_stride,
                                         kLines * row_stride);
  }
#pragma GCC unroll 3
  for (int done = 1; done < kLines; done *= 2) {
    Vector zipped[kLines];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 4
    for (int line = 0; line < kLines / 2; ++line) {
      Vectors::template zip<0>(zipped[2 * line], lines[line], lines[line + kLines / 2], kItems);
      Vectors::template zip<1>(zipped[2 * line + 1], lines[line], lines[line + kLines / 2], kItems);
    }
#pragma GCC unroll 8
    for (int line = 0; line < kLines; ++line) lines[line] = zipped[line];
  }
  constexpr int kInVector = Vectors::kItems / kLines;
#pragma GCC unroll 8
  for (int column = 0; column < kColumns; ++column) {
    store_part<kRows * sizeof(Item)>(to + column * column_stride, lines[column / kInVector],
                                     column % kInVector);
  }
}

// The last tile may overlap its neighbour.
void for_tiles(int64_t length, int64_t side, const auto& body) {
  for (int64_t first = 0; first < length - side; first += side) body(first);
  body(length - side);
}

// The rows of `from` are dense, and the columns of `to`.
template <typename Item, int kRows, int kColumns>
void transpose_tiles(const StridedBlock from, const StridedBlock to, const CopyShape shape) {
  constexpr int64_t kBytes = sizeof(Item);
  const auto tile = [&](int64_t batch, int64_t row, int64_t column) {
    transpose_tile<Item, kRows, kColumns>(
        from.data + batch * from.batch + row * from.row + column * kBytes, from.row,
        to.data + batch * to.batch + row * kBytes + column * to.column, to.column);
  };
  if (shape.rows * shape.columns * kBytes <= kTinyMatrix) {
    for_tiles(shape.rows, kRows, [&](int64_t row) {
      for_tiles(shape.columns, kColumns, [&](int64_t column) {
        for (int64_t batch = 0; batch < shape.batches; ++batch) tile(batch, row, column);
      });
    });
    return;
  }
  for (int64_t batch = 0; batch < shape.batches; ++batch) {
    for_tiles(shape.rows, kRows, [&](int64_t row) {
      if (from.row >= kDistantRows && row + kRowsAhead < shape.rows) {
        for (int64_t next = row + kRowsAhead; next < row + kRowsAhead + kRows; ++next) {
          prefetch(from.data + batch * from.batch + next * from.row, shape.columns * kBytes);
        }
      }
      for_tiles(shape.columns, kColumns, [&](int64_t column) { tile(batch, row, column); });
    });
  }
}

template <typename Item, int kRows, int kColumns>
[[gnu::flatten, gnu::noinline]] void transpose_by_pieces(const StridedBlock& from,
                                                         const StridedBlock& to,
                                                         const CopyShape& shape) {
  transpose_tiles<Item, kRows, kColumns>(from, to, shape);
}

#ifdef __x86_64__
template <typename Item, int kRows, int kColumns>
[[gnu::flatten, gnu::target("avx2")]] void transpose_by_pairs(const StridedBlock& from,
                                                              const StridedBlock& to,
                                                              const CopyShape& shape) {
  transpose_tiles<Item, kRows, kColumns>(from, to, shape);
}
#endif

// In the largest tiles that fit.
template <typename Item, int kRows, int kColumns>
void transpose_items(const StridedBlock& from, const StridedBlock& to, const CopyShape& shape,
                     [[maybe_unused]] Isa isa) {
  if constexpr (kRows > 2) {
    if (shape.rows < kRows) return transpose_items<Item, kRows / 2, kColumns>(from, to, shape, isa);
  }
  if constexpr (kColumns > 2) {
    if (shape.columns < kColumns) {
      return transpose_items<Item, kRows, kColumns / 2>(from, to, shape, isa);
    }
  }
#ifdef __x86_64__
  if constexpr (kRows == Register<Item>::kItems) {
    if (isa != Isa::Baseline && shape.rows >= int64_t{2} * kRows) {
      return transpose_by_pairs<Item, 2 * kRows, kColumns>(from, to, shape);
    }
  }
#endif
  transpose_by_pieces<Item, kRows, kColumns>(from, to, shape);
}

template <typename Item>
void copy_items(StridedBlock from, StridedBlock to, CopyShape shape, Isa isa) {
  constexpr int64_t kBytes = sizeof(Item);
  constexpr int kItems = Register<Item>::kItems;
  if (shape.columns == 1 || (shape.rows > 1 && from.row == kBytes)) {
    std::swap(from.row, from.column);
    std::swap(to.row, to.column);
    std::swap(shape.rows, shape.columns);
  }
  if (from.column == kBytes && to.row == kBytes && shape.rows > 1 && shape.columns > 1) {
    transpose_items<Item, std::min(kItems, 8), std::min(kItems, 8)>(from, to, shape, isa);
    return;
  }
  const int64_t dense = from.column == kBytes && to.column == kBytes ? shape.columns : 0;
  for (; shape.batches > 0; --shape.batches, from.data += from.batch, to.data += to.batch) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      const std::byte* source = from.data + row * from.row;
      std::byte* target = to.data + row * to.row;
      int64_t column = 0;
      for (; column + kItems <= dense; column += kItems) {
        std::memcpy(target + column * kBytes, source + column * kBytes, kPieceBytes);
      }
      for (; column < shape.columns; ++column) {
        std::memcpy(target + column * to.column, source + column * from.column, kBytes);
      }
    }
  }
}

}  // namespace

void strided_copy(const StridedBlock& from, const StridedBlock& to, const CopyShape& shape,
                  Isa isa) {
  constexpr std::array kByLog2Bytes{copy_items<uint8_t>, copy_items<uint16_t>, copy_items<uint32_t>,
                                    copy_items<uint64_t>};
  kByLog2Bytes.at(std::countr_zero(static_cast<uint64_t>(shape.item_bytes)))(from, to, shape, isa);
}

}  // namespace kiln::cpu
