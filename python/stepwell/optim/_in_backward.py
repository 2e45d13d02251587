"""`in_backward=True`: autograd's hooks update each tensor as soon as its gradient is complete.

The first gradient opens a step, and the optimizer's `step()` closes it. The running norm and the
record of which gradients have come are in C++ (`stepwell/backward_step.h`).
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepwell import _native, _torch_private
from stepwell._process_groups import is_running
from stepwell._tensors import is_dtensor, local
from stepwell.optim import _tables, _used_gradient
from stepwell.optim._call import Call
from stepwell.optim._contents import Contents, Member
from stepwell.optim._driver import Driver
from stepwell.optim._options import Group
from stepwell.optim._parts import Parts
from stepwell.optim._ranks import Ranks
from stepwell.optim._state import State

# Gradients wait until they have this many elements together, as each native call has a fixed cost.
# They are still taken one by one and in order, so this has no effect on the result.
_BATCH_ELEMENTS = 2**18

SQUARES = "grad_squares"  # In a group: each parameter's sum of squares in the last step.

_living: weakref.WeakSet[BackwardDriver] = weakref.WeakSet()


class _OpenStep:
    """What has happened since the last `step()`."""

    def __init__(self, native: _native.BackwardStep, contents: Contents) -> None:
        self.native, self.contents = native, contents
        self.rates = _rates(contents.groups)
        self.members = {id(each.param): each for each in contents.members()}
        self.ranks: Ranks | None = None
        self.on_device: Tensor | None = None  # In it the ranks add up their sums on a GPU.
        self.fresh_state: dict[int, State] = {}  # See Call.fresh_state.
        self.used: dict[int, tuple[Tensor, Tensor]] = {}  # By id(): a parameter, and its `.grad`.
        # The gradients wait here, as in `.grad` an exception would leave them to the next batch.
        self.waiting: list[tuple[Member, Tensor]] = []
        self.waiting_elements = 0
        # By number, each backward pass that has not ended: the callback that it holds for its end.
        self.passes: dict[int, weakref.ref[Any]] = {}

    def release_waiting(self) -> list[Member]:
        """Gives the waiting parameters their gradients back, and returns them."""
        waiting, self.waiting, self.waiting_elements = self.waiting, [], 0
        for member, grad in waiting:
            member.param.grad = grad
        return [member for member, _ in waiting]

    def show_used(self, shown: bool) -> None:
        for param, used in self.used.values():
            if param.grad is (None if shown else used):
                param.grad = used if shown else None

    def was_abandoned(self) -> bool:
        """Whether an exception has ended a pass, which then dropped its callback uncalled."""
        return any(callback() is None for callback in self.passes.values())


def _rates(groups: list[Group]) -> list[object]:
    """Values that tell whether a rate has been changed, without waiting for a GPU."""
    rates = (group["lr"] for group in groups)
    return [
        (id(lr), _torch_private.version_of(lr)) if isinstance(lr, Tensor) else lr for lr in rates
    ]


def _is_hooked(param: Tensor) -> bool:
    return param.requires_grad and not _tables.is_handle(param)


def _check_parameters(params: list[Tensor], process_group: Any) -> None:
    addresses = [local(p).data_ptr() for p in params if local(p).numel()]
    if len(set(addresses)) < len(addresses):
        raise ValueError("step: two parameters share their memory; tie them as one Parameter")
    if not is_running():
        return
    has_peers = dist.get_world_size(process_group) > 1 and not all(map(is_dtensor, params))
    if has_peers or any(map(_torch_private.is_flattened_by_fsdp, params)):
        raise RuntimeError(
            "in_backward=True would take this rank's gradients before DDP, FSDP1 or anything else "
            "has reduced them; shard all parameters with fully_shard, or leave in_backward off. If "
            "each rank trains a model of its own, pass a process_group of only this rank"
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_gradient(driver: weakref.ref[BackwardDriver], param: Tensor) -> None:
    if (alive := driver()) and param.grad is not None:
        with alive._parts.guard.lock:
            alive._on_gradient(param)


class BackwardDriver(Driver):
    """Its hooks keep nothing alive, and go when it does."""

    def __init__(self, parts: Parts, contents: Callable[[str], Contents]) -> None:
        super().__init__(parts)
        self._contents = weakref.WeakMethod(contents)
        self._open: _OpenStep | None = None
        self._is_superseded = False
        self._hooks: dict[int, tuple[weakref.ref[Tensor], RemovableHandle]] = {}  # By id().
        _living.add(self)

    def __del__(self) -> None:
        self.stop()

    def follow(self, groups: list[Group]) -> None:
        """Hooks the parameters that can be trained now. Any that it misses, `step()` updates."""
        if self._is_superseded:
            return
        for group in groups:  # PyTorch's tools need the key, and its length, from the start.
            if SQUARES not in group:
                group[SQUARES] = [0.0] * len(group["params"])
        params = {id(p): p for group in groups for p in group["params"] if _is_hooked(p)}
        for key, (param, _) in list(self._hooks.items()):
            if key not in params or param() is not params[key]:
                self._hooks.pop(key)[1].remove()
        if not (new := [p for key, p in params.items() if key not in self._hooks]):
            return
        # A scheduler may have kept an older optimizer of the same parameters alive.
        for other in list(_living):
            if other is not self and any(other._has_hook_on(p) for p in new):
                other.stop()
                other._is_superseded = True
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for p in new:
            self._hooks[id(p)] = weakref.ref(p), p.register_post_accumulate_grad_hook(hook)

    def _has_hook_on(self, param: Tensor) -> bool:
        return id(param) in self._hooks and self._hooks[id(param)][0]() is param

    def restart(self, groups: list[Group]) -> None:
        self._parts.fetch_status(groups)
        self._parts.status.move_to_host(groups)  # Each step ends on the host.
        self._drop_step()
        self.follow(groups)

    def stop(self) -> None:
        self._drop_step()
        while self._hooks:
            self._hooks.popitem()[1][1].remove()

    def _drop_step(self) -> None:
        step, self._open = self._open, None
        if step:
            step.show_used(False)

    def _current(self) -> _OpenStep | None:
        """An exception before the first update has changed nothing, and needs no `step()`."""
        if self._open and self._open.was_abandoned() and not self._open.native.any_has_come:
            self._drop_step()
        return self._open

    def check_scaler(self, groups: list[Group], device: torch.device) -> None:
        if self._open and not self._open.native.any_has_come:
            self._drop_step()
        raise RuntimeError(
            "in_backward=True cannot work under a GradScaler, whose scale comes too late for the "
            "updates; in place of the GradScaler, pass loss_scale=DynamicLossScale()"
            + (". Weights have had a scaled update, so load them again" if self._open else "")
        )

    def _is_idle(self) -> bool:
        return self._current() is None and super()._is_idle()

    def check_is_between_steps(self, what: str) -> None:
        if (step := self._current()) and step.was_abandoned():
            raise RuntimeError(
                f"{what}: backward() has failed after in_backward=True had updated some of the "
                "weights. Load a checkpoint; or call step() to go on from this partial step"
            )
        if step and step.used:
            raise RuntimeError(
                f"{what}: in_backward=True has already updated weights; call step() first, which "
                "ends the iteration. Run a backward() that is to accumulate, or is meant for "
                "another optimizer as in a GAN, within optimizer.no_step()"
            )

    def _begin(self, contents: Contents) -> _OpenStep:
        parts, groups = self._parts, contents.groups
        self.follow(groups)
        hooked = [each for each in contents.members() if _is_hooked(each.param)]
        _check_parameters([each.param for each in hooked], parts.peers.process_group)
        contents.check_settings()
        self._check(contents)
        step = _OpenStep(parts.stepper.begin(groups, parts.status, self._limit), contents)
        if step.native.measures:
            step.ranks = parts.peers.of_dtensors(groups)
        if step.ranks and hooked and (first := local(hooked[0].param)).is_cuda:
            step.on_device = first.new_empty(_native.DEVICE_STATUS_SIZE, dtype=torch.float64)
        if not contents.state:  # All at once: made between gradients, it would fragment the heap.
            plain = (m for m in hooked if m.param.is_cpu and _native.is_plain_tensor(m.param))
            step.fresh_state = {each.id: contents.conformed(each, {}) for each in plain}
        self._open = step
        return step

    def _on_gradient(self, param: Tensor) -> None:
        step, grad = self._current(), param.grad
        if step and (id(param) in step.used or step.was_abandoned()):
            param.grad = None
            self.check_is_between_steps("a second backward()")
        if self._pauses or self.is_held or not (contents := self._contents()):
            return
        if _torch_private.backward_retains_graph():
            raise RuntimeError(
                "in_backward=True would change weights that a graph with retain_graph=True or "
                "create_graph=True still needs; run this backward() within optimizer.no_step(), or "
                "add the losses up and call it once"
            )
        step = step or self._begin(contents("step"))
        if (member := step.members.get(id(param))) is None or grad is None:
            return
        if (number := _torch_private.backward_pass_number()) not in step.passes and number != -1:
            at_end = functools.partial(self._end_pass, step, number)
            step.passes[number] = weakref.ref(at_end)
            _torch_private.after_backward(at_end)
        step.used[id(param)] = param, _used_gradient.like(grad)
        param.grad = step.used[id(param)][1]
        step.waiting.append((member, grad))
        step.waiting_elements += param.numel()
        # FSDP2 calls the hook on a stream of its own, which a later hook could not rely on. Nor
        # could one on another stream of a GPU.
        if step.waiting_elements >= _BATCH_ELEMENTS or is_dtensor(param) or param.is_cuda:
            del grad  # The update frees it.
            self._update_waiting(step)

    def _end_pass(self, step: _OpenStep, number: int) -> None:
        with self._parts.guard.lock:
            if step is self._open:
                self._update_waiting(step)
            del step.passes[number]

    def _update_waiting(self, step: _OpenStep) -> None:
        contents, parts = step.contents, self._parts
        call, members = Call(contents), step.release_waiting()
        call.ranks, call.fresh_state = step.ranks, step.fresh_state
        if step.ranks:
            step.ranks.has_added_up = False
        arguments = members, contents.groups, contents.names, contents.state, step, call
        try:
            parts.guard.check("backward()")
            self._run(call, None, lambda: parts.stepper.update(step.native, *arguments))
        except Exception:
            if step.ranks:
                step.ranks.report_failure(contents.groups)
            raise
        finally:
            for member in members:
                member.param.grad = step.used[id(member.param)][1]

    def _take(self, call: Call, begun: _native.BackwardStep | None = None) -> bool:
        if self._is_superseded:
            raise RuntimeError(
                "step: a newer optimizer with in_backward=True has taken over these parameters; "
                "optimizers that share a parameter must leave in_backward off"
            )
        groups = call.contents.groups
        if call.grad_scaler:
            self.check_scaler(groups, torch.device("cpu"))
        step = self._current() or self._begin(call.contents)
        if step.passes and _torch_private.in_backward():
            raise RuntimeError("step: with in_backward=True, call it after backward() has returned")
        too_late = _too_late(step, groups)
        step.show_used(False)
        step.release_waiting()  # After an exception.
        left = (p for group in groups for p in group["params"] if p.grad is not None)
        call.pending_writes += [functools.partial(setattr, p, "grad", None) for p in left]
        call.pending_writes.append(functools.partial(setattr, self, "_open", None))
        try:
            had_gradients = super()._take(call, step.native)
        except Exception:
            step.show_used(step is self._open)
            if not step.used:
                self._drop_step()
            raise
        self.follow(groups)
        if too_late:
            raise RuntimeError(
                f"step: {too_late} between backward() and step(), too late for in_backward=True, "
                "which had updated the weights; do that before backward(). This step has been taken"
            )
        return had_gradients or bool(step.used)


def _too_late(step: _OpenStep, groups: list[Group]) -> str | None:
    if not step.native.any_has_come or step.was_abandoned():
        return None
    if step.rates != _rates(groups):
        return "lr was changed"
    if any(param.grad is not used for param, used in step.used.values()):
        for param, _ in step.used.values():
            param.grad = None
        return "a gradient was dropped or replaced"
    return None
