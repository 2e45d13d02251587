"""Putting an average into the weights: the moving one for a while, or schedule-free's for good.

The arithmetic is in C++. Each switch is one native call, which checks everything before it writes.
"""

import functools
from collections.abc import Container, Iterator

import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._signals import uninterrupted
from stepwell._tensors import any_is_dtensor, local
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
    if any_is_dtensor(params):
        _torch_private.reshard(params)


def _refuse_fsdp1(contents: Contents) -> None:
    if any(map(_torch_private.is_flattened_by_fsdp, contents.params())):
        raise TypeError(
            f"{contents.operation}: FullyShardedDataParallel would go on with its own copy of the "
            "old weights; use fully_shard, or load the checkpoint into a model that is not wrapped"
        )


def has_moving_average(groups: list[Group]) -> bool:
    return any(group.get("ema_decay") is not None for group in groups)


def _moving_average_of(contents: Contents, member: Member) -> Tensor | None:
    """None before the parameter's first step, and in a group without `ema_decay`."""
    average: Tensor | None = contents.state.get(member.param, {}).get(_keys.AVERAGE)
    if average is None or not contents.has_average(member) or _state.is_unset(average):
        return None
    # The model may have been moved or cast since the last step.
    return average.to(member.param.device, _state.torch_dtype(_state.wide_dtype(member.param)))


def _average_or_weight(contents: Contents, member: Member) -> Tensor:
    if (average := _moving_average_of(contents, member)) is not None:
        return average.clone()
    return _masters.checked_value_of(contents, member)


def in_fp32(contents: Contents, wanted: Container[int] | None, averaged: bool) -> dict[int, Tensor]:
    """By id() of each dense parameter, or of those in `wanted`: its master or its average."""
    ask = _average_or_weight if averaged else _masters.checked_value_of
    return _native.fp32_weights(contents, wanted, averaged, ask)


def averaged(contents: Contents, parts: Parts) -> Iterator[None]:
    """It yields once, with the averages in place. Masters stay, so only weights need a copy."""
    guard, wrapper = parts.guard, _zero.wrapper_around(contents, parts)
    _refuse_fsdp1(contents)
    # With copies of the other ranks' weights too, a rank can leave on its own.
    own, groups = (set(contents.params()), wrapper.param_groups) if wrapper else (set(), ())
    weights = [p for group in groups for p in group["params"] if p not in own]
    copies = [p.detach().clone() for p in weights]

    def swap_in() -> None:
        _native.swap_in_average(contents, _moving_average_of, weights, copies)

    def swap_back() -> None:
        try:
            _native.swap_back(weights, copies)
        except ValueError:  # The model may have been moved or cast meanwhile.
            pairs = zip(weights, copies, strict=True)
            _native.swap_back(weights, [local(copy).to(local(p)) for p, copy in pairs])

    def swap(is_in: bool) -> None:
        with guard.lock:
            if guard.is_averaged != is_in:
                swap_in() if is_in else swap_back()
                guard.is_averaged = is_in
                _weights_have_changed(weights)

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


def switch(
    contents: Contents, parts: Parts, due: set[int], train: bool, for_autograd: bool
) -> None:
    """Shows schedule-free's training point y, or its average x, in the groups that are `due`.

    Each follows from the other and z, but only within rounding. So in eval mode the state keeps y.
    """
    wrapper = _zero.wrapper_around(contents, parts)
    if not train or any(_keys.TRAINING_POINT in state for state in contents.state.values()):
        _refuse_fsdp1(contents)
    parts.masters.settle(contents)

    def conformed(_: Contents, member: Member) -> _state.State:
        return contents.conformed(member, contents.state[member.param])

    def write() -> None:
        try:
            states = _native.switch_mode(contents, due, train, None)
        except (KeyError, TypeError, ValueError):  # The model may have been moved or cast.
            states = _native.switch_mode(contents, due, train, conformed)
        contents.state.update(states)
        for index in due:
            contents.groups[index]["train_mode"] = train
            if wrapper:  # It saves its own copy of the groups, and steps with that.
                wrapper.param_groups[index]["train_mode"] = train
        _weights_have_changed(list(states), for_autograd=for_autograd)

    uninterrupted(write)
    if wrapper:
        _torch_private.broadcast_weights_of_zero(wrapper)
