"""A whole model's weights in fp32, out of its 16-bit weights and their masters, and back in."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from stepwell import _native, _torch_private
from stepwell._model_names import plain_name, some_of
from stepwell._signals import uninterrupted
from stepwell._tensors import is_dtensor, local, own_part, placed_like, readable
from stepwell.optim import _averages, _keys, _masters, _tables
from stepwell.optim._contents import Contents, Member

_LOAD = "load_master_state_dict"


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def _entries(contents: Contents, model: Module) -> tuple[dict[str, Any], set[int]]:
    """The model's `state_dict()` with the parameters themselves, and the id() of each of ours."""
    call = contents.operation
    if not isinstance(model, Module):
        raise TypeError(f"{call}: the model must be a torch.nn.Module, got {type(model).__name__}")
    if _torch_private.has_flattened_parameters(model):
        raise TypeError(
            f"{call}: FullyShardedDataParallel hides which elements a rank has; use fully_shard, "
            "or load the checkpoint into a model that is not wrapped"
        )
    entries = model.state_dict(keep_vars=True)
    entries |= {key: local(entry) for key, entry in entries.items() if _tables.is_handle(entry)}
    own = set(map(id, contents.params())).intersection(map(id, entries.values()))
    if not (own or all(map(_tables.is_handle, contents.params()))):
        raise ValueError(f"{call}: the model has none of this optimizer's parameters")
    return entries, own


def weights_of(contents: Contents, model: Module, averaged: bool) -> dict[str, Any]:
    """`model.state_dict()` in fp32, with the masters or the averages of the optimizer's weights."""
    entries, own = _entries(contents, model)
    done = _averages.in_fp32(contents, own, averaged)  # By id(), so tied weights stay one tensor.
    for key, entry in entries.items():
        if id(entry) not in done:
            # A table's entry must stay the very tensor that its module marked.
            done[id(entry)] = entry.detach() if isinstance(entry, torch.nn.Parameter) else entry
            if _is_narrow(entry):
                _refuse_if_trained_elsewhere(contents.operation, key, entry)
                done[id(entry)] = entry.detach().float()
        entries[key] = done[id(entry)]
    return entries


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
    if value.dtype == torch.float32 and value.numel():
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
        whole = readable(f"{_LOAD}: {key!r}", whole).to_dense()
        if entry.requires_grad and _overflows(whole, entry.dtype):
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
    given, targets = [weights[key] for key in matches], [entries[own] for own in matches.values()]
    fits = _native.surely_fit(given, targets)
    for (key, own), value, entry, fit in zip(matches.items(), given, targets, fits, strict=True):
        if isinstance(entry, Tensor) and not own.endswith("_extra_state"):
            value = value if fit else _fitted(key, value, entry)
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


def _averages_in(state: Mapping[str, Any]) -> tuple[str, ...]:
    """The moving average, and schedule-free's z. FTRL has a `z` too, which is no weight."""
    return (_keys.AVERAGE,) * (_keys.AVERAGE in state) + ("z",) * (
        "z" in state and "n" not in state
    )


def restart_averages(state: dict[str, Any], value: Tensor) -> None:
    state.pop(_keys.TRAINING_POINT, None)
    for key in _averages_in(state):
        local(state[key]).copy_(local(value))


@torch.no_grad()
def load(
    contents: Contents, model: Module, weights: Mapping[str, Any], strict: bool, is_resuming: bool
) -> None:
    """Averages restart from a weight that changes, unless they have just been loaded themselves."""
    entries, own = _entries(contents, model)
    if not isinstance(weights, Mapping):
        raise TypeError(f"{_LOAD}: the weights must be a state dict, got {type(weights).__name__}")
    values = _checked_values(model, entries, weights, strict)
    of_ours, rest = {}, {}  # By id() of the parameter, and by key.
    for key, value in values.items():
        if id(entry := entries[key]) in own:
            of_ours[id(entry)] = value
            continue
        if _is_narrow(entry) and not _is_narrow(value):
            _refuse_if_trained_elsewhere(_LOAD, key, entry)
        rest[key] = value
    states = () if is_resuming else contents.state.items()
    averaged = [p for p, state in states if id(p) in of_ours and _averages_in(state)]
    restarting = [p for p in averaged if not local(p).equal(local(of_ours[id(p)]).to(local(p)))]

    def store(_: Contents, member: Member) -> None:
        _masters.store(contents, member, of_ours[id(member.param)])

    def write() -> None:
        if to_load := rest if _torch_private.only_copies_on_load(model) else values:
            model.load_state_dict(to_load, strict=False)
        torch.autograd.graph.increment_version([p for p in contents.params() if id(p) in of_ours])
        _native.store_weights(contents, of_ours, store)
        for param in restarting:
            restart_averages(contents.state[param], of_ours[id(param)])

    uninterrupted(write)
