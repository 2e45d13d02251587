"""Lightning: its precision plugin scales, clips and steps, so that is what is overridden."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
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


def _chooses_its_clipping(model: Any) -> bool:
    """Whether a class other than LightningModule defines the hook."""
    return sum("configure_gradient_clipping" in vars(base) for base in type(model).__mro__) > 1


class _PrecisionMixin(Mixin):
    _stepwell_options: dict[str, Any]
    _stepwell_is_stepping = False
    _stepwell_optimizers: Sequence[Optimizer] = ()
    # For each optimizer whose clipping has been left to its step: the gradients that it was for.
    _stepwell_pending: dict[Optimizer, list[tuple[int, int]]]

    def connect(self, model: Any, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        self._stepwell_optimizers = _joining.ours_among(optimizers)
        for optimizer in self._stepwell_optimizers:
            _joining.join(optimizer, self._stepwell_options, getattr(self, "scaler", None))
            optimizer._books.waits_for_trainer = True
        return super().connect(model, optimizers, lr_schedulers)

    def teardown(self) -> None:
        for optimizer in self._stepwell_optimizers:
            _joining.forget_open_step(optimizer)
        self._stepwell_optimizers, self._stepwell_pending = (), {}
        super().teardown()

    def pre_backward(self, tensor: Tensor, module: Any) -> Any:
        optimizers = _joining.ours_among(module.trainer.optimizers)
        return super().pre_backward(_joining.scaled(tensor, optimizers), module)

    def backward(self, tensor: Tensor, model: Any, *arguments: Any, **keywords: Any) -> None:
        trainer = model.trainer
        for optimizer in list(self._stepwell_pending):
            self._stepwell_settle(optimizer)
        inside = [each for each in _joining.ours_among(trainer.optimizers) if each._in_backward]
        by_norm = trainer.gradient_clip_algorithm in (None, "norm")
        for optimizer in inside:  # They must know the limit before Lightning would clip.
            _joining.clip_in_next_step(
                optimizer, (by_norm and trainer.gradient_clip_val) or math.inf
            )
        if trainer.gradient_clip_val and not by_norm and inside:
            _joining.refuse_clipping_by_value(inside)
        if trainer.gradient_clip_val and inside and _chooses_its_clipping(model):
            raise ValueError(
                "attach: in_backward=True must clip before configure_gradient_clipping is called; "
                "give the optimizer max_grad_norm in place of the trainer's gradient_clip_val"
            )
        # Lightning runs the last backward pass of a step within the step's closure.
        accumulates = model.automatic_optimization and not self._stepwell_is_stepping
        with _joining.stepping_in_backward([] if accumulates else inside):
            super().backward(tensor, model, *arguments, **keywords)

    def clip_gradients(
        self, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        own = _joining.unwrapped(optimizer)
        if own is not None and clip_val > 0:
            self._stepwell_settle(own)
        if own is None or clip_val <= 0:
            super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)
        elif gradient_clip_algorithm != "norm":
            self._stepwell_clip_by_value(own, clip_val)
        elif own._in_backward:
            _joining.check_has_clipped(own, clip_val)
        else:
            _joining.clip_in_next_step(own, clip_val)
            self._stepwell_pending[own] = _joining.gradient_versions(own)

    def _stepwell_settle(self, optimizer: Optimizer) -> None:
        """Does a clipping that was left to the step, as something else is about to come first."""
        books = optimizer._books
        if self._stepwell_pending.pop(optimizer, None) is None or books.trainer_limit is None:
            return
        scale = _joining.scale_of_gradients(optimizer, getattr(self, "scaler", None))
        self.clip_grad_by_norm(optimizer, books.trainer_limit * scale)
        books.trainer_limit = math.inf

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
        if (versions := self._stepwell_pending.pop(own, None)) is not None:
            _joining.warn_if_edited(own, versions)
        has_stepped = own._books.trainer_limit is None  # Not if the closure gave no loss to scale.
        if has_stepped and not model.trainer.barebones:
            optimizers = model.trainer.optimizers
            suffix = f"/{optimizers.index(own)}" if len(optimizers) > 1 else ""
            model.log(f"grad_norm{suffix}", own.grad_norm.float(), on_step=True, on_epoch=False)
        return result


class _ModeSwitch(Mixin):
    """For a callback that switches schedule-free optimizers, which Lightning itself never does."""

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        _joining.set_mode(trainer.optimizers, train=True)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        _joining.set_mode(trainer.optimizers, train=False)

    on_validation_start = on_test_start = on_predict_start = on_exception = on_train_end


class _TrainerMixin(Mixin):
    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        """With a schedule-free optimizer's weights for evaluation. The next batch switches back."""
        _joining.set_mode(self.optimizers, train=False)
        super().save_checkpoint(*arguments, **keywords)


def _add_mode_switch(trainer: Any) -> None:
    if isinstance(trainer, _TrainerMixin):
        return
    packages = (base.__module__.partition(".trainer.")[0] for base in type(trainer).__mro__)
    package = next(name for name in packages if name in ("lightning.pytorch", "pytorch_lightning"))
    callback = sys.modules[package].Callback()
    mix_in(callback, _ModeSwitch)
    trainer.callbacks.insert(0, callback)
    mix_in(trainer, _TrainerMixin)


def attach(trainer: Any, options: dict[str, Any]) -> None:
    for base in type(trainer.strategy).__mro__:
        if name := _UNSUPPORTED.get(base.__name__):
            _joining.refuse_back_end(name)
    _joining.check_options(options)
    _add_mode_switch(trainer)
    mix_in(trainer.precision_plugin, _PrecisionMixin)
    trainer.precision_plugin._stepwell_options = options
    trainer.precision_plugin._stepwell_pending = {}
