// What pooling and upsampling share: reading any pixel in a generated kernel, and the hand-written
// kernels for all other cases.
#pragma once

#include <c10/util/FunctionRef.h>

#include "operators/windows.h"

namespace kiln {

// Up to here a float holds every position and its half, and a quotient floors as the exact one
// does.
inline constexpr int64_t kMaxImageSide = int64_t{1} << 22;

// Reads a batch of images at any height and width.
class Pixels {
 public:
  Pixels(Lowerer& lowerer, const View& images)
      : lowerer_(lowerer),
        first_(images.first_along(2).first_along(3)),
        down_(lowerer.number(images.strides[2], DType::Long)),
        across_(lowerer.number(images.strides[3], DType::Long)) {}

  Value at(Value row, Value column) const {
    return lowerer_.gather(first_, row * down_ + column * across_);
  }

 private:
  Lowerer& lowerer_;
  View first_;
  Value down_;
  Value across_;
};

// Whether the channels are innermost, where that differs from the row-major layout.
inline bool has_channels_inside(const View& batch) {
  return batch.sizes[1] > 1 && batch.strides[1] == 1 &&
         element_count(batch.sizes) > batch.sizes[0] * batch.sizes[1];
}

// Ends a shape rule whose results are given: marks the call as valid, and gives the temporaries
// that lower_resampling() needs.
bool validate_resampling(ShapeCall& call, const at::Tensor& source);

// Starts the hand-written kernel, from `source` to the first result. `places` are those of the
// maxima, and `read_parameter` reads an axis's parameter, if any. Arrays that it cannot use in
// place are copied by generated kernels.
void lower_resampling(Lowerer& lowerer, HandwrittenDraft handwritten, const View& source,
                      const View& places, c10::function_ref<Value(size_t axis)> read_parameter);

}  // namespace kiln
