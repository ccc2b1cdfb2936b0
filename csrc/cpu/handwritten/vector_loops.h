// The innermost loops of the routines. They are the same for every model, so they are compiled with
// Kiln itself, once for each instruction set, and add nothing to a cold start.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/handwritten/cell_loops.h"
#include "cpu/handwritten/resampling_loops.h"
#include "cpu/isa.h"

namespace kiln::cpu {

// The rows of a product that are summed in registers at once.
inline constexpr int64_t kStripRows = 6;
// The floats that a packed strip takes for each step of depth.
inline constexpr int64_t kPackedStripWidth = 8;

// The extra line keeps strips from competing for the same lines of the cache.
static constexpr int64_t packed_strip_floats(int64_t k) { return k * kPackedStripWidth + 16; }

// Strides count floats. That holds for doubles too, here and below, while counts of rows, columns
// and depth are of numbers.
struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

// How a number is stored, and so how it is read as a float.
enum class Element : uint8_t {
  Float,
  BFloat16,
  Half,
  Int8,
  UInt8,
  RoundedFloat,  // a float that counts as the nearest bfloat16
  Double,        // never read as a float
};

static constexpr int64_t bytes_of(Element element) {
  if (element == Element::Double) return 8;
  if (element == Element::Int8 || element == Element::UInt8) return 1;
  return element == Element::BFloat16 || element == Element::Half ? 2 : 4;
}

// Strides count elements.
struct TypedMatrix {
  const std::byte* data;
  int64_t row_stride;
  int64_t column_stride;
  Element element;
};

// What one multiplication of a lane takes from each factor: 32 bits, with one or more steps of
// depth. All that packs or gathers floats moves any of them, and a product's depth counts them.
enum class Word : uint8_t {
  Float,
  BFloat16Pair,
  // The sums of these two are int32.
  Int16Pair,
  Int8Quad,  // 128 is added to each byte of the right factor, as VNNI wants one side unsigned
  Double,    // takes two lanes, and so do its sums
};

static constexpr int64_t floats_in(Word word) { return word == Word::Double ? 2 : 1; }

static constexpr int64_t steps_in(Word word) {
  if (word == Word::Float || word == Word::Double) return 1;
  return word == Word::Int8Quad ? 4 : 2;
}

// Rows of int8 weights, with a scale and a zero point for each group of columns.
struct ScaledBytes {
  TypedMatrix values;  // with dense columns
  TypedMatrix scales;
  TypedMatrix zeros;
  int64_t group;
};

// A block of columns of int4 weights, as ATen packs them. A weight is (nibble - 8) * scale + zero.
struct ScaledNibbles {
  const std::byte* values;  // `columns / 2` bytes for each step of depth
  int64_t columns;
  // Byte i has columns i and i + columns / 2. Otherwise it has columns 2i and 2i + 1.
  bool has_halves;
  TypedMatrix scales;  // a row for each group of depth, with each column's scale and zero in turn
  int64_t group;
};

// A left factor, in strips of kStripRows rows.
struct Strips {
  const float* data;
  int64_t row_stride;
  int64_t k_stride;
  int64_t strip_stride;
};

// A right factor, in panels that are VectorLoops::panel floats wide. A row of one is dense, and can
// be read up to a whole vector.
struct Panels {
  const float* data;
  int64_t k_stride;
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

  // The right factor's next block lies this many floats on. Each of `strips` strips fetches its
  // share, and the first of this block is `first_strip` among them.
  int64_t next_right = 0;
  int64_t first_strip = 0;
  int64_t strips = 0;
};

using Multiply = void (*)(const Strips& left, const Panels& right, int64_t k, const Block& out,
                          bool accumulates, const Neighbours& neighbours);

// Floats that lie together both in an image and in a row of its patches.
struct Run {
  int64_t from;
  int64_t to;
  int64_t count;
};

// What a window sees from neighbouring positions on one line. A pixel's channels are dense.
struct Taps {
  // The window's rows that lie inside the image, from the start of the first one's line.
  const float* line;
  int64_t rows;
  int64_t row_stride;
  int64_t pixel_stride;
  // In column c, position p sees pixel start + p * stride + c * dilation, if the line has that.
  int64_t columns;
  int64_t start;
  int64_t stride;
  int64_t dilation;  // positive
  int64_t width;
};

// The positions whose sums over one narrow group are in registers at once, at most.
inline constexpr int64_t kNarrowRows = 12;

// What a window sees of one group's channels, from any positions.
struct GroupPixels {
  // For each tap, a pixel for each position, and `tap_stride` in all. That is a multiple of
  // kNarrowRows.
  const float* const* pixels;
  int64_t tap_stride;
  int64_t taps;
  int64_t first_channel;
  int64_t channels;
  // A filter then has two lanes, for an even channel and the next, so that few still fill a vector.
  bool has_pairs;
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

