"""A whole model's weights in fp32, out of its 16-bit weights and their masters, and back in."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from stepwell import _native, _torch_private
from stepwell._model_names import plain_name
from stepwell._tensors import LINK, is_dtensor, local, placed_like, readable
from stepwell.optim import _state

if TYPE_CHECKING:
    from stepwell.optim._base import Optimizer

_LOAD = "load_master_state_dict"


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _places(optimizer: Optimizer) -> dict[int, tuple[int, int]]:
    """By id() of each dense parameter: its number, and that of its group."""
    groups = enumerate(optimizer.param_groups)
    members = enumerate((p, index) for index, group in groups for p in group["params"])
    return {id(p): (number, index) for number, (p, index) in members if not hasattr(p, LINK)}


def _entries(call: str, optimizer: Optimizer, model: Module) -> dict[str, Any]:
    """The model's `state_dict()`, with the parameters themselves."""
    if not isinstance(model, Module):
        raise TypeError(f"{call}: the model must be a torch.nn.Module, got {type(model).__name__}")
    if any(map(_torch_private.is_flattened_by_fsdp, model.parameters())):
        raise TypeError(
            f"{call}: FullyShardedDataParallel hides which elements a rank has; use fully_shard, "
            "or load the checkpoint into a model that is not wrapped"
        )
    entries = model.state_dict(keep_vars=True)
    places = _places(optimizer)
    if places and places.keys().isdisjoint(map(id, entries.values())):
        raise ValueError(f"{call}: the model has none of this optimizer's parameters")
    return entries


