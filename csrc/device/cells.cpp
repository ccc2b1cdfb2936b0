#include "device/cells.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/threshold_backward.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <optional>
#include <tuple>

#include "support/made_once.h"
#include "support/torch_versions.h"

namespace kiln::cells {
namespace {

using OptionalTensor = std::optional<Tensor>;

// One step in ATen's operators. `advance` takes the projections of the input and of the hidden
// vector, updates the state, and returns what is saved. `retreat` updates the state's gradient,
// except for the hidden vector's path through the weight, and returns the gates' gradients.
struct PlainCell {
  Tensors (*advance)(const Tensor& given, const Tensor& held, Tensors& state);
  Tensors (*retreat)(const Tensors& saved, Tensors& of_state);
};

Tensors advance_lstm(const Tensor& given, const Tensor& held, Tensors& state) {
  const Tensors gates = (given + held).chunk(4, 1);
  const Tensor admit = gates[0].sigmoid();
  const Tensor keep = gates[1].sigmoid();
  const Tensor fresh = gates[2].tanh();
  const Tensor emit = gates[3].sigmoid();
  Tensors saved{state[0], state[1], admit, keep, fresh, emit};
  state[1] = keep * state[1] + admit * fresh;
  state[0] = emit * state[1].tanh();
  return saved;
}

Tensors retreat_lstm(const Tensors& saved, Tensors& of_state) {
  const auto& [cell, admit, keep, fresh, emit] =
      std::tie(saved[1], saved[2], saved[3], saved[4], saved[5]);
  const Tensor of_hidden = of_state[0];
  const Tensor squashed = (keep * cell + admit * fresh).tanh();
  const Tensor of_cell = of_state[1] + at::tanh_backward(of_hidden * emit, squashed);
  of_state = {Tensor(), of_cell * keep};
  return {at::sigmoid_backward(of_cell * fresh, admit), at::sigmoid_backward(of_cell * cell, keep),
          at::tanh_backward(of_cell * admit, fresh),
          at::sigmoid_backward(of_hidden * squashed, emit)};
}

Tensors advance_gru(const Tensor& given, const Tensor& held, Tensors& state) {
  const Tensors inputs = given.chunk(3, 1);
  const Tensors hiddens = held.chunk(3, 1);
  const Tensor reset = (inputs[0] + hiddens[0]).sigmoid();
  const Tensor keep = (inputs[1] + hiddens[1]).sigmoid();
  const Tensor fresh = (inputs[2] + reset * hiddens[2]).tanh();
  Tensors saved{state[0], reset, keep, hiddens[2], fresh};
  state[0] = (state[0] - fresh) * keep + fresh;
  return saved;
}

Tensors retreat_gru(const Tensors& saved, Tensors& of_state) {
  const auto& [hidden, reset, keep, recalled, fresh] =
      std::tie(saved[0], saved[1], saved[2], saved[3], saved[4]);
  const Tensor of_gap = of_state[0] * keep;
  const Tensor of_keep = at::sigmoid_backward(of_state[0] * (hidden - fresh), keep);
  const Tensor of_fresh = at::tanh_backward(of_state[0] - of_gap, fresh);
  const Tensor of_reset = at::sigmoid_backward(of_fresh * recalled, reset);
  of_state[0] = of_gap;
  return {of_reset, of_keep, of_fresh, of_reset, of_keep, of_fresh * reset};
}

template <Cell kCell>
Tensors advance_elman(const Tensor& given, const Tensor& held, Tensors& state) {
  const Tensor before = state[0];
  state[0] = kCell == Cell::Tanh ? (given + held).tanh() : (given + held).relu();
  return {before, state[0]};
}

template <Cell kCell>
Tensors retreat_elman(const Tensors& saved, Tensors& of_state) {
  const Tensor of_hidden = std::exchange(of_state[0], {});
  return {kCell == Cell::Tanh ? at::tanh_backward(of_hidden, saved[1])
                              : at::threshold_backward(of_hidden, saved[1], 0)};
}

constexpr std::array<PlainCell, kCellCount> kPlainCells{{
    {advance_lstm, retreat_lstm},
    {advance_gru, retreat_gru},
    {advance_elman<Cell::Tanh>, retreat_elman<Cell::Tanh>},
    {advance_elman<Cell::Relu>, retreat_elman<Cell::Relu>},
}};

Tensors mapped(at::TensorList tensors, const auto& change) {
  Tensors results;
  for (const Tensor& tensor : tensors) results.push_back(change(tensor));
  return results;
}

// Calls step(direction, time, state) with the rows of the state that take part, which it updates.
// Returns the last states.
Tensors sweep(const Loop& loop, at::TensorList states, bool is_backward, const auto& step) {
  const auto steps = std::ssize(loop.sizes);
  std::vector<Tensors> finals(states.size());
  for (int64_t direction = 0; direction < std::ssize(loop.weights); ++direction) {
    Tensors all = mapped(states, [&](const Tensor& state) { return state[direction]; });
    for (int64_t index = 0; index < steps; ++index) {
      const int64_t time = (direction == 1) == is_backward ? index : steps - 1 - index;
      const int64_t rows = loop.sizes[time];
      const bool is_full = rows == all[0].size(0);
      Tensors active =
          is_full ? all : mapped(all, [&](const Tensor& each) { return each.narrow(0, 0, rows); });
      step(direction, time, active);
      for (size_t at = 0; at < all.size(); ++at)
        all[at] = is_full ? active[at] : at::cat({active[at], all[at].slice(0, rows)});
    }
    for (size_t at = 0; at < all.size(); ++at) finals[at].push_back(all[at]);
  }
  Tensors results;
  for (const Tensors& each : finals) results.push_back(at::stack(each));
  return results;
}

// A matrix for each direction and each time step.
class Steps {
 public:
  explicit Steps(const Loop& loop) : matrices_(loop.weights.size(), Tensors(loop.sizes.size())) {}
  Steps(const Loop& loop, at::TensorList sequences) {
    for (const Tensor& each : sequences) matrices_.push_back(each.split_with_sizes(loop.sizes));
  }

