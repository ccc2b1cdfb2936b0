// LSTM, GRU and plain recurrent layers. ATen's loop for accelerators records several operators for
// each time step. Here a layer is one matmul for its input's projection, one operator for the loop,
// and one node to autograd, so its graph is the same for every length and every packed batch.
#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gru_native.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/rnn_relu_native.h>
#include <ATen/ops/rnn_tanh_native.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "capture/captured_call.h"
#include "compiler/traits.h"
#include "device/cells.h"
#include "device/kernels.h"
#include "device/packed_sequences.h"
#include "record/host_operands.h"
#include "runtime/context.h"

namespace kiln {
namespace {

using at::Tensor;
using cells::Tensors;

int64_t state_count(Cell cell) { return cell == Cell::Lstm ? 2 : 1; }

// One layer's tensors, in the order that autograd gets them: the input, the states, and the
// parameters as PyTorch lists them.
class Layer {
 public:
  // The loop needs no weights yet.
  Layer(cells::Loop loop, at::TensorList tensors)
      : loop_(std::move(loop)),
        input_(tensors[0]),
        states_(tensors.slice(1, state_count(loop_.cell))),
        parameters_(tensors.slice(1 + states_.size())),
        directions_(states_[0].size(0)),
        has_biases_(std::ssize(parameters_) == 4 * directions_) {
    for (int64_t direction = 0; direction < directions_; ++direction)
      loop_.weights.push_back(parameter(direction, kHiddenWeight));
  }

  cells::Advanced forward(bool saves) const {
    Tensors inputs;
    Tensors biases;
    for (int64_t direction = 0; direction < directions_; ++direction) {
      inputs.push_back(at::linear(input_, parameter(direction, kInputWeight),
                                  has_biases_ ? parameter(direction, kInputBias) : Tensor()));
      if (has_biases_) biases.push_back(parameter(direction, kHiddenBias));
    }
    return cells::advance(loop_, states_, inputs, biases, saves);
  }

  Tensors backward(const Tensor& of_output, at::TensorList of_states, const Tensor& saved) const {
    const cells::Retreated retreated = cells::retreat(loop_, of_states, of_output, saved);
    const CellParts parts = parts_of(loop_.cell);
    const int64_t width = states_[0].size(2);
    Tensors gradients{Tensor()};
    gradients.insert(gradients.end(), retreated.of_states.begin(), retreated.of_states.end());
    for (int64_t direction = 0; direction < directions_; ++direction) {
      const Tensor of_gates = retreated.gradients[direction];
      const Tensor of_given = of_gates.narrow(1, 0, parts.gates * width);
      const Tensor of_held = of_gates.slice(1, (parts.gradients - parts.gates) * width);
      const Tensor& weight = parameter(direction, kInputWeight);
      gradients[0] =
          direction == 0 ? of_given.mm(weight) : at::addmm(gradients[0], of_given, weight);
      gradients.push_back(of_given.t().mm(input_));
      gradients.push_back(of_held.t().mm(saved[direction].narrow(1, 0, width)));
      if (!has_biases_) continue;
      const Tensor of_bias = of_given.sum(0);
      gradients.push_back(of_bias);
      gradients.push_back(parts.gradients == parts.gates ? of_bias.clone() : of_held.sum(0));
    }
    return gradients;
  }

 private:
  static constexpr int64_t kInputWeight = 0;
  static constexpr int64_t kHiddenWeight = 1;
  static constexpr int64_t kInputBias = 2;
  static constexpr int64_t kHiddenBias = 3;

  const Tensor& parameter(int64_t direction, int64_t role) const {
    return parameters_[direction * (has_biases_ ? 4 : 2) + role];
  }

