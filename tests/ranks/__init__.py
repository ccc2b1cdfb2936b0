"""Programs for two ranks, which tests/test_distributed.py starts."""
