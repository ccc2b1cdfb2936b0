"""What transformers needs to run and train on the device."""

from typing import Any

import torch

from torch_kiln._extension import core

# More random operators than one step can have.
_DRAWS_PER_STEP = 2**32


def choose_the_cpus_kernels(hub_kernels: Any) -> None:
    """A pretrained model's train() and eval() look for kernels, and refuse unknown devices."""
    if original := getattr(hub_kernels, "get_device_type", None):
        hub_kernels.get_device_type = lambda *args: original(*args).replace("kiln", "cpu")


def share_heads_in_attention(sdpa: Any) -> None:
    """With a mask it would copy the keys and values for each head of a group, as CUDA needs."""
    if original := getattr(sdpa, "use_gqa_in_sdpa", None):

        def use_gqa_in_sdpa(attention_mask: Any, key: Any, value: Any) -> Any:
            return original(None if key.device.type == "kiln" else attention_mask, key, value)

        sdpa.use_gqa_in_sdpa = use_gqa_in_sdpa


def follow_accelerate(training_args: Any) -> None:
    """Accelerate takes the device. Trainer would then send its batches to the CPU.

    ACCELERATE_TORCH_DEVICE would tell both, but it overrides `use_cpu`, and child processes inherit
    it.
    """
    own_choice = training_args.TrainingArguments.device.fget

    def device(arguments: Any) -> torch.device:
        chosen: torch.device = own_choice(arguments)
        state = arguments.distributed_state
        return torch.device("kiln", 0) if state and state.device.type == "kiln" else chosen

    training_args.TrainingArguments.device = property(device, doc=own_choice.__doc__)
    training_args.is_torch_bf16_gpu_available = lambda: True


def make_dropout_resumable(trainer: Any) -> None:
    """A checkpoint omits the device's generator, so each step gets its own range of the stream."""

    class KilnRandomStream(trainer.TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if args.device.type == "kiln":
                core.default_generator().set_offset((state.global_step + 1) * _DRAWS_PER_STEP)

    trainer.DEFAULT_CALLBACKS.append(KilnRandomStream)
