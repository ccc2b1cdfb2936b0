"""A model for inference, in the form that PyTorch runs and the engines export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor


@dataclass(frozen=True)
class Predictor:
    # Names its exported files.
    name: str
    make_model: Callable[[], transformers.PreTrainedModel]
    # The field of the model's output that is read.
    output: str
    # They alternate, so that a stale result cannot pass for a fresh one.
    inputs: Sequence[Tensor]
    # Each runner quantizes in its own way, except eager, which stays the float32 reference.
    is_int8: bool = False

    def model(self) -> transformers.PreTrainedModel:
        """In float32, with the same weights in every process."""
        torch.manual_seed(0)
        return self.make_model().eval()
