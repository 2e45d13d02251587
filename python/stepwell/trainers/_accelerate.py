"""Accelerate: `clip_grad_norm_` is left to the step, and the step's skips hold the schedule.

It has no extension point for either, so its public methods are overridden. The one private thing in
use is the accelerator's list of prepared optimizers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from stepwell._tensors import LINK, is_dtensor
from stepwell.trainers import _joining
from stepwell.trainers._mixins import Mixin, mix_in
from stepwell.trainers._pending_norm import PendingNorm

_UNSUPPORTED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def _refuse_early_norm() -> NoReturn:
    raise RuntimeError("attach: with in_backward=True, read the norm only after optimizer.step()")


class _OptimizerMixin(Mixin):
    """For the wrapper that `prepare` puts around a Stepwell optimizer."""

    # The result of a clipping that has been left to the step, and the gradients that it was for.
    _stepwell_norm: PendingNorm | None = None
    _stepwell_versions: list[tuple[int, int]]

    def step(self, closure: Any = None) -> None:
        norm = self._stepwell_norm if self.gradient_state.sync_gradients else None
        if norm is not None:
            _joining.warn_if_edited(self.optimizer, self._stepwell_versions)
        super().step(closure)
        if norm is not None:
            norm.resolve(self.optimizer.grad_norm.float())
            self._stepwell_norm = None

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        self._stepwell_settle()
        super().zero_grad(*arguments, **keywords)

    def _stepwell_settle(self) -> None:
        """Does a clipping that was left to the step, as something else is about to come first."""
        if self._stepwell_norm is not None and not self.optimizer._in_backward:
            self._stepwell_norm.settle()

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
            prepared._stepwell_norm = None

    def backward(self, loss: Tensor, **keywords: Any) -> None:
        for prepared in self._stepwell_joined():
            prepared._stepwell_settle()
        optimizers = _joining.ours_among(self._optimizers)
        with _joining.accumulating([] if self.sync_gradients else optimizers):
            super().backward(_joining.scaled(loss, optimizers), **keywords)

    @contextlib.contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        optimizers = [each.optimizer for each in self._stepwell_joined()]
        with super().no_sync(model), _joining.accumulating(optimizers):
            yield

    def _stepwell_joined(self) -> list[Any]:
        return [each for each in self._optimizers if isinstance(each, _OptimizerMixin)]

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._stepwell_settle_any_of(params)
        owners = [e for e in self._stepwell_joined() if _joining.has_exactly(e.optimizer, params)]
        if len(owners) != 1 or norm_type != 2 or not (self.sync_gradients and max_norm > 0):
            return self._stepwell_clip_now(params, max_norm, norm_type)  # No step does the same.
        (owner,) = owners
        optimizer = owner.optimizer
        versions = owner._stepwell_versions = _joining.gradient_versions(optimizer)
        if optimizer._in_backward:
            _joining.check_has_clipped(optimizer, max_norm)
            if owner._stepwell_norm is None:
                owner._stepwell_norm = PendingNorm.of(_refuse_early_norm)
            return owner._stepwell_norm

        def clip_now() -> Tensor:
            has_stepped = optimizer._books.trainer_limit is None  # Without its wrapper.
            owner._stepwell_norm = optimizer._books.trainer_limit = None
            if has_stepped:
                return optimizer.grad_norm.float()  # type: ignore[no-any-return]
            _joining.warn_if_edited(optimizer, versions)
            norm = self._stepwell_clip_now(params, max_norm, norm_type)
            were_freed = versions and not _joining.gradient_versions(optimizer)
            return norm * torch.nan if were_freed else norm

        def measure() -> Tensor:
            if _joining.gradient_versions(optimizer) != versions:
                return clip_now()
            grads = [p.grad for p in params if p.grad is not None]
            scale = _joining.scale_of_gradients(optimizer, self.scaler)
            return torch.nn.utils.get_total_norm(grads) / scale

        # Perhaps only one replica looks at the norm. Clipping there would round in another way
        # than the others' steps do, and the replicas would drift apart.
        has_replicas = self.distributed_type.name.startswith("MULTI_")
        only_measures = has_replicas and not any(is_dtensor(p) or hasattr(p, LINK) for p in params)
        _joining.clip_in_next_step(optimizer, max_norm)
        owner._stepwell_norm = PendingNorm.of(clip_now, measure if only_measures else None)
        return owner._stepwell_norm

    def _stepwell_settle_any_of(self, params: list[Tensor]) -> None:
        """Clippings of the same gradient must take effect in the order of their calls."""
        for prepared in self._stepwell_joined():
            if prepared._stepwell_norm is not None:
                own = {id(p) for group in prepared.param_groups for p in group["params"]}
                if not own.isdisjoint(map(id, params)):
                    prepared._stepwell_settle()

    def _stepwell_clip_now(self, params: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
        one = torch.ones((), device="cpu")
        scale = _joining.scaled(one, _joining.ours_among(self._optimizers)).item()
        norm: Tensor = super().clip_grad_norm_(params, max_norm * scale, norm_type)
        return norm / scale

    def clip_grad_value_(self, *arguments: Any, **keywords: Any) -> None:
        _joining.refuse_clipping_by_value(_joining.ours_among(self._optimizers))
        for prepared in self._stepwell_joined():
            prepared._stepwell_settle()
        super().clip_grad_value_(*arguments, **keywords)


def attach(accelerator: Any, options: dict[str, Any]) -> None:
    if name := _UNSUPPORTED.get(accelerator.distributed_type.name):
        _joining.refuse_back_end(name)
    _joining.check_options(options)
    mix_in(accelerator, _AcceleratorMixin)
    accelerator._stepwell_options = options
    for prepared in accelerator._optimizers:
        accelerator._stepwell_join(prepared)
