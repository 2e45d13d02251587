"""What attaching means for an optimizer, whatever the framework."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from stepwell.optim import _options
from stepwell.optim._base import Optimizer
from stepwell.trainers._mixins import mix_in
from stepwell.trainers._scaler import ScalerMixin

_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer")


def unwrapped(optimizer: Any) -> Optimizer | None:
    """The Stepwell optimizer within Accelerate's or Lightning's wrappers, if there is one."""
    while any(base.__name__ in _WRAPPERS for base in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer if isinstance(optimizer, Optimizer) else None


def ours_among(optimizers: Sequence[Any]) -> list[Optimizer]:
    """Refuses a list that has only other libraries' optimizers, as attaching would do nothing."""
    ours = [found for each in optimizers if (found := unwrapped(each))]
    if optimizers and not ours:
        kind = type(getattr(optimizers[0], "optimizer", optimizers[0]))
        raise TypeError(
            f"attach: the optimizer must be one of stepwell.optim, got {kind.__module__}."
            f"{kind.__name__}"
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
    if scaler is not None:
        mix_in(scaler, ScalerMixin)
        optimizer.defaults["fused"] = True  # Tells the trainer that the step unscales.


def scaled(loss: Tensor, optimizers: Sequence[Optimizer]) -> Tensor:
    """The loss times the optimizer's own `loss_scale`, if it has one."""
    scaling = [each for each in optimizers if each.param_groups[0]["loss_scale"] is not None]
    if scaling and len(optimizers) > 1:
        raise ValueError(
            "attach: one backward pass can have only one loss_scale, so there must be only one "
            "optimizer; join them with stepwell.optim.Combined"
        )
    return scaling[0].scale(loss) if scaling else loss


def clip_in_next_step(optimizer: Optimizer, limit: float) -> None:
    """The optimizer's own `max_grad_norm` applies as well, so the smaller limit counts."""
    books = optimizer._books
    books.trainer_limit = min(float(limit), books.trainer_limit or float(limit))


def refuse_clipping_by_value(optimizers: Sequence[Optimizer]) -> None:
    """It would act on scaled gradients, and hide their overflows from the step."""
    if any(each.param_groups[0]["loss_scale"] is not None for each in optimizers):
        raise ValueError("attach: with loss_scale, gradients can be clipped only by norm")


def has_exactly(optimizer: Optimizer, params: Iterable[Tensor]) -> bool:
    """Whether the optimizer's next step covers the gradients of `params`, and no others."""
    own = (p for group in optimizer.param_groups for p in group["params"])
    return _with_gradients(own) == _with_gradients(params)


def _with_gradients(params: Iterable[Tensor]) -> set[int]:
    return {id(p) for p in params if p.grad is not None}
