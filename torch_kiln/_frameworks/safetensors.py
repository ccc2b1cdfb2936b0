"""`load_file(..., device="kiln")`, which PEFT calls by default once there is an accelerator."""

from typing import Any

import torch
import wrapt


class _Uploading(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __enter__(self) -> "_Uploading":
        self.__wrapped__.__enter__()
        return self

    def get_tensor(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self.__wrapped__.get_tensor(name)
        return tensor.to("kiln")

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self.__wrapped__.offset_keys()}


def load_through_the_cpu(module: Any) -> None:
    """Libraries may hold `load_file` already, so this replaces what it calls."""
    safe_open = module.safe_open

    def open_file(filename: object, framework: str, device: object = "cpu", **options: Any) -> Any:
        if str(device) not in ("kiln", "kiln:0"):
            return safe_open(filename, framework, device, **options)
        return _Uploading(safe_open(filename, framework, "cpu", **options))

    module.safe_open = open_file
