"""Trains a Dreamer-style agent to steer a point to the origin, with `torch_kiln.containers`.

A recurrent world model learns from random episodes, and an actor learns from rollouts that the
model imagines. The batch size and the horizon change at every step.
"""

import argparse
import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import torch_kiln
from torch_kiln.containers import (
    StraightThroughOneHot,
    TanhNormal,
    TensorDataClass,
    TensorDict,
    TensorDistribution,
)

SPACE = 2
HIDDEN = 32
GROUPS = 4
CLASSES = 8
FEATURES = HIDDEN + GROUPS * CLASSES
EPISODE_LENGTH = 12


class State(TensorDataClass):
    memory: Tensor
    latent: Tensor
    belief: TensorDistribution

    def features(self) -> Tensor:
        return torch.cat([self.memory, self.latent.flatten(-2)], -1)


def move(position: Tensor, action: Tensor) -> TensorDict:
    """One step of the environment."""
    position = 0.9 * position + 0.3 * action
    step = {"action": action, "position": position, "reward": -position.square().sum(-1)}
    return TensorDict(step, position.shape[:-1])


def random_episodes(count: int) -> TensorDict:
    position, steps = torch.randn(count, SPACE), []
    for _ in range(EPISODE_LENGTH):
        steps.append(move(position, torch.rand(count, SPACE) * 2 - 1))
        position = steps[-1]["position"]
    return torch.stack(steps, 1)


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, outputs))


def belief(logits: Tensor) -> TensorDistribution:
    logits = logits.unflatten(-1, (GROUPS, CLASSES))
    return TensorDistribution(StraightThroughOneHot, logits=logits, event_dims=1)


class WorldModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.recurrence = nn.Linear(FEATURES + SPACE, 2 * HIDDEN)
        self.prior = mlp(HIDDEN, GROUPS * CLASSES)
        self.posterior = mlp(HIDDEN + SPACE, GROUPS * CLASSES)
        self.decoder = mlp(FEATURES, SPACE + 1)

    def start(self, batch: int) -> State:
        zeros = self.recurrence.weight.new_zeros
        prior = belief(zeros(batch, GROUPS * CLASSES))
        latent = zeros(batch, GROUPS, CLASSES)
        return State(memory=zeros(batch, HIDDEN), latent=latent, belief=prior, shape=(batch,))

    def advance(self, state: State, action: Tensor, position: Tensor | None = None) -> State:
        """The next state, from the posterior if there is an observation and else from the prior."""
        gate, candidate = self.recurrence(torch.cat([state.features(), action], -1)).chunk(2, -1)
        memory = state.memory + gate.sigmoid() * (candidate.tanh() - state.memory)
        if position is None:
            guess = belief(self.prior(memory))
        else:
            guess = belief(self.posterior(torch.cat([memory, position], -1)))
        return State(memory=memory, latent=guess.rsample(), belief=guess, shape=state.shape)

    def loss(self, states: State, episodes: TensorDict) -> Tensor:
        target = torch.cat([episodes["position"], episodes["reward"].unsqueeze(-1)], -1)
        prediction = TensorDistribution(
            torch.distributions.Normal, loc=self.decoder(states.features()), scale=0.5, event_dims=1
        )
        prior = belief(self.prior(states.memory))
        dynamics = states.belief.detach().kl_divergence(prior)
        representation = states.belief.kl_divergence(prior.detach())
        return (0.5 * dynamics + 0.1 * representation - prediction.log_prob(target)).mean()


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.world = WorldModel()
        self.actor = mlp(FEATURES, 2 * SPACE)

    def policy(self, state: State) -> TensorDistribution:
        loc, spread = self.actor(state.features().detach()).chunk(2, -1)
        return TensorDistribution(TanhNormal, loc=loc, scale=spread.sigmoid() + 0.1, event_dims=1)

    def observe(self, state: State, step: TensorDict) -> State:
        return self.world.advance(state, step["action"], step["position"])

    def imagine(self, state: State) -> State:
        return self.world.advance(state, self.policy(state).rsample())

    def actor_loss(self, dreamt: State) -> Tensor:
        reward = self.world.decoder(dreamt.features())[..., -1]
        return -(reward + 0.01 * self.policy(dreamt).entropy()).mean()

    def compile_steps(self, compiler: Callable[[Callable], Callable]) -> None:
        """Dynamo unrolls a loop, so compile its body and leave the horizon to Python."""
        self.observe = compiler(self.observe)
        self.imagine = compiler(self.imagine)
        self.actor_loss = compiler(self.actor_loss)
        self.world.loss = compiler(self.world.loss)

    def forward(self, episodes: TensorDict, horizon: int) -> tuple[Tensor, Tensor]:
        """The world model's loss and the actor's, for episodes of shape (batch, time)."""
        states = [self.world.start(episodes.shape[0])]
        for step in episodes.unbind(1):
            states.append(self.observe(states[-1], step))
        seen = torch.stack(states[1:], 1)

        states = [seen.detach().reshape(-1)]
        for _ in range(horizon):
            states.append(self.imagine(states[-1]))
        return self.world.loss(seen, episodes), self.actor_loss(torch.stack(states[1:]))

    def accumulate_gradients(self, episodes: TensorDict, horizon: int) -> tuple[Tensor, Tensor]:
        world_loss, actor_loss = self(episodes, horizon)
        # The actor's gradient passes through the world model, and must not change it.
        actor_loss.backward(inputs=list(self.actor.parameters()))
        world_loss.backward(inputs=list(self.world.parameters()))
        return world_loss.detach(), actor_loss.detach()


@torch.no_grad()
def mean_reward(agent: Agent, device: torch.device) -> float:
    """Of the actor in the real environment."""
    position = torch.randn(256, SPACE, device=device)
    state, steps = agent.world.start(len(position)), []
    for _ in range(EPISODE_LENGTH):
        steps.append(move(position, agent.policy(state).mode))
        position = steps[-1]["position"]
        state = agent.world.advance(state, steps[-1]["action"], position)
    return torch.stack(steps)["reward"].mean().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--mode", choices=("kiln", "eager", "dynamo"), default="kiln")
    arguments = parser.parse_args(argv)
    if arguments.steps < 0:
        parser.error("--steps must not be negative")

    device = torch_kiln.device() if arguments.mode == "kiln" else torch.device("cpu")
    torch.manual_seed(0)
    draw = random.Random(0)
    replay = random_episodes(1024)
    agent = Agent().to(device)
    if arguments.mode == "dynamo":
        agent.compile_steps(torch.compile(fullgraph=True, dynamic=True))
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-2)

    print(f"reward before training: {mean_reward(agent, device):.3f}")
    for step in range(1, arguments.steps + 1):
        episodes = replay[torch.randint(replay.shape[0], (draw.randint(16, 48),)), :8]
        world_loss, _ = agent.accumulate_gradients(episodes.to(device), draw.randint(3, 6))
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            report = f"step {step}: world model's loss {world_loss.item():.3f}"
            if arguments.mode == "kiln":
                report += (
                    f", {torch_kiln.metrics.counter_value('KernelCompile') or 0} kernels compiled"
                )
            print(report, flush=True)
    print(f"reward after training: {mean_reward(agent, device):.3f}")


if __name__ == "__main__":
    main()
