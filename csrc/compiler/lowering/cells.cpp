// One step of an LSTM or a GRU after its products, and the gradients. device/cells.h defines them.
#include <array>

#include "compiler/lowering/lowering.h"

namespace kiln {
namespace {

// A piece over the elements of a state. Wider tensors have their gates side by side.
class CellPiece {
 public:
  CellPiece(Lowerer& lowerer, const View& state) : lowerer_(lowerer), width_(state.sizes[1]) {
    lowerer.begin(state.split(1, width_).sizes);
  }

  template <size_t kGates>
  std::array<Value, kGates> load(int arg) const {
    std::array<Value, kGates> values;
    for (size_t at = 0; at < kGates; ++at)
      values[at] = lowerer_.load(gate(lowerer_.tensor(arg), at, kGates));
    return values;
  }

  Value load_state(int arg) const { return load<1>(arg)[0]; }

  void store(int result, std::initializer_list<Value> values) const {
    size_t at = 0;
    for (const Value& value : values)
      lowerer_.store(gate(lowerer_.result(result), at++, values.size()), value);
  }

 private:
  View gate(const View& all, size_t index, size_t count) const {
    return all.split(1, width_).sliced(1, static_cast<int64_t>(index), static_cast<int64_t>(count));
  }

  Lowerer& lowerer_;
  Quantity width_;
};

Value through_sigmoid(Value gradient, Value result) { return gradient * (1 - result) * result; }
Value through_tanh(Value gradient, Value result) { return gradient * (1 - square(result)); }

struct LstmValues {
  Value admit, keep, fresh, emit, before, cell, squashed;

  LstmValues(const CellPiece& piece, int first_arg) {
    const auto gates = piece.load<4>(first_arg);
    admit = sigmoid(gates[0]);
    keep = sigmoid(gates[1]);
    fresh = tanh(gates[2]);
    emit = sigmoid(gates[3]);
    before = piece.load_state(first_arg + 1);
    cell = keep * before + admit * fresh;
    squashed = tanh(cell);
  }
};

bool lower_lstm_cell(Lowerer& lowerer) {
  const CellPiece piece(lowerer, lowerer.tensor(1));
  const LstmValues step(piece, 0);
  piece.store(0, {step.emit * step.squashed});
  piece.store(1, {step.cell});
  return true;
}

bool lower_lstm_cell_backward(Lowerer& lowerer) {
  const CellPiece piece(lowerer, lowerer.tensor(0));
  const LstmValues step(piece, 2);
  const Value of_hidden = piece.load_state(0);
  const Value of_cell = piece.load_state(1) + through_tanh(of_hidden * step.emit, step.squashed);
  piece.store(0, {through_sigmoid(of_cell * step.fresh, step.admit),
                  through_sigmoid(of_cell * step.before, step.keep),
                  through_tanh(of_cell * step.admit, step.fresh),
                  through_sigmoid(of_hidden * step.squashed, step.emit)});
  piece.store(1, {of_cell * step.keep});
  return true;
}

struct GruValues {
  Value reset, keep, recalled, fresh, gap;

  GruValues(const CellPiece& piece, int first_arg) {
    const auto inputs = piece.load<3>(first_arg);
    const auto hiddens = piece.load<3>(first_arg + 1);
    reset = sigmoid(inputs[0] + hiddens[0]);
    keep = sigmoid(inputs[1] + hiddens[1]);
    recalled = hiddens[2];
    fresh = tanh(inputs[2] + reset * recalled);
    gap = piece.load_state(first_arg + 2) - fresh;
  }
};

bool lower_gru_cell(Lowerer& lowerer) {
  const CellPiece piece(lowerer, lowerer.tensor(2));
  const GruValues step(piece, 0);
  piece.store(0, {step.gap * step.keep + step.fresh});
  return true;
}

bool lower_gru_cell_backward(Lowerer& lowerer) {
  const CellPiece piece(lowerer, lowerer.tensor(0));
  const GruValues step(piece, 1);
  const Value of_hidden = piece.load_state(0);
  const Value of_gap = of_hidden * step.keep;
  const Value of_keep = through_sigmoid(of_hidden * step.gap, step.keep);
  const Value of_fresh = through_tanh(of_hidden - of_gap, step.fresh);
  const Value of_reset = through_sigmoid(of_fresh * step.recalled, step.reset);
  piece.store(0, {of_reset, of_keep, of_fresh});
  piece.store(1, {of_reset, of_keep, of_fresh * step.reset});
  piece.store(2, {of_gap});
  return true;
}

constexpr auto kCells = std::to_array<Lowering>({
    {"_lstm_cell", lower_lstm_cell},
    {"_lstm_cell_backward", lower_lstm_cell_backward},
    {"_gru_cell", lower_gru_cell},
    {"_gru_cell_backward", lower_gru_cell_backward},
});

}  // namespace

std::span<const Lowering> cell_operators() { return kCells; }

}  // namespace kiln
