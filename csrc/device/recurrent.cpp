// LSTM and GRU layers. ATen's loop for accelerators projects the input, and sums the gradients of
// the weights and biases, once for each step. Here each of those is one product for the whole
// sequence, and autograd sees one node for a layer.
#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gru_native.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <span>
#include <vector>

#include "capture/captured_call.h"
#include "device/cells.h"
#include "device/kernels.h"

namespace kiln {
namespace {

using at::Tensor;
using TensorVector = std::vector<Tensor>;
using TensorSpan = std::span<const Tensor>;

// A cell's state starts with its hidden vector. `advance` saves that, and two more tensors.
// `retreat` turns the gradient of the state after a step into that before it, except for the hidden
// vector's path through the weight.
constexpr size_t kSavedOfStep = 3;

struct GateGradients {
  Tensor of_input;   // of the input's projection
  Tensor of_hidden;  // of the hidden vector's
};

struct LstmCell {
  static constexpr int64_t kGates = 4;
  static constexpr size_t kStates = 2;
  static constexpr bool kJoinsBiases = true;

  static void advance(const Tensor& input, const Tensor& weight, const Tensor& /*bias*/,
                      TensorVector& state, TensorVector& saved) {
    const Tensor gates = at::addmm(input, state[0], weight);
    saved.insert(saved.end(), {state[0], gates, state[1]});
    std::tie(state[0], state[1]) = cells::lstm(gates, state[1]);
  }

  static GateGradients retreat(TensorSpan saved, TensorVector& of_state) {
    auto [of_gates, of_cell] = cells::lstm_backward(of_state[0], of_state[1], saved[1], saved[2]);
    of_state = {Tensor(), std::move(of_cell)};
    return {of_gates, of_gates};
  }
};

struct GruCell {
  static constexpr int64_t kGates = 3;
  static constexpr size_t kStates = 1;
  static constexpr bool kJoinsBiases = false;

  static void advance(const Tensor& input, const Tensor& weight, const Tensor& bias,
                      TensorVector& state, TensorVector& saved) {
    const Tensor hiddens = bias.defined() ? at::addmm(bias, state[0], weight) : state[0].mm(weight);
    saved.insert(saved.end(), {state[0], input, hiddens});
    state[0] = cells::gru(input, hiddens, state[0]);
  }

  static GateGradients retreat(TensorSpan saved, TensorVector& of_state) {
    GateGradients gates;
    std::tie(gates.of_input, gates.of_hidden, of_state[0]) =
        cells::gru_backward(of_state[0], saved[1], saved[2], saved[0]);
    return gates;
  }
};

// One direction of one layer, after the input's projection.
struct Sweep {
  Tensor inputs;
  Tensor weight;
  std::optional<Tensor> bias;
  TensorVector state;
  bool is_reversed = false;

  int64_t time_of(int64_t step) const { return is_reversed ? inputs.size(0) - 1 - step : step; }

  // Returns the hidden vectors by time, and then the rest of the last state.
  template <typename Cell>
  TensorVector run(TensorVector* saved) const {
    const TensorVector rows = inputs.unbind(0);
    const Tensor transposed = weight.t();
    TensorVector hiddens(rows.size());
    TensorVector now = state;
    TensorVector dropped;
    for (int64_t step = 0; step < std::ssize(rows); ++step) {
      dropped.clear();
      Cell::advance(rows[time_of(step)], transposed, bias.value_or(Tensor()), now,
                    saved != nullptr ? *saved : dropped);
      hiddens[time_of(step)] = now[0];
    }
    now[0] = at::stack(hiddens);
    return now;
  }
};

template <typename Cell>
class SweepFunction : public torch::autograd::Function<SweepFunction<Cell>> {
 public:
  static TensorVector forward(torch::autograd::AutogradContext* context, const Tensor& inputs,
                              const Tensor& weight, const std::optional<Tensor>& bias,
                              at::TensorList state, bool is_reversed) {
    TensorVector saved{inputs, weight, bias.value_or(Tensor())};
    saved.insert(saved.end(), state.begin(), state.end());
    TensorVector results = Sweep{inputs, weight, bias, state.vec(), is_reversed}.run<Cell>(&saved);
    context->save_for_backward(std::move(saved));
    context->saved_data["is_reversed"] = is_reversed;
    return results;
  }

