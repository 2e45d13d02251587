"""`in_backward=True`: autograd's hooks update each tensor as soon as its gradient is complete.

The first gradient opens a step, and the optimizer's `step()` closes it. The running norm and the
record of which gradients have come are in C++ (`internal/backward_step.h`).
"""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepwell import _native, _torch_private
from stepwell._tensors import LINK, is_dtensor
from stepwell.optim import _backward_guards, _matrices, _ranks, _warnings
from stepwell.optim._options import Group
from stepwell.optim._state import State

if TYPE_CHECKING:
    from stepwell.optim._base import Optimizer

# Gradients wait until they have this many elements together, as each native call has a fixed cost.
# They are still taken one by one and in order, so this has no effect on the result.
_BATCH_ELEMENTS = 2**18


class _Member(NamedTuple):
    id: int  # It counts through all groups.
    group: int
    param: Tensor


class _OpenStep:
    """What has happened since the last `step()`."""

    def __init__(self, native: _native.BackwardStep, limit: float | None, groups: list[Group]):
        self.native = native
        self.limit = limit  # From a trainer.
        self.rates = _rates(groups)
        self.ranks: _ranks.Ranks | None = None
        self.arrived: set[int] = set()  # The id() of each parameter that has had its gradient.
        # The gradients wait here, as in `.grad` an exception would leave them to the next batch.
        self.waiting: list[tuple[_Member, Tensor]] = []
        self.waiting_elements = 0
        self.fresh_state: dict[int, State] = {}  # See Call.fresh_state.
        # By number, each backward pass that has not ended: the callback that it holds for its end.
        self.passes: dict[int, weakref.ref[Any]] = {}

    def release_waiting(self) -> list[_Member]:
        """Gives the waiting parameters their gradients back, and returns them."""
        waiting, self.waiting, self.waiting_elements = self.waiting, [], 0
        for member, grad in waiting:
            member.param.grad = grad
        return [member for member, _ in waiting]

    def was_abandoned(self) -> bool:
        """Whether an exception has ended a pass, which then dropped its callback uncalled."""
        return any(callback() is None for callback in self.passes.values())


def _rates(groups: list[Group]) -> list[object]:
    """Values that tell whether a rate has been changed, without waiting for a GPU."""
    rates = (group["lr"] for group in groups)
    return [
        (id(lr), _torch_private.version_of(lr)) if isinstance(lr, Tensor) else lr for lr in rates
    ]


def _remove(hooks: dict[int, RemovableHandle]) -> None:
    while hooks:
        hooks.popitem()[1].remove()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_gradient(hooks: weakref.ref[BackwardHooks], param: Tensor) -> None:
    if (alive := hooks()) and (optimizer := alive.optimizer()) and param.grad is not None:
        with optimizer._books.lock:
            alive.take(optimizer, param)


