// The part of the vector loops that pools and upsamples, an axis at a time.
#pragma once

#include <cstdint>
#include <type_traits>

namespace kiln::cpu {

struct Span {
  int64_t begin;
  int64_t end;
};

// From a dense array [count, pixels, length] to one [count, positions, length].
struct Lines {
  int64_t count;
  int64_t pixels;
  int64_t positions;
  int64_t length;
  const Span* spans;  // one for each position
};

// A position's span is of taps, each of which has a pixel and a weight.
template <typename Real>
struct Blend {
  Lines axis;
  const int64_t* pixels;
  const Real* weights;
  Real initial;
};

// A pixel's row-major number within its image, as wide as the pixel so that both fill a vector.
template <typename Real>
using PlaceOf = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;

// The maxima of one row of windows. Spans are of pixels, and none is empty.
template <typename Real>
struct Pick {
  Span rows;
  int64_t row_step;
  Lines across;
  int64_t column_step;
  // Scratch memory for a row of the image.
  Real* line;
  PlaceOf<Real>* line_places;
};

template <typename Real>
struct ResamplingLoops {
  void (*blend)(Blend<Real> blend, const Real* from, Real* to);
  // Divides each sum by the product of its line's number and its position's.
  void (*divide)(const Lines& axis, const Real* of_lines, const Real* of_positions, Real* sums);
  void (*pick)(Pick<Real> pick, const Real* from, Real* to, int64_t* to_places);
};

}  // namespace kiln::cpu
