"""Patches the one method of a storage that would dereference its fake data pointer."""

from collections.abc import Callable

import torch


def patch_byteswap() -> None:
    original: Callable[[torch.UntypedStorage, torch.dtype], None] = torch.UntypedStorage.byteswap

    def byteswap(self: torch.UntypedStorage, dtype: torch.dtype) -> None:
        """Swap bytes in underlying data."""
        if self.device.type != "kiln":
            original(self, dtype)
            return
        on_host = self.cpu()
        original(on_host, dtype)
        self.copy_(on_host)

    torch.UntypedStorage.byteswap = byteswap  # type: ignore[method-assign, assignment]
