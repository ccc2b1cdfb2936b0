"""Tells torch.distributed that Gloo serves the device."""

import functools

import torch.distributed as dist
from torch.distributed.distributed_c10d import BackendConfig


def register_gloo() -> None:
    dist.Backend.default_device_backend_map["kiln"] = dist.Backend.GLOO
    dist.Backend.backend_capability[dist.Backend.GLOO].append("kiln")
    original = BackendConfig.__init__

    # Collectives get the bytes as CPU tensors, so a group for the device needs the CPU too.
    @functools.wraps(original)
    def initialize(self: BackendConfig, backend: str) -> None:
        original(self, backend)
        if own := self.device_backend_map.get("kiln"):
            self.device_backend_map = {"cpu": own} | self.device_backend_map

    BackendConfig.__init__ = initialize  # type: ignore[method-assign]
