"""`Trainer(strategy="kiln")`."""

from typing import Any

import torch


def register_strategy(lightning: Any) -> None:
    class KilnStrategy(lightning.strategies.SingleDeviceStrategy):  # type: ignore[misc]
        strategy_name = "kiln"

        def __init__(self) -> None:
            super().__init__(torch.device("kiln", 0))

        def setup_environment(self) -> None:
            """Replaces the accelerator's method, which accepts only the device "cpu"."""
            if isinstance(self.precision_plugin, lightning.plugins.MixedPrecision):
                self.precision_plugin.device = "kiln"

    lightning.strategies.StrategyRegistry.register("kiln", KilnStrategy, "Runs on the kiln device")
