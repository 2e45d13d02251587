"""`torch.distributed.checkpoint` loads by filling a *template*, the optimizer's own `state_dict()`.

It fills only what the template has, and writes into the template's tensors. This file makes the
state for one, and notices the two ways in which moments would stay zero after such a load.
"""

from typing import Any

import torch
from torch import Tensor

from stepwell import _native
from stepwell._tensors import local
from stepwell._torch_private import is_flattened_by_fsdp, version_of
from stepwell.optim import _keys, _state, _tables
from stepwell.optim._contents import Contents
from stepwell.optim._options import Group


def _is_zero(lr: Any) -> bool:
    return not (isinstance(lr, Tensor) and not lr.is_cpu) and bool(lr == 0)


def is_request_for_state(contents: Contents) -> bool:
    """`get_state_dict` has a new optimizer make its state by a step with zero rates and gradients.

    Taking that step would count it, move the loss scale, and start the averages too early.
    """
    if contents.state or not all(_is_zero(group["lr"]) for group in contents.groups):
        return False
    trained = [each.param for each in contents.members() if each.param.requires_grad]
    if not trained or any(p.grad is None for p in trained):
        return False
    grads: list[Any] = [p.grad for p in trained if not _tables.is_handle(p)]
    if any(_tables.is_handle(p) and _tables.link_of(p).pending for p in trained):
        return False
    return all(type(local(g)) is Tensor and not (g.is_sparse or local(g).any()) for g in grads)


def is_needed_at_once(contents: Contents) -> bool:
    """FSDP1 makes its template of a new optimizer's `state_dict()`, with no step before."""
    return not contents.state and any(is_flattened_by_fsdp(m.param) for m in contents.members())


def make_state(contents: Contents) -> None:
    """The state that the first step would begin with, and a placeholder for each average."""
    states: dict[Tensor, _state.State] = {}
    for member in contents.members():
        if member.param.requires_grad:
            state = contents.conformed(member, {})
            if contents.has_average(member) and not _tables.is_handle(member.param):
                wide = _native.empty_like(member.param, _state.wide_dtype(member.param))
                state[_keys.AVERAGE] = wide.fill_(torch.nan)
            states |= {member.param: state} if state else {}
    contents.state.update(states)


class Templates:
    """Remembers the last `state_dict()`, if filling that would not fill the optimizer."""

    def __init__(self) -> None:
        self._stateless: tuple[Group, Group] | None = None  # Its first group, and a copy of that.
        self._copy: tuple[Tensor, int] | None = None  # Shares a copy's version counter.

    def note(self, state_dict: dict[str, Any]) -> None:
        first = next(iter(state_dict.get("param_groups", ())), None)
        self._stateless = (first, dict(first)) if first and not state_dict.get("state") else None

    def note_copy(self, copy: Tensor) -> None:
        if (probe := local(copy).detach()).numel():
            probe.data = probe.new_empty(0)  # It keeps the counter, and lets go of the memory.
            self._copy = probe, version_of(probe)

    def was_filled_without_state(self, first: Group) -> bool:
        """The library puts new objects in the place of all values that are not tensors."""
        if self._stateless is None or self._stateless[0] is not first:
            return False
        old = self._stateless[1]
        has_new_rate = isinstance(old["lr"], Tensor | None) or first.get("lr") is not old["lr"]
        return has_new_rate and first["params"] is not old["params"]

    def check_before_step(self) -> None:
        if self._copy and version_of(self._copy[0]) != self._copy[1]:
            raise RuntimeError(
                "step: something was loaded into state_dict(), which for sharded weights holds "
                "copies; pass it to set_state_dict() or load_state_dict()"
            )
