"""Reading the masters in an optimizer's state, also beside a weight that is no longer 16-bit.

That comes of `model.float()`, or of loading 16-bit state beside fp32 weights. The load cannot write
the weights, since the model's own load may follow it. So the master stays in the state, and the
next step begins by moving it into the weight.
"""

from __future__ import annotations

import operator
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepwell import _native
from stepwell._native import DType
from stepwell._tensors import local, readable
from stepwell.optim import _state

if TYPE_CHECKING:
    from stepwell.optim._base import Optimizer

_WEIGHT_DTYPES = {DType.int16: torch.bfloat16, DType.float32: torch.float16}  # By master's dtype.
_dtype_of = operator.attrgetter("dtype")


@torch.no_grad()
def _with_leftover_master(param: Tensor, state: _state.State) -> Tensor:
    """A copy of an fp32 or fp64 weight. Elements that are still 16-bit values get their master."""
    result, kind = param.detach().clone(), _state.leftover_master(state, param)
    if (master := _state.master_of(state, kind, param)) is not None:
        weight = local(result)
        rounded = weight.to(_WEIGHT_DTYPES[kind])
        exact = torch.empty_like(weight, dtype=torch.float32)
        _native.read_master(rounded, master, exact)
        weight.copy_(torch.where(rounded == weight, exact, weight))
    return result


def _with_master(p: Tensor, state: _state.State, kind: DType) -> Tensor:
    weight = readable("master_weight: the weight", local(p))
    if p.dtype not in _WEIGHT_DTYPES.values():
        return _with_leftover_master(p, state)
    value = torch.empty_like(p, dtype=torch.float32)
    _native.read_master(weight, _state.master_of(state, kind, p), local(value))
    return value


def value_of(p: Tensor, state: _state.State) -> Tensor:
    """A copy of the weight, with the master in `state`, which must be in its group's form."""
    kinds = (kind for kind, dtype in _WEIGHT_DTYPES.items() if dtype == p.dtype)
    return _with_master(p, state, next(kinds, DType.none))


def master_weight(optimizer: Optimizer, p: Tensor) -> Tensor:
    index = optimizer._books.group_index_of(p, optimizer.param_groups)
    kind = optimizer._state_spec(index, optimizer.param_groups[index], p).master_dtype
    return _with_master(p, optimizer.state.get(p, {}), kind)


class LeftoverMasters:
    """Finds the masters of weights that have become wider. A steady step reads no state for it."""

    def __init__(self) -> None:
        self._owners: list[Tensor] = []  # The parameters that have a master.
        self._dtypes: list[torch.dtype] | None = None  # Theirs, when they were found.

    def state_has_changed(self) -> None:
        self._dtypes = None

    def move_into_weights(self, states: MutableMapping[Any, Any]) -> None:
        """It leaves `master_weight()` as it was, and may be interrupted and repeated."""
        if self._dtypes == list(map(_dtype_of, self._owners)):
            return
        self._dtypes, self._owners = None, []
        for param, state in list(states.items()):
            if not (isinstance(param, Tensor) and state and _state.MASTER_KEYS & state.keys()):
                continue
            if _state.leftover_master(state, param) == DType.none:
                self._owners.append(param)
                continue
            local(param).data.copy_(local(_with_leftover_master(param, state)))
            for key in _state.MASTER_KEYS:
                state.pop(key, None)
        self._dtypes = list(map(_dtype_of, self._owners))
