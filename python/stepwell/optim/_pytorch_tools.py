"""Joins an optimizer to those of PyTorch's tools that work on it without telling it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stepwell._process_groups import is_running
from stepwell.optim import _zero

if TYPE_CHECKING:
    from stepwell.optim._base import Optimizer


def watch(optimizer: Optimizer) -> None:
    if is_running():
        _zero.watch_for_wrapper(optimizer)
