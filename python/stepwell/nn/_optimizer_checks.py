"""Checks that run before the step of every optimizer in the process, ours or not."""

import functools
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stepwell._process_groups import has_several_ranks
from stepwell._tensors import LINK
from stepwell.optim._base import Optimizer
from stepwell.optim._tables import link_of

# The backward passes through tables that other Ray workers train too, and how many there had been
# at each optimizer's last step. One that steps between such passes is taken to train that model.
_shared_passes = 0
_at_last_step: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    """Called when the first table module is made, so that other programs' steps pay nothing."""
    register_optimizer_step_pre_hook(_before_step)


def count_shared_pass() -> None:
    global _shared_passes
    _shared_passes += 1


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    # ZeroRedundancyOptimizer has ours as `optim`, with only some parameters, and its own refusal.
    if not isinstance(vars(optimizer).get("optim", optimizer), Optimizer):
        _refuse_handles(optimizer)
    if _shared_passes:
        _refuse_unshared_weights(optimizer)


def _refuse_handles(optimizer: torch.optim.Optimizer) -> None:
    """A native kernel would update the handle's one element, and never raise.

    An optimizer whose handles one of ours holds too is taken to be a wrapper around that one.
    """
    for group in optimizer.param_groups:
        for p in group["params"]:
            if hasattr(p, LINK) and _lacks_our_optimizer(p):
                raise ValueError(
                    f"{type(optimizer).__module__}.{type(optimizer).__name__} cannot train a "
                    "stepwell.nn table: give its handle to a stepwell.optim optimizer, or freeze it"
                )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _lacks_our_optimizer(handle: torch.Tensor) -> bool:
    return handle.requires_grad and not link_of(handle).optimizers


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse_unshared_weights(optimizer: torch.optim.Optimizer) -> None:
    # Workers that have formed a process group are taken to share their dense weights through it.
    if _at_last_step.get(optimizer, _shared_passes) != _shared_passes and not has_several_ranks():
        for p in (p for group in optimizer.param_groups for p in group["params"]):
            link = getattr(p, LINK, None)
            if p.grad is not None and not (link and (link.local or link.table_sets.are_shared)):
                raise RuntimeError(
                    "step: other workers train this one's table through a parameter server, but "
                    "not its other weights, which would drift apart. Use DistributedDataParallel, "
                    "or freeze them. If each worker is to have its own, or you average them "
                    "yourself, build the table's module with local=True"
                )
    _at_last_step[optimizer] = _shared_passes
