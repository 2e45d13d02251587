"""Lightning: its precision plugin scales, clips and steps, so that is what is overridden."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from stepwell.optim._base import Optimizer
from stepwell.trainers import _joining
from stepwell.trainers._mixins import Mixin, mix_in

_UNSUPPORTED = {
    "DeepSpeedStrategy": "DeepSpeed",
    "SingleDeviceXLAStrategy": "XLA",
    "XLAStrategy": "XLA",
}


class _PrecisionMixin(Mixin):
    _stepwell_options: dict[str, Any]
    _stepwell_is_stepping = False

    def connect(self, model: Any, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        for optimizer in _joining.ours_among(optimizers):
            _joining.join(optimizer, self._stepwell_options, getattr(self, "scaler", None))
        return super().connect(model, optimizers, lr_schedulers)

    def pre_backward(self, tensor: Tensor, module: Any) -> Any:
        optimizers = _joining.ours_among(module.trainer.optimizers)
        return super().pre_backward(_joining.scaled(tensor, optimizers), module)

    def backward(self, tensor: Tensor, model: Any, *arguments: Any, **keywords: Any) -> None:
        trainer = model.trainer
        inside = [each for each in _joining.ours_among(trainer.optimizers) if each._in_backward]
        by_norm = trainer.gradient_clip_algorithm in (None, "norm")
        for optimizer in inside:  # They must know the limit before Lightning would clip.
            _joining.clip_in_next_step(
                optimizer, (by_norm and trainer.gradient_clip_val) or math.inf
            )
        if trainer.gradient_clip_val and not by_norm and inside:
            _joining.refuse_clipping_by_value(inside)
        # Lightning runs the last backward pass of a step within the step's closure.
        accumulates = model.automatic_optimization and not self._stepwell_is_stepping
        with _joining.accumulating(inside if accumulates else []):
            super().backward(tensor, model, *arguments, **keywords)

    def clip_gradients(
        self, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        own = _joining.unwrapped(optimizer)
        if own is None or clip_val <= 0:
            super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)
        elif gradient_clip_algorithm != "norm":
            self._stepwell_clip_by_value(own, clip_val)
        elif own._in_backward:
            _joining.check_has_clipped(own, clip_val)
        else:
            _joining.clip_in_next_step(own, clip_val)

    def _stepwell_clip_by_value(self, optimizer: Optimizer, limit: float) -> None:
        """The step cannot do this, and it needs gradients that are not scaled."""
        _joining.refuse_clipping_by_value([optimizer])
        if (scaler := getattr(self, "scaler", None)) is not None:
            scaler.unscale_(optimizer)
        self.clip_grad_by_value(optimizer, limit)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Any, **keywords: Any) -> Any:
        own = _joining.unwrapped(optimizer)
        if own is None:
            return super().optimizer_step(optimizer, model, closure, **keywords)
        _joining.clip_in_next_step(own, math.inf)  # So the norm is measured in any case.
        self._stepwell_is_stepping = True
        try:
            result = super().optimizer_step(optimizer, model, closure, **keywords)
        finally:
            self._stepwell_is_stepping = False
        has_stepped = own._books.trainer_limit is None  # Not if the closure gave no loss to scale.
        if has_stepped and not model.trainer.barebones:
            optimizers = model.trainer.optimizers
            suffix = f"/{optimizers.index(own)}" if len(optimizers) > 1 else ""
            model.log(f"grad_norm{suffix}", own.grad_norm.float(), on_step=True, on_epoch=False)
        return result


def attach(trainer: Any, options: dict[str, Any]) -> None:
    for base in type(trainer.strategy).__mro__:
        if name := _UNSUPPORTED.get(base.__name__):
            _joining.refuse_back_end(name)
    _joining.check_options(options)
    mix_in(trainer.precision_plugin, _PrecisionMixin)
    trainer.precision_plugin._stepwell_options = options
