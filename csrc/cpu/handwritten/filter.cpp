#include "cpu/handwritten/filter.h"

namespace kiln::cpu {

void Filter::pack(int64_t group, Range channels, int64_t column, const Block& to) const {
  const int64_t filters = array_.sizes[0];
  const int64_t across = array_.sizes[6];
  for (int64_t done = 0; done < to.columns;) {
    const int64_t phase = (column + done) / filters;
    const int64_t filter = (column + done) % filters;
    const int64_t count = std::min(filters - filter, to.columns - done);
    Matrix first = starting_at(first_tap(group), channels.first, filter);
    first.data += phase / across * array_.strides[5] + phase % across * array_.strides[6];
    pack_phase(first, channels.count, {to.data + done, to.row_stride, to.rows, count});
    done += count;
  }
}

void Filter::pack_phase(const Matrix& first, int64_t channels, const Block& to) const {
  const VectorLoops& loops = call_.loops;
  const Dims& strides = array_.strides;
  const int64_t width = array_.sizes[3];
  const bool has_dense_taps =
      taps() > 1 && strides[3] == 1 && (strides[2] == width || array_.sizes[2] == 1);
  if (has_dense_taps && strides[1] == taps()) {
    loops.copy_taps({first.data, 1, strides[0]}, taps(), to);
  } else if (has_dense_taps) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      loops.copy({starting_at(first, channel, 0).data, 1, strides[0]},
                 {to.data + channel * to.row_stride, channels * to.row_stride, taps(), to.columns});
    }
  } else {
    for (int64_t tap = 0; tap < taps(); ++tap) {
      Matrix from = first;
      from.data += tap / width * strides[2] + tap % width * strides[3];
      loops.copy(from,
                 {to.data + tap * channels * to.row_stride, to.row_stride, channels, to.columns});
    }
  }
}

}  // namespace kiln::cpu
