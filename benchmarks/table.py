"""Forward, backward and step of a table module, beside peers that are given row numbers."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks import fallbacks
from benchmarks.table_limit import BareTables
from stepwell import nn, optim
from stepwell._bench import Unavailable, check_pytorch
from stepwell._timing import Step, compare

ROWS = 4_000_000
BATCH = 65_536
BAG = 16
_BATCHES = 64


class Case(NamedTuple):
    pooled: bool  # Bags with row-wise Adagrad beside FBGEMM, or else single ids with Adam.
    dim: int
    distribution: str

    @property
    def title(self) -> str:
        rule = "row-wise Adagrad, bags" if self.pooled else "Adam"
        return f"table, {rule}, dim {self.dim}, {self.distribution}"


CASES = [Case(*each) for each in itertools.product((False, True), (16, 64), ("uniform", "Zipf"))]
HEADER = (
    "| Workload | Ours, ms | Peer | Peer, ms | Peer's time / ours | Share of the limit |\n"
    "|---|--:|---|--:|--:|--:|"
)


def random_keys(count: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63 - 1, count))


def draw_rows(rows: int, distribution: str, batch: int = BATCH, seed: int = 1) -> Tensor:
    """Batches of row numbers. Zipf's popular rows lie anywhere in the table."""
    generator = np.random.default_rng(seed)
    if distribution == "uniform":
        return torch.from_numpy(generator.integers(rows, size=(_BATCHES, batch)))
    odds = np.arange(1, rows + 1) ** -1.05
    ranks = generator.choice(rows, (_BATCHES, batch), p=odds / odds.sum())
    return torch.from_numpy(generator.permutation(rows)[ranks])


def training_step(
    forward: Callable[[Any], Tensor],
    optimizer: torch.optim.Optimizer | None,
    batches: Iterable[Any],
    grad: Tensor,
) -> Step:
    """Each call trains on the next batch. Without an optimizer, backward does the update."""
    turns = itertools.cycle(batches)

    def step() -> None:
        forward(next(turns)).backward(grad)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def our_step(
    case: Case, rows: int, batches: Tensor, grad: Tensor, *, rowwise: bool = False, **options: Any
) -> Step:
    """Our training step on the keys that the row numbers in `batches` stand for.

    Every row is first trained once, so that the timed steps neither add keys nor touch new pages.
    """
    keys = random_keys(rows)
    module: torch.nn.Module
    optimizer: torch.optim.Optimizer
    if case.pooled:
        module, shape = nn.EmbeddingBag(case.dim, mode="sum", **options), (-1, BAG)
        optimizer = optim.Adagrad(module.parameters(), rowwise=True)
    else:
        module, shape = nn.Embedding(case.dim, **options), (-1, 1)
        optimizer = optim.Adam(module.parameters(), rowwise=rowwise)
    for chunk in keys.split(BATCH):
        module(chunk.view(shape)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    ids = keys[batches].view(len(batches), -1, BAG) if case.pooled else keys[batches]
    return training_step(module, optimizer, ids, grad)


@torch.no_grad()
def _move_to_huge_pages(*tensors: Tensor) -> None:
    """Our rows are in huge pages, which make random accesses faster, so a peer gets them too.

    NumPy asks the kernel for huge pages, and PyTorch by default does not.
    """
    for tensor in tensors:
        tensor.data = torch.from_numpy(tensor.detach().numpy().copy())


def _sparse_adam(dim: int, batches: Tensor, grad: Tensor) -> Step:
    module = torch.nn.Embedding(ROWS, dim, sparse=True)
    optimizer = torch.optim.SparseAdam(module.parameters())
    step = training_step(module, optimizer, batches, grad)
    step()  # Makes the state.
    state = optimizer.state[module.weight]
    _move_to_huge_pages(module.weight, state["exp_avg"], state["exp_avg_sq"])
    return step


def fbgemm_step(shapes: list[tuple[int, int]], bag: int, batches: Tensor, grad: Tensor) -> Step:
    """Row-wise Adagrad on tables of these rows and dims. A batch has each table's ids in turn."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    module: Any = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for shape in shapes],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        pooling_mode=fbgemm.PoolingMode.SUM,
        bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
    )
    module.init_embedding_weights_uniform(-0.01, 0.01)
    _move_to_huge_pages(module.weights_host, module.momentum1_host)
    offsets = torch.arange(0, batches.shape[1] + 1, bag)
    return training_step(lambda rows: module(rows, offsets), None, batches, grad)


def has_fbgemm(title: str) -> bool:
    """Loads FBGEMM, or says why the case with this title is left out."""
    try:
        fallbacks.load_fbgemm()
    except (Unavailable, OSError) as error:  # OSError: built for another PyTorch.
        print(f"{title} is left out: {error}", file=sys.stderr)
        return False
    return True


def share_of_limit(ours: Step, rows: int, batches: Tensor, grad: Tensor, seconds: float) -> str:
    """The bare loop's time over ours. `batches` is row numbers, by batch, table, bag and id."""
    tables, keys = batches.shape[1], random_keys(rows)
    if tables < torch.get_num_threads():  # The loop gives each table one thread.
        return ""
    bare, turns = BareTables(tables, grad.shape[1] // tables, keys), itertools.cycle(keys[batches])
    return f"{compare(ours, lambda: bare.step(next(turns), grad), seconds).ratio:.0%}"


def run_case(case: Case, seconds: float, *, torch_only: bool) -> Iterator[str]:
    check_pytorch()
    if case.pooled and (torch_only or not has_fbgemm(case.title)):
        return
    batches = draw_rows(ROWS, case.distribution)
    grad = torch.randn(BATCH // BAG if case.pooled else BATCH, case.dim)
    if case.pooled:
        name, peer = "FBGEMM", fbgemm_step([(ROWS, case.dim)], BAG, batches, grad)
    else:
        name, peer = "Embedding + SparseAdam", _sparse_adam(case.dim, batches, grad)
    ours, share = our_step(case, ROWS, batches, grad), ""
    result = compare(ours, peer, seconds)
    if case.pooled:
        share = share_of_limit(ours, ROWS, batches.view(len(batches), 1, -1, BAG), grad, seconds)
    yield f"| {case.title} | {result.ours:.3g} | {name} | {result.other:.3g} | {result} | {share} |"
