"""Small networks and their data, described once for PyTorch and for JAX."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, ...]
Network = Callable[[Tensor], Tensor]

# Over thousands of steps, a higher rate lets rounding errors grow until the runners disagree.
LEARNING_RATE = 1e-5


def labelled(size: int, features: int, classes: int) -> Batch:
    return torch.randn(size, features), torch.randint(classes, (size,))


def classification_loss(network: Network, inputs: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(network(inputs), labels)


def forcing(size: int, features: int, _: int) -> Batch:
    times = 4 * torch.rand(size, features) - 2
    return times, (2 * times).sin()


def oscillator_loss(network: Network, times: Tensor, forces: Tensor) -> Tensor:
    """The residual of u'' + u = f."""
    times = times.detach().requires_grad_()
    position = network(times)
    (velocity,) = torch.autograd.grad(position.sum(), times, create_graph=True)
    (acceleration,) = torch.autograd.grad(velocity.sum(), times, create_graph=True)
    return (acceleration + position - forces).square().mean()


@dataclass(frozen=True)
class Problem:
    widths: tuple[int, ...]
    activation: type[nn.Module]
    batch_size: int
    # Takes the batch's size, and the first and last widths.
    draw_batch: Callable[[int, int, int], Batch] = labelled
    loss: Callable[[Network, Tensor, Tensor], Tensor] = classification_loss

    def draw(self) -> tuple[nn.Sequential, list[Batch]]:
        """The model and two batches, on the CPU."""
        pairs = itertools.pairwise(self.widths)
        layers = [layer for pair in pairs for layer in (nn.Linear(*pair), self.activation())]
        sizes = self.batch_size, self.widths[0], self.widths[-1]
        return nn.Sequential(*layers[:-1]), [self.draw_batch(*sizes) for _ in range(2)]


MLP = Problem((784, 256, 256, 10), nn.ReLU, 64)
SMALL_MLP = Problem((64, 256, 256, 8), nn.ReLU, 64)
POLICY = Problem((8, 64, 64, 4), nn.Tanh, 64)
PINN = Problem((1, 32, 32, 32, 1), nn.Tanh, 128, forcing, oscillator_loss)
