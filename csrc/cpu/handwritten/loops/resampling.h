// Sums and maxima along one axis of images, in floats or doubles.
#pragma once

#include "cpu/handwritten/loops/vector.h"

// NOLINTBEGIN(modernize-avoid-c-arrays,misc-anonymous-namespace-in-header): see table.h
namespace kiln::cpu {

template <typename Number>
using RegisterOf = simd::Vector<Number, sizeof(Vec) / sizeof(Number)>;

// A pack is a vector or a single number. This computes one position of kCount packs, which are the
// given numbers of elements apart.
template <typename Pack, int kCount, typename Real>
[[gnu::always_inline]] static inline void blend_packs(const Blend<Real>& blend, const Span& span,
                                                      const Real* from, int64_t from_step, Real* to,
                                                      int64_t to_step) {
  Pack sums[kCount];
#pragma GCC unroll 4
  for (int at = 0; at < kCount; ++at) sums[at] = blend.initial - Pack{};
  for (int64_t tap = span.begin; tap < span.end; ++tap) {
    const Real* pixel = from + blend.pixels[tap] * blend.axis.length;
#pragma GCC unroll 4
    for (int at = 0; at < kCount; ++at)
      sums[at] += blend.weights[tap] * simd::load<Pack>(pixel + at * from_step);
  }
#pragma GCC unroll 4
  for (int at = 0; at < kCount; ++at) simd::store(to + at * to_step, sums[at]);
}

template <typename Real>
static void blend_line(const Blend<Real>& blend, const Real* from, Real* to) {
  using Vector = RegisterOf<Real>;
  constexpr int64_t kWidth = sizeof(Vector) / sizeof(Real);
  const int64_t length = blend.axis.length;
  for (int64_t position = 0; position < blend.axis.positions; ++position, to += length) {
    const Span span = blend.axis.spans[position];
    int64_t at = 0;
    for (; at + 4 * kWidth <= length; at += 4 * kWidth)
      blend_packs<Vector, 4>(blend, span, from + at, kWidth, to + at, kWidth);
    // The last vector may overlap the one before it.
    for (; length >= kWidth && at < length; at += kWidth) {
      const int64_t first = lesser(at, length - kWidth);
      blend_packs<Vector, 1>(blend, span, from + first, 0, to + first, 0);
    }
    for (; at < length; ++at) blend_packs<Real, 1>(blend, span, from + at, 0, to + at, 0);
  }
}

template <typename Real>
static void blend_lines(Blend<Real> blend, const Real* from, Real* to) {
  const Lines& axis = blend.axis;
  const int64_t from_step = axis.pixels * axis.length;
  const int64_t to_step = axis.positions * axis.length;
  int64_t line = 0;
  // If there is nothing to vectorize over, four lines at least share their taps.
  for (; axis.length == 1 && line + 4 <= axis.count; line += 4) {
    for (int64_t position = 0; position < axis.positions; ++position) {
      blend_packs<Real, 4>(blend, axis.spans[position], from + line * from_step, from_step,
                           to + line * to_step + position, to_step);
    }
  }
  for (; line < axis.count; ++line) blend_line(blend, from + line * from_step, to + line * to_step);
}

template <typename Real>
static void divide_lines(const Lines& axis, const Real* of_lines, const Real* of_positions,
                         Real* sums) {
  for (int64_t line = 0; line < axis.count; ++line, sums += axis.positions * axis.length) {
    const Real factor = of_lines[line];
    if (axis.length == 1) {
      for (int64_t at = 0; at < axis.positions; ++at) sums[at] /= factor * of_positions[at];
      continue;
    }
    for (int64_t position = 0; position < axis.positions; ++position) {
      const Real divisor = factor * of_positions[position];
      for (int64_t at = 0; at < axis.length; ++at) sums[position * axis.length + at] /= divisor;
    }
  }
}

// NOLINTBEGIN(misc-redundant-expression): that is the test for NaN in vectors too

// Down a column, the first of equal pixels wins, and the last NaN.
template <typename Pack, typename Places, typename Real>
static inline void pick_down(const Pick<Real>& pick, const Real* from, int64_t at) {
  const int64_t length = pick.across.pixels * pick.across.length;
  auto best = simd::load<Pack>(from + pick.rows.begin * length + at);
  Places place = Places{} + static_cast<PlaceOf<Real>>(pick.rows.begin * pick.across.pixels);
  for (int64_t row = pick.rows.begin + pick.row_step; row < pick.rows.end; row += pick.row_step) {
    const auto x = simd::load<Pack>(from + row * length + at);
    const auto wins = (x > best) | (x != x);
    best = wins ? x : best;
    place = wins ? Places{} + static_cast<PlaceOf<Real>>(row * pick.across.pixels) : place;
  }
  simd::store(pick.line + at, best);
  simd::store(pick.line_places + at, place);
}

namespace {

// Ties between the columns' maxima are broken by position, as a row-major scan would.
template <typename Pack, typename Places>
struct Winners {
  Pack best;
  Places places;

