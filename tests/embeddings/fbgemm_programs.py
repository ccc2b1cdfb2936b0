"""Programs that take FBGEMM's names from `api`, and return what they see.

fbgemm_results.pt holds their results under fbgemm-gpu-cpu 1.9.0. With that, this writes it:

    python -m tests.embeddings.fbgemm_programs
"""

import enum
import functools
import inspect
import random
from pathlib import Path

import torch

from tests.embeddings.reference import as_batch, random_batch

RESULTS = Path(__file__).with_name("fbgemm_results.pt")
ENUMS = [
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "EmbeddingLocation",
    "OptimType",
    "PoolingMode",
    "SparseType",
    "WeightDecayMode",
]
FEATURES = [0, 0, 1]
ROWS = [7, 7, 5]


def make(api, dims=(8, 4), **options):
    """An option may name its enum's member in text."""
    for name, value in options.items():
        if isinstance(value, str):
            options[name] = getattr(getattr(api, value.split(".")[0]), value.split(".")[1])
    on_host = api.EmbeddingLocation.HOST, api.ComputeDevice.CPU
    specs = [(rows, dim, *on_host) for rows, dim in zip((7, 5), dims, strict=True)]
    torch.manual_seed(0)
    tables = api.SplitTableBatchedEmbeddingBagsCodegen(
        specs, FEATURES, **{"learning_rate": 0.1} | options
    )
    assert not any(weight.any() for weight in tables.split_embedding_weights())
    tables.init_embedding_weights_uniform(-1, 1)
    return tables


def step(tables, *batch, **options):
    result = tables(*batch, **options)
    result.backward(torch.randn(result.shape).to(result.dtype))
    return result.detach()


def state(tables):
    return tables.split_embedding_weights(), tables.get_optimizer_state()


def trains(api, **options):
    tables, rng = make(api, **options), random.Random(0)
    # Taken first, to show that they are live.
    seen = state(tables), tables.split_optimizer_states()
    return [step(tables, *random_batch(rng, ROWS, 3)) for _ in range(3)], seen


def writes_to_views(api):
    tables, rng = make(api, optimizer="OptimType.EXACT_ADAGRAD"), random.Random(0)
    tables.split_embedding_weights()[1].data.copy_(torch.randn(5, 4))
    tables.split_embedding_weights()[0][2:4] = 3
    tables.split_optimizer_states()[0][0].fill_(10)
    return step(tables, *random_batch(rng, ROWS, 3)), state(tables)


def changes_hyperparameters(api):
    tables, rng = make(api, optimizer="OptimType.EXACT_ROWWISE_ADAGRAD"), random.Random(0)
    tables.set_learning_rate(0.5)
    step(tables, *random_batch(rng, ROWS, 3))
    tables.update_hyper_parameters({"lr": 0.25, "eps": 2.0})
    tables.flush()
    return step(tables, *random_batch(rng, ROWS, 3)), state(tables), tables.get_learning_rate()


def weighs_samples(api, sizes=None, flags=None, **options):
    tables, rng = make(api, **options), random.Random(0)
    counts = map(sum, sizes or [[3]] * 3)
    bags = [
        [rng.randrange(rows) for _ in range(rng.randint(0, 3))]
        for rows, count in zip(ROWS, counts, strict=True)
        for _ in range(count)
    ]
    indices, offsets = as_batch(*bags)
    weights = torch.randn(len(indices), requires_grad=True)
    result = step(
        tables,
        indices.int(),
        offsets,
        weights,
        feature_requires_grad=flags and torch.tensor(flags, dtype=torch.int32),
        batch_size_per_feature_per_rank=sizes,
    )
    return result, weights.grad, state(tables)


def averages_variable_batches(api):
    tables = make(api, pooling_mode="PoolingMode.MEAN", optimizer="OptimType.EXACT_ROWWISE_ADAGRAD")
    batch = as_batch([1, 2], [], [3, 3, 6], [0], [4, 1], [2])
    return step(tables, *batch, batch_size_per_feature_per_rank=[[3], [1], [2]]), state(tables)


def strays(api, **options):
    tables = make(api, **options)
    result = step(tables, *as_batch([1, 7], [-2], [3, 5, 99]))
    return result, state(tables), tables.bounds_check_warning


def describes_itself(api):
    tables = make(api)
    members = {name: {each.name: each.value for each in getattr(api, name)} for name in ENUMS}
    types = [(str(each), each.bit_rate(), each.is_float()) for each in api.SparseType]
    return members, types, list(tables.dims), tables.total_D, tables.max_D, tables.feature_table_map


def signature(function):
    def plain(value):
        return value.value if isinstance(value, enum.Enum) else str(value)

    parameters = inspect.signature(function).parameters.values()
    return {each.name: plain(each.default) for each in parameters}


def decays(mode, precision):
    return functools.partial(
        trains,
        optimizer="OptimType.EXACT_ROWWISE_ADAGRAD",
        weights_precision=f"SparseType.{precision}",
        stochastic_rounding=False,
        weight_decay=0.5,
        weight_decay_mode=f"WeightDecayMode.{mode}",
    )


PROGRAMS = {
    **{
        f"{optimizer} {pooling}": functools.partial(
            trains,
            dims=(4, 4) if pooling == "NONE" else (8, 4),
            optimizer=f"OptimType.{optimizer}",
            pooling_mode=f"PoolingMode.{pooling}",
            weight_decay=0.5,
        )
        for optimizer in ("EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD")
        for pooling in ("SUM", "MEAN", "NONE")
    },
    **{
        f"{precision} decay {mode}": decays(mode, precision)
        for precision in ("FP32", "FP16")
        for mode in ("NONE", "L2", "DECOUPLE")
    },
    "half results": functools.partial(trains, output_dtype="SparseType.FP16"),
    "views": writes_to_views,
    "hyperparameters": changes_hyperparameters,
    "sample weights": weighs_samples,
    "some features' sample weights": functools.partial(weighs_samples, flags=[1, 0, 1]),
    "clipping": functools.partial(weighs_samples, gradient_clipping=True, max_gradient=0.3),
    "variable batches": functools.partial(weighs_samples, sizes=[[2, 3], [0, 1], [4, 0]]),
    "variable batches of means": averages_variable_batches,
    "stray ids": strays,
    "ignored stray ids": functools.partial(
        strays, bounds_check_mode="BoundsCheckMode.IGNORE", pooling_mode="PoolingMode.MEAN"
    ),
    "names": describes_itself,
}


def record():
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as api

    results = {name: program(api) for name, program in PROGRAMS.items()}
    module = api.SplitTableBatchedEmbeddingBagsCodegen
    results["signatures"] = signature(module.__init__), signature(module.forward)
    tables = make(api, optimizer="OptimType.EXACT_ROWWISE_ADAGRAD")
    step(tables, *random_batch(random.Random(0), ROWS, 3))
    results["checkpoint"] = dict(tables.state_dict()), state(tables)
    torch.save(results, RESULTS)


if __name__ == "__main__":
    record()
