"""What each of FBGEMM's arguments becomes."""

import enum
from collections.abc import Mapping
from typing import TypeVar

from torch_kiln.embeddings.fbgemm._enums import (
    BoundsCheckMode,
    EmbOptimType,
    PoolingMode,
    WeightDecayMode,
)

_Member = TypeVar("_Member", bound=enum.Enum)
_Meaning = TypeVar("_Meaning")

OPTIMIZERS = {
    EmbOptimType.EXACT_SGD: "sgd",
    EmbOptimType.EXACT_ADAGRAD: "adagrad",
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: "rowwise_adagrad",
    EmbOptimType.ADAM: "adam",
}
POOLINGS = {mode: mode.name.lower() for mode in PoolingMode}
DECAY_MODES = {
    mode: mode for mode in (WeightDecayMode.NONE, WeightDecayMode.L2, WeightDecayMode.DECOUPLE)
}
BOUNDS_CHECKS = {
    BoundsCheckMode.FATAL: "error",
    BoundsCheckMode.V2_FATAL: "error",
    BoundsCheckMode.NONE: "error",
    BoundsCheckMode.WARNING: "redirect",
    BoundsCheckMode.V2_WARNING: "redirect",
    BoundsCheckMode.IGNORE: "redirect_quietly",
    BoundsCheckMode.V2_IGNORE: "redirect_quietly",
}

# These tune a GPU's memory, or belong to an optimizer or a feature that is itself refused.
WITHOUT_EFFECT = {
    "ar_alpha",
    "ema_beta",
    "emainplace_mode",
    "embedding_shard_info",
    "embedding_table_index_type",
    "embedding_table_offset_type",
    "ensemble_mode",
    "eta",
    "gather_uvm_cache_stats",
    "global_weight_decay",
    "min_shrinkage",
    "momentum",
    "multipass_prefetch_config",
    "prefetch_pipeline",
    "record_cache_metrics",
    "res_params",
    "use_experimental_tbe",
    "uvm_host_mapped",
    "uvm_non_rowwise_momentum",
}
# These would change results, or what the program can see of them.
REFUSED = {
    "counter_based_regularization",
    "cowclip_regularization",
    "enable_raw_embedding_streaming",
    "extra_optimizer_config",
    "is_qr_tbe",
    "max_norm",
    "optimizer_state_dtypes",
    "preallocated_host_buffers",
    "stats_reporter_config",
    "tbe_input_multiplexer_config",
}


def check_others(others: Mapping[str, object]) -> None:
    for name, value in others.items():
        if name not in WITHOUT_EFFECT | REFUSED:
            raise TypeError(f"SplitTableBatchedEmbeddingBagsCodegen has no argument {name!r}")
        if name in REFUSED and value:
            raise NotImplementedError(f"Kiln's tables do not support {name}={value!r}")


def member(kind: type[_Member], given: object) -> _Member:
    """It may be given as its value, or as a member of FBGEMM's own enum."""
    return kind(given.value if isinstance(given, enum.Enum) else given)


def meaning(name: str, given: object, meanings: Mapping[_Member, _Meaning]) -> _Meaning:
    chosen = member(type(next(iter(meanings))), given)
    if chosen not in meanings:
        supported = ", ".join(each.name for each in meanings)
        raise NotImplementedError(
            f"Kiln's tables do not support {name}={chosen.name}, only {supported}"
        )
    return meanings[chosen]


def weight_decay_of(optimizer: str, mode: WeightDecayMode, rate: float) -> tuple[float, bool]:
    """The rate that FBGEMM's formula for that optimizer uses, and whether it is decoupled."""
    if optimizer == "adam":
        return rate, True
    if optimizer == "rowwise_adagrad" and mode != WeightDecayMode.NONE:
        return rate, mode == WeightDecayMode.DECOUPLE
    return 0.0, False