  static TensorVector backward(torch::autograd::AutogradContext* context,
                               const TensorVector& of_results) {
    TensorVector saved = context->get_saved_variables();
    const auto first_step = saved.begin() + 3 + Cell::kStates;
    const Sweep sweep{saved[0],
                      saved[1],
                      saved[2],
                      {saved.begin() + 3, first_step},
                      context->saved_data["is_reversed"].toBool()};
    saved.erase(saved.begin(), first_step);
    // A second derivative needs the history of what was saved.
    if (c10::GradMode::is_enabled()) {
      saved.clear();
      sweep.run<Cell>(&saved);
    }

    const TensorVector of_outputs = of_results[0].unbind(0);
    const auto steps = std::ssize(of_outputs);
    TensorVector of_inputs(steps);
    TensorVector of_hiddens(steps);
    TensorVector hiddens(steps);
    TensorVector of_state = of_results;
    of_state[0] = of_outputs[sweep.time_of(steps - 1)];
    for (int64_t step = steps - 1; step >= 0; --step) {
      const TensorSpan of_step = TensorSpan(saved).subspan(step * kSavedOfStep);
      const int64_t time = sweep.time_of(step);
      const GateGradients gates = Cell::retreat(of_step, of_state);
      of_inputs[time] = gates.of_input;
      of_hiddens[time] = gates.of_hidden;
      hiddens[time] = of_step[0];
      Tensor& of_hidden = of_state[0];
      if (step > 0) {
        const Tensor& of_output = of_outputs[sweep.time_of(step - 1)];
        of_hidden = of_hidden.defined() ? of_hidden + of_output : of_output;
      }
      of_hidden = of_hidden.defined() ? at::addmm(of_hidden, gates.of_hidden, sweep.weight)
                                      : gates.of_hidden.mm(sweep.weight);
    }

    const Tensor of_input = at::stack(of_inputs);
    const Tensor of_products =
        Cell::kJoinsBiases ? of_input.reshape({-1, of_input.size(2)}) : at::cat(of_hiddens);
    const bool has_bias = sweep.bias && sweep.bias->defined();
    TensorVector gradients{of_input, of_products.t().mm(at::cat(hiddens)),
                           has_bias ? of_products.sum(0) : Tensor()};
    gradients.insert(gradients.end(), of_state.begin(), of_state.end());
    gradients.emplace_back();
    return gradients;
  }
};

struct Network {
  Tensor input;
  at::TensorList states;
  at::TensorList parameters;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool trains;
  bool is_bidirectional;
  bool is_batch_first;

  int64_t directions() const { return is_bidirectional ? 2 : 1; }
  int64_t parameters_of_sweep() const { return has_biases ? 4 : 2; }

  // ATen's loop takes the rest: projections, autocast, transforms, and all that it has to refuse.
  template <typename Cell>
  bool is_ordinary() const {
    const auto is_simple = [&](const Tensor& tensor) {
      return tensor.defined() && is_kiln(tensor) && is_plain(tensor) && tensor.numel() > 0 &&
             tensor.dtype() == input.dtype() && !tensor._fw_grad(0).defined();
    };
    if (input.dim() != 3 || input.scalar_type() != at::kFloat || !is_simple(input) ||
        !std::ranges::all_of(states, is_simple) || !std::ranges::all_of(parameters, is_simple) ||
        states.size() != Cell::kStates || states[0].dim() != 3 ||
        std::ssize(parameters) != layers * directions() * parameters_of_sweep() ||
        at::autocast::is_autocast_enabled(kKiln) ||
        c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode)) {
      return false;
    }
    const int64_t width = states[0].size(2);
    for (int64_t at = 0; at < std::ssize(parameters); ++at) {
      const int64_t role = at % parameters_of_sweep();
      const bool is_first_layer = at < directions() * parameters_of_sweep();
      Dims sizes{Cell::kGates * width};
      if (role == 0) sizes.push_back(is_first_layer ? input.size(2) : directions() * width);
      if (role == 1) sizes.push_back(width);
      if (parameters[at].sizes() != IntArrayRef(sizes)) return false;
    }
    const Dims sizes{layers * directions(), input.size(is_batch_first ? 0 : 1), width};
    return std::ranges::all_of(
        states, [&](const Tensor& each) { return each.sizes() == IntArrayRef(sizes); });
  }

