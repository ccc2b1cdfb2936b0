"""Programs that need the aliases, which tests/test_xla.py runs in processes of their own."""
