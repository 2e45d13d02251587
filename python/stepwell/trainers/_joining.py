"""What attaching means for an optimizer, whatever the framework."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell import _torch_private
from stepwell._tensors import LINK
from stepwell.optim import _modes, _options
from stepwell.optim._base import Optimizer
from stepwell.trainers._mixins import mix_in
from stepwell.trainers._scaler import ScalerMixin

_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer")


def unwrapped(optimizer: Any) -> Optimizer | None:
    """The Stepwell optimizer within Accelerate's or Lightning's wrappers, if there is one."""
    while any(base.__name__ in _WRAPPERS for base in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer if isinstance(optimizer, Optimizer) else None


def ours_among(optimizers: Sequence[Any], advice: str = "") -> list[Optimizer]:
    """Refuses a list that has only other libraries' optimizers, as attaching would do nothing."""
    ours = [found for each in optimizers if (found := unwrapped(each))]
    if optimizers and not ours:
        kind = type(getattr(optimizers[0], "optimizer", optimizers[0]))
        raise TypeError(
            f"attach: the optimizer must be one of stepwell.optim, got {kind.__module__}."
            f"{kind.__name__}{advice}"
        )
    return ours


def check_options(options: dict[str, Any]) -> None:
    """For an optimizer that the user builds, only our own options can still be set."""
    if unknown := [name for name in options if name not in _options.DEFAULTS]:
        raise TypeError(
            f"attach: {unknown[0]} is not one of Stepwell's options; as you build the optimizer, "
            "choose its class and settings there"
        )


def refuse_back_end(name: str) -> None:
    raise ValueError(
        f"attach: {name} is not supported, as it steps or clips in its own way; use one process, "
        "DDP or FSDP"
    )


def join(optimizer: Optimizer, options: dict[str, Any], scaler: Any) -> None:
    """`scaler` is the trainer's GradScaler, or None."""
    optimizer._set_options(options)
    forget_open_step(optimizer)
    if scaler is not None and optimizer._in_backward:
        raise ValueError(
            "attach: in_backward=True cannot work under the trainer's GradScaler; train in bf16, "
            "or with fp16 weights and loss_scale=DynamicLossScale()"
        )
    if scaler is not None:
        mix_in(scaler, ScalerMixin)
        optimizer.defaults["fused"] = True  # Tells the trainer that the step unscales.


def forget_open_step(optimizer: Optimizer) -> None:
    """An exception or Ctrl-C may have come between the backward pass and the step."""
    books = optimizer._books
    books.trainer_limit = None
    if books.backward_hooks:
        books.backward_hooks.open_step = None


def set_mode(optimizers: Sequence[Any], *, train: bool) -> None:
    """Calls `train()` or `eval()` on those of ours that are schedule-free."""
    for optimizer in filter(None, map(unwrapped, optimizers)):
        _modes.switch(optimizer, train)


def scaled(loss: Tensor, optimizers: Sequence[Optimizer]) -> Tensor:
    """The loss times the optimizer's own `loss_scale`, if it has one."""
    scaling = [each for each in optimizers if each.param_groups[0]["loss_scale"] is not None]
    if scaling and len(optimizers) > 1:
        raise ValueError(
            "attach: one backward pass can have only one loss_scale, so there must be only one "
            "optimizer; join them with stepwell.optim.Combined"
        )
    return scaling[0].scale(loss) if scaling else loss


def scale_of_gradients(optimizer: Optimizer, scaler: Any) -> float:
    """By how much the gradients are too large now. `scaler` is the trainer's, or None."""
    if scaler is not None and id(optimizer) not in scaler._stepwell_unscaled:
        return float(scaler.get_scale())
    return scaled(torch.ones((), device="cpu"), [optimizer]).item()


def clip_in_next_step(optimizer: Optimizer, limit: float) -> None:
    """The optimizer's own `max_grad_norm` applies as well, so the smaller limit counts."""
    books = optimizer._books
    books.trainer_limit = min(float(limit), books.trainer_limit or float(limit))


def gradient_versions(optimizer: Optimizer) -> list[tuple[int, int]]:
    """Values that differ once a dense parameter's gradient has been edited, replaced or freed."""
    params = (p for group in optimizer.param_groups for p in group["params"])
    grads = (p.grad for p in params if not hasattr(p, LINK))
    return [(id(grad), _torch_private.version_of(grad)) for grad in grads if grad is not None]


def warn_if_edited(optimizer: Optimizer, versions: list[tuple[int, int]]) -> None:
    """`versions` are from the time when the trainer asked for clipping."""
    if gradient_versions(optimizer) not in (versions, []):
        warnings.warn(
            "attach: gradients were changed after the call to clip them. That call only notes the "
            "limit, so the norm and the clipping are those of the changed gradients; change them "
            "before the call, or in register_hook",
            RuntimeWarning,
            stacklevel=1,
        )


def check_has_clipped(optimizer: Optimizer, limit: float) -> None:
    """With in_backward=True, a trainer's call to clip comes when the updates have been made."""
    own = optimizer.param_groups[0]["max_grad_norm"]
    limits = [each for each in (own, optimizer._books.trainer_limit) if each]
    if not limits or min(limits) > limit:
        raise RuntimeError(
            "attach: in_backward=True has already used these gradients, so it is too late to clip "
            f"them; give the optimizer max_grad_norm={limit}"
        )


@contextlib.contextmanager
def accumulating(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(optimizer.no_step())
        yield


@contextlib.contextmanager
def stepping_in_backward(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Around a trainer's own backward pass. Others, as a callback's, must not update weights."""
    try:
        for optimizer in optimizers:
            optimizer._books.waits_for_trainer = False
        yield
    finally:
        for optimizer in optimizers:
            optimizer._books.waits_for_trainer = True


def refuse_clipping_by_value(optimizers: Sequence[Optimizer]) -> None:
    """It would act on scaled gradients, and hide their overflows from the step, or find none."""
    if any(each._in_backward for each in optimizers):
        raise ValueError("attach: with in_backward=True, gradients can be clipped only by norm")
    if any(each.param_groups[0]["loss_scale"] is not None for each in optimizers):
        raise ValueError("attach: with loss_scale, gradients can be clipped only by norm")


def has_exactly(optimizer: Optimizer, params: Iterable[Tensor]) -> bool:
    """Whether the optimizer's next step covers the gradients of `params`, and no others."""
    own = (p for group in optimizer.param_groups for p in group["params"])
    if optimizer._in_backward:  # The gradients are gone.
        return {id(p) for p in own if p.requires_grad} == {id(p) for p in params if p.requires_grad}
    return _with_gradients(own) == _with_gradients(params)


def _with_gradients(params: Iterable[Tensor]) -> set[int]:
    return {id(p) for p in params if p.grad is not None}
