"""The gradients of a module's forward passes, as they wait for a step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._rows import Floats, Rows
from stepwell._tensors import why_unreadable
from stepwell.table import Table

# Up to this many floats, copying a gradient is quicker than watching over it.
_MOST_COPIED = 2**13


class Record:
    """One forward pass, and the gradient of its output."""

    __slots__ = ("_grad", "_version", "has_graph", "pass_")

    def __init__(self, pass_: _native.ForwardPass, grad: Floats | Tensor, has_graph: bool) -> None:
        """An array becomes the record's own. A tensor is borrowed from the running backward pass,
        and must be float32 on the CPU."""
        self.pass_, self._grad = pass_, grad
        self.has_graph = has_graph  # Whether it comes from a pass with `create_graph=True`.
        if isinstance(grad, np.ndarray):
            return
        if grad.numel() <= _MOST_COPIED:
            self._grad = (grad.detach() if grad.requires_grad else grad).numpy().copy()
        else:
            self._grad = grad = grad.contiguous()
            self._version = _torch_private.version_of(grad)
            _torch_private.after_backward(self._unshare)

    def _unshare(self) -> None:
        """Copies the gradient if autograd has also made its memory a dense parameter's `.grad`."""
        grad = self._grad
        assert isinstance(grad, Tensor)
        if _torch_private.shares_memory(grad) and self._is_intact(grad):
            self._grad = grad.detach().clone().numpy()

    def _is_intact(self, grad: Tensor) -> bool:
        unwritten = _torch_private.version_of(grad) == self._version
        return unwritten and (_native.is_plain_tensor(grad) or not why_unreadable(grad))

    def read(self) -> tuple[_native.ForwardPass, Floats]:
        """The text of a ValueError continues "the table ..."."""
        grad = self._grad
        if isinstance(grad, np.ndarray):
            return self.pass_, grad
        if not self._is_intact(grad):
            raise ValueError(
                "has a gradient that was overwritten in place, or freed, after backward()"
            )
        return self.pass_, grad.detach().numpy()

    def scaled(self, factor: float) -> Record:
        values = torch.from_numpy(self.read()[1]) * factor
        return Record(self.pass_, values.numpy(), self.has_graph)


def summed(records: Sequence[Record], tables: Sequence[Rows]) -> Record:
    """One record with each id's sum, which gives the same step in no more memory than the rows."""
    all_keys, all_sums, all_dropped = [], [], []
    packed = _native.pack_gradients([record.read() for record in records], 1, 1.0)
    for table, (keys, sums, _, dropped) in zip(tables, packed, strict=True):
        kept = table.contains(keys) if isinstance(table, Table) else slice(None)  # Not evicted.
        all_keys.append(keys[kept])
        all_sums.append(sums[kept].ravel())
        all_dropped.append(dropped + len(keys) - len(all_keys[-1]))
    pass_ = records[0].pass_.with_keys(all_keys, all_dropped)
    pass_.hold_rows_of([record.pass_ for record in records])
    return Record(pass_, np.concatenate(all_sums), any(record.has_graph for record in records))
