"""Reads a state dict that FBGEMM saved. It keeps all tables of one placement in one flat tensor."""

import math
from collections.abc import Mapping

from torch import Tensor

from torch_kiln.embeddings._options import Options
from torch_kiln.embeddings._records import Layout
from torch_kiln.embeddings.fbgemm._enums import EmbeddingLocation

MARK = "weights_offsets"
# In the order of a layout's fields.
_KINDS = ("weights", "momentum1", "momentum2")
_SUFFIXES = {EmbeddingLocation.DEVICE.value: "dev", EmbeddingLocation.HOST.value: "host"}


def translate(
    saved: Mapping[str, Tensor], options: Options, layouts: list[Layout]
) -> dict[str, Tensor]:
    """The same state by Kiln's keys. Raises ValueError if it is of other tables."""
    columns = saved["D_offsets"].diff().tolist()
    found = list(zip(saved["rows_per_table"].tolist(), columns, strict=True))
    wanted = [options.specs[table] for table in options.feature_table_map]
    if found != wanted:
        raise ValueError(f"FBGEMM saved features with the rows and dims {found}, not {wanted}")
    state = {"step": saved["iter"].sum()} if "iter" in saved else {}
    for index, kind in enumerate(_KINDS):
        if f"{kind}_offsets" not in saved:
            continue
        flats = [saved[f"{kind}_{suffix}"] for suffix in ("dev", "host", "uvm")]
        fields = [each.fields[index] for each in layouts if index < len(each.fields)]
        if sum(flat.numel() for flat in flats) != sum(math.prod(each.shape) for each in fields):
            raise ValueError(f"FBGEMM saved {kind} for another optimizer or precision")
        for table, field in enumerate(fields):
            feature = options.feature_table_map.index(table)
            suffix = _SUFFIXES.get(int(saved[f"{kind}_placements"][feature]), "uvm")
            start = int(saved[f"{kind}_offsets"][feature])
            flat = saved[f"{kind}_{suffix}"].flatten()
            state[field.key] = flat[start : start + math.prod(field.shape)].view(field.shape)
    return state
