"""Putting other values into the weights for a while: their moving average."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stepwell import _torch_private
from stepwell._signals import uninterrupted
from stepwell._tensors import is_dtensor, local
from stepwell.optim._state import AVERAGE

if TYPE_CHECKING:
    from stepwell.optim._base import Optimizer


def drop_copies_of_weights(optimizer: Optimizer) -> None:
    """Autocast and FSDP2 may keep copies of weights, and expect them to change only in a step."""
    torch.clear_autocast_cache()
    if any(is_dtensor(p) for group in optimizer.param_groups for p in group["params"]):
        _torch_private.reshard_all_of_fsdp2()


def require_average(optimizer: Optimizer, what: str) -> None:
    optimizer._refuse_if_member(what)
    if all(group.get("ema_decay") is None for group in optimizer.param_groups):
        raise RuntimeError(f"{what}: this optimizer keeps no average; give it ema_decay")


def average_of(optimizer: Optimizer, param: Tensor) -> Tensor | None:
    """None before the parameter's first step, and in a group without `ema_decay`."""
    groups = optimizer.param_groups
    has_one = groups[optimizer._books.group_index_of(param, groups)].get("ema_decay") is not None
    return optimizer.state.get(param, {}).get(AVERAGE) if has_one else None


@torch.no_grad()
def _fill(optimizer: Optimizer, values: dict[Tensor, Tensor], is_averaged: bool) -> None:
    optimizer._books.is_averaged = is_averaged
    for param, value in values.items():
        local(param).copy_(local(value))
    drop_copies_of_weights(optimizer)


@contextlib.contextmanager
def averaged(optimizer: Optimizer) -> Iterator[None]:
    """The masters stay as they are, so only the weights themselves need a copy."""
    require_average(optimizer, "averaged()")
    books = optimizer._books
    if books.is_averaged:
        yield
        return
    kept: dict[Tensor, Tensor] = {}
    try:
        with books.lock:
            params = (p for group in optimizer.param_groups for p in group["params"])
            averages = {p: own for p in params if (own := average_of(optimizer, p)) is not None}
            kept = {p: local(p).detach().clone() for p in averages}
            uninterrupted(lambda: _fill(optimizer, averages, True))
        yield
    finally:
        with books.lock:
            uninterrupted(lambda: _fill(optimizer, kept, False))
