"""Times a training step of many embedding tables: Kiln, sparse nn.EmbeddingBags, and FBGEMM.

Then it times Kiln's tables in a temporary folder against the same tables in RAM, and lookups
in int8 and int4 rows against those in float32.
FBGEMM takes part if it is installed: pip install '.[bench]'.
"""

import argparse
import ctypes
import importlib.util
import itertools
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
# These fill the cache, and touch the pages of the file.
FOLDER_WARM_UP_ROUNDS = 4
STEPS_A_ROUND = 8
DISTRIBUTIONS = ("uniform", "zipf")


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


def tables(bags: list[nn.EmbeddingBag], **stored: object) -> TableBatchedEmbeddingBags:
    return TableBatchedEmbeddingBags.from_embedding_bags(
        bags, optimizer="rowwise_adagrad", lr=LR, eps=EPS, **stored
    )


def kiln(bags: list[nn.EmbeddingBag]) -> Step:
    return fused_step(tables(bags))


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
    parser.add_argument("--only", choices=["peers", "folder", "serving"], help="run one part")
    parser.add_argument("--ids", choices=DISTRIBUTIONS, help="default: both")
    parser.add_argument("--cache-rows", type=int, help="the folder's; default: a tenth of all rows")
    parser.add_argument("--cache-policy", choices=["lru", "lfu"], default="lru")
    parser.add_argument(
        "--mmap", action=argparse.BooleanOptionalAction, help="default: if the file fits in memory"
    )
    options = parser.parse_args(argv)
    for name in sizes:
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if options.cache_rows is None:
        options.cache_rows = options.tables * options.rows // 10
    options.distributions = [options.ids] if options.ids else DISTRIBUTIONS
    return options


def random_bags(options: argparse.Namespace) -> list[nn.EmbeddingBag]:
    torch.manual_seed(0)
    return [
        nn.EmbeddingBag.from_pretrained(
            torch.rand(options.rows, options.dim), freeze=False, mode="sum", sparse=True
        )
        for _ in range(options.tables)
    ]


def compare_peers(options: argparse.Namespace) -> None:
    bags = random_bags(options)
    steps = {"kiln": kiln(bags), "pytorch": pytorch(bags)}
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
    for distribution in options.distributions:
        seconds = measure(steps, batches(options, distribution), options.rounds)
        for name, times in seconds.items():
            ratios = [theirs / ours for theirs, ours in zip(times, seconds["kiln"], strict=True)]
            spread = (statistics.median(ratios), min(ratios), max(ratios))
            table.append((distribution, name, 1e3 * statistics.median(times), *spread))
    print(f"{torch.get_num_threads()} threads, medians of {options.rounds} steps")
    headers = ("ids", "peer", "ms a step", "times Kiln's", "least", "most")
    print(tabulate(table, headers, floatfmt=".2f"))


def run_round(
    module: TableBatchedEmbeddingBags, steps: list[Batch], prefetches: bool
) -> tuple[float, float, Tensor]:
    """The seconds and the CPU's seconds of a step, and the last result.

    The round loads all its own rows, so no background work is left for the other's turn.
    """
    step = fused_step(module)
    start, cpu_start = time.perf_counter(), time.process_time()
    for batch, coming in itertools.pairwise([None, *steps, None]):
        if prefetches and coming is not None:
            module.prefetch(coming.indices, coming.offsets)
        if batch is not None:
            result = step(batch)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return seconds / len(steps), cpu_seconds / len(steps), result.detach()


def measure_folder(
    modules: dict[str, TableBatchedEmbeddingBags], source: Iterator[Batch], rounds: int
) -> list[tuple[object, ...]]:
    timings: dict[str, list[tuple[float, float]]] = {name: [] for name in modules}
    loads = []
    order = list(modules)
    for _ in trange(FOLDER_WARM_UP_ROUNDS + rounds, leave=False, disable=None):
        steps = list(itertools.islice(source, STEPS_A_ROUND))
        results = []
        for name in order:
            *timing, result = run_round(modules[name], steps, prefetches=name == "folder")
            timings[name].append(tuple(timing))
            results.append(result)
        order.reverse()
        torch.testing.assert_close(*results, rtol=0, atol=0)
        stats = modules["folder"].cache_stats()
        loads.append(stats["prefetched"] + stats["misses"])
    loaded = {"ram": 0, "folder": (loads[-1] - loads[-1 - rounds]) // (rounds * STEPS_A_ROUND)}
    table = []
    for name, rows in timings.items():
        seconds, cpu_seconds = zip(*rows[-rounds:], strict=True)
        ratios = [
            ours / ram for ours, (ram, _) in zip(seconds, timings["ram"][-rounds:], strict=True)
        ]
        medians = (1e3 * statistics.median(each) for each in (seconds, cpu_seconds))
        spread = (statistics.median(ratios), min(ratios), max(ratios))
        table.append((name, *medians, *spread, loaded[name]))
    return table


def compare_folder(options: argparse.Namespace, folder: str) -> None:
    bags = random_bags(options)
    stored = {name: getattr(options, name) for name in ("cache_rows", "cache_policy", "mmap")}
    modules = {"ram": tables(bags), "folder": tables(bags, storage=folder, **stored)}
    del bags
    table = [
        (distribution, *row)
        for distribution in options.distributions
        for row in measure_folder(modules, batches(options, distribution), options.rounds)
    ]
    modules["folder"].close()
    print(
        f"{torch.get_num_threads()} threads, a cache of {options.cache_rows} rows, "
        f"medians of {options.rounds} rounds of {STEPS_A_ROUND} steps"
    )
    headers = ("ids", "tables", "ms a step", "CPU ms", "times RAM's", "least", "most", "rows read")
    print(tabulate(table, headers, floatfmt=".2f"))


def compare_serving(options: argparse.Namespace) -> None:
    floats = tables(random_bags(options)).requires_grad_(False)
    modules = {"float32": floats, "int8": floats.quantize(), "int4": floats.quantize(torch.int4)}
    steps = {
        name: lambda batch, module=module: module(batch.indices, batch.offsets)
        for name, module in modules.items()
    }
    # The weights lie between 0 and 1, and each is off by half a step at most.
    first = next(batches(options, "uniform"))
    for name, levels in [("int8", 255), ("int4", 15)]:
        bound = options.bag / levels / 2
        torch.testing.assert_close(steps[name](first), steps["float32"](first), rtol=0, atol=bound)
    table = []
    for distribution in options.distributions:
        seconds = measure(steps, batches(options, distribution), options.rounds)
        for name, times in seconds.items():
            ratios = [ours / full for ours, full in zip(times, seconds["float32"], strict=True)]
            spread = (statistics.median(ratios), min(ratios), max(ratios))
            table.append((distribution, name, 1e3 * statistics.median(times), *spread))
    print(f"{torch.get_num_threads()} threads, medians of {options.rounds} lookups")
    headers = ("ids", "rows", "ms a lookup", "times float32's", "least", "most")
    print(tabulate(table, headers, floatfmt=".2f"))


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    if options.only in (None, "peers"):
        compare_peers(options)
    if options.only in (None, "folder"):
        with tempfile.TemporaryDirectory() as folder:
            compare_folder(options, folder)
    if options.only in (None, "serving"):
        compare_serving(options)


if __name__ == "__main__":
    main()
