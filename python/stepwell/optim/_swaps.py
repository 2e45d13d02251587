"""Putting other values into the weights for a while: their moving average."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepwell import _torch_private
from stepwell._process_groups import is_running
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


def zero_wrapper(optimizer: Optimizer) -> Any:
    """The ZeroRedundancyOptimizer whose `optim` this is, or None. Other ranks own the rest."""
    books = optimizer._books
    if books.zero_wrapper is None and is_running():
        found = _torch_private.zero_wrapper_of(optimizer)
        books.zero_wrapper = (lambda: None) if found is None else weakref.ref(found)
    return books.zero_wrapper and books.zero_wrapper()


def require_all_averages(optimizer: Optimizer, what: str) -> None:
    require_average(optimizer, what)
    if zero_wrapper(optimizer):
        raise RuntimeError(
            f"{what}: under ZeroRedundancyOptimizer a rank has only some of the averages; save "
            "model.state_dict() within averaged(), which all ranks must enter"
        )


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
    wrapper = zero_wrapper(optimizer)
    kept: dict[Tensor, Tensor] = {}

    def restore() -> None:
        with books.lock:
            uninterrupted(lambda: _fill(optimizer, kept, False))

    try:
        with books.lock:
            params = (p for group in optimizer.param_groups for p in group["params"])
            averages = {p: own for p in params if (own := average_of(optimizer, p)) is not None}
            # With copies of the other ranks' weights too, a rank can leave on its own.
            swapped = (
                [p for g in wrapper.param_groups for p in g["params"]] if wrapper else averages
            )
            kept = {p: local(p).detach().clone() for p in swapped}
            uninterrupted(lambda: _fill(optimizer, averages, True))
            if wrapper:
                _torch_private.broadcast_weights_of_zero(wrapper)
        yield
    finally:
        try:
            restore()
        except BaseException:  # Ctrl-C may have come before the signals were held.
            restore()
            raise
