// Products of matrices. Sizes and strides alone choose the method, so every run gives the same
// bits.
#include <algorithm>
#include <utility>

#include "cpu/routines/factor.h"
#include "cpu/routines/kept.h"
#include "cpu/routines/thin_product.h"
#include "graph/buffer.h"

namespace kiln::cpu {
namespace {

// With so few rows, the other factor is read once and never packed.
constexpr int64_t kMaxDottedRows = 4;
constexpr int64_t kMaxStreamingRows = 2 * kStripRows;
constexpr int64_t kMaxTransposedRows = 64;
constexpr int64_t kMaxNarrowColumns = 32;

class Matrices final : public Factors {
 public:
  explicit Matrices(const RoutineCall& call)
      : Factors(sizes_of(call.routine)),
        call_(call),
        left_(Factor::left_of(call)),
        right_(Factor::right_of(call)) {}

  bool run() {
    using enum ThinProduct::Method;
    if (right_.has_scales()) return sizes.rows <= kMaxDottedRows ? run_thin(Dots) : run_in_blocks();
    if (left_.has_dense_depth() && right_.has_dense_depth() &&
        std::min(sizes.rows, sizes.columns) <= kMaxDottedRows && sizes.depth >= kMaxLanes) {
      if (sizes.columns < sizes.rows) transpose();
      return run_thin(Dots);
    }
    // A narrow layer's weight gradient fills few lanes, and the other way round it fills all.
    if (left_.has_dense_lines() && right_.has_dense_lines() && sizes.columns <= kMaxNarrowColumns &&
        sizes.rows >= 2 * sizes.columns) {
      transpose();
    }
    const bool is_float = right_.element() == Element::Float || right_.element() == Element::Double;
    if (right_.has_dense_lines() && sizes.rows <= (is_float ? kMaxStreamingRows : kMaxDottedRows))
      return run_thin(Streams);
    return run_in_blocks();
  }

  Strips left(int64_t batch, Range rows, Range depth, float* memory) const override {
    return left_.strips(batch, sizes.word, rows, depth, memory);
  }

  Panels right(int64_t batch, Range depth, Range columns, float* memory) const override {
    return right_.panels(batch, sizes.word, columns, depth, memory);
  }

 private:
  static Sizes sizes_of(const Routine& routine) {
    const Dims& left = routine.arrays[0].sizes;
    return {.batches = left[0], .rows = left[1], .columns = routine.columns, .depth = left[2]};
  }

  void transpose() {
    std::swap(left_, right_);
    std::swap(sizes.rows, sizes.columns);
    sizes.is_transposed = !sizes.is_transposed;
  }

  size_t right_array() const { return sizes.is_transposed ? 0 : 1; }

  bool run_thin(ThinProduct::Method method) const {
    if (Buffer* source = call_.sources[right_array()])
      source->is_streamed.store(true, std::memory_order_relaxed);
    return ThinProduct(call_, sizes, left_, right_, method).run();
  }

  // Weights are stored narrow to save memory, so no copy is kept of bytes, or that is wider.
  bool is_worth_keeping() const {
    const Buffer* source = call_.sources[right_array()];
    const int64_t bytes = bytes_of(right_.element());
    return source != nullptr && !source->is_streamed && bytes > 1 &&
           bytes * steps_in(sizes.word) >= 4;
  }

  bool run_in_blocks() {
    sizes.word = call_.word();
    sizes.depth = divide_up(sizes.depth, steps_in(sizes.word));
    sizes.depth_step = even_depth_step(sizes.depth, kMaxDepthStep / floats_in(sizes.word));
    const KeptPanels kept =
        is_worth_keeping() ? KeptPanels(call_, right_array(), *this) : KeptPanels();
    // A sum's bits are the same either way round.
    if (!kept && !right_.has_scales() && !right_.has_dense_lines() &&
        sizes.rows <= kMaxTransposedRows && sizes.rows < sizes.columns)
      transpose();
    const std::optional<Matrix> words = left_.words(0, sizes.word);
    sizes.packs_left = !words || needs_packing(*words, sizes.word);
    return multiply_in_blocks(call_, *this, kept);
  }

  const RoutineCall& call_;
  Factor left_;
  Factor right_;
};

}  // namespace

bool multiply_matrices(const RoutineCall& call) { return Matrices(call).run(); }

bool multiply_matrices_at(const RoutineCall& call, Corner origin) {
  Matrices matrices(call);
  matrices.sizes.origin = origin;
  return matrices.run();
}

}  // namespace kiln::cpu
