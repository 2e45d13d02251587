"""Putting an average into the weights: the moving one for a while, or schedule-free's for good.

The arithmetic is in C++. Each switch is one native call, which checks everything before it writes.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._signals import uninterrupted
from stepwell._tensors import is_dtensor, local
from stepwell.optim import _keys, _masters, _state, _zero
from stepwell.optim._contents import Contents, Member
from stepwell.optim._options import Group
from stepwell.optim._parts import Parts

SCHEDULE_FREE = "AdamWScheduleFree"


def _weights_have_changed(params: list[Tensor], *, for_autograd: bool = True) -> None:
    """Autocast and FSDP2 may keep copies of weights, and expect them to change only in a step."""
    if for_autograd:
        torch.autograd.graph.increment_version(params)
    torch.clear_autocast_cache()
    if any(map(is_dtensor, params)):
        _torch_private.reshard(params)


def _refuse_fsdp1(contents: Contents, params: Iterable[Tensor]) -> None:
    if any(map(_torch_private.is_flattened_by_fsdp, params)):
        raise TypeError(
            f"{contents.operation}: FullyShardedDataParallel would go on with its own copy of the "
            "old weights; use fully_shard, or load the checkpoint into a model that is not wrapped"
        )


def has_moving_average(groups: list[Group]) -> bool:
    return any(group.get("ema_decay") is not None for group in groups)


def moving_average_of(contents: Contents, member: Member) -> Tensor | None:
    """None before the parameter's first step, and in a group without `ema_decay`."""
    average: Tensor | None = contents.state.get(member.param, {}).get(_keys.AVERAGE)
    if average is None or not contents.has_average(member) or _state.is_unset(average):
        return None
    # The model may have been moved or cast since the last step.
    return average.to(member.param.device, _state.torch_dtype(_state.wide_dtype(member.param)))


def average_or_weight(contents: Contents, member: Member) -> Tensor:
    if (average := moving_average_of(contents, member)) is not None:
        return average.clone()
    return _masters.checked_value_or_weight(contents, member)


@contextlib.contextmanager
def averaged(contents: Contents, parts: Parts) -> Iterator[None]:
    """The masters stay as they are, so only the weights themselves need a copy."""
    guard, wrapper = parts.guard, _zero.wrapper_around(contents, parts)
    averages = {each.param: moving_average_of(contents, each) for each in contents.members()}
    params = [p for p, average in averages.items() if average is not None]
    _refuse_fsdp1(contents, averages)
    swaps = [(local(p), local(averages[p]), torch.empty_like(local(p))) for p in params]
    # With copies of the other ranks' weights too, a rank can leave on its own.
    groups = wrapper.param_groups if wrapper else ()
    others = [p for group in groups for p in group["params"] if p not in averages]
    copies = [copy for _, _, copy in swaps] + [p.detach().clone() for p in others]

    def kept() -> list[tuple[Tensor, Tensor]]:
        """The model may have been moved or cast meanwhile."""
        return [(local(p), c.to(local(p))) for p, c in zip(params + others, copies, strict=True)]

    def swap(is_in: bool) -> None:
        with guard.lock:
            if guard.is_averaged != is_in:
                _native.swap_in_average(swaps) if is_in else _native.swap_back(kept())
                guard.is_averaged = is_in
                _weights_have_changed(params + others)

    try:
        uninterrupted(functools.partial(swap, True))
        if wrapper:
            _torch_private.broadcast_weights_of_zero(wrapper)
        yield
    finally:
        try:
            uninterrupted(functools.partial(swap, False))
        finally:  # Ctrl-C may have come before the signals were held.
            swap(False)


def groups_to_switch(contents: Contents, train: bool) -> set[int]:
    pairs = enumerate(zip(contents.names, contents.groups, strict=True))
    return {i for i, (name, g) in pairs if name == SCHEDULE_FREE and g["train_mode"] != train}


def _switched(
    contents: Contents, member: Member, state: _state.State, train: bool
) -> tuple[_state.State, Any]:
    """The state after the switch, and the native call's arguments.

    The state is a new dict, so that a `state_dict()` from eval mode keeps its y.
    """
    param, key, state = member.param, _keys.TRAINING_POINT, dict(state)
    if not train:
        state[key] = _state.empty_like(param, _state.wide_dtype(param))
    y = state.pop(key, None) if train else state[key]
    name = param.itemsize == 2 and _keys.MASTERS.get(contents.spec(member).master_dtype)
    master = local(state[name]) if name else None
    checksum = state[_keys.CHECKSUM] if name == _keys.REMAINDER else None
    beta1 = contents.groups[member.group]["betas"][0]
    return state, (local(param), master, checksum, local(state["z"]), local(y), beta1)


def switch(contents: Contents, parts: Parts, train: bool, *, for_autograd: bool = True) -> None:
    """Shows schedule-free's training point y, or its average x.

    Each follows from the other and z, but only within rounding. So in eval mode the state keeps y.
    """
    due, wrapper = groups_to_switch(contents, train), _zero.wrapper_around(contents, parts)
    if not train or any(_keys.TRAINING_POINT in state for state in contents.state.values()):
        _refuse_fsdp1(contents, (p for group in contents.groups for p in group["params"]))
    parts.masters.settle(contents)
    held = ((m, contents.state.get(m.param, {})) for m in contents.members() if m.group in due)
    stepped = [(m, state) for m, state in held if "z" in state and float(state.get("step", 1)) > 0]
    params = [member.param for member, _ in stepped]

    def show(states: Iterable[tuple[Member, _state.State]]) -> list[_state.State]:
        changes = [_switched(contents, member, state, train) for member, state in states]
        native = _native.show_training_point if train else _native.show_average
        native([arguments for _, arguments in changes])
        return [state for state, _ in changes]

    def write() -> None:
        try:
            states = show(stepped)
        except (KeyError, TypeError, ValueError):  # The model may have been moved or cast.
            states = show((member, contents.conformed(member, state)) for member, state in stepped)
        contents.state.update(zip(params, states, strict=True))
        for index in due:
            contents.groups[index]["train_mode"] = train
            if wrapper:  # It saves its own copy of the groups, and steps with that.
                wrapper.param_groups[index]["train_mode"] = train
        _weights_have_changed(params, for_autograd=for_autograd)

    uninterrupted(write)
    if wrapper:
        _torch_private.broadcast_weights_of_zero(wrapper)
