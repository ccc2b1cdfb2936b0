"""What a call may have read from the host without the device seeing it."""

import random
import sys
from typing import Any

import torch

from torch_kiln._extension import core
from torch_kiln._replay.actions import RefusalError
from torch_kiln._replay.facts import Access, Fact, Test
from torch_kiln._replay.walk import Walk
from torch_kiln._replay.watcher import Watcher


def random_states() -> list[object]:
    states: list[object] = [random.getstate(), core.host_bytes(torch.get_rng_state(), sys.maxsize)]
    if legacy := sys.modules.get("numpy.random"):
        _, key, *rest = legacy.get_state()
        states += (key.tobytes(), rest)
    return states


def _bytes_of(value: Any) -> object:
    return core.host_bytes(value, sys.maxsize) if torch.is_tensor(value) else value.tobytes()


def facts_of_offsets(walk: Walk) -> list[Fact]:
    """For a call that has read a tensor's storage offset."""
    facts = []
    for index in walk.tensors:
        name, offset = walk.facts[index].name, walk.facts[index].value.storage_offset()
        key = torch.Tensor.storage_offset
        facts.append(
            Fact(index, Access.CALL, key, None, f"the offset of {name}", Test.EQUAL, offset)
        )
    return facts


def facts_of_contents(walk: Walk, watcher: Watcher, observer: core.Observer) -> list[Fact]:
    """Memory that the host may have computed with has to stay the same."""
    uploaded = {walk.tensors[each] for each in observer.uploaded_tensors()}
    facts = []
    for index, contents in walk.contents.items():
        fact = walk.facts[index]
        if (
            contents is not None
            and index not in walk.counters
            and contents != _bytes_of(fact.value)
        ):
            raise RefusalError(f"it changes {fact.name}, which is on the CPU", walk.line_of(fact))
        is_computed_with = id(fact.value) in watcher.computed_with
        is_moved = index in uploaded and id(fact.value) in watcher.moved
        # A replay calls the step that reads it.
        is_left_to_step = index in walk.rates and id(fact.value) not in watcher.moved
        if (is_moved or is_left_to_step or index in walk.counters) and not is_computed_with:
            continue
        if contents is not None:
            name = f"what is in {fact.name}"
            facts.append(Fact(index, Access.SELF, None, None, name, Test.CONTENTS, contents))
        elif is_computed_with or observer.has_constants():
            raise RefusalError(f"it computes on the CPU with {fact.name}, which is large")
    return facts
