"""A whole model's weights in fp32, out of its 16-bit weights and their masters, and back in."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from stepwell import _torch_private
from stepwell._model_names import plain_name, some_of
from stepwell._signals import uninterrupted
from stepwell._tensors import is_dtensor, local, own_part, placed_like, readable
from stepwell.optim import _keys, _masters, _tables
from stepwell.optim._contents import Contents, Member

_LOAD = "load_master_state_dict"


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def _entries(contents: Contents, model: Module) -> tuple[dict[str, Any], dict[int, Member]]:
    """The model's `state_dict()` with the parameters themselves, and by id() the optimizer's."""
    call = contents.operation
    if not isinstance(model, Module):
        raise TypeError(f"{call}: the model must be a torch.nn.Module, got {type(model).__name__}")
    if any(map(_torch_private.is_flattened_by_fsdp, model.parameters())):
        raise TypeError(
            f"{call}: FullyShardedDataParallel hides which elements a rank has; use fully_shard, "
            "or load the checkpoint into a model that is not wrapped"
        )
    entries = model.state_dict(keep_vars=True)
    entries |= {key: local(entry) for key, entry in entries.items() if _tables.is_handle(entry)}
    members = {id(m.param): m for m in contents.members() if not _tables.is_handle(m.param)}
    if members and members.keys().isdisjoint(map(id, entries.values())):
        raise ValueError(f"{call}: the model has none of this optimizer's parameters")
    return entries, members


def weights_of(
    contents: Contents, model: Module, value_of: Callable[[Member], Tensor]
) -> dict[str, Any]:
    """`model.state_dict()` in fp32, where `value_of` gives the optimizer's own parameters."""
    entries, members = _entries(contents, model)
    done: dict[int, Tensor] = {}  # Tied weights stay one tensor.
    result = copy.copy(entries)
    for key, entry in entries.items():
        if not isinstance(entry, Tensor):
            continue
        if id(entry) in done:
            value = done[id(entry)]
        elif id(entry) in members:
            value = value_of(members[id(entry)])
        elif _is_narrow(entry):
            _refuse_if_trained_elsewhere(contents.operation, key, entry)
            value = entry.detach().float()
        else:  # A table's entry must stay the very tensor that its module marked.
            value = entry.detach() if isinstance(entry, torch.nn.Parameter) else entry
        result[key] = done[id(entry)] = value
    return result


def _refuse_if_trained_elsewhere(call: str, key: str, entry: Tensor) -> None:
    if entry.requires_grad:
        raise ValueError(
            f"{call}: {key!r} can be trained, but not by this optimizer, which has no master for "
            "it. Freeze it with requires_grad_(False), or join several optimizers with Combined; "
            "load the state of ZeroRedundancyOptimizer into a plain optimizer"
        )


def _matched(model: Module, entries: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, str]:
    """For each key of `weights` that the model has, however either was wrapped: the model's key."""
    if weights.keys() <= entries.keys():
        return {key: key for key in weights}
    own = {plain_name(model, key): key for key in entries} | {key: key for key in entries}
    matches = {}
    for key in weights:
        parts = [part for part in key.split(".") if part not in _torch_private.WRAPPED_MODULE_NAMES]
        bare = ".".join(parts)
        if found := own.get(key) or own.get(bare) or own.get(bare.removeprefix("module.")):
            matches[key] = found
    return matches


def _overflows(value: Tensor, dtype: torch.dtype) -> bool:
    if value.dtype == torch.float32 and value.layout == torch.strided and value.numel():
        low, high = value.aminmax()  # One pass settles the usual case.
        if -low.item() <= torch.finfo(dtype).max >= high.item():
            return False
    return bool((value.isfinite() & value.to(dtype).isinf()).any())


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
        if entry.requires_grad and _overflows(plain, entry.dtype):
            raise ValueError(f"{_LOAD}: {key!r} has a value that is too large for {entry.dtype}")
    if is_dtensor(entry) and not is_dtensor(whole):
        whole = own_part(whole, entry)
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
        raise ValueError(f"{_LOAD}: the weights lack {some_of(missing)}; strict=False allows that")
    if unexpected and (strict or not values):
        raise ValueError(f"{_LOAD}: the model lacks {some_of(unexpected)}")
    return values


def _averages_in(state: Mapping[str, Any]) -> list[str]:
    """The moving average, and schedule-free's z. FTRL has a `z` too, which is no weight."""
    return [key for key in (_keys.AVERAGE, *["z"] * ("n" not in state)) if key in state]


def restart_averages(state: dict[str, Any], value: Tensor) -> None:
    state.pop(_keys.TRAINING_POINT, None)
    for key in _averages_in(state):
        local(state[key]).copy_(local(value))


@torch.no_grad()
def load(
    contents: Contents, model: Module, weights: Mapping[str, Any], strict: bool, is_resuming: bool
) -> None:
    """Averages restart from a weight that changes, unless they have just been loaded themselves."""
    entries, members = _entries(contents, model)
    if not isinstance(weights, Mapping):
        raise TypeError(f"{_LOAD}: the weights must be a state dict, got {type(weights).__name__}")
    values = _checked_values(model, entries, weights, strict)
    own, restarting = {}, set()
    for key, value in values.items():
        if member := members.get(id(entries[key])):
            own[member.id], state = (member, value), contents.state.get(member.param, {})
            weight, may_restart = local(member.param), _averages_in(state) and not is_resuming
            if may_restart and not weight.equal(local(value).to(weight)):
                restarting.add(member.id)
        elif _is_narrow(entries[key]) and not _is_narrow(value):
            _refuse_if_trained_elsewhere(_LOAD, key, entries[key])

    def write() -> None:
        model.load_state_dict(values, strict=False)
        for member, value in own.values():
            _masters.store(contents, member, value)
            if member.id in restarting:
                restart_averages(contents.state[member.param], value)

    uninterrupted(write)
