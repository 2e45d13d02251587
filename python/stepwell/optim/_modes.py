"""Switches schedule-free AdamW's weights between y, for training, and x, for evaluation.

Each follows from the other and z, but only within rounding. So in eval mode the state keeps y.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._signals import uninterrupted
from stepwell._tensors import local
from stepwell.optim import _state, _stored_masters, _swaps
from stepwell.optim._call import Call
from stepwell.optim._options import Group

if TYPE_CHECKING:
    from stepwell.optim._base import Optimizer

RULE = "AdamWScheduleFree"

# What each group records of its steps, under the schedulefree package's keys.
FIRST_PROGRESS = {
    "k": 0,
    "lr_max": -1.0,
    "weight_sum": 0.0,
    "scheduled_lr": 0.0,
    "train_mode": False,
}


def _moved(value: Tensor, z: Tensor, share: float) -> Tensor:
    result = value.clone()
    _native.interpolate(result, z, share)
    return result


class _Weight:
    """A parameter that has taken a step. Its values are this rank's, in 32 bits or more."""

    def __init__(
        self, optimizer: Optimizer, call: Call, number: int, index: int, param: Tensor
    ) -> None:
        group, state = optimizer.param_groups[index], optimizer.state[param]
        # The model may have been moved or cast since the last step.
        # It gets a new dict, so that a state_dict() from eval mode keeps its y.
        state = optimizer.state[param] = dict(call.conformed_state(number, index, param, state))
        kind = optimizer._state_spec(index, group, param).master_dtype
        self._optimizer, self._param, self._state = optimizer, param, state
        self._master = _state.master_of(state, kind, param)
        self._beta1, self._z = float(group["betas"][0]), local(state["z"])

    def _x_of(self, y: Tensor) -> Tensor:
        return _moved(y, self._z, 1 - 1 / self._beta1)

    def _write(self, value: Tensor) -> None:
        if self._master is None:
            local(self._param).copy_(value)
        else:
            _native.split_master(value, local(self._param), self._master)
        torch.autograd.graph.increment_version(self._param)

    def keep_y(self) -> None:
        self._state[_state.TRAINING_POINT] = _stored_masters.master_weight(
            self._optimizer, self._param
        )

    def show_x(self) -> None:
        self._write(self._x_of(local(self._state[_state.TRAINING_POINT])))

    def find_y(self) -> None:
        """Where a weight is no longer the x that was shown, the weight wins."""
        point = _stored_masters.master_weight(self._optimizer, self._param)
        x = local(point)
        y = _moved(x, self._z, 1 - self._beta1)
        if (kept := self._state.get(_state.TRAINING_POINT)) is not None:
            kept = local(kept)
            shown = self._x_of(kept)
            if self._master is None:
                shown = shown.to(self._param.dtype)
            y = torch.where((x == shown) | (x == kept), kept, y)
        x.copy_(y)
        self._state[_state.TRAINING_POINT] = point

    def show_y(self) -> None:
        self._write(local(self._state[_state.TRAINING_POINT]))

    def forget_y(self) -> None:
        self._state.pop(_state.TRAINING_POINT, None)


def _has_stepped(state: _state.State) -> bool:
    return "z" in state and bool(state.get("step", 1) > 0)


@torch.no_grad()
def _switch(optimizer: Optimizer, due: dict[int, Group], train: bool) -> None:
    """Once y is in the state, it is safe there whatever fails: `find_y` also knows y itself."""
    optimizer._leftover_masters.move_into_weights(optimizer.state)
    call = optimizer._call("train() or eval()", optimizer.param_groups)
    members = ((i, p) for i, group in enumerate(optimizer.param_groups) for p in group["params"])
    weights = [
        _Weight(optimizer, call, number, index, p)
        for number, (index, p) in enumerate(members)
        if index in due and _has_stepped(optimizer.state.get(p, {}))
    ]
    if train:
        for weight in weights:
            weight.find_y()
        for weight in weights:
            weight.show_y()
    else:
        for weight in weights:
            weight.keep_y()
    for group in due.values():
        group["train_mode"] = train
    for weight in weights:
        if train:
            weight.forget_y()
        else:
            weight.show_x()
    if wrapper := _swaps.zero_wrapper(optimizer):
        for index in due:  # It saves its own copy of the groups, and steps with that.
            wrapper.param_groups[index]["train_mode"] = train
        _torch_private.broadcast_weights_of_zero(wrapper)
    _swaps.drop_copies_of_weights(optimizer)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def switch(optimizer: Optimizer, train: bool) -> None:
    name = "train()" if train else "eval()"
    optimizer._refuse_if_member(name)
    with optimizer._books.lock:
        pairs = enumerate(zip(optimizer._owners(), optimizer.param_groups, strict=True))
        due = {
            index: group
            for index, (owner, group) in pairs
            if owner._rule_name(group) == RULE and group["train_mode"] != train
        }
        if due:
            optimizer._refuse_if_averaged(name)
            uninterrupted(lambda: _switch(optimizer, due, train))
