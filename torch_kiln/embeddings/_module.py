"""The module. It has no state of its own that a lookup changes, so compilers see none."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

from torch_kiln._device import wait_device_ops
from torch_kiln._extension import core
from torch_kiln.embeddings import _conversion, _operators, _records
from torch_kiln.embeddings._folder import Folder, refuse_existing
from torch_kiln.embeddings._options import Options, not_negative
from torch_kiln.embeddings._quantization import BITS

_PROGRESS_KEYS = ("step", "seed")
# A pickle leaves these out, and `_open` makes them again.
_OPENED = ("_options", "_layouts", "_folder", "_tables", "_handle", "_closer")


def _close_folder(tables: core.Tables, folder: Folder) -> None:
    if not folder.is_inherited:
        folder.close(tables)


class TableBatchedEmbeddingBags(nn.Module):
    """Embedding tables that are looked up in one call, and updated during backward.

    Args:
        specs: `(rows, dim)` for each table.
        feature_table_map: the table of each feature. By default, each table is one feature.
        pooling: "sum", "mean" or "none".
        optimizer: "sgd", "adagrad", "rowwise_adagrad" or "adam". `lr`, `eps`, `betas`,
            `weight_decay` and `decoupled_weight_decay` mean what they do in `torch.optim`.
        deferred: sum the gradients of several backward passes, until `step()`.
        dtype: of the weights: float32, float16 or bfloat16. Tables of int8 or int4 only serve.
        stochastic_rounding: of float16 and bfloat16 weights, which otherwise round to the nearest.
        storage: a folder for the tables. If it already holds them, they are opened.
        cache_rows: how many of a folder's rows stay in RAM between calls.
        cache_policy: "lru" or "lfu".
        mmap: whether rows move through a mapping of the folder's file, which is faster than system
            calls. By default they do if the file fits in half the memory.
        bounds_check: "error" raises on an id outside its table, and "warn" drops it. "redirect"
            warns and reads row 0 instead, and "redirect_quietly" does that without the warning.
        rank_local: under torch.distributed, these tables are this rank's own. Otherwise they refuse
            an update there, since the ranks' copies would drift apart.
    """

    _ANCHOR_NAME = "_anchor"
    _anchor: nn.Parameter

    def __init__(
        self,
        specs: Iterable[tuple[int, int]],
        *,
        feature_table_map: Iterable[int] | None = None,
        pooling: str = "sum",
        optimizer: str = "sgd",
        lr: float = 0.01,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        deferred: bool = False,
        dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = True,
        storage: str | os.PathLike[str] | None = None,
        cache_rows: int | None = None,
        cache_policy: str = "lru",
        mmap: bool | None = None,
        bounds_check: str = "error",
        rank_local: bool = False,
        _weights: _records.Source | None = None,
    ) -> None:
        super().__init__()
        if storage is None and cache_rows is not None:
            raise ValueError("cache_rows needs storage: without a folder, every row is in RAM")
        specs = list(specs)
        options = Options(
            specs,
            list(range(len(specs)) if feature_table_map is None else feature_table_map),
            pooling,
            optimizer,
            eps,
            betas,
            weight_decay,
            bool(deferred),
            dtype,
            0 if cache_rows is None else cache_rows,
            cache_policy,
            bounds_check,
            mmap,
            bool(decoupled_weight_decay),
            bool(stochastic_rounding),
            bool(rank_local),
        )
        self.lr = lr
        # It makes results require a gradient, and is how `requires_grad_()` and `to()` on a whole
        # model reach the tables.
        anchor = nn.Parameter(torch.empty(0, device="cpu"), requires_grad=dtype not in BITS)
        self.register_parameter(self._ANCHOR_NAME, anchor)
        # Drawn even for a folder that exists, so that the rest of a model starts the same.
        seed = self._draw_seed()
        self._open(options, storage, lambda: self._initialize(seed, _weights))

    def _draw_seed(self) -> int:
        return int(torch.randint(2**62, (), device="cpu"))

    def _initialize(self, seed: int, weights: _records.Source | None) -> None:
        self._tables.set_progress(0, seed)
        weights = weights or _records.random_weights(self._whole_options().specs, seed)
        _records.fill(self._tables, self._layouts, self._held_rows(), weights)

    # A rank of sharded tables has other answers to the next three.
    def _whole_options(self) -> Options:
        return self._options

    def _held_rows(self) -> list[range]:
        return [range(rows) for rows, _ in self._options.specs]

    def _sibling(self, **options: Any) -> "TableBatchedEmbeddingBags":  # noqa: ANN401
        return TableBatchedEmbeddingBags(**options)

    def _open(
        self, options: Options, storage: str | os.PathLike[str] | None, fill: Callable[[], None]
    ) -> None:
        self._open_in(None if storage is None else Folder(storage), options, fill)

    def _open_in(self, folder: Folder | None, options: Options, fill: Callable[[], None]) -> None:
        _operators.register()
        self._options = options
        dims = options.feature_dims
        self._features = len(dims)
        self._is_pooled = options.pooling != "none"
        self._max_dim = max(dims)
        self._width = sum(dims) if self._is_pooled else dims[0]
        self._layouts = [
            _records.Layout(table, rows, dim, options.dtype, options.optimizer)
            for table, (rows, dim) in enumerate(options.specs)
        ]
        shapes = [layout.for_core for layout in self._layouts]
        self._folder = folder
        try:
            size = sum(layout.rows * layout.record_bytes for layout in self._layouts)
            opening = None if folder is None else folder.prepare(options, size)
            is_new = opening is None or opening.is_new
            self._tables = core.open_tables(options, shapes, opening)
            if is_new:
                fill()
            if is_new and folder is not None:
                self._tables.flush()
                folder.finish_making()
        except BaseException:
            if folder is not None:
                folder.release()
            raise
        with torch.inference_mode(False):
            self._handle = self._tables.handle()
        self._closer = (
            None if folder is None else weakref.finalize(self, _close_folder, self._tables, folder)
        )

    @property
    def lr(self) -> float:
        """The learning rate. A backward pass uses the one that its lookup saw."""
        return float(self._lr)

    @lr.setter
    def lr(self, lr: float) -> None:
        # A tensor is a graph's input, where a float would be compiled in. It is a new one, since a
        # lookup may have saved the last for its backward pass.
        with torch.inference_mode(False):
            self._lr = torch.tensor([not_negative("lr", lr)], dtype=torch.float64, device="cpu")

    def set_learning_rate(self, lr: float) -> None:
        """Set `lr`, by FBGEMM's name."""
        self.lr = lr

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Look up F features of B samples, given ids by feature and then sample, and F*B+1 offsets.

        The result is float32: `[B, sum of the features' dims]`, or `[ids, dim]` without pooling.
        """
        return self._look_up(self._anchor, indices, offsets, per_sample_weights)

    def _look_up(
        self, anchor: Tensor, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None
    ) -> Tensor:
        # The weights' gradient needs the rows as they are now, and an update may come before it.
        keeps_rows = (
            per_sample_weights is not None
            and per_sample_weights.requires_grad
            and torch.is_grad_enabled()
        )
        result: Tensor = torch.ops.kiln_embedding.lookup(
            self._handle,
            anchor,
            self._lr,
            indices,
            offsets,
            per_sample_weights,
            self._features,
            self._width,
            self._is_pooled,
            self._max_dim if keeps_rows else 0,
        )[0]
        return result

    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        """Start to load a coming batch's rows into the cache."""
        torch.ops.kiln_embedding.prefetch(self._handle, indices, offsets)

    def step(self) -> None:
        """In deferred mode, apply the gradients that backward passes have summed, and drop them."""
        torch.ops.kiln_embedding.step(self._handle, self._lr)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """In deferred mode, drop the summed gradients without applying them."""
        super().zero_grad(set_to_none)
        torch.ops.kiln_embedding.drop_gradients(self._handle)

    def flush(self) -> None:
        """Make all updates so far survive a kill."""
        if not torch.compiler.is_compiling():
            wait_device_ops()
        torch.ops.kiln_embedding.flush(self._handle)

    def close(self) -> None:
        """Flush the folder and let another writer have it. If the flush fails, it stays open."""
        if self._closer is not None and self._closer.alive:
            self.flush()
            self._closer()

    def cache_stats(self) -> dict[str, int]:
        """The numbers of `hits`, `misses`, `evictions` and `prefetched` rows, since opening."""
        wait_device_ops()
        names = ("hits", "misses", "evictions", "prefetched")
        return dict(zip(names, self._tables.stats(), strict=True))

    def dropped_ids(self) -> int:
        """How many ids `bounds_check="warn"` has dropped from lookups."""
        wait_device_ops()
        return self._tables.dropped_ids()

    @classmethod
    def from_embedding_bags(cls, bags: Iterable[_conversion.Bag], **options: Any) -> Self:  # noqa: ANN401
        """Copy the modules' weights into tables. `options` go to the constructor."""
        bags = list(bags)
        pooling, dtype, is_trained = _conversion.common_settings(bags)
        refuse_existing(options.get("storage"))
        specs = [(bag.weight.shape[0], bag.weight.shape[1]) for bag in bags]
        options = {"pooling": pooling, "dtype": dtype, **options}

        def weights(table: int, rows: range) -> Tensor:
            return bags[table].weight.detach()[rows.start : rows.stop]

        module = cls(specs, **options, _weights=weights)
        return module.requires_grad_(is_trained and options["dtype"] not in BITS)

    def to_embedding_bags(self) -> list[_conversion.Bag]:
        """A copy of each table as an `nn.EmbeddingBag`, or an `nn.Embedding` without pooling."""
        copies = self._whole_copies([each for one in self._layouts for each in one.weight_fields])
        weights = [
            layout.decode([copies[field.key] for field in layout.weight_fields])
            for layout in self._layouts
        ]
        pooling, is_trained = self._whole_options().pooling, self._anchor.requires_grad
        return [_conversion.make_bag(weight, pooling, is_trained) for weight in weights]

    def quantize(
        self,
        dtype: torch.dtype = torch.int8,
        **options: Any,  # noqa: ANN401
    ) -> "TableBatchedEmbeddingBags":
        """A frozen copy with int8 or int4 rows. `options` go to its constructor."""
        if dtype not in BITS:
            raise ValueError(f"dtype must be torch.int8 or torch.int4, not {dtype!r}")
        refuse_existing(options.get("storage"))
        wait_device_ops()
        own = self._whole_options()
        kept = {key: getattr(own, key) for key in ("feature_table_map", "pooling", "bounds_check")}
        weights = _records.stored_weights(self._tables, self._layouts, self._held_rows())
        # The constructor draws a seed, which would change the rest of a training run.
        with torch.random.fork_rng(devices=[]):
            copy = self._sibling(specs=own.specs, dtype=dtype, _weights=weights, **kept | options)
        return copy.to(self._anchor.device)

    def extra_repr(self) -> str:
        options = self._whole_options()
        rule = (
            f"dtype={options.dtype}"
            if options.dtype in BITS
            else f"optimizer={options.optimizer!r}"
        )
        stored = f", storage={str(self._folder.path)!r}" if self._folder else ""
        return f"{options.specs}, pooling={options.pooling!r}, {rule}{stored}"

    def _fields(self) -> list[_records.Field]:
        return [field for layout in self._layouts for field in layout.fields]

    def _before_copy(self) -> None:
        self.flush()

    def _copy(self, fields: list[_records.Field]) -> dict[str, Tensor]:
        self._before_copy()
        if self._folder is None or not fields:
            return _records.copy_to_memory(self._tables, self._layouts, fields)
        return _records.copy_to_file(self._tables, self._layouts, fields, self._folder.path)

    def _whole_copies(self, fields: list[_records.Field]) -> dict[str, Tensor]:
        return self._copy(fields)

    def _progress(self) -> dict[str, Tensor]:
        numbers = zip(_PROGRESS_KEYS, self._tables.progress(), strict=True)
        return {key: torch.tensor(number, device="cpu") for key, number in numbers}

    def _state(self) -> dict[str, Tensor]:
        return self._copy(self._fields()) | self._progress()

    # torch.distributed.checkpoint's get_state_dict() follows each key through a model's attributes.
    # This is its hook for keys that are none.
    def _fqn_modifiers(self) -> dict[str, str]:
        return dict.fromkeys(("tables", "seed"), "_key_parts")

    @property
    def _key_parts(self) -> SimpleNamespace:
        tables = {
            str(layout.table): SimpleNamespace(**{field.name: None for field in layout.fields})
            for layout in self._layouts
        }
        return SimpleNamespace(tables=SimpleNamespace(**tables), seed=None)

    def _load(self, state: Mapping[str, Tensor]) -> None:
        wait_device_ops()
        now = zip(_PROGRESS_KEYS, self._tables.progress(), strict=True)
        progress = [int(state.get(key, number)) for key, number in now]
        _records.load(self._tables, self._layouts, state)
        self._tables.set_progress(*progress)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + self._ANCHOR_NAME]
        destination.update({prefix + key: tensor for key, tensor in self._state().items()})

    def _own_keys(self, state: dict[str, Any]) -> dict[str, Any]:
        """Translate other forms of state. Raises ValueError for one that is unfit."""
        state = dict(state)
        for layout in self._layouts:
            if layout.bits and isinstance(state.get(layout.weight.key), Tensor):
                state |= layout.encode_all(state.pop(layout.weight.key))
        return state

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        inside = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix)
        }
        try:
            state_dict = {prefix + key: value for key, value in self._own_keys(inside).items()}
        except ValueError as error:
            error_msgs.append(f"{prefix}{error}")
            return
        missing: list[str] = []
        unexpected: list[str] = []
        others = {key: value for key, value in state_dict.items() if key != prefix + "seed"}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing, unexpected, error_msgs
        )
        shapes = {field.key: field.shape for field in self._fields()}
        shapes |= dict.fromkeys(_PROGRESS_KEYS, ())
        given = {key: state_dict[prefix + key] for key in shapes if prefix + key in state_dict}
        missing_keys += [key for key in missing if key != prefix + self._ANCHOR_NAME]
        missing_keys += [prefix + key for key in shapes if key not in given]
        unexpected_keys += [key for key in unexpected if key.removeprefix(prefix) not in shapes]
        errors = [
            f"{prefix}{key} must be a tensor of shape {list(shapes[key])}, not "
            + (f"of {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__)
            for key, value in given.items()
            if not isinstance(value, Tensor) or value.shape != shapes[key]
        ]
        if not errors and given.get("step", 0) < 0:
            errors.append(f"{prefix}step must not be negative")
        error_msgs += errors
        if not errors:
            self._load(given)

    def __getstate__(self) -> dict[str, Any]:
        if self._folder is not None:
            raise TypeError(
                f"the tables in {self._folder.path} cannot be copied or pickled, since a folder "
                "takes one writer. Use state_dict()"
            )
        attributes = super().__getstate__()  # type: ignore[no-untyped-call]
        return {
            "module": {name: value for name, value in attributes.items() if name not in _OPENED},
            "options": dataclasses.asdict(self._options),
            "state": self._state(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state["module"])  # type: ignore[no-untyped-call]
        # `map_location` may have moved it.
        self.lr = self.lr
        self._open(Options(**state["options"]), None, lambda: self._load(state["state"]))