  Multiply multiply;
  Multiply multiply_doubles;
  Multiply multiply_int16_pairs;
  // Null without the CPU's extensions for them.
  Multiply multiply_bfloat16_pairs;
  Multiply multiply_int8_quads;
  // Those two are AMX's. They take plain rows and no packed strips, and are fastest on 32 at a
  // time.
  bool has_tiles;

  bool uses_tiles(Word word) const {
    return has_tiles && (word == Word::BFloat16Pair || word == Word::Int8Quad);
  }
  int64_t panel_columns(Word word) const { return panel / floats_in(word); }

  // For a left factor of few rows, which are dense. They read the right one once, where it lies.
  // out[i][j] is the dot product of row i of `left` and the dense row j of `right`.
  void (*dots)(const Matrix& left, const TypedMatrix& right, int64_t k, const Block& out);
  // Each row of `out` is a weighted sum of the dense rows of `right`.
  void (*weigh_rows)(const Matrix& left, const TypedMatrix& right, int64_t k, const Block& out,
                     bool accumulates);
  // The block has halves, of a multiple of 2 * lanes columns each. `k` is whole groups.
  void (*weigh_nibbles)(const Matrix& left, const ScaledNibbles& right, int64_t k,
                        const Block& out);

  // From elements to words, with zeros to fill the last, and nothing written past it. Each word has
  // neighbouring columns, of which there are `columns`, or neighbouring rows.
  void (*encode_along)(const TypedMatrix& from, int64_t columns, Word word, const Block& to);
  void (*encode_across)(const TypedMatrix& from, int64_t rows, Word word, const Block& to);
  // Adds 128 to each byte of whole vectors.
  void (*offset_bytes)(float* words, int64_t count);
  // To bfloat16 or half.
  void (*narrow)(const float* from, int64_t count, Element element, std::byte* to);
  // From this step of depth on. Nibbles give a row for each step, without their first columns.
  void (*scale_bytes)(const ScaledBytes& from, int64_t first, const Block& to);
  void (*scale_nibbles)(const ScaledNibbles& from, int64_t first, int64_t skipped, const Block& to);

  // A row of `out` for each position. An element of `weights` is the first of its tap's channels,
  // which can be read up to a whole vector.
  void (*weigh_taps)(const Taps& taps, const Matrix& weights, const Block& out);
  // Adds pixel times gradient, over the positions, to each tap's row.
  void (*correlate_taps)(const Taps& taps, const Matrix& grads, int64_t positions,
                         const Block& sums);

  // The same two for a narrow group. Its weights and their sums have a row of whole vectors for
  // each tap and channel, or pair of channels. `out` can be written up to whole kNarrowRows, and
  // `spare` has room for a row of the sums at each position.
  void (*weigh_group)(const GroupPixels& from, const Matrix& weights, const Block& out);
  void (*correlate_group)(const GroupPixels& from, const Matrix& grads, int64_t positions,
                          const Block& sums, float* spare);

  // Winograd's transforms: to 4x4 from as many pixels, 3x3 taps and 2x2 gradients, and back from
  // 4x4 to 2x2 results and 3x3 taps.
  Spread spread_pixels;
  Spread spread_taps;
  Spread spread_grads;
  Collect collect_results;
  Collect collect_taps;

  ResamplingLoops<float> resample_floats;
  ResamplingLoops<double> resample_doubles;

  const CellLoops* cells;  // for each Cell

  bool (*has_zero)(const float* values, int64_t count);
  // Of whole vectors.
  void (*add)(const float* from, int64_t count, float* to);

  // These three write nothing past the last column.
  void (*copy)(const Matrix& from, const Block& to);
  void (*copy_doubles)(const Matrix& from, const Block& to);
  // From rows that are ordered by channel and then by tap, with dense columns, to the reverse
  // order.
  void (*copy_taps)(const Matrix& from, int64_t taps, const Block& to);
  // The runs of each of to.rows pixels, which are `pixel_stride` apart.
  void (*copy_runs)(const float* first_pixel, int64_t pixel_stride, const Run* runs,
                    int64_t run_count, const Block& to);
  // Of a matrix of `k` rows. The last panel is padded with zeros to a whole vector.
  Panels (*pack_panels)(const Matrix& from, int64_t k, int64_t columns, float* to);
  Panels (*pack_double_panels)(const Matrix& from, int64_t k, int64_t columns, float* to);
  // Of a matrix whose columns are dense.
  Strips (*pack_strips)(const Matrix& from, int64_t rows, int64_t k, float* to);
  Strips (*pack_double_strips)(const Matrix& from, int64_t rows, int64_t k, float* to);

  // The length of a dense row of a mask, without the minus infinities that end it.
  int64_t (*unmasked_length)(const TypedMatrix& row, int64_t count);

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

// Without the loops whose extensions are missing.
VectorLoops vector_loops(Isa isa, Extensions extensions);

}  // namespace kiln::cpu
