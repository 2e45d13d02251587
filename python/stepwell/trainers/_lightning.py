"""Lightning: its precision plugin scales, clips and steps, so that is what is overridden."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.optim._control import Control
from stepwell.trainers import _clipping, _joining
from stepwell.trainers._mixins import Mixin, mix_in

_UNSUPPORTED = dict.fromkeys(("XLAStrategy", "SingleDeviceXLAStrategy"), "XLA")
_UNSUPPORTED["DeepSpeedStrategy"] = "DeepSpeed"
_STEP_HOOK, _CLIPPING_HOOK = "on_before_optimizer_step", "configure_gradient_clipping"


class _PrecisionMixin(Mixin):
    _stepwell_options: dict[str, Any]
    _stepwell_is_stepping = _stepwell_clips_at_once = False
    # By id() of an optimizer whose gradients were clipped before its step: their norm until then.
    _stepwell_norms: dict[int, Tensor]
    _stepwell_optimizers: Sequence[Any] = ()

    def connect(self, model: Any, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        trainer = next(m.trainer for m in model.modules() if hasattr(m, "configure_optimizers"))
        accumulates, scaler = trainer.accumulate_grad_batches > 1, getattr(self, "scaler", None)
        for control in _joining.ours_among(optimizers):
            _joining.join(control, self._stepwell_options, scaler, accumulates)
            control.hold()
            control.driver.always_measures = True
        self._stepwell_optimizers, self._stepwell_norms = optimizers, {}
        return super().connect(model, optimizers, lr_schedulers)

    def teardown(self) -> None:
        for control in _joining.controls_of(self._stepwell_optimizers):
            control.driver.request = None
            control.driver.always_measures = False
        self._stepwell_optimizers = ()
        super().teardown()

    # The Tuner sets all callbacks aside, so schedule-free's mode is switched here too.

    @contextlib.contextmanager
    def train_step_context(self) -> Iterator[None]:
        _joining.switch(self._stepwell_optimizers, train=True)
        with super().train_step_context():
            yield

    @contextlib.contextmanager
    def val_step_context(self) -> Iterator[None]:
        _joining.switch(self._stepwell_optimizers, train=False)
        with super().val_step_context():
            yield

    def pre_backward(self, tensor: Tensor, module: Any) -> Any:
        controls = _joining.ours_among(module.trainer.optimizers)
        return super().pre_backward(_joining.scaled(tensor, controls), module)

    def backward(self, tensor: Tensor, model: Any, *arguments: Any, **keywords: Any) -> None:
        trainer = model.trainer
        controls, limit = _joining.ours_among(trainer.optimizers), trainer.gradient_clip_val
        for control in controls:
            _clipping.settle(control)
            self._stepwell_norms.pop(id(control.optimizer), None)
            control.before_backward([trainer.strategy.model])
        inside = [each for each in controls if each.in_backward]
        if limit and inside and trainer.gradient_clip_algorithm not in (None, "norm"):
            _joining.refuse_clipping_by_value(inside)
        if limit and inside and _joining.overrides(_CLIPPING_HOOK, [model]):
            raise ValueError(
                f"attach: in_backward=True must clip before {_CLIPPING_HOOK} is called; give the "
                "optimizer max_grad_norm in place of the trainer's gradient_clip_val"
            )
        # Lightning runs the last backward pass of a step within the step's closure.
        accumulates = model.automatic_optimization and not self._stepwell_is_stepping
        with _joining.within(each.released(limit) for each in inside if not accumulates):
            super().backward(tensor, model, *arguments, **keywords)

    def clip_gradients(
        self, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        control, scaler = Control.of(optimizer), getattr(self, "scaler", None)
        if control is None or clip_val <= 0:
            super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)
            return

        def clip_now() -> Tensor:
            scale = _joining.scale_of_gradients(control, scaler)
            norm = torch.nn.utils.clip_grad_norm_(control.params, clip_val * scale) / scale
            self._stepwell_norms[id(control.optimizer)] = norm
            return norm

        if gradient_clip_algorithm == "norm":
            _clipping.defer(control, clip_val, clip_now)
            if self._stepwell_clips_at_once:
                _clipping.settle(control)
        else:
            _joining.refuse_clipping_by_value([control])
            self._stepwell_unscale(control)
            self.clip_grad_by_value(control.optimizer, clip_val)

    def _stepwell_unscale(self, control: Control) -> None:
        """Leaves in `.grad` what Lightning would have there by now."""
        _clipping.settle(control)
        scaler = getattr(self, "scaler", None)
        if scaler is not None and id(control.optimizer) not in scaler._stepwell_unscaled:
            scaler.unscale_(control.optimizer)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Any, **keywords: Any) -> Any:
        if (control := Control.of(optimizer)) is None:
            return super().optimizer_step(optimizer, model, closure, **keywords)
        trainer, steps = model.trainer, []
        hooks = [h for h in (_STEP_HOOK, _CLIPPING_HOOK) if _joining.overrides(h, [model])]
        hooks += [_STEP_HOOK] * _joining.overrides(_STEP_HOOK, trainer.callbacks)
        if _STEP_HOOK in hooks:
            _joining.refuse_scaled_gradients(control, _STEP_HOOK)

        def closure_for_hooks() -> Any:
            loss = closure()
            if hooks and (loss is not None or not model.automatic_optimization):
                self._stepwell_unscale(control)
            return loss

        self._stepwell_is_stepping, self._stepwell_clips_at_once = True, _CLIPPING_HOOK in hooks
        try:
            with control.optimizer.register_step_post_hook(lambda *_: steps.append(True)):
                result = super().optimizer_step(optimizer, model, closure_for_hooks, **keywords)
        finally:
            self._stepwell_is_stepping = self._stepwell_clips_at_once = False
        if steps and not trainer.barebones:  # There is none if the closure gave no loss to scale.
            optimizers = trainer.optimizers
            suffix = f"/{optimizers.index(control.optimizer)}" if len(optimizers) > 1 else ""
            norm = self._stepwell_norms.pop(id(control.optimizer), control.optimizer.grad_norm)
            model.log(f"grad_norm{suffix}", norm.float(), on_step=True, on_epoch=False)
        return result


class _ModeSwitch(Mixin):
    """For a callback that switches schedule-free optimizers before any other callback runs."""

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        _joining.switch(trainer.optimizers, train=True)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        _joining.switch(trainer.optimizers, train=False)

    on_train_epoch_end = on_validation_start = on_test_start = on_predict_start = on_train_end

    def on_exception(self, trainer: Any, *_: Any) -> None:
        _joining.after_training(trainer.optimizers)


class _TrainerMixin(Mixin):
    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        with _joining.evaluating(self.optimizers):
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
