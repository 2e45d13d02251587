"""Warnings for training that runs, but probably not as the user meant."""

import gc
import warnings
from collections.abc import Callable

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from stepwell._tensors import local
from stepwell.optim._bookkeeping import Bookkeeping
from stepwell.optim._options import Group
from stepwell.optim._status import Status

# A dynamic loss scale needs 16 skips to fall from its start to 1.
_SKIPS_BEFORE_WARNING = 20


def _is_training(groups: list[Group]) -> bool:
    """Distributed checkpoints make the state by a step of their own, with an lr of 0."""
    moves = any(isinstance(group["lr"], Tensor) or group["lr"] for group in groups)
    return moves and any(p.grad is not None for group in groups for p in group["params"])


def drop_unclaimed_loss_scale(groups: list[Group], books: Bookkeeping) -> None:
    """Turns off a loss scale that only a checkpoint has asked for, as the loss was not scaled."""
    if not _is_training(groups):
        return
    books.loss_scale_is_unclaimed = False
    if groups[0]["loss_scale"] is not None:
        for group in groups:
            group["loss_scale"] = None
        warnings.warn(
            "the checkpoint's loss_scale is turned off, as scale() has not been called; "
            "pass loss_scale to the optimizer to keep it, or loss_scale=None to drop it silently",
            stacklevel=1,
        )


def warn_if_unscaled(groups: list[Group], books: Bookkeeping) -> None:
    """Call it before the step, since the user may have made warnings into errors."""
    if books.has_scaled or books.has_warned_of_scale or groups[0]["loss_scale"] is None:
        return
    if _is_training(groups):
        books.has_warned_of_scale = True
        warnings.warn(
            "step() divides gradients by loss_scale, but scale() has not been called; "
            "use optimizer.scale(loss).backward()",
            stacklevel=1,
        )


def warn_if_replaced(groups: list[Group], books: Bookkeeping) -> None:
    """After a step without any gradient, warns if models have given up the optimizer's parameters.

    Such a step may be meant, and a parameter does not know its module. So this searches all of
    Python's objects, which takes up to a second, and does so only when the count has doubled.
    """
    count = books.steps_without_gradients = books.steps_without_gradients + 1
    own = [p for group in groups for p in group["params"] if p.requires_grad]
    if count & (count - 1) or not own:
        return
    modules = (each for each in gc.get_objects() if issubclass(type(each), Module))
    built = (module for module in modules if "training" in vars(module))
    held = [p for module in built for p in Module.parameters(module, recurse=False)]
    shapes = {p.shape for p in own if not is_lazy(p)}
    if set(map(id, held)).isdisjoint(map(id, own)) and any(
        p.is_leaf and p.grad is not None and p.shape in shapes for p in held
    ):
        warnings.warn(
            "step() has trained nothing: no parameter of this optimizer has a gradient, as the "
            "model's parameters were replaced after it was built. Build the optimizer after calls "
            "such as load_adapter(), fully_shard() and load_state_dict(assign=True), or let "
            "stepwell.trainers.attach build it",
            RuntimeWarning,
            stacklevel=1,
        )


def warn_of_long_skips(
    groups: list[Group], books: Bookkeeping, status: Status, name_of: Callable[[int], str]
) -> None:
    """Warns after a long run of skips, and again each time that the run has doubled."""
    streak, culprit = status.skipped_streak, status.first_nonfinite
    if streak < books.skips_warned_of:
        books.skips_warned_of = 0
    if streak < _SKIPS_BEFORE_WARNING or streak < 2 * books.skips_warned_of:
        return
    books.skips_warned_of = streak
    # GradScaler found it, and no pass of ours looked. Looking now would wait for a GPU.
    if culprit is None and status.on_device is None:
        grads = (p.grad for group in groups for p in group["params"])
        faults = (g is not None and not local(g).to_dense().isfinite().all() for g in grads)
        culprit = next((i for i, fault in enumerate(faults) if fault), None)
    cause = "" if culprit is None else f": the gradient of {name_of(culprit)} is not finite"
    warnings.warn(f"{streak} steps in a row were skipped{cause}", RuntimeWarning, stacklevel=1)
