"""The ordinary step: one native call, with what must come before and after it."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from stepwell import _native
from stepwell.optim import _matrices, _tables, _templates
from stepwell.optim._call import Call
from stepwell.optim._contents import Contents
from stepwell.optim._graphs import is_capturing
from stepwell.optim._options import Group
from stepwell.optim._parts import Parts

_Result = TypeVar("_Result")


class ClipRequest:
    """A trainer's wish that the next step clip at `limit`. Infinity only measures the norm."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.norm: Tensor | None = None  # The step supplies it.

    def before_step(self) -> None:
        """May refuse the step."""

    def done(self, norm: Tensor) -> None:
        self.norm = norm

    def read(self) -> Tensor:
        if self.norm is None:
            raise RuntimeError("attach: with in_backward=True, read the norm only after step()")
        return self.norm


class Driver:
    """Takes an optimizer's steps. The caller holds the lock."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._pauses = 0
        self.is_held = False  # A trainer holds it outside its own backward passes, as a pause does.
        self.request: ClipRequest | None = None  # For the next step, which takes it away.
        self.always_measures = False  # For a trainer that logs the norm.

    @property
    def _limit(self) -> float | None:
        return self.request.limit if self.request else math.inf if self.always_measures else None

    def step(self, contents: Contents, scaler: _tables.GradScalerFacts | None) -> None:
        parts = self._parts
        parts.guard.stepping_thread = threading.current_thread()
        parts.peers.rule_out_wrapper()
        if not contents.state and self._is_idle() and _templates.is_request_for_state(contents):
            parts.make_state(contents)
            return
        call = Call(contents)
        call.grad_scaler = scaler
        had_gradients = self._take(call)
        parts.is_captured |= is_capturing()
        parts.loss_scaling.after_step(contents.groups)
        parts.masters.is_resuming = False
        if request := self.request:
            self.request = None
            request.done(parts.status.report("grad_norm", torch.float32))
        call.tables.after_step()
        parts.alarms.after_step(contents, parts.status, had_gradients)

    def _is_idle(self) -> bool:
        return self.request is None

    def _take(self, call: Call, begun: _native.BackwardStep | None = None) -> bool:
        """Returns whether there was any gradient."""
        parts, contents, scaler = self._parts, call.contents, call.grad_scaler
        limit = self._limit
        must_measure = bool(limit or (scaler and scaler.must_check))
        call.ranks = parts.peers.begin_step(contents.groups, must_measure)
        arguments = contents.groups, contents.names, contents.state, parts.status, call
        try:
            self._check(contents)
            if self.request:
                self.request.before_step()
            if call.ranks:
                parts.peers.check_replicas(call.ranks, contents.groups)
            replicas = None if begun else parts.peers.replicas_now()
            return self._run(call, replicas, lambda: parts.stepper.step(*arguments, limit, begun))
        except Exception:
            if call.ranks:
                call.ranks.report_failure(contents.groups)
            raise

    def _check(self, contents: Contents) -> None:
        parts = self._parts
        parts.guard.check("step()")
        for index, rule in enumerate(contents.rules):
            rule.check_step(index, contents.groups[index])
        parts.templates.check_before_step()
        parts.loss_scaling.check(contents.groups)
        parts.masters.settle(contents)

    def _run(self, call: Call, replicas: object, native: Callable[[], _Result]) -> _Result:
        call.matrix_worker = _matrices.worker_for(call.contents, replicas)
        try:
            if call.matrix_worker:
                return self._parts.guard.write_with_callbacks(native)
            return native()
        finally:
            if call.has_made_state:
                self._parts.masters.state_has_changed()

    def check_scaler(self, groups: list[Group], device: torch.device) -> None:
        """Before a GradScaler, whose scale is on `device`, unscales the gradients."""
        dense = (p for group in groups for p in group["params"] if not _tables.is_handle(p))
        if device.type == "cuda" and any(p.is_cpu and p.grad is not None for p in dense):
            raise RuntimeError(
                "GradScaler would unscale gradients on the CPU before its scale has arrived from "
                "the GPU; pass loss_scale=DynamicLossScale() to the optimizer in its place"
            )

    # The rest matters only to a step inside backward.

    def follow(self, groups: list[Group]) -> None:
        """The groups' parameters may have changed."""

    def restart(self, groups: list[Group]) -> None:
        """The groups and the state are new."""

    def stop(self) -> None:
        """Another driver takes over."""

    def check_is_between_steps(self, what: str) -> None:
        """Raises if only a part of a step has been taken."""

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within it, a backward pass only accumulates."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
