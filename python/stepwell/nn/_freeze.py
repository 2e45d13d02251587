"""`freeze`: a copy of a model in which PyTorch's own operators stand for the tables."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stepwell import _torch_private
from stepwell._rows import Rows
from stepwell.nn._collection import EmbeddingBagCollection
from stepwell.nn._embedding import Embedding, EmbeddingBag
from stepwell.nn._frozen import Frozen, FrozenEmbedding, FrozenEmbeddingBag
from stepwell.nn._frozen_collection import FrozenCollection
from stepwell.nn._frozen_rows import FrozenRows
from stepwell.nn._module import TableModule
from stepwell.snapshot import Snapshot
from stepwell.table import Table

_KINDS = (Embedding, EmbeddingBag, EmbeddingBagCollection)


def freeze(model: torch.nn.Module) -> torch.nn.Module:
    """Returns a copy of the model for inference, made of PyTorch's own operators.

    Each table's keys and rows become buffers. The copy gives the output of `model.eval()`, with
    zeros for unknown ids, and passes `torch.export` and ONNX export. It is in `eval()` mode and
    needs no gradients. `model` itself, which may be a single table module, is not changed.

    >>> embedding = Embedding(2)
    >>> embedding.table.assign([10**18], [[1, 2]])
    >>> freeze(embedding)(torch.tensor([10**18, 5])).tolist()
    [[1.0, 2.0], [0.0, 0.0]]
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"freeze needs a torch.nn.Module, got {type(model).__name__}")
    modules = {name: each for name, each in model.named_modules() if isinstance(each, TableModule)}
    for name, module in modules.items():
        _check(name or type(module).__name__, module)

    frozen_rows: dict[tuple[int, torch.device], FrozenRows] = {}  # Modules may share a table.

    def rows_of(table: Any, device: torch.device) -> FrozenRows:
        if (id(table), device) not in frozen_rows:
            frozen_rows[id(table), device] = _read_whole(table).to(device)
        return frozen_rows[id(table), device]

    # deepcopy takes what its memo has for an object, so it never copies a table.
    memo: dict[int, Any] = {id(module): _stand_in(module, rows_of) for module in modules.values()}
    for module in modules.values():
        _torch_private.copy_forward_hooks(module, memo[id(module)], memo)
    return copy.deepcopy(model, memo).eval().requires_grad_(False)


def _check(name: str, module: TableModule) -> None:
    ours = [EmbeddingBagCollection.rows, *(kind.forward for kind in _KINDS)]
    methods = ["forward", "rows"] if isinstance(module, EmbeddingBagCollection) else ["forward"]
    if any(getattr(getattr(module, method), "__func__", None) not in ours for method in methods):
        raise TypeError(
            f"cannot freeze {name}: it has a {' or '.join(methods)} of its own, which the copy "
            "would lack; put that code into a module that holds the table module"
        )
    for table in module._named_tables().values():
        if not isinstance(table, Table | Snapshot):
            raise TypeError(
                f"cannot freeze {name}: the rows of a {type(table).__name__} are in other "
                "processes; export() them, and give the module a Snapshot of that export"
            )


def _read_whole(table: Table | Snapshot) -> FrozenRows:
    if isinstance(table, Snapshot):
        table = copy.copy(table)  # The copy stays on one version if another thread refreshes.
    keys = table.keys()
    weight = table.lookup(np.append(keys, 0))  # The row of zeros then needs no second copy.
    weight[-1] = 0
    return FrozenRows(keys, weight)


def _stand_in(module: Any, rows_of: Callable[[Rows, torch.device], FrozenRows]) -> Frozen:
    device = module.handle.device
    rows = {name: rows_of(table, device) for name, table in module._named_tables().items()}
    if isinstance(module, EmbeddingBagCollection):
        return FrozenCollection(module, rows)
    if isinstance(module, EmbeddingBag):
        return FrozenEmbeddingBag(module, rows[""])
    return FrozenEmbedding(module, rows[""])
