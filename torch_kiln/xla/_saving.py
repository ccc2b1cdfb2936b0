"""Checkpoints that open on a machine without the device."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch

from torch_kiln.xla import _nested, _replicas
from torch_kiln.xla._device_name import saves_for_cpu

_Path = str | os.PathLike[str]


def _is_writer(master_only: bool, global_master: bool) -> bool:
    return not master_only or _replicas.is_master_ordinal(local=not global_master)


def save(
    data: object,
    file_or_path: torch.types.FileLike,
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    if not _is_writer(master_only, global_master):
        return
    token = saves_for_cpu.set(True)
    try:
        torch.save(data, file_or_path)
    finally:
        saves_for_cpu.reset(token)


class TensorReference:
    """Stands for a tensor that has a file of its own. PyTorch/XLA reads and writes the same."""

    __module__ = "torch_xla.utils.serialization"

    def __init__(self, tid: int) -> None:
        self.tid = tid


def _tensor_folder(path: _Path) -> Path:
    return Path(f"{os.fspath(path)}.tensors")


def save_in_parts(
    data: object, path: _Path, master_only: bool = True, global_master: bool = False
) -> None:
    """An earlier checkpoint stays until the whole of the new one has been written."""
    if not _is_writer(master_only, global_master):
        return
    with tempfile.TemporaryDirectory(dir=Path(path).absolute().parent) as scratch:
        draft = Path(scratch, "draft")
        _tensor_folder(draft).mkdir()

        def write(tensors: list[torch.Tensor]) -> list[TensorReference]:
            for index, tensor in enumerate(tensors):
                torch.save(tensor.detach().cpu(), _tensor_folder(draft) / f"tensor_{index}.pt")
            return [TensorReference(index) for index in range(len(tensors))]

        def is_plain(each: object) -> bool:
            return type(each) is torch.Tensor and _nested.is_xla_tensor(each)

        save(_nested.ToXlaTensorArena(write, is_plain).transform(data), draft, master_only=False)
        if _tensor_folder(path).exists():
            shutil.move(_tensor_folder(path), Path(scratch, "earlier"))
        _tensor_folder(draft).rename(_tensor_folder(path))
        draft.replace(path)


def load_parts(path: _Path) -> Any:
    return _nested.for_each_instance_rewrite(
        torch.load(path, weights_only=False),
        lambda each: isinstance(each, TensorReference),
        lambda each: torch.load(_tensor_folder(path) / f"tensor_{each.tid}.pt"),
    )


class CheckpointTagger:
    """Names checkpoints, and hands one to `remover` when its last name has moved on."""

    def __init__(self, remover: Callable[[str], object] | None = None) -> None:
        self.tags: dict[str, str] = {}
        self._remover = remover

    def tag(self, name: str, path: str) -> None:
        earlier, self.tags[name] = self.tags.get(name, path), path
        if self._remover is not None and earlier not in self.tags.values():
            self._remover(earlier)

    def save_to_json(self) -> str:
        return json.dumps(self.tags)

    @classmethod
    def load_from_json(cls, str_json: str, remover: Callable[[str], object] | None = None) -> Self:
        tagger = cls(remover)
        tagger.tags.update(json.loads(str_json))
        return tagger
