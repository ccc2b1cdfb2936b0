"""Pauses the garbage collector during observed calls, where its callbacks and finalizers would be
mistaken for the function's own code."""

import gc

# Those that found it on. There is no lock, which Ctrl-C could leave held: if two threads overlap,
# one observation may see a collection, and is only wasted.
_holders: set[int] = set()


def hold(holder: object) -> None:
    if gc.isenabled():
        _holders.add(id(holder))
        gc.disable()


def release(holder: object) -> None:
    """Idempotent."""
    if id(holder) in _holders:
        gc.enable()
        _holders.discard(id(holder))
