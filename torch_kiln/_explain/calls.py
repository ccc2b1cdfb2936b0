"""The calls of functions that may be replayed, for the explanations that are open."""

from torch_kiln._explain.records import Call

logs: dict[int, list[Call]] = {}  # by their identity


def log(function: str, is_replayed: bool, cause: str, line: str) -> None:
    for entries in list(logs.values()):
        entries.append(Call(function, is_replayed, cause, line))