  cells::Loop loop_;
  const Tensor& input_;
  at::TensorList states_;
  at::TensorList parameters_;
  int64_t directions_;
  bool has_biases_;
};

Tensors output_and_states(const cells::Advanced& advanced) {
  Tensors results{advanced.output};
  results.insert(results.end(), advanced.states.begin(), advanced.states.end());
  return results;
}

class LayerFunction : public torch::autograd::Function<LayerFunction> {
 public:
  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList tensors,
                         const cells::Loop& loop) {
    const cells::Advanced advanced = Layer(loop, tensors).forward(/*saves=*/true);
    Tensors saved{loop.batch_sizes, advanced.saved};
    saved.insert(saved.end(), tensors.begin(), tensors.end());
    context->save_for_backward(std::move(saved));
    context->saved_data["cell"] = static_cast<int64_t>(loop.cell);
    context->saved_data["sizes"] = loop.sizes;
    return output_and_states(advanced);
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& of_results) {
    const Tensors saved = context->get_saved_variables();
    const Layer layer({static_cast<Cell>(context->saved_data["cell"].toInt()),
                       context->saved_data["sizes"].toIntVector(), saved[0]},
                      at::TensorList(saved).slice(2));
    // A second derivative needs the history of what was saved.
    Tensors gradients = layer.backward(
        of_results[0], at::TensorList(of_results).slice(1),
        c10::GradMode::is_enabled() ? layer.forward(/*saves=*/true).saved : saved[1]);
    gradients.emplace_back();
    return gradients;
  }
};

struct Network {
  Cell cell;
  at::TensorList states;
  at::TensorList parameters;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool trains;
  bool is_bidirectional;

  int64_t directions() const { return is_bidirectional ? 2 : 1; }
  int64_t parameters_of_layer() const { return directions() * (has_biases ? 4 : 2); }

  // ATen's loop handles the rest: projections, autocast, transforms and invalid calls.
  bool is_ordinary(const Tensor& input, int64_t batch) const {
    const auto is_simple = [&](const Tensor& tensor) {
      return tensor.defined() && is_kiln(tensor) && is_plain(tensor) && tensor.numel() > 0 &&
             tensor.scalar_type() == at::kFloat && !tensor._fw_grad(0).defined();
    };
    if (!Context::instance().target().traits().has_handwritten_kernels || !is_simple(input) ||
        !std::ranges::all_of(states, is_simple) || !std::ranges::all_of(parameters, is_simple) ||
        std::ssize(states) != state_count(cell) || states[0].dim() != 3 ||
        std::ssize(parameters) != layers * parameters_of_layer() ||
        at::autocast::is_autocast_enabled(kKiln) || is_transforming()) {
      return false;
    }
    const int64_t width = states[0].size(2);
    for (int64_t at = 0; at < std::ssize(parameters); ++at) {
      const int64_t role = at % (has_biases ? 4 : 2);
      const bool is_first_layer = at < parameters_of_layer();
      Dims sizes{parts_of(cell).gates * width};
      if (role == 0) sizes.push_back(is_first_layer ? input.size(-1) : directions() * width);
      if (role == 1) sizes.push_back(width);
      if (parameters[at].sizes() != IntArrayRef(sizes)) return false;
    }
    const Dims sizes{layers * directions(), batch, width};
    return std::ranges::all_of(
        states, [&](const Tensor& each) { return each.sizes() == IntArrayRef(sizes); });
  }

  // Each returns the output and the last states, or nothing if the call is not an ordinary one.
  Tensors run_padded(const Tensor& input, bool is_batch_first) const {
    if (input.dim() != 3 || !is_ordinary(input, input.size(is_batch_first ? 0 : 1))) return {};
    const Tensor by_time = is_batch_first ? input.transpose(0, 1) : input;
    const int64_t steps = by_time.size(0);
    const int64_t batch = by_time.size(1);
    Tensors results = run(by_time.flatten(0, 1), {cell, std::vector(steps, batch)});
    // Eager's output is not a view, so it can be detached in place.
    results[0] = at::_unsafe_view(results[0], {steps, batch, results[0].size(1)});
    if (is_batch_first) results[0] = results[0].transpose(0, 1);
    return results;
  }

  Tensors run_packed(const Tensor& data, const Tensor& batch_sizes) const {
    std::vector<int64_t> sizes = valid_batch_sizes(batch_sizes, data);
    if (sizes.empty() || data.dim() != 2 || !is_ordinary(data, sizes.front())) return {};
    return run(data, {cell, std::move(sizes), batch_sizes.contiguous().to(data.device())});
  }

