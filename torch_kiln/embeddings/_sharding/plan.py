"""Which rank holds which rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_kiln.embeddings._options import Options

Sharding = str | Sequence[str | int]


class Placement(NamedTuple):
    """Ranks hold consecutive blocks of rows, as `torch.chunk` makes them."""

    first_rank: int
    block_rows: int


def _checked(sharding: Sharding, tables: int, ranks: int) -> list[str | int]:
    choices = [sharding] * tables if isinstance(sharding, str) else sharding
    if (
        not isinstance(choices, Sequence)
        or len(choices) != tables
        or any(each not in ("table", "row", *range(ranks)) for each in choices)
    ):
        raise ValueError(
            f'sharding must be "table", "row", or a list with one of those or a rank below {ranks} '
            f"for each of the {tables} tables, not {sharding!r}"
        )
    return list(choices)


class Plan:
    def __init__(self, options: Options, sharding: Sharding, ranks: int) -> None:
        self.whole = options
        choices = _checked(sharding, len(options.specs), ranks)
        self.is_by_row = [each == "row" for each in choices]
        sizes = [rows * dim for rows, dim in options.specs]
        owners = {
            table: int(each) for table, each in enumerate(choices) if not isinstance(each, str)
        }
        loads = [sum(sizes[table] for table in owners if owners[table] == r) for r in range(ranks)]
        # The largest first, each to the rank that holds the least. Folders depend on this rule.
        for table in sorted(range(len(sizes)), key=lambda table: -sizes[table]):
            if choices[table] == "table":
                owners[table] = loads.index(min(loads))
                loads[owners[table]] += sizes[table]
        self.placements = [
            Placement(owners[table], rows) if table in owners else Placement(0, -(-rows // ranks))
            for table, (rows, _) in enumerate(options.specs)
        ]
        tables = options.feature_table_map
        # A rank without rows serves empty bags, so that it takes part in backward and counts steps.
        self.served = [
            [feature for feature, table in enumerate(tables) if self.rows(table, rank)] or [0]
            for rank in range(ranks)
        ]

    def rows(self, table: int, rank: int) -> range:
        first_rank, block_rows = self.placements[table]
        block = rank - first_rank
        rows = range(self.whole.specs[table][0] if block >= 0 else 0)
        return rows[block * block_rows : (block + 1) * block_rows]

    def options_of(self, rank: int) -> Options:
        """Tables keep their numbers, so one that is elsewhere has a row that nothing reads."""
        whole = self.whole
        return replace(
            whole,
            specs=[
                (max(len(self.rows(table, rank)), 1), dim)
                for table, (_, dim) in enumerate(whole.specs)
            ],
            feature_table_map=[whole.feature_table_map[feature] for feature in self.served[rank]],
            pooling="none" if whole.pooling == "none" else "sum",
            bounds_check="error",
            rank_local=True,
        )

    def describe(self, rank: int) -> dict[str, object]:
        """For a folder's description."""
        held = [self.rows(table, rank) for table in range(len(self.placements))]
        return {
            "rank": rank,
            "ranks": len(self.served),
            "rows": [[rows.start, rows.stop] if rows else [0, 0] for rows in held],
        }
