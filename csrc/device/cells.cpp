#include "device/cells.h"

#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <torch/library.h>

#include "support/made_once.h"

namespace kiln::cells {
namespace {

struct LstmStep {
  Tensor admit, keep, fresh, emit, cell, squashed;

  LstmStep(const Tensor& gates, const Tensor& before) {
    const std::vector<Tensor> parts = gates.chunk(4, 1);
    admit = parts[0].sigmoid();
    keep = parts[1].sigmoid();
    fresh = parts[2].tanh();
    emit = parts[3].sigmoid();
    cell = keep * before + admit * fresh;
    squashed = cell.tanh();
  }
};

std::tuple<Tensor, Tensor> plain_lstm(const Tensor& gates, const Tensor& cell) {
  const LstmStep step(gates, cell);
  return {step.emit * step.squashed, step.cell};
}

std::tuple<Tensor, Tensor> plain_lstm_backward(const Tensor& of_hidden, const Tensor& of_cell,
                                               const Tensor& gates, const Tensor& cell) {
  const LstmStep step(gates, cell);
  const Tensor total = of_cell + at::tanh_backward(of_hidden * step.emit, step.squashed);
  return {at::cat({at::sigmoid_backward(total * step.fresh, step.admit),
                   at::sigmoid_backward(total * cell, step.keep),
                   at::tanh_backward(total * step.admit, step.fresh),
                   at::sigmoid_backward(of_hidden * step.squashed, step.emit)},
                  1),
          total * step.keep};
}

struct GruStep {
  Tensor reset, keep, recalled, fresh, gap;

  GruStep(const Tensor& inputs, const Tensor& hiddens, const Tensor& hidden) {
    const std::vector<Tensor> given = inputs.chunk(3, 1);
    const std::vector<Tensor> held = hiddens.chunk(3, 1);
    reset = (given[0] + held[0]).sigmoid();
    keep = (given[1] + held[1]).sigmoid();
    recalled = held[2];
    fresh = (given[2] + reset * recalled).tanh();
    gap = hidden - fresh;
  }
};

Tensor plain_gru(const Tensor& inputs, const Tensor& hiddens, const Tensor& hidden) {
  const GruStep step(inputs, hiddens, hidden);
  return step.gap * step.keep + step.fresh;
}

std::tuple<Tensor, Tensor, Tensor> plain_gru_backward(const Tensor& of_hidden, const Tensor& inputs,
                                                      const Tensor& hiddens, const Tensor& hidden) {
  const GruStep step(inputs, hiddens, hidden);
  const Tensor of_gap = of_hidden * step.keep;
  const Tensor of_keep = at::sigmoid_backward(of_hidden * step.gap, step.keep);
  const Tensor of_fresh = at::tanh_backward(of_hidden - of_gap, step.fresh);
  const Tensor of_reset = at::sigmoid_backward(of_fresh * step.recalled, step.reset);
  return {at::cat({of_reset, of_keep, of_fresh}, 1),
          at::cat({of_reset, of_keep, of_fresh * step.reset}, 1), of_gap};
}

template <auto kPlain, typename... Tensors>
auto call(const char* name, const Tensors&... tensors) {
  const auto is_watched = [](const Tensor& tensor) {
    return at::isTensorSubclassLike(tensor) || tensor._fw_grad(0).defined();
  };
  if (c10::GradMode::is_enabled() || (is_watched(tensors) || ...)) return kPlain(tensors...);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto& op = made_once([name] {
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow(name, "")
        .template typed<std::remove_pointer_t<decltype(kPlain)>>();
  });
  return op.call(tensors...);
}

}  // namespace

void define_operators() {
  static auto* const library =
      new torch::Library(torch::Library::FRAGMENT, "_kiln", std::nullopt, __FILE__, __LINE__);
  const auto define = [](const char* schema, auto* kernel) {
    library->def(schema, torch::dispatch(c10::DispatchKey::CPU, kernel));
  };
  define("_lstm_cell(Tensor gates, Tensor cell) -> (Tensor, Tensor)", plain_lstm);
  define(
      "_lstm_cell_backward(Tensor of_hidden, Tensor of_cell, Tensor gates, Tensor cell) -> "
      "(Tensor, Tensor)",
      plain_lstm_backward);
  define("_gru_cell(Tensor inputs, Tensor hiddens, Tensor hidden) -> Tensor", plain_gru);
  define(
      "_gru_cell_backward(Tensor of_hidden, Tensor inputs, Tensor hiddens, Tensor hidden) -> "
      "(Tensor, Tensor, Tensor)",
      plain_gru_backward);
}

std::tuple<Tensor, Tensor> lstm(const Tensor& gates, const Tensor& cell) {
  return call<plain_lstm>("_kiln::_lstm_cell", gates, cell);
}

std::tuple<Tensor, Tensor> lstm_backward(const Tensor& of_hidden, const Tensor& of_cell,
                                         const Tensor& gates, const Tensor& cell) {
  return call<plain_lstm_backward>("_kiln::_lstm_cell_backward", of_hidden, of_cell, gates, cell);
}

Tensor gru(const Tensor& inputs, const Tensor& hiddens, const Tensor& hidden) {
  return call<plain_gru>("_kiln::_gru_cell", inputs, hiddens, hidden);
}

std::tuple<Tensor, Tensor, Tensor> gru_backward(const Tensor& of_hidden, const Tensor& inputs,
                                                const Tensor& hiddens, const Tensor& hidden) {
  return call<plain_gru_backward>("_kiln::_gru_cell_backward", of_hidden, inputs, hiddens, hidden);
}

}  // namespace kiln::cells
