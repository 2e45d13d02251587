"""Has `torch.distributed.checkpoint.load` read our state under the keys that it was saved with.

That function fills a *template*, the state dict of the optimizer that is to load. Before it plans,
each parameter's entry in the template gets the keys of the checkpoint, whose `load_state_dict` then
converts. The planner knows each value by its path in the template, joined with dots.
"""

from __future__ import annotations

import collections
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell import _torch_private
from stepwell._tensors import is_dtensor
from stepwell.optim import _checkpoint, _state
from stepwell.optim._state import State

_MARK = "dynamic_scale"  # All our groups have it, and no other optimizer's.
_NO_MOMENTS = {"step", _state.AVERAGE, *_state.MASTER_KEYS}


class WholeEntry(dict[str, Any]):
    """All of a parameter's state, as the value of each of its keys in a flattened state dict.

    If that is the whole template, the library works on a copy and hands back only the old keys.
    """


def _by_owner(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Turns {"a.b.c": value} into {"a.b": {"c": value}}."""
    result: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for path, value in values.items():
        owner, _, key = str(path).rpartition(".")
        result[owner][key] = value
    return result


class _Template:
    """The state dict of one of our optimizers within a template. It may be flattened."""

    def __init__(self, planner: Any, prefix: str, state_dict: Any) -> None:
        self._planner, self.prefix, self._state_dict = planner, prefix, state_dict
        self._is_flat = "param_groups" not in state_dict
        self.can_grow = bool(prefix) or not self._is_flat  # See WholeEntry.
        # Our groups by their path, each with the names of its parameters.
        self.groups: dict[str, tuple[Mapping[str, Any], list[Any]]] = {}
        if self._is_flat:  # Each parameter has a group of its own.
            self._owners = _by_owner(state_dict)
            for path, group in self._owners.items():
                if _MARK in group and path.startswith("param_groups."):
                    self.groups[prefix + path] = group, [path.removeprefix("param_groups.")]
        else:
            for index, group in enumerate(state_dict["param_groups"]):
                if _MARK in group:
                    self.groups[f"{prefix}param_groups.{index}"] = group, group.get("params", [])
        self.has_no_state = not (self._is_flat or state_dict["state"])  # As before the first step.

    def entry(self, name: Any) -> State:
        if self._is_flat:
            return self._owners.get(f"state.{name}", {})
        return dict(self._state_dict["state"].get(name, {}))

    def replace_entry(self, name: Any, new: State) -> None:
        """Both for the planner, which has a flat copy of the template, and for the caller."""
        old, path, planned = self.entry(name), f"state.{name}", self._planner.state_dict
        for key in old.keys() - new.keys():
            planned.pop(f"{self.prefix}{path}.{key}", None)
        for key, value in new.items():
            # The planner leaves out a ShardedTensor of which this rank has nothing, and then
            # mistakes the checkpoint for one of PyTorch 2.3, whose groups it cannot find.
            place = f"{self.prefix}{path}.{key}"
            if isinstance(value, Tensor) and (value is not old.get(key) or place not in planned):
                planned[place] = value
        if new.keys() == old.keys() and all(new[key] is old[key] for key in old):
            return
        if not self._is_flat:  # The old entry may be the optimizer's own, which must not change.
            self._state_dict["state"][name] = new
        elif self.can_grow:
            for key in old:
                del self._state_dict[f"{path}.{key}"]
            self._state_dict.update({f"{path}.{key}": value for key, value in new.items()})
        else:
            self._state_dict.update({f"{path}.{key}": WholeEntry(new) for key in old})


def _is_ours(state_dict: Mapping[Any, Any]) -> bool:
    if isinstance(groups := state_dict.get("param_groups"), list):
        are_groups = all(isinstance(group, Mapping) for group in groups)
        return are_groups and "state" in state_dict and any(_MARK in group for group in groups)
    return any(re.fullmatch(rf"param_groups\..+\.{_MARK}", str(key)) for key in state_dict)


def _our_templates(planner: Any, value: Any, prefix: str = "") -> Iterator[_Template]:
    if isinstance(value, Mapping) and _is_ours(value):
        yield _Template(planner, prefix, value)
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _our_templates(planner, item, f"{prefix}{key}.")


def _room_for(key: str, saved: Any, entry: State) -> Tensor:
    """A tensor to read into, spread over the ranks like the others of `entry` if it can be."""
    dtype = saved.properties.dtype
    for like in () if _state.is_part_of_8_bit_moment(key) else entry.values():
        if is_dtensor(like) and like.shape == saved.size:
            # It may be FSDP1's, which takes no integers.
            return torch.empty_like(like, dtype=dtype if dtype.is_floating_point else torch.float32)
        if _torch_private.is_sharded_tensor(like) and like.size() == saved.size:
            room: Tensor = like.clone()  # FSDP1's are fp32, which holds any of our encodings.
            return room
    return torch.empty(saved.size, dtype=dtype, device="cpu")


def _with_saved_keys(entry: State, saved: Mapping[str, Any]) -> State:
    """The tensors become those that were saved. `load_state_dict` reports any that it misses.

    If nothing was saved for a parameter that has moments, its keys stay for the library to report.
    """
    if not saved and not entry.keys() <= _NO_MOMENTS:
        return entry
    result = {
        key: value for key, value in entry.items() if key in saved or not isinstance(value, Tensor)
    }
    for key, each in saved.items():
        if not hasattr(each, "properties"):  # It is no tensor.
            continue
        if _state.is_spoiled(key, each.properties.dtype):
            result.pop(key, None)
        elif key not in entry or (key == "step" and each.properties.dtype == torch.float64):
            result[key] = _room_for(key, each, entry)
    return result


def _warn(paths: list[str], fault: str) -> None:
    if paths:
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        warnings.warn(f"torch.distributed.checkpoint.load: {paths[0]}{more} {fault}", stacklevel=1)


def _take_saved_keys(planner: Any, template: _Template) -> None:
    saved = _by_owner(planner.metadata.state_dict_metadata)
    missing, left_out = [], []
    for group_path, (group, names) in template.groups.items():
        for key in (key for key in group if key not in saved[group_path]):
            if saved[group_path] and key in _checkpoint.OPTIONAL_SETTINGS:
                planner.state_dict.pop(f"{group_path}.{key}", None)  # It keeps its live value.
            else:
                missing.append(f"{group_path}.{key}")
        for name in names:
            path, old = f"{template.prefix}state.{name}", template.entry(name)
            # A new optimizer has no entry for a frozen weight, or for one under plain SGD.
            is_expected = saved[path].keys() <= _NO_MOMENTS and template.can_grow
            if not (old or template.has_no_state or is_expected):
                left_out += [path] if saved[path] else []  # The user may have taken it out.
                continue
            new = _with_saved_keys(old, saved[path])
            if old or new:
                template.replace_entry(name, new)
            missing += [] if saved[path] or not new else [path]
    _warn(left_out, "will not be loaded, as the state dict that it was given has no such entry")
    if planner.allow_partial_load:
        _warn(missing, "cannot be loaded, as the checkpoint has no such entry")


def take_saved_keys(planner: Any) -> None:
    """Runs before `DefaultLoadPlanner.create_local_plan`."""
    if planner.flatten_state_dict:
        for template in list(_our_templates(planner, planner.original_state_dict)):
            _take_saved_keys(planner, template)
