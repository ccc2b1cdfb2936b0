// The innermost loops of the routines. They are the same for every model, so they are compiled with
// Kiln itself, once for each instruction set, and add nothing to a cold start.
#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace kiln::cpu {

// The rows of a product that are summed in registers at once.
inline constexpr int64_t kStripRows = 6;
// The floats that a packed strip takes for each step of depth.
inline constexpr int64_t kPackedStripWidth = 8;

// The extra line keeps strips from competing for the same lines of the cache.
static constexpr int64_t packed_strip_floats(int64_t depth) {
  return depth * kPackedStripWidth + 16;
}

// Strides count floats.
struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

// A left factor, in strips of kStripRows rows.
struct Strips {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride;
  int64_t strip_stride;
};

// A right factor, in panels of VectorLoops::panel columns. A row of one is dense, and can be read
// up to a whole vector.
struct Panels {
  const float* data;
  int64_t depth_stride;
  int64_t panel_stride;
};

// Dense rows that can be written up to a whole vector.
struct Block {
  float* data;
  int64_t row_stride;
  int64_t rows;
  int64_t columns;
};

// Memory that is used right after a block is summed, element for element. Fetching it meanwhile
// hides the wait. Either may be null, and nothing depends on their being right.
struct Neighbours {
  Matrix stored;
  Matrix loaded;
};

// Floats that lie together both in an image and in a row of its patches.
struct Run {
  int64_t from;
  int64_t to;
  int64_t count;
};

// The pixels that a window sees from each of some positions. A pixel's channels are dense.
struct Taps {
  const float* first = nullptr;
  int64_t position_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

// Small squares of floats. Element (i, j) of square n starts at data + i * down + j * across +
// n * next, and has dense channels.
template <typename Float>
struct Squares {
  Float* data;
  int64_t down;
  int64_t across;
  int64_t next;
};

// Maps each square to a larger one. `channels` is a multiple of kMaxLanes.
using Spread = void (*)(const Squares<const float>& from, const Squares<float>& to, int64_t count,
                        int64_t channels);

// A result that is far smaller than what it was summed from, so that it may be all rounding error.
struct Doubt {
  float* result;
  float magnitude;  // the sum of its summands' absolute values
  int32_t square;
  int32_t channel;
  int16_t down;
  int16_t across;
};

// Maps each square to a smaller one, and returns the number of doubts that it has listed. Returns
// -1 if they are more than `capacity`, or if a result is not finite.
using Collect = int64_t (*)(const Squares<const float>& from, const Squares<float>& to,
                            int64_t count, int64_t channels, Doubt* doubts, int64_t capacity);

struct VectorLoops {
  int64_t lanes;
  int64_t panel;

  void (*multiply)(const Strips& left, const Panels& right, int64_t depth, const Block& out,
                   bool accumulates, const Neighbours& neighbours);
  // out[i][j] is the dot product of row i of `left` and row j of `right`, both dense.
  void (*dots)(const Matrix& left, const Matrix& right, int64_t depth, const Block& out);

  // A row of `out` for each position. An element of `weights` is the first of its tap's channels.
  // `stored` is as in Neighbours.
  void (*weigh_taps)(const Taps& taps, const Matrix& weights, const Block& out,
                     const Matrix& stored);
  // For the first row of taps: adds pixel times gradient, over the positions, to each tap's row.
  void (*correlate_taps)(const Taps& taps, const Matrix& grads, int64_t positions,
                         const Block& sums);

  // Winograd's transforms: to 4x4 from as many pixels, 3x3 taps and 2x2 gradients, and back from
  // 4x4 to 2x2 results and 3x3 taps.
  Spread spread_pixels;
  Spread spread_taps;
  Spread spread_grads;
  Collect collect_results;
  Collect collect_taps;

  bool (*has_zero)(const float* values, int64_t count);

  // These two write nothing past the last column.
  void (*copy)(const Matrix& from, const Block& to);
  // From rows that are ordered by channel and then by tap, with dense columns, to the reverse
  // order.
  void (*copy_taps)(const Matrix& from, int64_t taps, const Block& to);
  // The runs of each of to.rows pixels, which are `pixel_stride` apart.
  void (*copy_runs)(const float* first_pixel, int64_t pixel_stride, const Run* runs,
                    int64_t run_count, const Block& to);
  // Of a matrix of `depth` rows. The last panel is padded with zeros to a whole vector.
  Panels (*pack_panels)(const Matrix& from, int64_t depth, int64_t columns, float* to);
  // Of a matrix whose columns are dense.
  Strips (*pack_strips)(const Matrix& from, int64_t rows, int64_t depth, float* to);

  // The rest work on one row of attention's scores, in memory that is padded to a whole vector.
  // scores = scores * scale + bias, and minus infinity in the padding. Returns the largest.
  float (*adjust)(float* scores, int64_t count, float scale, const float* bias);
  // scores = exp(scores - shift) * factors. Returns the sum without the factors, which may be null.
  float (*exponentiate)(float* scores, int64_t count, float shift, const float* factors);
  // Dropout's factors, for the elements from `index` on.
  void (*draw)(float* factors, int64_t count, uint64_t index, uint64_t stream, float kept);
  // From the gradient of the weights after dropout to that of the scores. Applies dropout to the
  // weights.
  void (*differentiate)(float* weights, float* grads, int64_t count, float mean_grad, float scale,
                        const float* factors);
  void (*scale)(float* values, int64_t count, float factor);
};

const VectorLoops& baseline_loops();
const VectorLoops& avx2_loops();
const VectorLoops& avx512_loops();

const VectorLoops& vector_loops(Isa isa);

}  // namespace kiln::cpu
