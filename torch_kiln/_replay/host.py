"""What a call may have taken from the host without the device's knowledge."""

import random
import sys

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


def facts_of_contents(walk: Walk, watcher: Watcher, observer: core.Observer) -> list[Fact]:
    """Memory that the host may have computed with has to stay the same."""
    uploaded = {walk.tensors[each] for each in observer.uploaded_tensors()}
    facts = []
    for index, contents in walk.contents.items():
        fact = walk.facts[index]
        is_computed_with = id(fact.value) in watcher.computed_with
        is_moved = index in uploaded and id(fact.value) in watcher.moved
        if (is_moved or index in walk.counters) and not is_computed_with:
            continue
        if contents is not None:
            name = f"what is in {fact.name}"
            facts.append(Fact(index, Access.SELF, None, None, name, Test.CONTENTS, contents))
        elif is_computed_with or observer.has_constants():
            raise RefusalError(f"it computes on the CPU with {fact.name}, which is large")
    return facts
