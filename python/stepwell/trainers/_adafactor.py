import math
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepwell.optim._adafactor import AdafactorRule
from stepwell.optim._base import Optimizer
from stepwell.optim._contents import Contents
from stepwell.optim._options import Group, Options, settings_in


class Adafactor(Optimizer):
    """Adafactor, with the arguments and state of `transformers.Adafactor`. At step t:

        R = R + t^decay_rate * (mean of grad^2 by row + eps[0] - R);  C likewise, by column
        U = grad / sqrt(R C / mean(R))
        rate = min(1e-6 * t if warmup_init else 1e-2, 1 / sqrt(t)) if relative_step else lr
        rate = rate * max(rms(p), eps[1]) if scale_parameter else rate
        update = rate * U / max(1, rms(U) / clip_threshold)
        update = exp_avg = beta1 * exp_avg + (1 - beta1) * update, unless beta1 is None
        p = p * (1 - rate * weight_decay) - update

    Transformers rounds a 16-bit weight to nearest, which loses small updates. Here it has a master,
    or with `master_weights=False` is rounded stochastically. The state has no "RMS".

    >>> import torch
    >>> p = torch.nn.Parameter(torch.zeros(2, 2))
    >>> p.grad = torch.tensor([[1.0, -2.0], [3.0, 6.0]])
    >>> Adafactor([p], lr=0.5, scale_parameter=False, relative_step=False).step()
    >>> p.data.round(decimals=3)
    tensor([[-0.5000,  0.5000],
            [-0.5000, -0.5000]])
    """

    _rule = AdafactorRule("AdafactorTransformers", mark="relative_step")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if lr is not None and relative_step:
            raise ValueError("Cannot combine manual `lr` and `relative_step=True` options")
        if warmup_init and not relative_step:
            raise ValueError("`warmup_init=True` requires `relative_step=True`")
        if lr is None and not relative_step:
            raise ValueError("`relative_step=False` requires an `lr`")
        super().__init__(params, settings_in(locals()), **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for entry in state.get("state", {}).values():
            entry.pop("RMS", None)  # Transformers works it out anew in each step.
        super().__setstate__(state)

    def _contents(self, what: str) -> Contents:
        # Every scheduler wraps `step`, and only AdafactorSchedule sets an lr with no "initial_lr".
        groups = self.param_groups if self._in_backward and "step" in vars(self) else []
        if any(
            g["relative_step"] and g["lr"] is not None and "initial_lr" not in g for g in groups
        ):
            raise RuntimeError(
                f"{what}: AdafactorSchedule would log 0, as in_backward=True leaves it no "
                "gradients. Leave it out, or pass an lr, relative_step=False and another scheduler"
            )
        return super()._contents(what)

    def _get_lr(self, group: Group, state: dict[str, Any]) -> float:
        """The rate that `transformers.AdafactorSchedule` logs, for the weight as it is now."""
        rate, step = group["lr"], max(float(state.get("step", 1)), 1)
        if group["relative_step"]:
            rate = min(1e-6 * step if group["warmup_init"] else 1e-2, 1 / math.sqrt(step))
        if group["scale_parameter"]:
            weight = next(p for p in group["params"] if self.state.get(p) is state).detach()
            rate *= max(group["eps"][1], float(weight.float().square().mean().sqrt()))
        return float(rate)
