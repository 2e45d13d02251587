"""Our optimizers under `get_state_dict` and `set_state_dict` of `torch.distributed.checkpoint`.

For two of its options PyTorch rebuilds a state dict from the keys of the optimizer that is to load:
`flatten_optimizer_state_dict` and `full_state_dict`. Here both are undone first, with the keys that
were saved, and PyTorch does the rest. `_torch_private.py` says what `info` holds.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell import _torch_private
from stepwell._process_groups import device_of, is_running
from stepwell._tensors import LINK, is_dtensor
from stepwell.optim import _checkpoint, _state
from stepwell.optim._checkpoint import StateDict
from stepwell.optim._dcp_planner import without_overflow

if TYPE_CHECKING:
    from stepwell.optim._base import Optimizer


def _has_begun(param: Tensor, state: _state.State) -> bool:
    """`load_master_state_dict` gives state to 16-bit weights alone, before any step."""
    # Under FSDP1 a rank may hold none of the parameters whose counts would tell.
    if _state.MASTER_KEYS.isdisjoint(state) or _torch_private.is_flattened_by_fsdp(param):
        return bool(state)
    return bool(state.get("step", 0) > 0)


def make_state(original: Callable[[Any], None], given: Any) -> None:
    """Gives a new optimizer the state that its first step would begin with.

    PyTorch would take a step with zero gradients, and for plain SGD one at every checkpoint. That
    would count, move the loss scale, and fix any state that starts as a copy of the weight.
    """
    optimizer = _checkpoint.unwrapped(given)
    assert optimizer is not None
    with optimizer._books.lock:
        if any(_has_begun(param, state) for param, state in optimizer.state.items()):
            return
        groups = optimizer.param_groups
        call, states = optimizer._call("get_state_dict", groups), {}
        members = ((index, p) for index, group in enumerate(groups) for p in group["params"])
        for id_, (index, param) in enumerate(members):
            if not param.requires_grad or optimizer.state.get(param):
                continue
            start = _state.of_handle() if hasattr(param, LINK) else {}
            if state := call.conformed_state(id_, index, param, start):
                states[param] = state
        optimizer.state.update(states)
        optimizer._leftover_masters.state_has_changed()


def _unflattened(flat: StateDict, optimizer: Optimizer, info: Any) -> StateDict:
    """Its keys are "state.<parameter>.<key>" and "param_groups.<parameter>.<setting>"."""
    parts: dict[str, dict[str, StateDict]] = collections.defaultdict(dict)
    for path, value in without_overflow(flat).items():
        part, *words = path.split(".")
        ends = (i for i in range(len(words)) if ".".join(words[:i]) in info.fqn_param_mapping)
        end = next(ends, len(words) - 1)  # It may be another rank's parameter.
        entry = parts[part].setdefault(".".join(words[:end]), {})
        for word in words[end:-1]:
            entry = entry.setdefault(word, {})
        entry[words[-1]] = value
    groups = []
    for index, group in enumerate(optimizer.param_groups):
        names = [name for p in group["params"] for name in sorted(info.fqn_param_mapping[p])]
        if not (names := [name for name in names if name in parts["param_groups"]]):
            raise ValueError(f"set_state_dict: the checkpoint has no parameter of group {index}")
        groups.append(parts["param_groups"][names[0]] | {"params": names})
        groups[-1].pop("param_names", None)  # The saved group may have had other members.
    return {"state": parts["state"], "param_groups": groups}


def _broadcast(outline: Tensor, whole: Tensor | None) -> Tensor:
    """Rank 0's tensor. It travels as bytes, as neither gloo nor NCCL takes int16."""
    assert dist.group.WORLD is not None
    message = torch.empty(outline.shape, dtype=outline.dtype, device=device_of(dist.group.WORLD))
    if whole is not None:
        message.copy_(whole)
    dist.broadcast(message.view(-1).view(torch.uint8), 0)
    return message


def _from_first_rank(state_dict: StateDict, info: Any) -> StateDict:
    """Rank 0's state dict. Each rank keeps only its part of a tensor that can be cut."""
    states = state_dict["state"] if dist.get_rank() == 0 else {}
    outlines = {
        name: {key: v.to("meta") if isinstance(v, Tensor) else v for key, v in state.items()}
        for name, state in states.items()
    }
    message = [state_dict | {"state": outlines}]
    dist.broadcast_object_list(message, 0)
    for name, state in message[0]["state"].items():
        param: Any = info.fqn_param_mapping.get(name)
        for key in [key for key, value in state.items() if isinstance(value, Tensor)]:
            value = _broadcast(state[key], states[name][key] if states else None)
            is_cut = is_dtensor(param) and value.shape == param.shape and value.dim() > 0
            if is_cut and not _state.is_part_of_8_bit_moment(key):
                state[key] = _state.own_part(value, param).clone()
            elif param is not None or isinstance(name, int):  # Else this rank has no use for it.
                state[key] = value
    return message[0]


def _lacking_moments(optimizer: Optimizer, state_dict: StateDict, info: Any) -> list[str]:
    """The trainable parameters whose rule has moments, and whose state is not in `state_dict`."""
    states = state_dict.get("state", {})
    if any(isinstance(key, int) for key in states):  # It has numbers for names.
        return []
    lacking = []
    for index, group in enumerate(optimizer.param_groups):
        for p in (p for p in group["params"] if p.requires_grad and not hasattr(p, LINK)):
            names = info.fqn_param_mapping[p]
            if states.keys().isdisjoint(names) and optimizer._state_spec(index, group, p).moments:
                lacking.append(min(names))
    return lacking


def _prepared(optimizer: Optimizer, state_dict: StateDict, info: Any) -> tuple[StateDict, Any]:
    if "param_groups" in state_dict:  # dcp_to_torch_save leaves out an empty dict.
        state_dict = {"state": {}} | state_dict
    elif state_dict:
        state_dict = _unflattened(state_dict, optimizer, info)
    if info.full_state_dict and not info.fsdp_modules:  # load_state_dict cuts whole tensors.
        if info.broadcast_from_rank0 and is_running():
            state_dict = _from_first_rank(state_dict, info)
        info = dataclasses.replace(info, full_state_dict=False)
    lacking = _lacking_moments(optimizer, state_dict, info) if state_dict else []
    if lacking and not info.strict:
        more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
        warnings.warn(
            f"set_state_dict: the checkpoint has no state for {lacking[0]}{more}, whose moments "
            "start afresh",
            stacklevel=1,
        )
    # A parameter whose rule has no moments needs no state, though PyTorch would ask for it.
    return state_dict, dataclasses.replace(info, strict=info.strict and bool(lacking))


def _add_frozen(states: StateDict, _: object, state_dict: StateDict) -> StateDict:
    """PyTorch drops the state of frozen parameters, and with it the low bits of their weights."""
    names = (name for group in state_dict["param_groups"] for name in group["params"])
    frozen = {name: states[name] for name in names if name in states}
    return state_dict | {"state": frozen | state_dict["state"]}


def load(
    original: Callable[..., None],
    model: torch.nn.Module,
    optimizers: Sequence[Any],
    state_dict: StateDict,
    info: Any,
) -> None:
    for given in optimizers:
        if (ours := _checkpoint.unwrapped(given)) is None:
            original(model, (given,), state_dict, info)
            continue
        prepared, own_info = _prepared(ours, state_dict, info)
        states = {} if info.fsdp_modules else prepared.get("state", {})
        with ours.register_load_state_dict_pre_hook(functools.partial(_add_frozen, states)):
            original(model, (given,), prepared, own_info)
