"""Accelerate: `clip_grad_norm_` is left to the step, and the step's skips hold the schedule.

It has no extension point for either, so its public methods are overridden. The one private thing in
use is the accelerator's list of prepared optimizers.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from stepwell.trainers import _joining
from stepwell.trainers._mixins import Mixin, mix_in
from stepwell.trainers._pending_norm import PendingNorm

_UNSUPPORTED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def _refuse_early_norm() -> NoReturn:
    raise RuntimeError("attach: with in_backward=True, read the norm only after optimizer.step()")


class _OptimizerMixin(Mixin):
    """For the wrapper that `prepare` puts around a Stepwell optimizer."""

    _stepwell_norm: PendingNorm | None = None

    def step(self, closure: Any = None) -> None:
        super().step(closure)
        if self._stepwell_norm is not None and self.gradient_state.sync_gradients:
            self._stepwell_norm.resolve(self.optimizer.grad_norm.float())
            self._stepwell_norm = None

    @property
    def step_was_skipped(self) -> bool:
        return bool(self.optimizer.skipped)

    def __getattr__(self, name: str) -> Any:
        """Lets `grad_norm`, `master_state_dict` and the like through."""
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)


class _AcceleratorMixin(Mixin):
    _stepwell_options: dict[str, Any]

    def prepare_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        prepared = super().prepare_optimizer(*arguments, **keywords)
        self._stepwell_join(prepared)
        return prepared

    def _stepwell_join(self, prepared: Any) -> None:
        if optimizer := _joining.unwrapped(prepared):
            _joining.join(optimizer, self._stepwell_options, self.scaler)
            mix_in(prepared, _OptimizerMixin)

    def backward(self, loss: Tensor, **keywords: Any) -> None:
        for prepared in self._stepwell_joined():
            if prepared._stepwell_norm is not None:  # That clipping was not meant for what follows.
                prepared._stepwell_norm.value()
        optimizers = _joining.ours_among(self._optimizers)
        with _joining.accumulating([] if self.sync_gradients else optimizers):
            super().backward(_joining.scaled(loss, optimizers), **keywords)

    def _stepwell_joined(self) -> list[Any]:
        return [each for each in self._optimizers if isinstance(each, _OptimizerMixin)]

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        owners = [e for e in self._stepwell_joined() if _joining.has_exactly(e.optimizer, params)]
        if len(owners) != 1 or norm_type != 2 or not (self.sync_gradients and max_norm > 0):
            return self._stepwell_clip_now(params, max_norm, norm_type)  # No step does the same.
        (owner,) = owners
        if owner.optimizer._in_backward:
            _joining.check_has_clipped(owner.optimizer, max_norm)
            owner._stepwell_norm = PendingNorm.of(_refuse_early_norm)
            return owner._stepwell_norm
        if owner._stepwell_norm is not None:
            owner._stepwell_norm.value()

        def clip_now() -> Tensor:
            owner._stepwell_norm = owner.optimizer._books.trainer_limit = None
            return self._stepwell_clip_now(params, max_norm, norm_type)

        _joining.clip_in_next_step(owner.optimizer, max_norm)
        owner._stepwell_norm = PendingNorm.of(clip_now)
        return owner._stepwell_norm

    def _stepwell_clip_now(self, params: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
        one = torch.ones((), device="cpu")
        scale = _joining.scaled(one, _joining.ours_among(self._optimizers)).item()
        norm: Tensor = super().clip_grad_norm_(params, max_norm * scale, norm_type)
        return norm / scale

    def clip_grad_value_(self, *arguments: Any, **keywords: Any) -> None:
        _joining.refuse_clipping_by_value(_joining.ours_among(self._optimizers))
        super().clip_grad_value_(*arguments, **keywords)


def attach(accelerator: Any, options: dict[str, Any]) -> None:
    if name := _UNSUPPORTED.get(accelerator.distributed_type.name):
        _joining.refuse_back_end(name)
    _joining.check_options(options)
    mix_in(accelerator, _AcceleratorMixin)
    accelerator._stepwell_options = options
    for prepared in accelerator._optimizers:
        accelerator._stepwell_join(prepared)
