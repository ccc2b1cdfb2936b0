"""Gives this process, and those that it starts, the emulated GPU of ../stand_in."""

import ctypes
from pathlib import Path

LIBRARIES = Path(__file__).parents[3] / "build" / "stand_in"

# Its functions come before those of the real runtime, which PyTorch loads.
driver = ctypes.CDLL(LIBRARIES / "libcuda.so.1", ctypes.RTLD_GLOBAL)
driver.stand_in_counter.restype = ctypes.c_int64

import torch  # noqa: E402

ctypes.CDLL(LIBRARIES / "libstand_in_aten.so").stand_in_replace_kernels()
# It has no cuDNN, and only the attention that Kiln itself calls.
torch.backends.cuda.enable_mem_efficient_sdp(False)
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
