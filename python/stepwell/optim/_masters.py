"""The fp32 value of a 16-bit weight: reading it, setting it, and keeping it through a cast."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell import _native
from stepwell._native import DType
from stepwell._signals import uninterrupted
from stepwell._tensors import local, readable
from stepwell.optim import _keys, _state
from stepwell.optim._contents import Contents, Member

_WEIGHT_DTYPES = {DType.int16: torch.bfloat16, DType.float32: torch.float16}  # By master's dtype.
_dtype_of = operator.attrgetter("dtype")


def _kind_in(state: Mapping[str, Any]) -> DType:
    return next((kind for kind, key in _keys.MASTERS.items() if key in state), DType.none)


def _is_stale(narrow: Tensor, master: Tensor, state: Mapping[str, Any]) -> bool:
    """Whether a bf16 weight has been overwritten since its remainder was stored."""
    checksum = _state.checksum_in(state, narrow)
    if master.dtype != torch.int16 or checksum is None or not (stored := checksum.item()):
        return False
    return _native.master_checksum(narrow, master) != stored and bool(master.any())


def value_of(param: Tensor, state: Mapping[str, Any]) -> Tensor:
    """A copy of the weight in 32 bits or more, as the next step will take it.

    After a cast the master is of another type than the weight. It then counts for the elements that
    still have the values which it belongs to.
    """
    weight = readable("master_weight: the weight", local(param)).detach()
    result: Tensor = _native.empty_like(param, _state.wide_dtype(param))
    master, own = _state.master_in(state, kind := _kind_in(state), param), local(result)
    if master is None or param.is_complex():
        own.copy_(weight)
    elif param.dtype == _WEIGHT_DTYPES[kind]:
        _native.read_master(weight, master, own)
    else:
        narrow, exact = weight.to(_WEIGHT_DTYPES[kind]), torch.empty_like(own, dtype=torch.float32)
        if param.element_size() > 2 and _is_stale(narrow, master, state):
            master = None
        _native.read_master(narrow, master, exact)
        if kind == DType.float32 and master is not None:  # Rounding to bf16 has changed them all.
            exact = torch.where(master.half().to(weight.dtype) == weight, master, weight)
            narrow = weight
        own.copy_(torch.where(narrow.to(weight.dtype) == weight, exact, weight))
    return result


def checked_value_of(contents: Contents, member: Member) -> Tensor:
    """For the user, who must never get the low bits of one weight with the high of another."""
    param, state = member.param, contents.state.get(member.param, {})
    if param.element_size() == 2 and contents.spec(member).master_dtype == DType.none:
        state = {}
    value = value_of(param, state)
    master = _state.master_in(state, DType.int16, param) if param.dtype == torch.bfloat16 else None
    if master is not None and _is_stale(readable("the weight", local(param)), master, state):
        raise RuntimeError(
            f"{contents.operation}: {contents.name(member.id)} has been overwritten, so its low "
            "bits are those of another weight. Load the optimizer's state that was saved with the "
            "weights; or, to go on from their 16 bits, call "
            "optimizer.load_master_state_dict(model, model.state_dict()). To clamp weights, read "
            "the masters before you clamp"
        )
    return value


def _is_ready(state: Mapping[str, Any], kind: DType, param: Tensor) -> bool:
    """Whether the master of this type is there, and can be written as it is."""
    master = _state.master_in(state, kind, param)
    has_checksum = kind != DType.int16 or _state.checksum_in(state, param) is not None
    return has_checksum and master is not None and master is state[_keys.MASTERS[kind]]


@torch.no_grad()
def store(contents: Contents, member: Member, value: Tensor) -> None:
    """Sets a weight, and its master if it has one, in place.

    It leaves the version counter alone, since inside backward a graph still holds the weight.
    """
    param, spec = member.param, contents.spec(member)
    state, key = contents.state.get(param, {}), _keys.MASTERS.get(spec.master_dtype)
    for other in _keys.OF_MASTERS if key not in state else ():
        state.pop(other, None)
    if key is None:
        local(param).data.copy_(local(value))
        return
    conformed, is_frozen = dict(state), not param.requires_grad
    if not (state.keys() - _keys.OF_MASTERS and _is_ready(state, spec.master_dtype, param)):
        # All of the state, as PyTorch's checkpoint tools take any that is there to be complete.
        conformed = contents.conformed(member, {key: None} | state if is_frozen else state)
    exact, own = local(value).to("cpu", torch.float32), (local(param), local(conformed[key]))
    is_direct = param.is_cpu and _native.is_plain_tensor(own[0]) and not exact.is_set_to(own[1])
    weight, master = own if is_direct else (torch.empty_like(exact, dtype=t.dtype) for t in own)
    _native.split_master(exact, weight, master)
    if not is_direct:
        own[0].data.copy_(weight)
        own[1].copy_(master)
    if key == _keys.REMAINDER:
        conformed[_keys.CHECKSUM].fill_(_native.master_checksum(weight, master))
    contents.state[param].clear()
    contents.state[param].update(conformed)


class Keeper:
    """Brings the state up to date with the weights before a step. A steady step reads none for it.

    A cast of the model leaves masters of the old type, and so does loading state beside weights of
    another type. A load cannot write the weights, as the model's own load may follow it. So such a
    master stays in the state until the next step, which begins by moving it into the weight.
    """

    def __init__(self) -> None:
        self._owners: list[Tensor] = []  # The parameters that have a master.
        self._dtypes: list[torch.dtype] | None = None  # Theirs, when they were found.
        self._has_placeholders = False
        self.is_resuming = False  # Whether state has been loaded since the last step.

    def state_has_changed(self, *, has_placeholders: bool = False) -> None:
        self._dtypes, self._owners = None, []
        self._has_placeholders |= has_placeholders

    def settle(self, contents: Contents) -> None:
        """It leaves each weight's fp32 value as it was."""
        if self._dtypes == list(map(_dtype_of, self._owners)):
            return
        owners = []
        for member in contents.members() if contents.state else ():
            param, state = member.param, contents.state.get(member.param) or {}
            average = state.get(_keys.AVERAGE) if self._has_placeholders else None
            if average is not None and _state.is_unset(average):
                del state[_keys.AVERAGE]
            if (kind := _kind_in(state)) != DType.none and param.dtype != _WEIGHT_DTYPES[kind]:
                uninterrupted(functools.partial(store, contents, member, value_of(param, state)))
            if _kind_in(state) != DType.none:
                owners.append(param)
        self._owners, self._dtypes = owners, list(map(_dtype_of, owners))
        self._has_placeholders = False
