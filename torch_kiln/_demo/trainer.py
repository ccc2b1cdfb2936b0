"""An ordinary training step, the same for every device, with a stopwatch around it."""

import copy
import time

import torch

from torch_kiln._demo.model import GPT

PEAK_LEARNING_RATE = 6e-3


class Trainer:
    """Trains its own copy of a model, and keeps each step's loss and duration."""

    def __init__(self, model: GPT, device: torch.device, total_steps: int) -> None:
        self.model = copy.deepcopy(model).to(device)
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self._device = device
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), lr=PEAK_LEARNING_RATE, betas=(0.9, 0.95)
        )
        self._schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self._optimizer, total_steps)

    def step(self, windows: torch.Tensor) -> None:
        start = time.perf_counter()
        windows = windows.to(self._device)
        logits = self.model(windows[:, :-1])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._schedule.step()
        # Read inside the timer, because a lazy device may not run the work until then.
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)
