"""What attaching means for an optimizer, whatever the framework."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.optim import _options
from stepwell.optim._control import Control, unwrap
from stepwell.trainers._mixins import mix_in
from stepwell.trainers._scaler import ScalerMixin


def controls_of(optimizers: Iterable[Any]) -> list[Control]:
    """For those that are ours."""
    return [control for each in optimizers if (control := Control.of(each))]


def ours_among(optimizers: Sequence[Any], advice: str = "") -> list[Control]:
    """Refuses a list that has only other libraries' optimizers, as attaching would do nothing."""
    ours = controls_of(optimizers)
    if optimizers and not ours:
        kind = type(unwrap(optimizers[0]))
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


def overrides(hook: str, owners: Iterable[object]) -> bool:
    """Whether any of them has the hook from elsewhere than the framework's base class."""
    return any(sum(hook in vars(each) for each in (o, *type(o).__mro__)) > 1 for o in owners)


def join(control: Control, options: dict[str, Any], scaler: Any, accumulates: bool) -> None:
    """`scaler` is the trainer's GradScaler, or None."""
    # Accumulated gradients take their memory anyway, and the ordinary step clips exactly.
    control.configure(options | ({"in_backward": False} if accumulates else {}))
    control.adopt_loaded_tensors()  # A trainer drops its checkpoint once it has loaded it.
    control.driver.request = None
    if scaler is not None and control.in_backward:
        raise ValueError(
            "attach: in_backward=True cannot work under the trainer's GradScaler; train in bf16, "
            "or with fp16 weights and loss_scale=DynamicLossScale()"
        )
    if scaler is not None:
        mix_in(scaler, ScalerMixin)
        control.optimizer.defaults["fused"] = True  # Tells the trainer that the step unscales.


def scaled(loss: Tensor, controls: Sequence[Control]) -> Tensor:
    """The loss times the optimizer's own `loss_scale`, if it has one."""
    scaling = [each for each in controls if each.option("loss_scale") is not None]
    if scaling and len(controls) > 1:
        raise ValueError(
            "attach: one backward pass can have only one loss_scale, so there must be only one "
            "optimizer; join them with stepwell.optim.Combined"
        )
    return scaling[0].optimizer.scale(loss) if scaling else loss


def scale_of_gradients(control: Control, scaler: Any) -> float:
    """By how much the gradients are too large now. `scaler` is the trainer's, or None."""
    if scaler is not None and id(control.optimizer) not in scaler._stepwell_unscaled:
        return float(scaler.get_scale())
    return scaled(torch.ones((), device="cpu"), [control]).item()


def refuse_scaled_gradients(control: Control, hook: str) -> None:
    """Unscaling fp16 gradients in place would lose the small ones that the scale is there for."""
    if control.option("loss_scale") is not None and not control.in_backward:
        raise ValueError(
            f"attach: with loss_scale, {hook} would see scaled gradients; read the optimizer's "
            "grad_norm after the step instead, or train in bf16 or under the trainer's GradScaler"
        )


def refuse_clipping_by_value(controls: Sequence[Control]) -> None:
    """It would act on scaled gradients, and hide their overflows from the step, or find none."""
    if any(each.in_backward for each in controls):
        raise ValueError("attach: with in_backward=True, gradients can be clipped only by norm")
    if any(each.option("loss_scale") is not None for each in controls):
        raise ValueError("attach: with loss_scale, gradients can be clipped only by norm")


@contextlib.contextmanager
def within(contexts: Iterable[contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def evaluating(optimizers: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """Within it, the weights are those to evaluate or to save. Those of half a step are refused."""
    return within(each.evaluating() for each in controls_of(optimizers))


def switch(optimizers: Iterable[Any], *, train: bool) -> None:
    for control in controls_of(optimizers):
        control.switch(train=train)


def after_training(optimizers: Iterable[Any]) -> None:
    """Leaves the weights for evaluation, unless they are those of half a step."""
    for control in controls_of(optimizers):
        control.driver.request = None
        with contextlib.suppress(RuntimeError):
            control.switch(train=False)
