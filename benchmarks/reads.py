"""Programs that read values often. Each imports its own library, as those are optional."""

import itertools
import warnings

import torch
from torch import Tensor, nn

from benchmarks.networks import LEARNING_RATE, SMALL_MLP
from benchmarks.runners import Runner
from benchmarks.steps import Step

ROLLOUT_LENGTH = 256


def draw_noise_on_the_cpu() -> None:
    """The device's generator gives other numbers, with which no result could be checked."""
    # Not the default one, from which eager's other draws take numbers too.
    generator = torch.Generator().manual_seed(0)

    def standard_normal(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.randn(shape, dtype=dtype, generator=generator).to(device)

    torch.distributions.normal._standard_normal = standard_normal


def ppo(runner: Runner) -> Step:
    from stable_baselines3 import PPO
    from stable_baselines3.common.logger import Logger

    draw_noise_on_the_cpu()
    warnings.filterwarnings("ignore", "You are trying to run PPO on the GPU")
    agent = PPO("MlpPolicy", "Pendulum-v1", n_steps=ROLLOUT_LENGTH, seed=0, device=runner.device())
    # The default one makes a folder on each call.
    agent.set_logger(Logger(folder=None, output_formats=[]))

    def step() -> Tensor:
        agent.learn(ROLLOUT_LENGTH, reset_num_timesteps=False, log_interval=None)
        return nn.utils.parameters_to_vector(agent.policy.parameters()).detach()

    return step


def svi(runner: Runner) -> Step:
    import pyro
    from pyro.distributions import HalfNormal, Normal
    from pyro.infer import SVI, Trace_ELBO
    from pyro.infer.autoguide import AutoNormal

    draw_noise_on_the_cpu()
    points, features, groups = 512, 8, 16
    inputs, membership = torch.randn(points, features), torch.randint(groups, (points,))
    outputs = inputs @ torch.randn(features) + torch.randn(groups)[membership] + torch.randn(points)
    data = [tensor.to(runner.device()) for tensor in (inputs, membership, outputs)]

    def model(inputs: Tensor, membership: Tensor, outputs: Tensor) -> None:
        zero, one = inputs.new_zeros(()), inputs.new_ones(())
        slopes = pyro.sample("slopes", Normal(zero, one).expand([features]).to_event(1))
        spread = pyro.sample("spread", HalfNormal(one))
        noise = pyro.sample("noise", HalfNormal(one))
        with pyro.plate("groups", groups, device=inputs.device):
            offsets = pyro.sample("offsets", Normal(zero, spread))
        with pyro.plate("points", points, device=inputs.device):
            pyro.sample(
                "outputs", Normal(inputs @ slopes + offsets[membership], noise), obs=outputs
            )

    inference = SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 1e-2}), Trace_ELBO())
    return lambda: torch.tensor(inference.step(*data))


def scored_training(runner: Runner) -> Step:
    from torchmetrics import MetricCollection, classification

    model, samples = SMALL_MLP.draw()
    model.to(runner.device())
    batches = itertools.cycle([[each.to(runner.device()) for each in batch] for batch in samples])
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    kinds = (
        classification.MulticlassAccuracy,
        classification.MulticlassPrecision,
        classification.MulticlassRecall,
        classification.MulticlassF1Score,
    )
    scores = MetricCollection([kind(SMALL_MLP.widths[-1]) for kind in kinds]).to(runner.device())

    def step() -> Tensor:
        inputs, labels = next(batches)
        logits = model(inputs)
        loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        logged = loss, *scores(logits.detach(), labels).values()
        return torch.tensor([each.item() for each in logged])

    return step
