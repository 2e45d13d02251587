"""Our state in the form that FullyShardedDataParallel (FSDP1) can gather and cut.

It joins the state of a unit's parameters key by key. So they must all have the same keys, and each
tensor must have its parameter's shape and one common dtype. fp32 holds each of our encodings
without loss, and `load_state_dict` converts back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell import _torch_private
from stepwell._native import StateSpec
from stepwell._process_groups import device_of
from stepwell.optim import _checkpoint, _state
from stepwell.optim._checkpoint import StateDict
from stepwell.optim._state import State


def _in_fp32(state: State, spec: StateSpec) -> State:
    """The moments get torch.optim's keys. Those of an fp64 weight stay in fp64."""
    result = _state.widened(state, spec)
    ours = {moment.name for moment in spec.moments} | _state.MASTER_KEYS
    for key in [key for key in result if _state.moment_name(key) in ours]:
        value = result.pop(key)
        result[_state.moment_name(key)] = value.to(torch.promote_types(value.dtype, torch.float32))
    return result


def _keys_on_any_rank(states: list[State], group: Any) -> list[set[str]]:
    """Of each state, the tensors that are cut like the parameter. A rank may have no part of it."""
    own = [{key for key, v in s.items() if isinstance(v, Tensor) and v.dim()} for s in states]
    by_rank: list[Any] = [own] * dist.get_world_size(group)
    if states:
        dist.all_gather_object(by_rank, own, group)
    return [set().union(*each) for each in zip(*by_rank, strict=True)]


def gather(original: Callable[..., StateDict], **arguments: Any) -> StateDict:
    """Where the keys in a unit differ, each parameter has zeros for the others' keys meanwhile."""
    optimizer, given = _checkpoint.unwrapped(arguments["optim"]), arguments["optim_state_dict"]
    if optimizer is None:
        return original(**arguments)
    states, parts = dict(given["state"]), []  # Under use_orig_params, the parts of the units.
    for index, group in enumerate(optimizer.param_groups):
        for position, param in enumerate(group["params"]):
            number = given["param_groups"][index]["params"][position]
            if not _torch_private.is_flattened_by_fsdp(param):
                continue
            if states.get(number):
                spec = optimizer._state_spec(index, group, param)
                states[number] = _in_fp32(states[number], spec)
            if not _torch_private.is_flat_parameter(param):
                parts.append((index, position, number, param))
    keys = _keys_on_any_rank([states.get(part[2], {}) for part in parts], arguments.get("group"))
    all_keys, borrowed = set().union(*keys), []
    for (index, position, number, param), own_keys in zip(parts, keys, strict=True):
        if lacking := all_keys - own_keys:
            borrowed.append((index, position, lacking))
            if states.get(number) or (param.requires_grad and not own_keys):
                zero = param.new_zeros((), dtype=torch.promote_types(param.dtype, torch.float32))
                zeros = dict.fromkeys(lacking, zero.expand(param.shape))
                states[number] = zeros | states.get(number, {})
    devices = (getattr(module, "compute_device", None) for module in arguments["model"].modules())
    if torch.device("cpu") in devices:
        # Offloading copies nothing there, and all keys would be views of FSDP1's one buffer.
        arguments["cpu_offload"] = False
    result = original(**arguments | {"optim_state_dict": given | {"state": states}})
    for index, position, lacking in borrowed if result else ():  # It may be on rank 0 alone.
        name = result["param_groups"][index]["params"][position]
        if state := {k: v for k, v in result["state"].pop(name, {}).items() if k not in lacking}:
            result["state"][name] = state
    return result


def _whole(sharded: Any) -> Tensor:
    """The values of a ShardedTensor, on every rank. They travel in fp32, as gloo lacks int16."""
    group = _torch_private.group_of_sharded_tensor(sharded)
    whole = torch.zeros(sharded.size(), dtype=torch.float32, device=device_of(group))
    for shard in sharded.local_shards():
        box = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        whole[tuple(slice(start, start + size) for start, size in box)] = shard.tensor
    dist.all_reduce(whole, group=group)
    return whole.to("cpu", sharded.dtype)


def _in_floats(state: State, spec: StateSpec) -> State:
    state = dict(state)
    for key in sorted(state):  # The ranks must gather in the same order.
        is_integer = key == _state.REMAINDER and not state[key].dtype.is_floating_point
        is_encoded = is_integer or _state.is_part_of_8_bit_moment(key)
        if is_encoded and _torch_private.is_sharded_tensor(state[key]):
            state[key] = _whole(state[key])
        if is_integer:
            state[key] = state[key].float()
    return _state.widened(state, spec)


def scatter(original: Callable[..., StateDict], **arguments: Any) -> StateDict:
    """Widens the integers that other layouts save, as FSDP1 cuts only floats."""
    optimizer, given = _checkpoint.unwrapped(arguments["optim"]), arguments["optim_state_dict"]
    if optimizer is None or not given:  # It may be on rank 0 alone.
        return original(**arguments)
    states = dict(given["state"])
    pairs = zip(optimizer.param_groups, given.get("param_groups", ()), strict=False)
    for index, (live, saved) in enumerate(pairs):
        spec = optimizer._state_spec(index, live | saved, torch.empty(0, dtype=torch.float32))
        for name in (name for name in saved["params"] if name in states):
            states[name] = _in_floats(states[name], spec)
    return original(**arguments | {"optim_state_dict": given | {"state": states}})
