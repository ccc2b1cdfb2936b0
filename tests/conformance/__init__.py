"""PyTorch's own test databases, run against CPU eager. `./dev conformance` runs all of them."""
