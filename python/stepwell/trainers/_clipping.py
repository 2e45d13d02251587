"""A trainer's call to clip, left to the optimizer's next step, which needs no extra pass for it."""

import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepwell import _torch_private
from stepwell._process_groups import has_several_ranks
from stepwell._tensors import is_dtensor, local
from stepwell.optim import _tables
from stepwell.optim._control import Control
from stepwell.optim._driver import ClipRequest

_Norm = Callable[[], Tensor]  # It returns the norm of the gradients.


def _gradient_versions(control: Control) -> list[tuple[int, int]]:
    """Values that differ once a parameter's gradient has been edited, replaced or freed."""
    version = _tables.version_of_gradient
    return [(id(grad), version(p)) for p in control.params if (grad := p.grad) is not None]


def _with_gradient_in_a_variable(params: list[Any]) -> list[Any]:
    lone = torch.empty(0, device="cpu")
    lone.grad = torch.empty_like(lone)
    usual = sys.getrefcount(lone.grad)  # It depends on the versions of Python and PyTorch.
    return [p for p in params if sys.getrefcount(p.grad) > usual]


@functools.cache
def _watched(kind: Any) -> Any:
    """For a gradient that `_Unclipped` cannot stand for. Any use has it clipped first."""
    return type(kind)(kind.__name__, (kind,), {"__torch_function__": classmethod(_call)})


class _Deferred(ClipRequest):
    def __init__(
        self, control: Control, limit: float, clip_now: _Norm, measure: _Norm | None
    ) -> None:
        super().__init__(limit)
        self._versions = _gradient_versions(control)
        # Dropped when it is done, so that a norm which the user keeps holds nothing else alive.
        self._pending: Any = control, clip_now, measure
        self._watched: list[weakref.ref[Tensor]] = []
        self._replaced: list[Tensor] = []  # The parameters whose `.grad` is an `_Unclipped`.

    def watch(self) -> None:
        """Until the step, `.grad` is not what the caller expects, so nothing may use it unseen."""
        plain, grads = [], []
        for param in self._pending[0].params:
            if type(grad := param.grad) is Tensor and not grad.is_sparse:
                plain.append(param)
            elif grad is not None:
                grads.append(grad)
        grad = None  # This variable must not count.
        held = _with_gradient_in_a_variable(plain)
        # A variable or an earlier `.data` would bypass `.grad`, so clip now. Several ranks cannot,
        # as each sees only its own, and DDP and FSDP cut gradients from blocks that they keep.
        is_aliased = (_torch_private.shares_memory(p.grad) for p in plain)
        if not has_several_ranks() and (held or any(is_aliased)):
            self.settle()
            return
        grads += [p.grad for p in held]
        self._replaced = plain
        for param in plain:
            param.grad = _Unclipped.of(param.grad, self)
        grads += [local(grad) for grad in grads if is_dtensor(grad)]
        self._watched = list(map(weakref.ref, grads))
        for grad in grads:
            grad._stepwell_request, grad.__class__ = self, _watched(grad.__class__)

    def _unwatch(self) -> None:
        while self._watched:
            grad: Any = self._watched.pop()()
            if hasattr(grad, "_stepwell_request"):
                del grad._stepwell_request
                grad.__class__ = type(grad).__base__
        while self._replaced:
            param = self._replaced.pop()
            if type(grad := param.grad) is _Unclipped:
                param.grad = grad._plain

    def before_use(self) -> None:
        if self._pending is None:  # Someone has kept an `_Unclipped`.
            return
        # If only some ranks clipped now, they would wait for the others, or round in another way.
        if has_several_ranks():
            raise RuntimeError(
                "attach: on several ranks, gradients cannot be used between the call to clip them "
                "and the step; use them before it, or clip with torch.nn.utils.clip_grad_norm_"
            )
        self.settle()

    def done(self, norm: Tensor) -> None:
        self._unwatch()
        super().done(norm if self.norm is None else self.norm)
        self._pending = None

    def before_step(self) -> None:
        self._unwatch()
        control = self._pending[0]
        if _gradient_versions(control) not in (self._versions, []):
            control.driver.request = None
            self.done(torch.tensor(math.nan))
            raise RuntimeError(
                "attach: gradients were changed after the call to clip them, which had only noted "
                "the limit. Change them before it, or clip with torch.nn.utils.clip_grad_norm_"
            )

    def settle(self) -> None:
        self.before_step()
        control, clip_now, _ = self._pending
        control.driver.request = ClipRequest(math.inf)  # A non-finite step is still skipped.
        were_freed = self._versions and not _gradient_versions(control)
        self.done(torch.tensor(math.nan) if were_freed else clip_now())

    def read(self) -> Tensor:
        if self.norm is None:
            self._unwatch()
            control, _, measure = self._pending
            if measure and _gradient_versions(control) == self._versions:
                self.norm = measure()
                self.watch()
            else:
                self.settle()
        return super().read()


