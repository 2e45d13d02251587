"""The parts of `state_dict()` and `load_state_dict()` that differ from PyTorch's."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepwell._switch import Switch
from stepwell._tensors import is_dtensor
from stepwell.optim import _options, _state
from stepwell.optim._options import Group
from stepwell.optim._status import CARRIED

if TYPE_CHECKING:
    from stepwell.optim._base import Optimizer

StateDict = dict[str, Any]

# These say how this process runs and stores the step, so a checkpoint does not change them.
_LOCAL = ("foreach", "fused", "capturable", "differentiable", "master_weights", "state_dtype")

# The keys of our groups that another library's, or those of an earlier release, may lack.
OPTIONAL_SETTINGS = frozenset(
    {*_options.IN_GROUPS, *CARRIED, *_LOCAL, "maximize", "rowwise", "stacked"}
)


def unwrapped(optimizer: Any) -> Optimizer | None:
    """Our optimizer, also from within a trainer's wrapper. None for anything else."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return None
    if (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer:
        return unwrapped(inner)
    return optimizer if hasattr(optimizer, "_stepper") else None  # type: ignore[return-value]


def merge_group(live: Group, saved: Group, turned_off: Collection[str]) -> Group:
    """A group's settings after a load. The saved ones win, as in PyTorch, with these exceptions.

    Our options keep their live value where the checkpoint lacks them or has them off, and so do
    those in `turned_off`.
    """
    saved = dict(saved)
    _options.normalize(saved)
    merged = {key: value for key, value in live.items() if key in _options.DEFAULTS}
    merged |= {key: value for key, value in saved.items() if value is not None or key not in merged}
    merged["lazy"] = live["lazy"] or merged["lazy"]
    merged |= {key: live[key] for key in (*_LOCAL, *turned_off) if key in live}
    _options.normalize(merged)
    return merged


def _check_is_own_group(owner: Optimizer, saved: Group) -> None:
    foreign = [key for key in owner._foreign_keys if key in saved]
    if foreign or owner._identifying_key not in saved:
        found = repr(foreign[0]) if foreign else f"no {owner._identifying_key!r}"
        raise ValueError(
            f"load_state_dict: the groups have {found}, so this is not a checkpoint of "
            f"{type(owner).__name__}"
        )


def _merged_groups(
    optimizer: Optimizer, live: list[Group], saved_groups: list[Group]
) -> list[Group]:
    """The groups that a load gives. It checks them."""
    off = {name for name in ("max_grad_norm", "loss_scale") if not live[0][name]}
    groups = []
    for owner, own, saved in zip(optimizer._owners(), live, saved_groups, strict=True):
        _check_is_own_group(owner, saved)
        merged = merge_group(own, saved, turned_off=off & optimizer._given_options)
        groups.append(owner.defaults | merged)
        owner._complete_loaded_group(groups[-1])
    optimizer._check(groups)
    if "loss_scale" in off and groups[0]["loss_scale"] is not None:
        optimizer._books.loss_scale_is_unclaimed = True
    return groups


def take_entry(states: StateDict, key: Any) -> Any:
    """Removes a parameter's state. `torch.distributed.checkpoint` stores its number as a string."""
    return states.pop(key, None) or states.pop(str(key), None)


def _convert(optimizer: Optimizer, checkpoint: StateDict) -> StateDict:
    """Takes the parameters' state out of a checkpoint, and leaves it in `loaded_state`."""
    live, saved = optimizer.param_groups, checkpoint["param_groups"]
    if [len(group["params"]) for group in live] != [len(group["params"]) for group in saved]:
        return checkpoint  # PyTorch's loader refuses it.
    groups, rest = _merged_groups(optimizer, live, saved), dict(checkpoint["state"])
    call = optimizer._call("load_state_dict", groups)
    members = [
        (index, key, param)
        for index, group in enumerate(groups)
        for key, param in zip(group["params"], live[index]["params"], strict=True)
    ]
    optimizer._books.loaded_state = {
        param: call.conformed_state(id_, index, param, given)
        for id_, (index, key, param) in enumerate(members)
        if (given := take_entry(rest, key))
    }
    return checkpoint | {"param_groups": groups, "state": rest}


def load(optimizer: Optimizer, state_dict: StateDict) -> None:
    """Runs PyTorch's loader, and so the user's hooks, but keeps the parameters' state out of it.

    PyTorch would cast all state to the parameter's dtype.
    """
    if optimizer._stepper.busy:
        raise RuntimeError("load_state_dict() cannot run within step()")
    try:
        with optimizer.register_load_state_dict_pre_hook(_convert):  # type: ignore[arg-type]
            torch.optim.Optimizer.load_state_dict(optimizer, state_dict)
    finally:
        optimizer._books.loaded_state = {}


def save(optimizer: Optimizer) -> StateDict:
    state_dict = torch.optim.Optimizer.state_dict(optimizer)
    optimizer._put_numbers_into(state_dict)
    make_portable(optimizer, state_dict)
    stepping = optimizer._books.stepping_thread
    if stepping is not threading.current_thread() and stepping.is_alive():
        state_dict = copied(state_dict)
    return state_dict


@dataclasses.dataclass(eq=False)
class Widened:
    """Stands for an 8-bit moment in bf16, which `make` computes when it is needed."""

    like: Tensor
    make: Callable[[], Tensor]
    dtype = torch.bfloat16


# Keeps `make_portable` from copying, for a caller that writes one tensor at a time.
widening_later = Switch("widening_later")


def make_portable(optimizer: Optimizer, state_dict: StateDict) -> None:
    """Widens, without loss, the state of DTensors that could not move between ranks as it is."""
    pairs = zip(state_dict.get("param_groups", ()), optimizer.param_groups, strict=False)
    for index, (saved, group) in enumerate(pairs):
        if isinstance(saved.get("state_dtype"), torch.dtype):  # PyTorch's gathering refuses one.
            saved["state_dtype"] = str(saved["state_dtype"])
        for key, param in zip(saved["params"], group["params"], strict=False):
            if not (is_dtensor(param) and (state := state_dict["state"].get(key))):
                continue
            spec = optimizer._state_spec(index, group, param)
            state = _state.widened(state, spec, Widened if widening_later.is_on() else None)
            if _state.REMAINDER in state and not widening_later.is_on():
                state[_state.REMAINDER] = state[_state.REMAINDER].int()  # gloo and NCCL lack int16.
            state_dict["state"][key] = state


def copied(value: Any) -> Any:
    """`value`, with a copy in the place of each tensor within its dicts and lists."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return value.detach().clone() if isinstance(value, Tensor) else value
