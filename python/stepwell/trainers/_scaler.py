"""A GradScaler that leaves both unscaling and the search for overflows to the optimizer's step."""

import math
from typing import Any

import torch

from stepwell import _torch_private
from stepwell.optim._control import Control
from stepwell.trainers._mixins import Mixin


class ScalerMixin(Mixin):
    """The scaler still owns the scale, so its settings and its checkpoints stay as they are."""

    # The id() of each optimizer whose gradients the user has unscaled since the last update().
    _stepwell_unscaled: frozenset[int] = frozenset()

    def unscale_(self, optimizer: Any) -> None:
        super().unscale_(optimizer)
        self._stepwell_unscaled |= {id(optimizer)}

    def step(self, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        control = Control.of(optimizer) if self.is_enabled() else None
        if control is None or id(optimizer) in self._stepwell_unscaled:
            return super().step(optimizer, *arguments, **keywords)
        if control.option("skip_nonfinite") is False:
            raise ValueError("step: skip_nonfinite must be on, as a GradScaler overflows by design")
        optimizer, device = control.optimizer, _torch_private.device_of_scale(self)
        one = torch.ones((), dtype=torch.float32, device=device)
        optimizer.grad_scale = self.scale(one)
        try:
            result = optimizer.step(*arguments, **keywords)
        finally:
            del optimizer.grad_scale
        self._report(one.masked_fill(optimizer.skipped.to(device), math.inf))
        return result

    def _report(self, gradient: torch.Tensor) -> None:
        """The scaler learns of overflows only from gradients, so it is shown one of one element."""
        probe = torch.zeros_like(gradient)
        probe.grad = gradient
        holder = torch.optim.Optimizer([probe], {})
        super().unscale_(holder)
        # The scaler knows it by its id(), which the next one must not reuse before update().
        self._stepwell_probes = (*getattr(self, "_stepwell_probes", ()), holder)

    def update(self, *arguments: Any, **keywords: Any) -> None:
        super().update(*arguments, **keywords)
        self._stepwell_unscaled, self._stepwell_probes = frozenset(), ()
