"""Loads the C++ core, once it is known to fit the installed PyTorch."""

import torch

from torch_kiln._build_info import TORCH_SERIES

# Another minor version has another C++ interface, and would fail on an undefined symbol.
if torch.__version__.split(".")[:2] != TORCH_SERIES.split("."):
    raise ImportError(
        f"torch_kiln was built for PyTorch {TORCH_SERIES}, but PyTorch {torch.__version__} is "
        f"installed: install torch=={TORCH_SERIES}.* to use it, or build torch_kiln again."
    )

import torch_kiln._C as core

__all__ = ["core"]
