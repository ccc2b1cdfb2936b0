"""The small networks' training in JAX, from the weights and batches that the other runners get."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import jax
import optax
from jax import Array
from jax import numpy as jnp
from torch import Tensor, nn

from benchmarks.networks import LEARNING_RATE, Problem, classification_loss, oscillator_loss

Network = Callable[[Array], Array]
Layers = Sequence[tuple[Array, Array]]


def classification(network: Network, inputs: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(network(inputs), labels).mean()


def oscillator(network: Network, times: Array, forces: Array) -> Array:
    """In forward mode, which JAX's users choose for a function of one variable."""
    ones = (jnp.ones_like(times),)
    motion = lambda times: jax.jvp(network, (times,), ones)  # noqa: E731
    (position, _), (_, acceleration) = jax.jvp(motion, (times,), ones)
    return jnp.square(acceleration + position - forces).mean()


ACTIVATIONS = {nn.ReLU: jax.nn.relu, nn.Tanh: jnp.tanh}
LOSSES = {classification_loss: classification, oscillator_loss: oscillator}


def copy(tensor: Tensor) -> Array:
    return jnp.array(tensor.detach().numpy())


def training(problem: Problem) -> Callable[[], Array]:
    # A step this short would spend longer on its way to another thread and back.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    model, samples = problem.draw()
    layers = [(copy(linear.weight.T), copy(linear.bias)) for linear in model[::2]]
    batches = itertools.cycle([tuple(map(copy, batch)) for batch in samples])
    adam = optax.adam(LEARNING_RATE)
    # A flat list crosses into the compiled step faster than a tree does.
    state, structure = jax.tree.flatten((layers, adam.init(layers)))

    def network(layers: Layers, x: Array) -> Array:
        *hidden, last = layers
        for weight, bias in hidden:
            x = ACTIVATIONS[problem.activation](x @ weight + bias)
        return x @ last[0] + last[1]

    @jax.value_and_grad
    def loss_and_gradients(layers: Layers, *batch: Array) -> Array:
        return LOSSES[problem.loss](partial(network, layers), *batch)

    @partial(jax.jit, donate_argnums=0)
    def update(state: list[Array], *batch: Array) -> tuple[list[Array], Array]:
        layers, moments = structure.unflatten(state)
        loss, gradients = loss_and_gradients(layers, *batch)
        changes, moments = adam.update(gradients, moments)
        return jax.tree.leaves((optax.apply_updates(layers, changes), moments)), loss

    def step() -> Array:
        nonlocal state
        state, loss = update(state, *next(batches))
        return loss

    return step