def weights_of(
    call: str, optimizer: Optimizer, model: Module, value_of: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """`model.state_dict()` in fp32, where `value_of` gives the optimizer's own parameters."""
    entries, places = _entries(call, optimizer, model), _places(optimizer)
    done: dict[int, Tensor] = {}  # Tied weights stay one tensor.
    result, foreign = copy.copy(entries), []
    for key, entry in entries.items():
        if not isinstance(entry, Tensor):
            continue
        if id(entry) in places and id(entry) not in done:
            done[id(entry)] = value_of(entry)
        elif id(entry) not in done:
            done[id(entry)] = entry.detach().float() if _is_narrow(entry) else _detached(entry)
            if _is_narrow(entry) and entry.requires_grad and not hasattr(entry, LINK):
                foreign.append(key)
        result[key] = done[id(entry)]
    if foreign:
        warnings.warn(
            f"{call}: {_some(foreign)} can be trained, but not by this optimizer, so only 16 bits "
            "of each are known; join several optimizers with Combined, and load the state of "
            "ZeroRedundancyOptimizer into a plain one",
            stacklevel=3,
        )
    return result


def _detached(entry: Tensor) -> Tensor:
    """A table's entry has no gradient, and must stay the very tensor that its module marked."""
    return entry.detach() if isinstance(entry, torch.nn.Parameter) else entry


def _matched(model: Module, entries: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, str]:
    """For each key of `weights` that the model has, however either was wrapped: the model's key."""
    own = {plain_name(model, key): key for key in entries} | {key: key for key in entries}
    matches = {}
    for key in weights:
        parts = [part for part in key.split(".") if part not in _torch_private.WRAPPED_MODULE_NAMES]
        bare = ".".join(parts)
        if found := own.get(key) or own.get(bare) or own.get(bare.removeprefix("module.")):
            matches[key] = found
    return matches


def _fitted(key: str, value: object, entry: Tensor) -> Tensor:
    """Checks a value for a parameter or a floating-point buffer, and spreads it like that."""
    if not isinstance(value, Tensor) or value.shape != entry.shape:
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{_LOAD}: {key!r} must have shape {list(entry.shape)}, got {found}")
    whole: Any = value.detach()
    if is_dtensor(whole) and not is_dtensor(entry):
        whole = whole.full_tensor()
    if _is_narrow(entry) and not is_dtensor(whole):
        plain = readable(f"{_LOAD}: {key!r}", whole)
        if entry.requires_grad and (plain.isfinite() & plain.to(entry.dtype).isinf()).any():
            raise ValueError(f"{_LOAD}: {key!r} has a value that is too large for {entry.dtype}")
    if is_dtensor(entry) and not is_dtensor(whole):
        whole = _state.own_part(whole, entry)
    return placed_like(whole, entry)


def _checked_values(
    model: Module, entries: dict[str, Any], weights: Mapping[str, Any], strict: bool
) -> dict[str, Any]:
    """`weights` under the model's keys. One of several tied weights stands for the others."""
    matches = _matched(model, entries, weights)
    values: dict[str, Any] = {}
    tied: dict[int, str] = {}  # By id() of an entry: the first key that has a value for it.
    for key, own in matches.items():
        entry, value = entries[own], weights[key]
        if isinstance(entry, Tensor) and not own.endswith("_extra_state"):
            value = _fitted(key, value, entry)
            first = tied.setdefault(id(entry), own)
            if first in values and not torch.allclose(
                local(values[first]), local(value).to(local(values[first])), 0, 0, equal_nan=True
            ):
                raise ValueError(
                    f"{_LOAD}: {first!r} and {key!r} are tied, but their values differ"
                )
        values[own] = value
    values |= {key: values[tied[id(each)]] for key, each in entries.items() if id(each) in tied}
    missing = [key for key in entries if key not in values]
    unexpected = [key for key in weights if key not in matches]
    if strict and missing:
        raise ValueError(f"{_LOAD}: the weights lack {_some(missing)}; strict=False allows that")
    if unexpected and (strict or not values):
        raise ValueError(f"{_LOAD}: the model lacks {_some(unexpected)}")
    return values


def _store(optimizer: Optimizer, param: Tensor, place: tuple[int, int], value: Tensor) -> bool:
    """Sets a 16-bit weight and its master. Returns False if its group keeps no masters."""
    number, index = place
    spec = optimizer._state_spec(index, optimizer.param_groups[index], param)
    key = _state.keys_of(spec)[1]
    if key is None:
        return False
    value = local(value).to("cpu", torch.float32)
    weight = torch.empty_like(value, dtype=param.dtype)
    master = torch.empty_like(value, dtype=getattr(torch, spec.master_dtype.name))
    _native.split_master(value, weight, master)
    state = optimizer.state[param]
    if param.requires_grad or state.keys() - _state.MASTER_KEYS:
        # All of the state, as PyTorch's checkpoint tools take any that is there to be complete.
        call = optimizer._call(_LOAD, optimizer.param_groups)
        conformed = call.conformed_state(number, index, param, state)
    else:
        conformed = {key: torch.empty_like(param, dtype=master.dtype)}
    local(conformed[key]).copy_(master)
    local(param).copy_(weight)
    state.clear()
    state.update(conformed)
    return True


@torch.no_grad()
def load(optimizer: Optimizer, model: Module, weights: Mapping[str, Any], strict: bool) -> None:
    entries, places = _entries(_LOAD, optimizer, model), _places(optimizer)
    if not isinstance(weights, Mapping):
        raise TypeError(f"{_LOAD}: the weights must be a state dict, got {type(weights).__name__}")
    values = _checked_values(model, entries, weights, strict)
    model.load_state_dict(values, strict=False)
    for entry in (entries[key] for key in values if id(entries[key]) in places):
        for stale in _state.MASTER_KEYS:  # Also beside a weight that has since become fp32.
            optimizer.state.get(entry, {}).pop(stale, None)
    optimizer._leftover_masters.state_has_changed()
    rounded = []
    narrow = {id(entries[key]): key for key in values if _is_narrow(entries[key])}
    for identity, key in narrow.items():
        entry, value = entries[key], values[key]
        kept = identity in places and _store(optimizer, entry, places[identity], value)
        given = local(value)
        if not kept and not given.to(entry.dtype).to(given.dtype).allclose(given, 0, 0, True):
            rounded.append(key)
    if rounded:
        warnings.warn(
            f"{_LOAD}: {_some(rounded)} had to be rounded to 16 bits, as only this optimizer's "
            "parameters have masters, and only with master_weights=True",
            stacklevel=4,
        )
