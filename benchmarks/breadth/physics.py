"""Simulations, and a physics-informed network in float64."""

import torch
from torch import Tensor, nn

from benchmarks.breadth.fitting import fitting
from benchmarks.networks import Problem, forcing, oscillator_loss
from benchmarks.runners import Runner
from benchmarks.steps import SWEEPS_PER_STEP, Step, feeding, two

BODIES = 800
WIDE_PINN = Problem((1, 128, 128, 128, 1), nn.Tanh, 2048, forcing, oscillator_loss)


def pinn(runner: Runner) -> Step:
    model, batches = WIDE_PINN.draw()
    widened = [tuple(each.double() for each in batch) for batch in batches]
    return fitting(runner, model.double(), WIDE_PINN.loss, widened)


def bodies(runner: Runner) -> Step:
    def advance(positions: Tensor, velocities: Tensor, masses: Tensor) -> Tensor:
        apart = positions[None] - positions[:, None]
        cubes = (apart.square().sum(-1, keepdim=True) + 0.1) ** 1.5
        velocities = velocities + 0.01 * (masses * apart / cubes).sum(1)
        return torch.stack([positions + 0.01 * velocities, velocities])

    states = two(lambda: (*torch.randn(2, BODIES, 3).double(), torch.rand(BODIES, 1).double()))
    return feeding(runner, runner.compile(advance), states)


def radiation(runner: Runner) -> Step:
    def heating(density: Tensor, absorption: Tensor, sunlight: Tensor) -> Tensor:
        depth = (density[..., None] * absorption).cumsum(1)
        return -(sunlight * (-depth).exp()).sum(-1).diff(dim=1) / density[:, 1:]

    columns = two(lambda: ((torch.rand(4096, 64) + 0.5).double(), *torch.rand(2, 8).double() / 8))
    return feeding(runner, runner.compile(heating), columns)


def laplacian(x: Tensor) -> Tensor:
    return x.roll(1, 0) + x.roll(-1, 0) + x.roll(1, 1) + x.roll(-1, 1) - 4 * x


def reaction_diffusion(runner: Runner) -> Step:
    def react(u: Tensor, v: Tensor) -> Tensor:
        for _ in range(SWEEPS_PER_STEP):
            reaction = u * v * v
            u = u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
            v = v + 0.08 * laplacian(v) + reaction - 0.1 * v
        return v

    grids = two(lambda: (torch.rand(512, 512), torch.rand(512, 512) / 4))
    return feeding(runner, runner.compile(react), grids)
