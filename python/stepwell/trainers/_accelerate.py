"""Accelerate: `clip_grad_norm_` is left to the step, and the step's skips hold the schedule.

It has no extension point for either, so its public methods are overridden. The private things in
use are the accelerator's lists of what it has prepared.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from stepwell._tensors import is_dtensor
from stepwell.optim import _tables
from stepwell.optim._control import Control
from stepwell.optim._driver import ClipRequest
from stepwell.trainers import _clipping, _deepspeed, _joining
from stepwell.trainers._mixins import Mixin, mix_in

_UNSUPPORTED = {"MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def _with_gradients(params: Iterable[Tensor]) -> set[int]:
    return {id(p) for p in params if p.grad is not None}


class _OptimizerMixin(Mixin):
    """For the wrapper that `prepare` puts around a Stepwell optimizer."""

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        _clipping.settle(Control(self.optimizer))
        super().zero_grad(*arguments, **keywords)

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
    _stepwell_clips_at_once = False  # For a trainer whose hooks must see clipped gradients.

    def prepare_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        prepared = super().prepare_optimizer(*arguments, **keywords)
        self._stepwell_join(prepared)
        return prepared

    def _stepwell_join(self, prepared: Any) -> None:
        if control := Control.of(prepared):
            accumulates = self.gradient_accumulation_steps > 1
            _joining.join(control, self._stepwell_options, self.scaler, accumulates)
            mix_in(prepared, _OptimizerMixin)

    def backward(self, loss: Tensor, **keywords: Any) -> None:
        controls = _joining.ours_among(self._optimizers)
        for control in controls:
            _clipping.settle(control)
            control.before_backward(self._models)
        with _joining.within(c.optimizer.no_step() for c in controls if not self.sync_gradients):
            super().backward(_joining.scaled(loss, controls), **keywords)

    @contextlib.contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        pauses = (each.optimizer.no_step() for each in _joining.controls_of(self._optimizers))
        with super().no_sync(model), _joining.within(pauses):
            yield

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        controls, given = _joining.ours_among(self._optimizers), _with_gradients(params)
        for control in controls:  # Clippings of a gradient take effect in the order of their calls.
            if not given.isdisjoint(map(id, control.params)):
                _clipping.settle(control)
        clip = super().clip_grad_norm_

        def clip_now() -> Tensor:
            scale = _joining.scaled(torch.ones((), device="cpu"), controls).item()
            norm: Tensor = clip(params, max_norm * scale, norm_type)
            return norm / scale

        owners = [each for each in controls if _with_gradients(each.params) == given]
        if len(owners) != 1 or norm_type != 2 or not (self.sync_gradients and max_norm > 0):
            return clip_now()  # No step does the same.
        (owner,) = owners
        if self._stepwell_clips_at_once and not owner.in_backward:
            owner.driver.request = ClipRequest(math.inf)  # A non-finite step is still skipped.
            return clip_now()

        def measure() -> Tensor:
            norm = torch.nn.utils.get_total_norm([p.grad for p in params if p.grad is not None])
            return norm / _joining.scale_of_gradients(owner, self.scaler)

        # Perhaps only one replica looks at the norm. Clipping there would round in another way
        # than the others' steps do, and the replicas would drift apart.
        has_replicas = self.distributed_type.name.startswith("MULTI_")
        is_spread = any(is_dtensor(p) or _tables.is_handle(p) for p in params)
        only_measures = has_replicas and not is_spread
        return _clipping.defer(owner, max_norm, clip_now, measure if only_measures else None)

    def clip_grad_value_(self, *arguments: Any, **keywords: Any) -> None:
        controls = _joining.ours_among(self._optimizers)
        _joining.refuse_clipping_by_value(controls)
        for control in controls:
            _clipping.settle(control)
        super().clip_grad_value_(*arguments, **keywords)

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        with _joining.evaluating(self._optimizers):
            super().save_model(*arguments, **keywords)

    def save_state(self, *arguments: Any, **keywords: Any) -> Any:
        for control in _joining.controls_of(self._optimizers):  # It writes the model first.
            control.check_is_whole("save_state")
        return super().save_state(*arguments, **keywords)


def attach(accelerator: Any, options: dict[str, Any]) -> None:
    if name := _UNSUPPORTED.get(accelerator.distributed_type.name):
        _joining.refuse_back_end(name)
    _joining.check_options(options)
    if accelerator.distributed_type.name == "DEEPSPEED":
        _deepspeed.attach(accelerator, options)
        return
    mix_in(accelerator, _AcceleratorMixin)
    accelerator._stepwell_options = options
    for prepared in accelerator._optimizers:
        accelerator._stepwell_join(prepared)
