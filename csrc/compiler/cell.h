// The cells of recurrent layers, and the arrays of their hand-written kernels.
//
// A sequence is a matrix with a row for each batch entry at each time step, ordered by time. In a
// packed batch the longest entries come first, and later steps have fewer rows.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kiln {

enum class Cell : uint8_t { Lstm, Gru, Tanh, Relu };
inline constexpr int64_t kCellCount = 4;

// The parts of a row, each as wide as the state.
struct CellParts {
  int64_t gates;
  // For the backward pass. The first is the hidden vector before the step.
  int64_t saved;
  // The first `gates` of these are the gradient of the input's projection, and the last `gates`
  // that of the hidden vector's. Only a GRU's differ.
  int64_t gradients;
};

// NOLINTNEXTLINE(misc-use-anonymous-namespace): each instruction set's loops need their own copy
static constexpr CellParts parts_of(Cell cell) {
  if (cell == Cell::Lstm) return {.gates = 4, .saved = 6, .gradients = 4};
  if (cell == Cell::Gru) return {.gates = 3, .saved = 5, .gradients = 6};
  return {.gates = 1, .saved = 2, .gradients = 1};
}

// All are contiguous. In the backward pass, the states and the output stand for their gradients.
namespace recurrence {
inline constexpr size_t kBatchSizes = 0;   // int64 [steps], if the batch is packed
inline constexpr size_t kGivenStates = 1;  // [directions, batch, width], and an LSTM's cell
inline constexpr size_t kFinalStates = 3;  // as those
inline constexpr size_t kOutput = 5;       // [rows, directions * width]
inline constexpr size_t kSaved = 6;        // [directions, rows, saved * width], if it is wanted
inline constexpr size_t kGradients = 7;    // [directions, rows, gradients * width]
// Each of these has one array for each direction.
inline constexpr size_t kWeights = 8;  // [gates * width, width]
inline constexpr size_t kInputs = 10;  // [rows, gates * width]
inline constexpr size_t kBiases = 12;  // [gates * width], if there are any
inline constexpr size_t kArrayCount = 14;
}  // namespace recurrence

}  // namespace kiln
