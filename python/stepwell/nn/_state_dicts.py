"""A table module's entry in `state_dict()`. For plain tables it is one uint8 tensor.

No way of saving a model may succeed without its rows. So where that tensor would lack rows, or
`torch.distributed.checkpoint` would take all ranks' to be equal, the entry is one that refuses.
"""

import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from stepwell._switch import Switch

# Has table modules give an empty entry, and ignore the one that they are given. That is for
# `stepwell.checkpoint`, which streams the rows by itself.
rows_left_out = Switch("rows_left_out")

_modules: Any = WeakTensorKeyDictionary()  # By entry: a weak reference to its module.


class RowsElsewhere:
    """The entry of a module whose rows other processes hold too. It cannot be pickled or copied."""

    def __init__(self, module: Any, kind: str) -> None:
        self.module, self.kind = module, kind

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        way = (
            "use stepwell.checkpoint.save, or torch.distributed.checkpoint.save with "
            "planner=stepwell.checkpoint.SavePlanner()"
        )
        if self.kind != "ShardedTable":
            way = "save them with its save(), and delete the `_extra_state` key"
        raise RuntimeError(f"state_dict() does not hold the rows of a {self.kind}; {way}")

    def own_shards(self) -> Iterator[tuple[str, tuple[int, int], Tensor]]:
        """For each table: its name, this rank's number and the count of all, and its rows."""
        for name, rows in self.module._named_tables().items():
            if rows._shard is None:
                raise ValueError(
                    f"torch.distributed.checkpoint cannot save a {type(rows).__name__} of this "
                    "module; use stepwell.checkpoint.save, or a server's own save()"
                )
            yield name, rows._shard, torch.from_numpy(rows._serialize())


class RowsOfOneRank(Tensor):
    """The entry of a module with `local=True`, on one of several ranks."""

    def __create_write_items__(self, name: str, _: object) -> NoReturn:
        raise ValueError(
            f"torch.distributed.checkpoint cannot save the rows of {name}: with local=True each "
            "rank has its own, and it would keep only one's; use stepwell.checkpoint.save"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def marked(entry: Tensor, module: torch.nn.Module) -> Tensor:
    _modules[entry] = weakref.ref(module)
    return entry


def module_of(entry: object) -> Any:
    """None, unless it is the very entry that a module's `state_dict()` gave."""
    if isinstance(entry, RowsElsewhere):
        return entry.module
    return _modules[entry]() if isinstance(entry, Tensor) and entry in _modules else None


def seal_of(entry: object) -> float:
    """The value of the handle that is saved beside these rows, or 0 if there are none.

    It is one of 3,072 numbers that every float type holds exactly. A loop that averages the float
    entries of several state dicts skips the rows, but breaks the seal.
    """
    if not isinstance(entry, Tensor) or entry.dtype != torch.uint8 or entry.numel() == 0:
        return 0
    sample = entry.flatten()[:: entry.numel() >> 16 | 1]
    exponent, mantissa = divmod(zlib.crc32(sample.cpu().contiguous().numpy().data) % 3072, 128)
    return (128 + mantissa) * 2.0 ** (exponent - 19)


def check_seal(handle: Tensor, entry: object, prefix: str) -> None:
    """A handle of 0 has no seal, as in the files of earlier releases."""
    if not handle.is_meta and (seal := seal_of(entry)) and handle.tolist() not in ([0], [seal]):
        raise RuntimeError(
            f"load_state_dict: {prefix}handle was not saved with the rows in {prefix}_extra_state. "
            "If you have averaged state dicts, the rows were left out; average what table.items() "
            "gives, or take both entries from one state dict to keep its rows"
        )
