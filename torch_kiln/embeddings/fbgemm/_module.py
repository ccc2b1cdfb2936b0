"""FBGEMM's interface for training, over Kiln's tables in RAM."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_kiln._device import wait_device_ops
from torch_kiln.embeddings import _records
from torch_kiln.embeddings._module import TableBatchedEmbeddingBags
from torch_kiln.embeddings.fbgemm import _arguments, _checkpoints, _variable_batches
from torch_kiln.embeddings.fbgemm._arguments import meaning, member
from torch_kiln.embeddings.fbgemm._enums import (
    FLOAT_TYPES,
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)


class _ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, bound: float) -> Tensor:  # noqa: ANN401
        ctx.bound = bound
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # noqa: ANN401
        return gradient.clamp(-ctx.bound, ctx.bound), None


def _detach_features(weights: Tensor, offsets: Tensor, is_trained: Tensor) -> Tensor:
    """The sample weights, of which only the features with `is_trained` get a gradient."""
    samples = (len(offsets) - 1) // len(is_trained)
    starts = offsets[torch.arange(len(is_trained), device=offsets.device) * samples].long()
    positions = torch.arange(len(weights), device=offsets.device)
    features = torch.searchsorted(starts, positions, right=True) - 1
    kept = is_trained.to(weights.device).bool()[features]
    return torch.where(kept, weights, weights.detach())


class SplitTableBatchedEmbeddingBagsCodegen(TableBatchedEmbeddingBags):
    """Takes the arguments of FBGEMM's class. Every table is in RAM, whatever its location."""

    def __init__(
        self,
        embedding_specs: Iterable[tuple[int, int, EmbeddingLocation, ComputeDevice]],
        feature_table_map: Sequence[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: EmbOptimType = EmbOptimType.EXACT_SGD,
        *,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        learning_rate: float = 0.01,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        beta1: float = 0.9,
        beta2: float = 0.999,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        table_names: list[str] | None = None,
        rank_local: bool = False,
        **others: object,
    ) -> None:
        _arguments.check_others(others)
        specs = list(embedding_specs)
        if any(len(spec) != 4 for spec in specs):
            raise ValueError(f"each spec must be (rows, dim, location, compute device): {specs}")
        place = "cuda" if isinstance(device, int) else torch.device(device or "cpu").type
        if place in ("cuda", "meta", "mtia"):
            raise NotImplementedError(f"Kiln's tables are in RAM, so device cannot be {device!r}")
        rule = meaning("optimizer", optimizer, _arguments.OPTIMIZERS)
        mode = meaning("weight_decay_mode", weight_decay_mode, _arguments.DECAY_MODES)
        decay, is_decoupled = _arguments.weight_decay_of(rule, mode, weight_decay)
        result_dtype = meaning("output_dtype", output_dtype, FLOAT_TYPES)
        super().__init__(
            [spec[:2] for spec in specs],
            feature_table_map=feature_table_map,
            pooling=meaning("pooling_mode", pooling_mode, _arguments.POOLINGS),
            optimizer=rule,
            lr=learning_rate,
            eps=eps,
            betas=(beta1, beta2),
            weight_decay=decay,
            decoupled_weight_decay=is_decoupled,
            dtype=meaning("weights_precision", weights_precision, FLOAT_TYPES),
            stochastic_rounding=stochastic_rounding,
            bounds_check=meaning("bounds_check_mode", bounds_check_mode, _arguments.BOUNDS_CHECKS),
            rank_local=rank_local,
        )
        self._result_dtype = result_dtype
        self._max_gradient = float(max_gradient) if gradient_clipping else None
        self._feature_dims = self._options.feature_dims
        self.embedding_specs = specs
        self.feature_table_map = list(self._options.feature_table_map)
        self.dims = [dim for _, dim in self._options.specs]
        self.total_D = sum(self._feature_dims)
        self.max_D = max(self.dims)
        self.optimizer = member(EmbOptimType, optimizer)
        self.pooling_mode = member(PoolingMode, pooling_mode)
        self.weights_precision = member(SparseType, weights_precision)
        self.weight_decay_mode = mode
        self.stochastic_rounding = stochastic_rounding
        self.table_names = table_names
        self.use_cpu = True
        self.to(device or "cpu")

    def _draw_seed(self) -> int:
        # FBGEMM draws nothing, and the rest of a seeded model must start as it did there.
        return torch.initial_seed() % 2**62

    def _initialize(self, seed: int, weights: _records.Source | None) -> None:
        """FBGEMM's weights start as zeros."""
        self._tables.set_progress(0, seed)

    @property
    def current_device(self) -> torch.device:
        return self._anchor.device

    @property
    def bounds_check_warning(self) -> Tensor:
        """How many ids were outside their tables, under `BoundsCheckMode.WARNING`."""
        warns = self._options.bounds_check == "redirect"
        return torch.tensor([self.dropped_ids() if warns else 0], device="cpu")

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: _variable_batches.Sizes | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """As FBGEMM's. With batch sizes, the result is flat: by rank, feature and sample."""
        if vbe_output is not None or vbe_output_offsets is not None:
            raise NotImplementedError("Kiln's tables do not support vbe_output")
        sizes = batch_size_per_feature_per_rank
        offsets = self._even_offsets(offsets, sizes)
        weights = per_sample_weights if self._is_pooled else None
        if weights is not None and feature_requires_grad is not None:
            if feature_requires_grad.shape != (self._features,):
                raise ValueError(
                    f"feature_requires_grad needs one flag for each of the {self._features} "
                    f"features, but its shape is {list(feature_requires_grad.shape)}"
                )
            weights = _detach_features(weights, offsets, feature_requires_grad)
        result = super().forward(indices, offsets, weights)
        if self._max_gradient is not None and result.requires_grad:
            result = _ClipGradient.apply(result, self._max_gradient)
        if sizes is not None:
            result = _variable_batches.by_rank(result, sizes, self._feature_dims)
        return result if self._result_dtype == torch.float32 else result.to(self._result_dtype)

    def _even_offsets(self, offsets: Tensor, sizes: _variable_batches.Sizes | None) -> Tensor:
        if sizes is None:
            return offsets
        if not self._is_pooled:
            raise ValueError("batch_size_per_feature_per_rank needs pooling, as in FBGEMM")
        return _variable_batches.pad_offsets(offsets, sizes, self._features)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: object = None,
        batch_size_per_feature_per_rank: _variable_batches.Sizes | None = None,
    ) -> None:
        """Only checks the batch, since every row is in RAM."""
        super().prefetch(indices, self._even_offsets(offsets, batch_size_per_feature_per_rank))

    def reset_cache_states(self) -> None:
        """There is no cache to reset."""

    def _views(self) -> list[list[Tensor]]:
        wait_device_ops()
        return [_records.views(self._tables, layout) for layout in self._layouts]

    def split_embedding_weights(self) -> list[Tensor]:
        """Each table's own memory: writes change the table, and updates show."""
        return [weight for weight, *_ in self._views()]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """Each table's optimizer state, in its own memory. SGD gives an empty list."""
        return [states for _, *states in self._views() if states]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """The same, by the names that `torch.optim` uses."""
        names = _records.STATE_NAMES[self._options.optimizer]
        return [dict(zip(names, states, strict=True)) for states in self.split_optimizer_states()]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for weight in self.split_embedding_weights():
            weight.uniform_(min_val, max_val)

    def get_learning_rate(self) -> float:
        return self.lr

    def set_optimizer_step(self, step: int) -> None:
        """Set the number of updates so far, which Adam's bias correction uses."""
        if step < 0:
            raise ValueError(f"step must not be negative, but it is {step}")
        wait_device_ops()
        self._tables.set_progress(step, self._tables.progress()[1])

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Set any of `lr`, `eps`, `beta1`, `beta2` and `weight_decay`."""
        now = self._options
        values = {"lr": self.lr, "eps": now.eps, "weight_decay": now.weight_decay}
        values["beta1"], values["beta2"] = now.betas
        for name in params_dict.keys() - values.keys():
            raise NotImplementedError(f"{name} cannot be set, only {', '.join(values)}")
        values |= params_dict
        decay, _ = _arguments.weight_decay_of(
            now.optimizer, self.weight_decay_mode, values["weight_decay"]
        )
        options = dataclasses.replace(
            now, eps=values["eps"], betas=(values["beta1"], values["beta2"]), weight_decay=decay
        )
        self.lr = values["lr"]
        wait_device_ops()
        self._tables.set_rule(options)
        self._options = options

    def _own_keys(self, state: dict[str, Any]) -> dict[str, Any]:
        if _checkpoints.MARK not in state:
            return state
        return self._progress() | _checkpoints.translate(state, self._options, self._layouts)
