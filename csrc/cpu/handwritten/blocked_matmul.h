// A cache-blocked matmul: a strip of the left operand stays in L1 while it is multiplied by panels
// of the right operand, which stay in L2.
#pragma once

#include <algorithm>

#include "cpu/handwritten/epilogue.h"

namespace kiln::cpu {

struct Range {
  int64_t first;
  int64_t count;
};

// One dimension, split into nearly equal parts of whole units.
struct Parts {
  int64_t size;
  int64_t unit;
  int64_t count;

  // The fewest parts that are at most `longest`, rounded up to a whole unit.
  static Parts up_to(int64_t size, int64_t unit, int64_t longest) {
    return {size, unit, divide_up(size, round_up(longest, unit))};
  }

  int64_t units() const { return divide_up(size, unit); }
  int64_t longest() const { return std::min(divide_up(units(), count) * unit, size); }
  Range operator[](int64_t part) const {
    const auto start = [&](int64_t index) {
      return std::min(divide_up(units() * index, count) * unit, size);
    };
    return {start(part), start(part + 1) - start(part)};
  }
};

// The longest K step that is summed in registers. Short steps also keep sums accurate.
inline constexpr int64_t kMaxKStep = 512;

// The step that splits `k` into nearly equal steps.
int64_t even_k_step(int64_t k, int64_t longest = kMaxKStep);

// The two operands of a matmul, in any memory layout.
class MatmulOperands {
 public:
  struct Sizes {
    int64_t batches = 1;
    int64_t rows = 0;
    int64_t columns = 0;
    int64_t k = 0;
    // K is requested in these steps. They alone decide the order of each sum.
    int64_t k_step = 0;
    // Rows are asked for in groups of this multiple of kStripRows.
    int64_t group_rows = 8 * kStripRows;

    Word word = Word::Float;  // the unit in which K is counted
    bool packs_left = false;
    // The rows and columns are swapped relative to the step's matmul.
    bool is_transposed = false;
    Corner origin{};  // where this block starts in the step's matmul

    Corner corner(int64_t batch, int64_t row, int64_t column) const {
      return is_transposed ? Corner{origin.row + batch * columns + column, origin.column + row}
                           : Corner{origin.row + batch * rows + row, origin.column + column};
    }
  };

  explicit MatmulOperands(const Sizes& sizes) : sizes(sizes) {}
  virtual ~MatmulOperands() = default;

  // left() may pack into `memory`, which has room for twice the packed block. right() always packs.
  virtual Strips left(int64_t batch, Range rows, Range k, float* memory) const = 0;
  virtual Panels right(int64_t batch, Range k, Range columns, float* memory) const = 0;

  Sizes sizes;
};

// Pads a row, because rows that are a multiple of a page apart would map to the same cache sets.
inline int64_t skewed_row_floats(int64_t count) { return round_up(count, kMaxLanes) | kMaxLanes; }

// Calls fill(panel, column) for the panels of a packed right operand, which are zero-padded.
template <typename Fill>
Panels fill_panels(const VectorLoops& loops, int64_t k, Range columns, float* memory,
                   const Fill& fill) {
  for (int64_t at = 0; at < columns.count; at += loops.panel) {
    const Block panel{memory + at * k, loops.panel, k, std::min(loops.panel, columns.count - at)};
    if (panel.columns % loops.lanes != 0) std::fill_n(panel.data, k * loops.panel, 0.0F);
    fill(panel, columns.first + at);
  }
  return {memory, loops.panel, k * loops.panel};
}

// Packs a block of a right operand.
inline Panels pack_right(const VectorLoops& loops, Word word, const Matrix& right, int64_t k,
                         int64_t columns, float* memory) {
  const auto pack = word == Word::Double ? loops.pack_double_panels : loops.pack_panels;
  return pack(right, k, columns, memory);
}

// Whether a left operand is stored transposed.
bool needs_packing(const Matrix& left, Word word = Word::Float);
// A block of a left operand, packed if it needs to be.
Strips left_block(const VectorLoops& loops, Word word, const Matrix& left, Range rows, Range k,
                  float* memory);
// Packs a matrix whose columns are dense.
Strips pack_left(const VectorLoops& loops, Word word, const Matrix& left, int64_t rows, int64_t k,
                 float* memory);
// The floats that pack_left() may need. Doubles count twice in `k`.
inline int64_t packed_left_floats(int64_t rows, int64_t k) {
  return std::max(divide_up(rows, kStripRows) * packed_strip_floats(k),
                  rows * skewed_row_floats(k));
}

class KeptPanels;

// `kept` is the prepacked right operand, unless it is empty. Returns false if a Check failed.
bool multiply_in_blocks(const HandwrittenCall& call, const MatmulOperands& operands,
                        const KeptPanels& kept);
// For a matmul whose result is one block of the larger result that the epilogue runs over.
bool multiply_matrices_at(const HandwrittenCall& call, Corner origin);

}  // namespace kiln::cpu
