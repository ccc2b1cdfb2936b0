"""Times a training step of many embedding tables: Kiln, sparse nn.EmbeddingBags, and FBGEMM.

FBGEMM takes part if it is installed: pip install '.[bench]'.
"""

import argparse
import ctypes
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import trange

from torch_kiln.embeddings import TableBatchedEmbeddingBags

LR = 0.01
EPS = 1e-8
ZIPF_EXPONENT = 1.05
WARM_UP_STEPS = 2


@dataclass
class Batch:
    indices: Tensor
    offsets: Tensor
    gradient: Tensor


# Looks the batch up, updates its rows, and returns what it looked up.
Step = Callable[[Batch], Tensor]


def fused_step(module: nn.Module) -> Step:
    def step(batch: Batch) -> Tensor:
        result = module(batch.indices, batch.offsets)
        result.backward(batch.gradient)
        return result

    return step


def kiln(bags: list[nn.EmbeddingBag], **stored: str | int) -> Step:
    return fused_step(
        TableBatchedEmbeddingBags.from_embedding_bags(
            bags, optimizer="rowwise_adagrad", lr=LR, eps=EPS, **stored
        )
    )


def fbgemm(bags: list[nn.EmbeddingBag]) -> Step:
    # FBGEMM's wheel misreads this PyTorch's record of the processor's features, and its backward
    # then runs scalar code, ten times as slowly. This binds it to the vector kernels of the copy of
    # FBGEMM that PyTorch carries.
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"), ctypes.RTLD_GLOBAL)
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training

    on_host = (training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)
    module = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(*bag.weight.shape, *on_host) for bag in bags],
        optimizer=training.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
    )
    for weight, bag in zip(module.split_embedding_weights(), bags, strict=True):
        weight.copy_(bag.weight.detach())
    return fused_step(module)


def pytorch(bags: list[nn.EmbeddingBag]) -> Step:
    optimizer = torch.optim.Adagrad([bag.weight for bag in bags], lr=LR, eps=EPS)

    def step(batch: Batch) -> Tensor:
        ids = batch.indices.view(len(bags), len(batch.gradient), -1)
        result = torch.cat([bag(part) for bag, part in zip(bags, ids, strict=True)], dim=1)
        result.backward(batch.gradient)
        with torch.sparse.check_sparse_tensor_invariants(False):
            optimizer.step()
        optimizer.zero_grad()
        return result

    return step


def batches(options: argparse.Namespace, distribution: str) -> Iterator[Batch]:
    """No batch comes twice, so that the processor's caches hold only what is really popular."""
    count = options.tables * options.batch * options.bag
    ranks = torch.arange(1, options.rows + 1, dtype=torch.float64)
    shares = (ranks ** (-ZIPF_EXPONENT if distribution == "zipf" else 0)).cumsum(0)
    # Popular rows are not neighbours.
    rows = torch.randperm(options.rows)
    while True:
        drawn = torch.rand(count, dtype=torch.float64) * shares[-1]
        yield Batch(
            rows[torch.searchsorted(shares, drawn)],
            torch.arange(0, count + 1, options.bag),
            torch.randn(options.batch, options.tables * options.dim),
        )


def measure(steps: dict[str, Step], source: Iterator[Batch], rounds: int) -> dict[str, list[float]]:
    """Peers take turns at each batch, so that a change in the machine's load hits them all."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    order = list(steps)
    for _ in trange(WARM_UP_STEPS + rounds, leave=False, disable=None):
        batch = next(source)
        results = {}
        for name in order:
            start = time.perf_counter()
            results[name] = steps[name](batch).detach()
            seconds[name].append(time.perf_counter() - start)
        order.reverse()
        # torch.optim has no row-wise Adagrad, so its weights soon differ.
        if "fbgemm" in results:
            torch.testing.assert_close(results["kiln"], results["fbgemm"], rtol=1e-4, atol=1e-3)
    return {name: times[WARM_UP_STEPS:] for name, times in seconds.items()}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench embeddings", description=__doc__)
    sizes = {"tables": 32, "rows": 100_000, "dim": 128, "batch": 512, "bag": 20, "rounds": 20}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument(
        "--cache-rows", type=int, help="also time tables in a temporary folder, with this cache"
    )
    options = parser.parse_args(argv)
    for name in sizes:
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1")
    return options


def compare(options: argparse.Namespace, folder: str) -> None:
    torch.manual_seed(0)
    bags = [
        nn.EmbeddingBag.from_pretrained(
            torch.rand(options.rows, options.dim), freeze=False, mode="sum", sparse=True
        )
        for _ in range(options.tables)
    ]
    steps = {"kiln": kiln(bags), "pytorch": pytorch(bags)}
    if options.cache_rows is not None:
        steps["folder"] = kiln(bags, storage=folder, cache_rows=options.cache_rows)
    if importlib.util.find_spec("fbgemm_gpu") is None:
        print("FBGEMM is left out, since fbgemm-gpu-cpu is not installed.")
    elif options.dim % 4:
        print("FBGEMM is left out, since it needs a dim that is a multiple of 4.")
    else:
        steps["fbgemm"] = fbgemm(bags)

    first = next(batches(options, "uniform"))
    results = {name: step(first) for name, step in steps.items()}
    torch.testing.assert_close(results["kiln"], results["pytorch"])

    table = []
    for distribution in ("uniform", "zipf"):
        seconds = measure(steps, batches(options, distribution), options.rounds)
        for name, times in seconds.items():
            ratios = [theirs / ours for theirs, ours in zip(times, seconds["kiln"], strict=True)]
            spread = (statistics.median(ratios), min(ratios), max(ratios))
            table.append((distribution, name, 1e3 * statistics.median(times), *spread))
    print(f"{torch.get_num_threads()} threads, medians of {options.rounds} steps")
    headers = ("ids", "peer", "ms a step", "times Kiln's", "least", "most")
    print(tabulate(table, headers, floatfmt=".2f"))


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    with tempfile.TemporaryDirectory() as folder:
        compare(options, folder)


if __name__ == "__main__":
    main()
