// One step of an LSTM or a GRU after its products, and the gradients. device/cells.h defines them.
#include <array>

#include "operators/tables.h"

namespace kiln {
namespace {

// Each argument and result is a matrix, as wide as the state times its entry.
bool has_widths(ShapeCall& call, ArgName state_arg, std::initializer_list<int64_t> args,
                std::initializer_list<int64_t> results) {
  const at::Tensor& state = call.tensor(state_arg);
  if (state.dim() != 2 || state.numel() == 0 || state.scalar_type() != DType::Float) return false;
  int arg = 0;
  for (const int64_t gates : args) {
    if (!matches(call.tensor(ArgName::at(arg++)), {state.size(0), gates * state.size(1)}, state))
      return false;
  }
  for (const int64_t gates : results)
    call.give({state.size(0), gates * state.size(1)}, DType::Float);
  return call.vouch(DType::Float);
}

// A piece over the elements of a state. Wider tensors have their gates side by side.
class CellPiece {
 public:
  CellPiece(Lowerer& lowerer, const View& state) : lowerer_(lowerer), width_(state.sizes[1]) {
    lowerer.begin(state.split(1, width_).sizes);
  }

  template <size_t kGates>
  std::array<Value, kGates> load(ArgName arg) const {
    std::array<Value, kGates> values;
    for (size_t at = 0; at < kGates; ++at)
      values[at] = lowerer_.load(gate(lowerer_.tensor(arg), at, kGates));
    return values;
  }

  Value load_state(ArgName arg) const { return load<1>(arg)[0]; }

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

  explicit LstmValues(const CellPiece& piece) {
    const auto gates = piece.load<4>("gates");
    admit = sigmoid(gates[0]);
    keep = sigmoid(gates[1]);
    fresh = tanh(gates[2]);
    emit = sigmoid(gates[3]);
    before = piece.load_state("cell");
    cell = keep * before + admit * fresh;
    squashed = tanh(cell);
  }
};

bool lower_lstm_cell(Lowerer& lowerer) {
  const CellPiece piece(lowerer, lowerer.tensor("cell"));
  const LstmValues step(piece);
  piece.store(0, {step.emit * step.squashed});
  piece.store(1, {step.cell});
  return true;
}

bool lower_lstm_cell_backward(Lowerer& lowerer) {
  const CellPiece piece(lowerer, lowerer.tensor("cell"));
  const LstmValues step(piece);
  const Value of_hidden = piece.load_state("of_hidden");
  const Value of_cell =
      piece.load_state("of_cell") + through_tanh(of_hidden * step.emit, step.squashed);
  piece.store(0, {through_sigmoid(of_cell * step.fresh, step.admit),
                  through_sigmoid(of_cell * step.before, step.keep),
                  through_tanh(of_cell * step.admit, step.fresh),
                  through_sigmoid(of_hidden * step.squashed, step.emit)});
  piece.store(1, {of_cell * step.keep});
  return true;
}

struct GruValues {
  Value reset, keep, recalled, fresh, gap;

  explicit GruValues(const CellPiece& piece) {
    const auto inputs = piece.load<3>("inputs");
    const auto hiddens = piece.load<3>("hiddens");
    reset = sigmoid(inputs[0] + hiddens[0]);
    keep = sigmoid(inputs[1] + hiddens[1]);
    recalled = hiddens[2];
    fresh = tanh(inputs[2] + reset * recalled);
    gap = piece.load_state("hidden") - fresh;
  }
};

bool lower_gru_cell(Lowerer& lowerer) {
  const CellPiece piece(lowerer, lowerer.tensor("hidden"));
  const GruValues step(piece);
  piece.store(0, {step.gap * step.keep + step.fresh});
  return true;
}

bool lower_gru_cell_backward(Lowerer& lowerer) {
  const CellPiece piece(lowerer, lowerer.tensor("hidden"));
  const GruValues step(piece);
  const Value of_hidden = piece.load_state("of_hidden");
  const Value of_gap = of_hidden * step.keep;
  const Value of_keep = through_sigmoid(of_hidden * step.gap, step.keep);
  const Value of_fresh = through_tanh(of_hidden - of_gap, step.fresh);
  const Value of_reset = through_sigmoid(of_fresh * step.recalled, step.reset);
  piece.store(0, {of_reset, of_keep, of_fresh});
  piece.store(1, {of_reset, of_keep, of_fresh * step.reset});
  piece.store(2, {of_gap});
  return true;
}

constexpr auto kCells = std::to_array<Entry>({
    {"_lstm_cell", [](ShapeCall& call) { return has_widths(call, "cell", {4, 1}, {1, 1}); },
     lower_lstm_cell},
    {"_lstm_cell_backward",
     [](ShapeCall& call) { return has_widths(call, "cell", {1, 1, 4, 1}, {4, 1}); },
     lower_lstm_cell_backward},
    {"_gru_cell", [](ShapeCall& call) { return has_widths(call, "hidden", {3, 3, 1}, {1}); },
     lower_gru_cell},
    {"_gru_cell_backward",
     [](ShapeCall& call) { return has_widths(call, "hidden", {1, 3, 3, 1}, {3, 3, 1}); },
     lower_gru_cell_backward},
});

}  // namespace

std::span<const Entry> cell_operators() { return kCells; }

}  // namespace kiln
