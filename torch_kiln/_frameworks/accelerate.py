"""Under torchrun, Accelerate would run each rank alone on a device that it does not know."""

from typing import Any

import torch
import wrapt


def join_ranks_as_cpus(state: Any) -> None:
    """Its mode for several CPUs fits: Gloo, and DistributedDataParallel without device ids."""

    def prepare_backend(original: Any, _: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        return original(True, *args[1:], **kwargs)

    def set_device(original: Any, own: Any, args: Any, kwargs: Any) -> None:
        if own.device is None and not own._cpu and own.distributed_type == "MULTI_CPU":
            own.device = torch.device("kiln", 0)
        original(*args, **kwargs)

    wrapt.wrap_function_wrapper(state, "PartialState._prepare_backend", prepare_backend)
    wrapt.wrap_function_wrapper(state, "PartialState.set_device", set_device)
