// Plain and batched matmuls. Sizes and strides alone choose the method, so every run gives the same
// bits.
#include <algorithm>
#include <utility>

#include "cpu/handwritten/kept.h"
#include "cpu/handwritten/matmul_operand.h"
#include "cpu/handwritten/thin_matmul.h"
#include "graph/buffer.h"

namespace kiln::cpu {
namespace {

// With so few rows, the other operand is read once and never packed.
constexpr int64_t kMaxDottedRows = 4;
constexpr int64_t kMaxStreamingRows = 2 * kStripRows;
constexpr int64_t kMaxTransposedRows = 64;
constexpr int64_t kMaxNarrowColumns = 32;

class Matrices final : public MatmulOperands {
 public:
  explicit Matrices(const HandwrittenCall& call)
      : MatmulOperands(sizes_of(call.handwritten)),
        call_(call),
        left_(MatmulOperand::left_of(call)),
        right_(MatmulOperand::right_of(call)) {}

  bool run() {
    using enum ThinMatmul::Method;
    if (right_.has_scales()) return sizes.rows <= kMaxDottedRows ? run_thin(Dots) : run_in_blocks();
    if (left_.has_dense_k() && right_.has_dense_k() &&
        std::min(sizes.rows, sizes.columns) <= kMaxDottedRows && sizes.k >= kMaxLanes) {
      if (sizes.columns < sizes.rows) transpose();
      return run_thin(Dots);
    }
    // A narrow layer's weight gradient fills few lanes, and its transpose fills them all.
    if (left_.has_dense_lines() && right_.has_dense_lines() && sizes.columns <= kMaxNarrowColumns &&
        sizes.rows >= 2 * sizes.columns) {
      transpose();
    }
    const bool is_float = right_.element() == Element::Float || right_.element() == Element::Double;
    if (right_.has_dense_lines() && sizes.rows <= (is_float ? kMaxStreamingRows : kMaxDottedRows))
      return run_thin(Streams);
    return run_in_blocks();
  }

  Strips left(int64_t batch, Range rows, Range k, float* memory) const override {
    return left_.strips(batch, sizes.word, rows, k, memory);
  }

  Panels right(int64_t batch, Range k, Range columns, float* memory) const override {
    return right_.panels(batch, sizes.word, columns, k, memory);
  }

 private:
  static Sizes sizes_of(const Handwritten& handwritten) {
    const Dims& left = handwritten.arrays[0].sizes;
    return {.batches = left[0], .rows = left[1], .columns = handwritten.columns, .k = left[2]};
  }

  void transpose() {
    std::swap(left_, right_);
    std::swap(sizes.rows, sizes.columns);
    sizes.is_transposed = !sizes.is_transposed;
  }

  size_t right_array() const { return sizes.is_transposed ? 0 : 1; }

  bool run_thin(ThinMatmul::Method method) const {
    if (Buffer* source = call_.sources[right_array()])
      source->is_streamed.store(true, std::memory_order_relaxed);
    return ThinMatmul(call_, sizes, left_, right_, method).run();
  }

  // Weights have a small dtype to save memory, so no copy is kept of 8-bit weights, nor one that is
  // wider than the weight.
  bool is_worth_keeping() const {
    const Buffer* source = call_.sources[right_array()];
    const int64_t bytes = bytes_of(right_.element());
    return source != nullptr && !source->is_streamed && bytes > 1 &&
           bytes * steps_in(sizes.word) >= 4;
  }

  bool run_in_blocks() {
    sizes.word = call_.word();
    sizes.k = divide_up(sizes.k, steps_in(sizes.word));
    sizes.k_step = even_k_step(sizes.k, kMaxKStep / floats_in(sizes.word));
    const KeptPanels kept =
        is_worth_keeping() ? KeptPanels(call_, right_array(), *this) : KeptPanels();
    // Transposing the matmul does not change the bits of any sum.
    if (!kept && !right_.has_scales() && !right_.has_dense_lines() &&
        sizes.rows <= kMaxTransposedRows && sizes.rows < sizes.columns)
      transpose();
    const std::optional<Matrix> words = left_.words(0, sizes.word);
    sizes.packs_left = !words || needs_packing(*words, sizes.word);
    return multiply_in_blocks(call_, *this, kept);
  }

  const HandwrittenCall& call_;
  MatmulOperand left_;
  MatmulOperand right_;
};

}  // namespace

bool multiply_matrices(const HandwrittenCall& call) { return Matrices(call).run(); }

bool multiply_matrices_at(const HandwrittenCall& call, Corner origin) {
  Matrices matrices(call);
  matrices.sizes.origin = origin;
  return matrices.run();
}

}  // namespace kiln::cpu