  Tensor& operator()(int64_t direction, int64_t time) { return matrices_.at(direction).at(time); }

  Tensors sequences() const {
    Tensors results;
    for (const Tensors& each : matrices_) results.push_back(at::cat(each));
    return results;
  }

 private:
  std::vector<Tensors> matrices_;
};

Advanced plain_advance(const Loop& loop, at::TensorList states, at::TensorList inputs,
                       at::TensorList biases, bool saves) {
  const PlainCell& cell = kPlainCells.at(static_cast<size_t>(loop.cell));
  Steps given(loop, inputs);
  Steps outputs(loop);
  Steps saved(loop);
  Tensors finals = sweep(loop, states, false, [&](int64_t direction, int64_t time, Tensors& state) {
    const Tensor bias = biases.empty() ? Tensor() : biases.at(direction);
    const Tensors parts = cell.advance(given(direction, time),
                                       at::linear(state[0], loop.weights[direction], bias), state);
    outputs(direction, time) = state[0];
    if (saves) saved(direction, time) = at::cat(parts, 1);
  });
  return {at::cat(outputs.sequences(), 1), std::move(finals),
          saves ? at::stack(saved.sequences()) : Tensor()};
}

Retreated plain_retreat(const Loop& loop, at::TensorList of_states, const Tensor& of_output,
                        const Tensor& saved) {
  const PlainCell& cell = kPlainCells.at(static_cast<size_t>(loop.cell));
  const CellParts parts = parts_of(loop.cell);
  Steps of_outputs(loop, of_output.chunk(std::ssize(loop.weights), 1));
  Steps saved_steps(loop, saved.unbind(0));
  Steps gradients(loop);
  Tensors finals =
      sweep(loop, of_states, true, [&](int64_t direction, int64_t time, Tensors& of_state) {
        of_state[0] = of_state[0] + of_outputs(direction, time);
        const Tensors saved_parts = saved_steps(direction, time).chunk(parts.saved, 1);
        TORCH_CHECK(std::ssize(saved_parts) == parts.saved, "kiln: too little of a step was saved");
        const Tensor of_gates = at::cat(cell.retreat(saved_parts, of_state), 1);
        const Tensor& weight = loop.weights[direction];
        const Tensor through = of_gates.slice(1, of_gates.size(1) - weight.size(0)).mm(weight);
        of_state[0] = of_state[0].defined() ? of_state[0] + through : through;
        gradients(direction, time) = of_gates;
      });
  return {at::stack(gradients.sequences()), std::move(finals)};
}

// The operators take and return an LSTM's cell state as a separate tensor.
Tensors listed(const Tensor& hidden, const OptionalTensor& cell) {
  return cell && cell->defined() ? Tensors{hidden, *cell} : Tensors{hidden};
}
Tensor cell_among(at::TensorList states) { return states.size() > 1 ? states[1] : Tensor(); }

Loop loop_of(int64_t kind, const OptionalTensor& batch_sizes, at::TensorList weights,
             at::TensorList states, int64_t rows) {
  Loop loop{.cell = static_cast<Cell>(kind), .weights = weights.vec()};
  TORCH_CHECK(kind >= 0 && kind < kCellCount && states[0].numel() > 0 &&
                  (states.size() == 2) == (loop.cell == Cell::Lstm),
              "kiln: the state does not suit the cell");
  if (batch_sizes && batch_sizes->defined()) {
    const Tensor dense = batch_sizes->contiguous();
    loop.sizes.assign(dense.const_data_ptr<int64_t>(),
                      dense.const_data_ptr<int64_t>() + dense.numel());
  } else {
    loop.sizes.assign(rows / states[0].size(1), states[0].size(1));
  }
  return loop;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> recur_on_cpu(
    int64_t kind, const OptionalTensor& batch_sizes, at::TensorList weights, const Tensor& hidden,
    const OptionalTensor& cell, at::TensorList inputs, at::TensorList biases, bool saves) {
  const Tensors states = listed(hidden, cell);
  const Advanced result =
      plain_advance(loop_of(kind, batch_sizes, weights, states, inputs.at(0).size(0)), states,
                    inputs, biases, saves);
  return {result.states[0], cell_among(result.states), result.output, result.saved};
}

std::tuple<Tensor, Tensor, Tensor> recur_backward_on_cpu(
    int64_t kind, const OptionalTensor& batch_sizes, at::TensorList weights, const Tensor& hidden,
    const OptionalTensor& cell, const Tensor& output, const Tensor& saved) {
  const Tensors states = listed(hidden, cell);
  const Retreated result = plain_retreat(
      loop_of(kind, batch_sizes, weights, states, output.size(0)), states, output, saved);
  return {result.of_states[0], cell_among(result.of_states), result.gradients};
}

bool is_any_watched(std::initializer_list<at::TensorList> lists) {
  const auto is_watched = [](const Tensor& tensor) {
    return torch_versions::is_subclass_like(tensor) || tensor._fw_grad(0).defined();
  };
  return std::ranges::any_of(lists, [&](at::TensorList tensors) {
    return std::ranges::any_of(tensors, [&](const Tensor& tensor) {
      return is_watched(tensor) || (tensor.requires_grad() && c10::GradMode::is_enabled());
    });
  });
}

Tensors dense(at::TensorList tensors) {
  return mapped(tensors, [](const Tensor& tensor) { return tensor.contiguous(); });
}

template <auto kKernel>
auto call_operator(const char* name, const Loop& loop, at::TensorList states, const auto&... rest) {
  const auto& op = made_once([name] {
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow(name, "")
        .template typed<std::remove_pointer_t<decltype(kKernel)>>();
  });
  const Tensors weights = dense(loop.weights);
  const Tensors given = dense(states);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return op.call(static_cast<int64_t>(loop.cell), loop.batch_sizes, weights, given[0],
                 cell_among(given), rest...);
}

}  // namespace

void define_operators() {
  static auto* const library =
      new torch::Library(torch::Library::FRAGMENT, "_kiln", std::nullopt, __FILE__, __LINE__);
  library->def(
      "_recur(int kind, Tensor? batch_sizes, Tensor[] weights, Tensor hidden, Tensor? cell, "
      "Tensor[] inputs, Tensor[] biases, bool saves) -> (Tensor, Tensor, Tensor, Tensor)",
      torch::dispatch(c10::DispatchKey::CPU, recur_on_cpu));
  // `hidden`, `cell` and `output` are the gradients of the last state and of the output.
  library->def(
      "_recur_backward(int kind, Tensor? batch_sizes, Tensor[] weights, Tensor hidden, Tensor? "
      "cell, Tensor output, Tensor saved) -> (Tensor, Tensor, Tensor)",
      torch::dispatch(c10::DispatchKey::CPU, recur_backward_on_cpu));
}

Advanced advance(const Loop& loop, at::TensorList states, at::TensorList inputs,
                 at::TensorList biases, bool saves) {
  if (is_any_watched({loop.weights, states, inputs, biases}))
    return plain_advance(loop, states, inputs, biases, saves);
  const auto [hidden, cell, output, saved] = call_operator<recur_on_cpu>(
      "_kiln::_recur", loop, states, dense(inputs), dense(biases), saves);
  return {output, listed(hidden, cell), saved};
}

Retreated retreat(const Loop& loop, at::TensorList of_states, const Tensor& of_output,
                  const Tensor& saved) {
  if (is_any_watched({loop.weights, of_states, of_output, saved}))
    return plain_retreat(loop, of_states, of_output, saved);
  const auto [of_hidden, of_cell, gradients] = call_operator<recur_backward_on_cpu>(
      "_kiln::_recur_backward", loop, of_states, of_output.contiguous(), saved.contiguous());
  return {gradients, listed(of_hidden, of_cell)};
}

}  // namespace kiln::cells