  // Returns the hidden vectors by time, and appends the last state.
  template <typename Cell>
  Tensor run_sweep(const Tensor& sequence, int64_t index,
                   std::vector<TensorVector>& last_states) const {
    const at::TensorList own = parameters.slice(index * parameters_of_sweep());
    Sweep sweep{.weight = own[1], .is_reversed = index % directions() == 1};
    std::optional<Tensor> input_bias;
    if (has_biases) input_bias = Cell::kJoinsBiases ? own[2] + own[3] : own[2];
    if (has_biases && !Cell::kJoinsBiases) sweep.bias = own[3];
    sweep.inputs = at::linear(sequence, own[0], input_bias);
    for (const Tensor& state : states) sweep.state.push_back(state[index]);

    const TensorVector results =
        c10::GradMode::is_enabled()
            ? SweepFunction<Cell>::apply(sweep.inputs, sweep.weight, sweep.bias,
                                         at::TensorList(sweep.state), sweep.is_reversed)
            : sweep.run<Cell>(nullptr);
    last_states[0].push_back(results[0][sweep.time_of(sequence.size(0) - 1)]);
    for (size_t at = 1; at < Cell::kStates; ++at) last_states[at].push_back(results[at]);
    return results[0];
  }

  // The output, and the last states.
  template <typename Cell>
  TensorVector run() const {
    Tensor sequence = (is_batch_first ? input.transpose(0, 1) : input).contiguous();
    std::vector<TensorVector> last_states(Cell::kStates);
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (layer > 0 && trains && dropout != 0)
        sequence = at::dropout(sequence, dropout, /*train=*/true);
      const Tensor forwards = run_sweep<Cell>(sequence, layer * directions(), last_states);
      sequence = is_bidirectional
                     ? at::cat({forwards, run_sweep<Cell>(sequence, layer * 2 + 1, last_states)}, 2)
                     : forwards;
    }
    TensorVector results{is_batch_first ? sequence.transpose(0, 1) : sequence};
    for (const TensorVector& each : last_states) results.push_back(at::stack(each));
    return results;
  }
};

std::tuple<Tensor, Tensor, Tensor> run_lstm(const Tensor& input, at::TensorList states,
                                            at::TensorList parameters, bool has_biases,
                                            int64_t layers, double dropout, bool trains,
                                            bool is_bidirectional, bool is_batch_first) {
  const Network network{input,   states, parameters,       has_biases,    layers,
                        dropout, trains, is_bidirectional, is_batch_first};
  if (!network.is_ordinary<LstmCell>()) {
    return at::native::lstm(input, states, parameters, has_biases, layers, dropout, trains,
                            is_bidirectional, is_batch_first);
  }
  const TensorVector results = network.run<LstmCell>();
  return {results[0], results[1], results[2]};
}

std::tuple<Tensor, Tensor> run_gru(const Tensor& input, const Tensor& state,
                                   at::TensorList parameters, bool has_biases, int64_t layers,
                                   double dropout, bool trains, bool is_bidirectional,
                                   bool is_batch_first) {
  const Network network{input,   state,  parameters,       has_biases,    layers,
                        dropout, trains, is_bidirectional, is_batch_first};
  if (!network.is_ordinary<GruCell>()) {
    return at::native::gru(input, state, parameters, has_biases, layers, dropout, trains,
                           is_bidirectional, is_batch_first);
  }
  const TensorVector results = network.run<GruCell>();
  return {results[0], results[1]};
}

}  // namespace

void register_recurrent_layers(torch::Library& library) {
  cells::define_operators();
  for (torch::Library* level :
       {&library, &new_library("aten", c10::DispatchKey::AutogradPrivateUse1)}) {
    level->impl("lstm.input", TORCH_FN(run_lstm));
    level->impl("gru.input", TORCH_FN(run_gru));
  }
}

}  // namespace kiln
