"""Checks that run before the step of every optimizer in the process, ours or not."""

import functools
import warnings
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stepwell._process_groups import has_several_ranks
from stepwell._tensors import LINK
from stepwell.optim._base import Optimizer
from stepwell.optim._tables import link_of

# The links that train rows together with other Ray workers: whether each has yet to warn.
_shared_with_workers: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    """Called when the first table module is made, so that other programs' steps pay nothing."""
    register_optimizer_step_pre_hook(_before_step)


def warn_if_dense_weights_train(link: object) -> None:
    """From now on, a step over dense weights warns once that the other workers do not see it."""
    _shared_with_workers.setdefault(link, True)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    # ZeroRedundancyOptimizer has ours as `optim`, with only some parameters, and its own refusal.
    if not isinstance(vars(optimizer).get("optim", optimizer), Optimizer):
        _refuse_handles(optimizer)
    if _shared_with_workers:
        _check_dense_weights(optimizer)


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
def _check_dense_weights(optimizer: torch.optim.Optimizer) -> None:
    # Workers that have formed a process group are taken to share their dense weights through it.
    if not any(_shared_with_workers.values()) or has_several_ranks():
        return
    params = (p for group in optimizer.param_groups for p in group["params"])
    if any(not hasattr(p, LINK) and p.requires_grad for p in params):
        _shared_with_workers.update(dict.fromkeys(_shared_with_workers, False))
        warnings.warn(
            "this worker trains a table that it shares with others through a parameter server, "
            "and dense weights that it does not share, so each worker's will drift apart. Wrap "
            "the model in DistributedDataParallel, or freeze the dense weights",
            stacklevel=1,
        )