class BackwardHooks:
    """An optimizer's hooks. They do not keep it alive, and go when it does."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.open_step: _OpenStep | None = None
        self.is_superseded = False
        self._pauses = 0
        self._layout: list[object] = []  # What the members were found from.
        self._members: dict[int, _Member] = {}  # This and the next are by id() of the parameter.
        self._hooks: dict[int, RemovableHandle] = {}
        weakref.finalize(self, _remove, self._hooks)
        _backward_guards.watch_grad_scalers()

    def follow(self, groups: list[Group]) -> None:
        """Hooks the parameters that can be trained now. Any that it misses, `step()` updates."""
        layout: list[object] = [[(id(p), p.requires_grad) for p in g["params"]] for g in groups]
        if layout == self._layout or self.is_superseded:
            return
        listed = enumerate(
            (index, p) for index, group in enumerate(groups) for p in group["params"]
        )
        members = {
            id(p): _Member(number, index, p)
            for number, (index, p) in listed
            if p.requires_grad and not hasattr(p, LINK)
        }
        for gone in self._hooks.keys() - members.keys():
            self._hooks.pop(gone).remove()
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for key, member in members.items():
            if key not in self._hooks:
                self._hooks[key] = member.param.register_post_accumulate_grad_hook(hook)
        self._members, self._layout = members, layout
        _backward_guards.claim(self)

    def shares_parameters_with(self, other: BackwardHooks) -> bool:
        return not self._members.keys().isdisjoint(other._members)

    def has_taken_any(self, params: list[Tensor]) -> bool:
        step = self.open_step
        return step is not None and not step.arrived.isdisjoint(map(id, params))

    def discard_gradients(self) -> None:
        """For `zero_grad()`, which is too late unless an exception has ended the backward pass."""
        step = self.open_step
        if step is not None and step.was_abandoned():
            self.open_step = None
        elif step is not None and step.arrived and not step.passes:
            _backward_guards.refuse_discarding()

    def stop(self, *, superseded: bool = False) -> None:
        _remove(self._hooks)
        self._members, self._layout, self.is_superseded = {}, [], superseded

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def _open(self, optimizer: Optimizer) -> _OpenStep:
        groups, books = optimizer.param_groups, optimizer._books
        self.follow(groups)
        _backward_guards.check_parameters([m.param for m in self._members.values()], optimizer)
        _backward_guards.watch_clipping()
        if books.loss_scale_is_unclaimed:
            _warnings.drop_unclaimed_loss_scale(groups, books)
        optimizer._check(groups)
        optimizer._check_and_warn_before_step()
        native = optimizer._stepper.begin(groups, optimizer._status, books.trainer_limit)
        step = self.open_step = _OpenStep(native, books.trainer_limit, groups)
        if native.measures:
            step.ranks = _ranks.of_dtensors(groups, optimizer._process_group)
        if not optimizer.state:
            step.fresh_state = self._fresh_state(optimizer)
        return step

    def _fresh_state(self, optimizer: Optimizer) -> dict[int, State]:
        """Makes the CPU's state all at once. Made between gradients, it would fragment the heap."""
        call = optimizer._call("step", optimizer.param_groups)
        return {
            number: call.conformed_state(number, group, param, {})
            for number, group, param in self._members.values()
            if param.is_cpu and _native.is_plain_tensor(param)
        }

    def take(self, optimizer: Optimizer, param: Tensor) -> None:
        step = self.open_step
        if step is not None and step.was_abandoned():
            step = self.open_step = None
        if step is not None and id(param) in step.arrived:
            param.grad = None
            name = optimizer._call("step", optimizer.param_groups).name(self._members[id(param)].id)
            _backward_guards.refuse_second_gradient(name)
        if self._pauses or optimizer._books.waits_for_trainer:
            return
        _backward_guards.check_backward_pass()
        step = step or self._open(optimizer)
        if (member := self._members.get(id(param))) is None or param.grad is None:
            return
        if (number := _torch_private.backward_pass_number()) not in step.passes and number != -1:
            at_end = functools.partial(self._end_pass, optimizer, step, number)
            step.passes[number] = weakref.ref(at_end)
            _torch_private.after_backward(at_end)
        step.arrived.add(id(param))
        step.waiting.append((member, param.grad))
        param.grad = None
        step.waiting_elements += param.numel()
        # FSDP2 calls the hook on a stream of its own, which a later hook could not rely on.
        if step.waiting_elements >= _BATCH_ELEMENTS or is_dtensor(param):
            self._update_waiting(optimizer, step)

    def _end_pass(self, optimizer: Optimizer, step: _OpenStep, number: int) -> None:
        with optimizer._books.lock:
            if step is self.open_step:
                self._update_waiting(optimizer, step)
            del step.passes[number]

    def _update_waiting(self, optimizer: Optimizer, step: _OpenStep) -> None:
        members = step.release_waiting()
        groups = optimizer.param_groups
        call = optimizer._call("step", groups)
        call.ranks, call.fresh_state = step.ranks, step.fresh_state
        if step.ranks:
            step.ranks.has_added_up = False
        call.matrix_worker = _matrices.worker_for(optimizer, call.rules)
        arguments = step.native, members, groups, call.rules, optimizer.state, optimizer._status
        try:
            call.run(lambda: optimizer._stepper.update(*arguments, call))
        except Exception:
            if step.ranks:
                step.ranks.report_failure(groups)
            raise
        if call.pending_writes:
            optimizer._leftover_masters.state_has_changed()

    def step_to_close(self, optimizer: Optimizer) -> _OpenStep:
        """The open step, or a new one if no gradient has come."""
        if self.is_superseded:
            raise RuntimeError(
                "step: a newer optimizer with in_backward=True has taken over these parameters; "
                "optimizers that share a parameter must leave in_backward off"
            )
        step = self.open_step or self._open(optimizer)
        if step.passes and _torch_private.in_backward():
            raise RuntimeError("step: with in_backward=True, call it after backward() has returned")
        step.release_waiting()  # After an exception.
        if step.native.any_has_come and step.rates != _rates(optimizer.param_groups):
            step.rates = _rates(optimizer.param_groups)
            warnings.warn(
                "lr was changed between backward() and step(), too late for the weights that "
                "in_backward=True had already updated; set it before backward()",
                RuntimeWarning,
                stacklevel=1,
            )
        return step

    def closing_writes(self, groups: list[Group]) -> list[Any]:
        """For `Call.pending_writes`: they end the step, and free the gradients that it has used."""
        left = (p for group in groups for p in group["params"] if p.grad is not None)
        frees = [functools.partial(setattr, p, "grad", None) for p in left]
        return [*frees, functools.partial(setattr, self, "open_step", None)]
