"""The module. To its base class, the tables are this rank's rows alone."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

# Unlike torch.compiler.disable, it imports Dynamo only at the first call.
from torch._compile import _disable_dynamo

from torch_kiln._device import wait_device_ops
from torch_kiln.embeddings import _records
from torch_kiln.embeddings._module import TableBatchedEmbeddingBags
from torch_kiln.embeddings._operators import device_of
from torch_kiln.embeddings._options import Options
from torch_kiln.embeddings._sharding.folder import ShardFolder
from torch_kiln.embeddings._sharding.lookup import Lookups
from torch_kiln.embeddings._sharding.plan import Plan, Sharding
from torch_kiln.embeddings._sharding.ranks import Ranks

# Ranks may differ in these.
_OWN_OPTIONS = ("cache_rows", "cache_policy", "mmap")


class ShardedEmbeddingBags(TableBatchedEmbeddingBags):
    """Tables that several ranks train together. Each holds some rows, and looks up its own batch.

    Args:
        specs: `(rows, dim)` for each whole table.
        sharding: "table" gives each table to one rank, and "row" gives each rank a block of every
            table's rows. A list has one of those, or a rank, for each table.
        process_group: by default, a new Gloo group of all ranks.
        average_gradients: divide the tables' gradients by the number of ranks, as
            `DistributedDataParallel` does.
        options: those of `TableBatchedEmbeddingBags`. Each rank has a folder in `storage`.
    """

    # set_state_dict() wants each parameter's name among the state dict's keys, and those have to be
    # the keys of unsharded tables.
    _ANCHOR_NAME = "seed"

    def __init__(
        self,
        specs: Iterable[tuple[int, int]],
        *,
        sharding: Sharding = "table",
        process_group: dist.ProcessGroup | None = None,
        average_gradients: bool = True,
        **options: Any,  # noqa: ANN401
    ) -> None:
        if options.get("rank_local"):
            raise ValueError("sharded tables cannot be rank_local")
        self._ranks = Ranks(process_group)
        self._sharding = sharding
        self._averages = bool(average_gradients)
        super().__init__(specs, **options)

    @property
    def _anchor(self) -> nn.Parameter:  # type: ignore[override]
        return self.get_parameter(self._ANCHOR_NAME)

    def _draw_seed(self) -> int:
        return self._ranks.gather(super()._draw_seed())[0]

    def _open(
        self, options: Options, storage: str | os.PathLike[str] | None, fill: Callable[[], None]
    ) -> None:
        ranks = self._ranks
        with ranks.together():
            self._plan = plan = Plan(options, self._sharding, ranks.size)
        self._check_agreement(storage is not None)
        self._lookups = Lookups(plan, ranks, self._averages)
        with contextlib.ExitStack() as on_error:
            with ranks.together():
                folder = None if storage is None else ShardFolder(storage, plan, ranks)
                if folder is not None:
                    on_error.callback(folder.abandon)
            with ranks.together():
                self._open_in(folder, plan.options_of(ranks.rank), fill)
            if folder is not None:
                folder.check_opened(self._tables)
            on_error.pop_all()

    def _check_agreement(self, has_storage: bool) -> None:
        settings = dataclasses.asdict(self._plan.whole) | {
            "sharding": (self._plan.placements, self._plan.is_by_row),
            "average_gradients": self._averages,
            "storage": has_storage,
        }
        everyones = self._ranks.gather(settings)
        for name in settings:
            values = [each[name] for each in everyones]
            if name not in _OWN_OPTIONS and values.count(values[0]) < len(values):
                raise ValueError(f"all ranks must give the same {name}, but they give {values}")

    def local_rows(self) -> list[range]:
        """The rows of each table that this rank holds."""
        return self._held_rows()

    def _held_rows(self) -> list[range]:
        tables = range(len(self._plan.placements))
        return [self._plan.rows(table, self._ranks.rank) for table in tables]

    def _whole_options(self) -> Options:
        return self._plan.whole

    def _sibling(self, **options: Any) -> TableBatchedEmbeddingBags:  # noqa: ANN401
        return ShardedEmbeddingBags(
            sharding=self._sharding, process_group=self._ranks.group, **options
        )

    def _may_fail_alone(self) -> contextlib.AbstractContextManager[None]:
        """Only a folder can, so tables in RAM save the collective."""
        return contextlib.nullcontext() if self._folder is None else self._ranks.together()

    def _look_up_shard(
        self, anchor: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None
    ) -> Tensor:
        with self._may_fail_alone():
            return self._look_up(anchor, indices, offsets, weights)

    @_disable_dynamo
    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Look up this rank's batch, of any size. All ranks call this, and then backward."""
        arguments = indices, offsets, per_sample_weights
        result = self._lookups.look_up(self._look_up_shard, self._anchor.cpu(), *arguments)
        return result.to(device_of(self._anchor, *arguments))

    @_disable_dynamo
    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        """Start to load a coming batch's rows into their ranks' caches. All ranks call this."""
        batch = self._lookups.route(indices, offsets).received
        with self._may_fail_alone():
            super().prefetch(batch.ids, batch.offsets)

    @_disable_dynamo
    def flush(self) -> None:
        """Make all updates so far survive a kill of any ranks. All ranks call this."""
        wait_device_ops()
        if isinstance(self._folder, ShardFolder):
            self._folder.flush(self._tables)

    def dropped_ids(self) -> int:
        """How many ids `bounds_check="warn"` has dropped from this rank's batches."""
        return self._lookups.dropped_ids

    def full_state_dict(self) -> dict[str, Tensor]:
        """The state dict of the same tables without sharding, in RAM. All ranks call this."""
        fields = [field for layout in self._layouts for field in layout.fields]
        return self._whole_copies(fields) | self._progress()

    def _whole_copies(self, fields: list[_records.Field]) -> dict[str, Tensor]:
        with self._ranks.together():
            own = self._copy(fields)
        copies = {}
        for field in fields:
            rows = self._plan.whole.specs[field.table][0]
            copies[field.key] = whole = own[field.key].new_empty(rows, *field.shape[1:])
            for rank in range(self._ranks.size):
                if held := self._plan.rows(field.table, rank):
                    block = whole[held.start : held.stop]
                    if rank == self._ranks.rank:
                        block.copy_(own[field.key])
                    self._ranks.broadcast(block, rank)
        return copies

    def _before_copy(self) -> None:
        # A flush would need the other ranks.
        wait_device_ops()

    def _fields(self) -> list[_records.Field]:
        held = self._held_rows()
        return [field for field in super()._fields() if held[field.table]]

    def _saved_fields(self) -> list[_records.Field]:
        """Every rank has a shard of a table that is split by row, if only an empty one."""
        held, is_by_row = self._held_rows(), self._plan.is_by_row
        return [each for each in super()._fields() if held[each.table] or is_by_row[each.table]]

    def _state(self) -> dict[str, Tensor]:
        # Importing DTensor takes a second.
        from torch_kiln.embeddings._sharding.state import as_shard

        fields, held = self._saved_fields(), self._held_rows()
        state = self._copy(fields)
        for field in fields:
            if self._plan.is_by_row[field.table]:
                local = state[field.key][: len(held[field.table])]
                rows = self._plan.whole.specs[field.table][0]
                state[field.key] = as_shard(local, rows, self._ranks)
        return state | self._progress()

    def _own_keys(self, state: dict[str, Any]) -> dict[str, Any]:
        from torch_kiln.embeddings._sharding.state import own_rows

        state = dict(state)
        for layout, held in zip(self._layouts, self._held_rows(), strict=True):
            rows = self._plan.whole.specs[layout.table][0]
            for key in {field.key for field in (layout.weight, *layout.fields)} & state.keys():
                value = state.pop(key)
                if held:
                    state[key] = own_rows(key, value, rows, held, self._ranks)
        return super()._own_keys(state)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """set_state_dict() asks each module this, to learn which keys need a wrapper's prefix."""
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        if not recurse:
            for key in (*(field.key for field in self._saved_fields()), "step"):
                yield f"{prefix}.{key}" if prefix else key, torch.empty(0, device="cpu")

    def __getstate__(self) -> NoReturn:
        raise TypeError("sharded tables cannot be copied or pickled. Use state_dict()")
