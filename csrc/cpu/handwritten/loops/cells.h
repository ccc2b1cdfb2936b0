// The cells of recurrent layers, and their gradients. device/cells.cpp has the same in ATen's
// operators.
#pragma once

#include "compiler/cell.h"
#include "cpu/handwritten/loops/exponential.h"

// NOLINTBEGIN(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header): see table.h
namespace kiln::cpu {
namespace {

inline Vec through_sigmoid(Vec gradient, Vec result) { return gradient * (1 - result) * result; }
inline Vec through_tanh(Vec gradient, Vec result) { return gradient * (1 - result * result); }

// One vector of each part of a row.
template <Cell kCell>
struct CellVectors {
  static constexpr CellParts kParts = parts_of(kCell);

  Vec hidden;
  Vec cell;
  Vec given[kParts.gates];  // the projections of the input
  Vec held[kParts.gates];   // and of the hidden vector
  Vec saved[kParts.saved];
  Vec gradients[kParts.gradients];
};

inline void advance_cell(CellVectors<Cell::Lstm>& row) {
  auto& [hidden, cell, admit, keep, fresh, emit] = row.saved;
  hidden = row.hidden;
  cell = row.cell;
  admit = sigmoid(row.given[0] + row.held[0]);
  keep = sigmoid(row.given[1] + row.held[1]);
  fresh = tanh(row.given[2] + row.held[2]);
  emit = sigmoid(row.given[3] + row.held[3]);
  row.cell = keep * cell + admit * fresh;
  row.hidden = emit * tanh(row.cell);
}

inline void retreat_cell(CellVectors<Cell::Lstm>& row) {
  const auto& [hidden, cell, admit, keep, fresh, emit] = row.saved;
  const Vec squashed = tanh(keep * cell + admit * fresh);
  const Vec of_cell = row.cell + through_tanh(row.hidden * emit, squashed);
  row.gradients[0] = through_sigmoid(of_cell * fresh, admit);
  row.gradients[1] = through_sigmoid(of_cell * cell, keep);
  row.gradients[2] = through_tanh(of_cell * admit, fresh);
  row.gradients[3] = through_sigmoid(row.hidden * squashed, emit);
  row.cell = of_cell * keep;
  row.hidden = Vec{};
}

inline void advance_cell(CellVectors<Cell::Gru>& row) {
  auto& [hidden, reset, keep, recalled, fresh] = row.saved;
  hidden = row.hidden;
  reset = sigmoid(row.given[0] + row.held[0]);
  keep = sigmoid(row.given[1] + row.held[1]);
  recalled = row.held[2];
  fresh = tanh(row.given[2] + reset * recalled);
  row.hidden = (hidden - fresh) * keep + fresh;
}

inline void retreat_cell(CellVectors<Cell::Gru>& row) {
  const auto& [hidden, reset, keep, recalled, fresh] = row.saved;
  const Vec of_gap = row.hidden * keep;
  const Vec of_fresh = through_tanh(row.hidden - of_gap, fresh);
  row.gradients[0] = row.gradients[3] = through_sigmoid(of_fresh * recalled, reset);
  row.gradients[1] = row.gradients[4] = through_sigmoid(row.hidden * (hidden - fresh), keep);
  row.gradients[2] = of_fresh;
  row.gradients[5] = of_fresh * reset;
  row.hidden = of_gap;
}

template <Cell kCell>
inline void advance_cell(CellVectors<kCell>& row) {
  const Vec sum = row.given[0] + row.held[0];
  row.saved[0] = row.hidden;
  row.saved[1] = row.hidden = kCell == Cell::Tanh ? tanh(sum) : at_least(sum, 0);
}

template <Cell kCell>
inline void retreat_cell(CellVectors<kCell>& row) {
  if constexpr (kCell == Cell::Tanh)
    row.gradients[0] = through_tanh(row.hidden, row.saved[1]);
  else
    row.gradients[0] = row.saved[1] <= 0 ? Vec{} : row.hidden;
  row.hidden = Vec{};
}

// One vector's place in each of the step's matrices.
struct CellPlace {
  int64_t row;
  int64_t column;
  int64_t lanes;

  float* in(const CellRows& rows) const { return rows.data + row * rows.stride + column; }

  template <size_t kCount>
  void read(Vec (&parts)[kCount], const CellRows& rows, int64_t gap) const {
#pragma GCC unroll 6
    for (size_t part = 0; part < kCount; ++part) parts[part] = load(in(rows) + part * gap, lanes);
  }

  template <size_t kCount>
  void write(const Vec (&parts)[kCount], const CellRows& rows, int64_t gap) const {
#pragma GCC unroll 6
    for (size_t part = 0; part < kCount; ++part) store(in(rows) + part * gap, parts[part], lanes);
  }
};

template <Cell kCell>
inline void update_state(const CellState state, const auto& update) {
  for (int64_t row = 0; row < state.rows; ++row) {
    for (int64_t column = 0; column < state.columns; column += kLanes) {
      const CellPlace place{row, column, lesser(kLanes, state.columns - column)};
      CellVectors<kCell> vectors{.hidden = load(place.in(state.hidden), place.lanes)};
      if constexpr (kCell == Cell::Lstm) vectors.cell = load(place.in(state.cell), place.lanes);
      update(place, vectors);
      store(place.in(state.hidden), vectors.hidden);
      if constexpr (kCell == Cell::Lstm) store(place.in(state.cell), vectors.cell);
    }
  }
}

template <Cell kCell>
[[gnu::flatten]] void advance_rows(const CellState& state, const CellAdvance& step) {
  update_state<kCell>(
      state, [step, width = state.width](const CellPlace& place, CellVectors<kCell>& vectors) {
        place.read(vectors.given, step.inputs, width);
        place.read(vectors.held, step.projections, kPanel);
        for (int64_t gate = 0; step.bias != nullptr && gate < vectors.kParts.gates; ++gate)
          vectors.held[gate] += load(step.bias + gate * width + place.column, place.lanes);
        advance_cell(vectors);
        store(place.in(step.output), vectors.hidden, place.lanes);
        if (step.saved.data != nullptr) place.write(vectors.saved, step.saved, width);
      });
}

template <Cell kCell>
[[gnu::flatten]] void retreat_rows(const CellState& state, const CellRetreat& step) {
  update_state<kCell>(
      state, [step, width = state.width](const CellPlace& place, CellVectors<kCell>& vectors) {
        vectors.hidden += load(place.in(step.of_output), place.lanes);
        place.read(vectors.saved, step.saved, width);
        retreat_cell(vectors);
        place.write(vectors.gradients, step.gradients, width);
      });
}

template <Cell kCell>
// NOLINTNEXTLINE(modernize-avoid-c-style-cast): it takes the enum argument for a cast
constexpr CellLoops kLoopsOfCell{advance_rows<kCell>, retreat_rows<kCell>};

constexpr CellLoops kCellLoops[kCellCount]{kLoopsOfCell<Cell::Lstm>, kLoopsOfCell<Cell::Gru>,
                                           kLoopsOfCell<Cell::Tanh>, kLoopsOfCell<Cell::Relu>};

}  // namespace
}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