 private:
  Tensors run(Tensor sequence, const cells::Loop& loop) const {
    std::vector<Tensors> last_states(states.size());
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (layer > 0 && trains && dropout != 0)
        sequence = at::dropout(sequence, dropout, /*train=*/true);
      Tensors tensors{sequence};
      for (const Tensor& state : states)
        tensors.push_back(state.narrow(0, layer * directions(), directions()));
      for (int64_t at = 0; at < parameters_of_layer(); ++at)
        tensors.push_back(parameters[layer * parameters_of_layer() + at]);

      const Tensors results =
          c10::GradMode::is_enabled() && std::ranges::any_of(tensors, &Tensor::requires_grad)
              ? LayerFunction::apply(at::TensorList(tensors), loop)
              : output_and_states(Layer(loop, tensors).forward(/*saves=*/false));
      sequence = results[0];
      for (size_t at = 0; at < states.size(); ++at) last_states[at].push_back(results[1 + at]);
    }
    Tensors results{sequence};
    for (const Tensors& each : last_states)
      results.push_back(layers == 1 ? each[0] : at::cat(each));
    return results;
  }
};

// The kernels of ATen's two overloads for one kind of cell.
template <Cell kCell>
struct RecurrentKernels {
  static constexpr bool kIsLstm = kCell == Cell::Lstm;
  using State = std::conditional_t<kIsLstm, at::TensorList, const Tensor&>;
  using Results =
      std::conditional_t<kIsLstm, std::tuple<Tensor, Tensor, Tensor>, std::tuple<Tensor, Tensor>>;

  static Results in_aten(const auto&... args) {
    if constexpr (kIsLstm) return at::native::lstm(args...);
    if constexpr (kCell == Cell::Gru) return at::native::gru(args...);
    if constexpr (kCell == Cell::Tanh) return at::native::rnn_tanh(args...);
    if constexpr (kCell == Cell::Relu) return at::native::rnn_relu(args...);
  }

  static Results as_tuple(const Tensors& results) {
    if constexpr (kIsLstm)
      return {results[0], results[1], results[2]};
    else
      return {results[0], results[1]};
  }

  static auto state_on_device(State state) {
    if constexpr (kIsLstm)
      return operands_on_device(state);
    else
      return operand_on_device(state);
  }

  static Results padded(const Tensor& given, State given_state, at::TensorList given_parameters,
                        bool has_biases, int64_t layers, double dropout, bool trains,
                        bool is_bidirectional, bool is_batch_first) {
    const Tensor input = operand_on_device(given);
    const auto state = state_on_device(given_state);
    const Tensors parameters = operands_on_device(given_parameters);
    const Network network{kCell,  state,   parameters, has_biases,
                          layers, dropout, trains,     is_bidirectional};
    const Tensors results = network.run_padded(input, is_batch_first);
    return results.empty() ? in_aten(input, state, parameters, has_biases, layers, dropout, trains,
                                     is_bidirectional, is_batch_first)
                           : as_tuple(results);
  }

  static Results packed(const Tensor& given, const Tensor& batch_sizes, State given_state,
                        at::TensorList given_parameters, bool has_biases, int64_t layers,
                        double dropout, bool trains, bool is_bidirectional) {
    const Tensor data = operand_on_device(given);
    const auto state = state_on_device(given_state);
    const Tensors parameters = operands_on_device(given_parameters);
    const Network network{kCell,  state,   parameters, has_biases,
                          layers, dropout, trains,     is_bidirectional};
    const Tensors results = network.run_packed(data, batch_sizes);
    return results.empty() ? in_aten(data, batch_sizes, state, parameters, has_biases, layers,
                                     dropout, trains, is_bidirectional)
                           : as_tuple(results);
  }

  static void add_to(torch::Library& library, const std::string& name) {
    library.impl((name + ".input").c_str(), TORCH_FN(padded));
    library.impl((name + ".data").c_str(), TORCH_FN(packed));
  }
};

}  // namespace

void register_recurrent_layers(torch::Library& library) {
  cells::define_operators();
  for (torch::Library* level :
       {&library, &new_library("aten", c10::DispatchKey::AutogradPrivateUse1)}) {
    RecurrentKernels<Cell::Lstm>::add_to(*level, "lstm");
    RecurrentKernels<Cell::Gru>::add_to(*level, "gru");
    RecurrentKernels<Cell::Tanh>::add_to(*level, "rnn_tanh");
    RecurrentKernels<Cell::Relu>::add_to(*level, "rnn_relu");
  }
}

}  // namespace kiln
