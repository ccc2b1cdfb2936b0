// One step of an LSTM or a GRU after its products, and the gradients, each as one operator.
//
// Where autograd or a transform has to see inside, they run as the operators that they are made of.
// The gradients take the forward step's arguments, and compute its gates again.
#pragma once

#include <ATen/core/TensorBody.h>

#include <tuple>

namespace kiln::cells {

using at::Tensor;

void define_operators();

// The hidden vector and the cell after the step.
std::tuple<Tensor, Tensor> lstm(const Tensor& gates, const Tensor& cell);
// The gradients of its two arguments.
std::tuple<Tensor, Tensor> lstm_backward(const Tensor& of_hidden, const Tensor& of_cell,
                                         const Tensor& gates, const Tensor& cell);

// `inputs` and `hiddens` are the projections of the input and of the hidden vector.
Tensor gru(const Tensor& inputs, const Tensor& hiddens, const Tensor& hidden);
// The gradients of its three arguments.
std::tuple<Tensor, Tensor, Tensor> gru_backward(const Tensor& of_hidden, const Tensor& inputs,
                                                const Tensor& hiddens, const Tensor& hidden);

}  // namespace kiln::cells