  void challenge(const Winners& other) {
    const auto wins = (other.best > best) | ((other.best == best) & (other.places < places)) |
                      ((other.best != other.best) & ((best == best) | (other.places > places)));
    best = wins ? other.best : best;
    places = wins ? other.places : places;
  }

  template <typename Real>
  void store(Real* to, int64_t* to_places) const {
    simd::store(to, best);
    PlaceOf<Real> narrow[sizeof(Places) / sizeof(Real)];
    simd::store(narrow, places);
    for (const int64_t place : narrow) *to_places++ = place;
  }
};

}  // namespace

// NOLINTEND(misc-redundant-expression)

// Each lane has a channel of one position.
template <typename Pack, typename Places, typename Real>
static inline Winners<Pack, Places> pick_channels(const Pick<Real>& pick, const Span& span,
                                                  int64_t at) {
  const auto winners_of = [&](int64_t column) {
    const int64_t first = column * pick.across.length + at;
    return Winners<Pack, Places>{
        simd::load<Pack>(pick.line + first),
        simd::load<Places>(pick.line_places + first) + static_cast<PlaceOf<Real>>(column)};
  };
  Winners<Pack, Places> winners = winners_of(span.begin);
  for (int64_t column = span.begin + pick.column_step; column < span.end;
       column += pick.column_step) {
    winners.challenge(winners_of(column));
  }
  return winners;
}

// Each lane has a position. One whose window has ended takes its first column again.
template <typename Pack, typename Places, typename Real, int32_t... kLane>
static inline Winners<Pack, Places> pick_positions(
    const Pick<Real>& pick, const Span* spans, std::integer_sequence<int32_t, kLane...> /*all*/) {
  const Places begins{static_cast<PlaceOf<Real>>(spans[kLane].begin)...};
  const Places ends{static_cast<PlaceOf<Real>>(spans[kLane].end)...};
  const auto winners_of = [&](Places columns) {
    return Winners<Pack, Places>{Pack{pick.line[columns[kLane]]...},
                                 Places{pick.line_places[columns[kLane]]...} + columns};
  };
  Winners<Pack, Places> winners = winners_of(begins);
  for (Places columns = begins;;) {
    columns += static_cast<PlaceOf<Real>>(pick.column_step);
    const Places is_inside = columns < ends;
    if (!any_lane(__builtin_bit_cast(Ints, is_inside))) return winners;
    winners.challenge(winners_of(is_inside ? columns : begins));
  }
}

template <typename Real>
static void pick_row(Pick<Real> pick, const Real* from, Real* to, int64_t* to_places) {
  using Vector = RegisterOf<Real>;
  using Places = RegisterOf<PlaceOf<Real>>;
  using Place = PlaceOf<Real>;
  constexpr int32_t kWidth = sizeof(Vector) / sizeof(Real);
  const auto sweep = [](int64_t count, const auto& in_vectors, const auto& alone) {
    int64_t at = 0;
    for (; count >= kWidth && at < count; at += kWidth) in_vectors(lesser(at, count - kWidth));
    for (; at < count; ++at) alone(at);
  };
  const auto [count, pixels, positions, length, spans] = pick.across;
  sweep(
      pixels * length, [&](int64_t at) { pick_down<Vector, Places>(pick, from, at); },
      [&](int64_t at) { pick_down<Real, Place>(pick, from, at); });
  if (length == 1 && positions >= kWidth) {
    for (int64_t at = 0; at < positions; at += kWidth) {
      const int64_t first = lesser(at, positions - kWidth);
      pick_positions<Vector, Places>(pick, spans + first,
                                     std::make_integer_sequence<int32_t, kWidth>())
          .store(to + first, to_places + first);
    }
    return;
  }
  for (int64_t position = 0; position < positions; ++position, to += length, to_places += length) {
    const Span span = spans[position];
    sweep(
        length,
        [&](int64_t at) {
          pick_channels<Vector, Places>(pick, span, at).store(to + at, to_places + at);
        },
        [&](int64_t at) {
          pick_channels<Real, Place>(pick, span, at).store(to + at, to_places + at);
        });
  }
}

template <typename Real>
static constexpr ResamplingLoops<Real> kResampling{blend_lines<Real>, divide_lines<Real>,
                                                   pick_row<Real>};

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays,misc-anonymous-namespace-in-header)
