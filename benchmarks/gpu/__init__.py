"""Checks and times the CUDA target on a real GPU. Run it with `./dev gpu-check`."""
