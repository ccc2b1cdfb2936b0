"""Compares eager PyTorch, torch.compile and Kiln. Run it with `./dev bench`."""