def defer(control: Control, limit: float, clip_now: _Norm, measure: _Norm | None = None) -> Tensor:
    """Has the next step clip at `limit`, and returns what stands for the norm.

    `clip_now` is the trainer's own way to clip, for when something else comes before the step. If
    only the norm is read early, `measure` can give that without clipping.
    """
    if control.in_backward:
        limits = control.option("max_grad_norm"), getattr(control.driver.request, "limit", None)
        if min(filter(None, limits), default=math.nan) <= limit:
            control.driver.request = control.driver.request or ClipRequest(math.inf)
            return _PendingNorm.of(control.driver.request)
        raise RuntimeError(
            "attach: in_backward=True has already used these gradients, so it is too late to clip "
            f"them; give the optimizer max_grad_norm={limit}"
        )
    settle(control)
    control.driver.request = request = _Deferred(control, float(limit), clip_now, measure)
    request.watch()
    return _PendingNorm.of(request)


def settle(control: Control) -> None:
    """Does a clipping that was left to the step, as something else is about to come first."""
    if isinstance(control.driver.request, _Deferred):
        control.driver.request.settle()


def _call(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    keywords = {name: _ready(value) for name, value in (kwargs or {}).items()}
    return function(*_ready(args), **keywords)


def _ready(value: Any) -> Any:
    """An argument of one of PyTorch's functions, once any clipping that it waits for is done."""
    if type(value) in (list, tuple):
        return type(value)(map(_ready, value))
    if isinstance(value, _PendingNorm):
        return value._request.read()
    if isinstance(value, Tensor) and (request := getattr(value, "_stepwell_request", None)):
        request.before_use()
    return value._plain if isinstance(value, _Unclipped) else value


class _Forwarded(Tensor):
    # The second is for the few functions, such as `torch.tensor`, that do not ask the first. Only a
    # tensor that was made with such a class gets it.
    __torch_function__: Any = classmethod(_call)
    __torch_dispatch__: Any = classmethod(_call)


class _Unclipped(_Forwarded):
    """Takes the place of a plain gradient in `.grad`, until that is clipped or the step comes."""

    _plain: Tensor
    _stepwell_request: _Deferred

    @classmethod
    def of(cls, grad: Tensor, request: _Deferred) -> Tensor:
        alias: _Unclipped = _torch_private.as_subclass(grad, cls)
        alias._plain, alias._stepwell_request = grad, request
        return alias


class _PendingNorm(_Forwarded):
    """Stands for the norm. Code that looks at it before the step gets the true value too, at the
    cost of the pass over the gradients that was to be saved."""

    _request: ClipRequest

    @classmethod
    def of(cls, request: ClipRequest) -> Tensor:
        norm: _PendingNorm = _torch_private.as_subclass(torch.tensor(math.nan, device="cpu"), cls)
        norm._request = request
        return norm

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._request.read().__reduce_ex__(protocol)
