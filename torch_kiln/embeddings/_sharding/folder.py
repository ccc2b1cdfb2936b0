"""A rank's folder. The ranks' flushes happen all together or not at all.

A flush has three phases, and no rank begins one before all have ended the last:

1. It syncs its rows, and writes the commit as STAGED.
2. It renames that to AGREED. From the first such rename on, the flush counts.
3. It renames that to COMMIT.

So if any rank finds AGREED when it opens its folder, all finish the last two phases.
"""

import os
import warnings
from pathlib import Path

from torch_kiln._extension import core
from torch_kiln.embeddings._folder import COMMIT, DESCRIPTION, SHARD, STAGED, Folder, Opening
from torch_kiln.embeddings._options import Options
from torch_kiln.embeddings._sharding.plan import Plan
from torch_kiln.embeddings._sharding.ranks import Ranks

AGREED = COMMIT + ".agreed"


class ShardFolder(Folder):
    def __init__(self, path: str | os.PathLike[str], plan: Plan, ranks: Ranks) -> None:
        if Path(path, DESCRIPTION).exists():
            raise ValueError(f"{path} holds tables that are not sharded")
        # The base class rejects an empty path.
        own = os.fspath(path) and Path(path, SHARD.format(ranks.rank))
        super().__init__(own, plan.describe(ranks.rank))
        self._ranks = ranks
        self._flushed_step = 0

    def prepare(self, options: Options, table_bytes: int) -> Opening:
        present = self._ranks.gather((self.path / DESCRIPTION).exists())
        if any(present) and not all(present):
            raise ValueError(
                f"{self.path.parent} has no shard for rank {present.index(False)}. It was made for "
                "fewer ranks, or a shard is missing, or its making was interrupted"
            )
        with self._ranks.together():
            opening = super().prepare(options, table_bytes)
        if any(self._ranks.gather((self.path / AGREED).exists())):
            self._publish()
        return opening

    def check_opened(self, tables: core.Tables) -> None:
        self._flushed_step = self._common_step(tables, "its shards are not of one flush")

    def _common_step(self, tables: core.Tables, cause: str) -> int:
        progress = self._ranks.gather(tables.progress())
        if len(set(progress)) > 1:
            raise RuntimeError(
                f"{self.path.parent}: {cause}. The ranks' steps and seeds are {progress}"
            )
        return progress[0][0]

    def _rename(self, old: str, new: str) -> None:
        with self._ranks.together():
            if (self.path / old).exists():
                (self.path / old).replace(self.path / new)
            self.sync()

    def _publish(self) -> None:
        self._rename(STAGED, AGREED)
        self._rename(AGREED, COMMIT)

    def flush(self, tables: core.Tables) -> None:
        step = self._common_step(tables, "a rank missed an update, so load a checkpoint first")
        failure = None
        try:
            tables.stage_flush()
            self.sync()
        except Exception as error:
            failure = error
        try:
            is_staged = all(self._ranks.gather(failure is None))
            if is_staged:
                self._publish()
                tables.finish_flush()
        except BaseException:
            # This rank cannot tell whether the flush counts, so it must keep both versions' rows.
            tables.close()
            self.release()
            raise
        if not is_staged:
            self._ranks.fail(failure)
        self._flushed_step = step

    def close(self, tables: core.Tables) -> None:
        """Without a flush: when a rank has died, the others must stay at its last one."""
        if not self.is_held:
            return
        lost = tables.progress()[0] - self._flushed_step
        tables.close()
        self.release()
        if lost > 0:
            warnings.warn(
                f"{self.path} lacks the last {lost} updates, since sharded tables were not closed",
                stacklevel=1,
            )
