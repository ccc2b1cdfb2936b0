"""PyTorch Geometric's networks, which classify the nodes of random graphs."""

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.breadth.fitting import fitting
from benchmarks.networks import Batch
from benchmarks.runners import Function, Runner
from benchmarks.steps import Step, two

NODES, EDGES_PER_NODE = 10_000, 10
WIDTH, CLASSES = 64, 16
# More than a run takes, so that no size comes twice.
MINI_BATCHES = 96


def graph(nodes: int) -> Batch:
    edges = torch.randint(nodes, (2, nodes * EDGES_PER_NODE))
    return torch.randn(nodes, WIDTH), edges, torch.randint(CLASSES, (nodes,))


def node_loss(forward: Function, features: Tensor, edges: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(forward(features, edges), labels)


def gcn(runner: Runner) -> Step:
    from torch_geometric.nn import GCN

    return fitting(runner, GCN(WIDTH, WIDTH, 2, CLASSES), node_loss, two(lambda: graph(NODES)))


def gat(runner: Runner, *, has_mini_batches: bool = False) -> Step:
    from torch_geometric.nn import GAT

    sizes = (1000 + torch.randperm(1000)[:MINI_BATCHES]).tolist()
    graphs = map(graph, sizes if has_mini_batches else [NODES] * 2)
    return fitting(runner, GAT(WIDTH, WIDTH, 2, CLASSES, heads=4), node_loss, graphs)
