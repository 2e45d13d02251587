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
_SQUARES = "grad_squares"  # A group has it only once it has stepped inside backward.
_OPTIONAL_SETTINGS = _checkpoint.OPTIONAL_SETTINGS | {"param_names"}

_Path = tuple[str | int, ...]


class Overflow(dict[str, Any]):
    """More items of a flattened state dict. It is the value of a key that does not count itself.

    If that state dict is the whole template, the library works on a copy and hands back only the
    old keys, so it can neither gain nor lose any.
    """


def without_overflow(flat: Mapping[str, Any]) -> dict[str, Any]:
    result = {path: value for path, value in flat.items() if not isinstance(value, Overflow)}
    for value in flat.values():
        if isinstance(value, Overflow):
            result |= value
    return result


def _by_owner(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Turns {"a.b.c": value} into {"a.b": {"c": value}}."""
    result: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for path, value in values.items():
        owner, _, key = str(path).rpartition(".")
        result[owner][key] = value
    return result


class _Template:
    """The state dict of one of our optimizers within a template. It may be flattened.

    An *owner* is the path of a group or of a parameter's entry within it, such as ("state", 3).
    Each change is made both for the caller and for the planner, which has a flat copy.
    """

    def __init__(self, planner: Any, path: _Path, state_dict: Any) -> None:
        self._planner, self._path, self._state_dict = planner, path, state_dict
        self._is_flat = "param_groups" not in state_dict
        # Our groups by their owner, each with the names of its parameters.
        self.groups: dict[_Path, tuple[Mapping[str, Any], list[Any]]] = {}
        if self._is_flat:  # Each parameter has a group of its own.
            self._owners = _by_owner(state_dict)
            for owner, group in self._owners.items():
                part, _, name = owner.partition(".")
                if _MARK in group and part == "param_groups":
                    self.groups[part, name] = group, [name]
            has_state = any(owner.startswith("state.") for owner in self._owners)
        else:
            for index, group in enumerate(state_dict["param_groups"]):
                if _MARK in group:
                    self.groups["param_groups", index] = dict(group), group.get("params", [])
            has_state = bool(state_dict["state"])
        self.names = [name for _, names in self.groups.values() for name in names]
        # So is the optimizer's own state_dict(). get_state_dict has the parameters' names.
        self.is_numbered = any(isinstance(name, int) for name in self.names)
        # Otherwise an entry that it lacks is one that the user may have taken out.
        self.takes_any_entry = self.is_numbered or not has_state

    def place(self, *path: str | int) -> str:
        return ".".join(map(str, (*self._path, *path)))

    def entry(self, name: Any) -> State:
        if self._is_flat:
            return self._owners.get(f"state.{name}", {})
        return dict(self._state_dict["state"].get(name, {}))

    def _overflow(self, name: str | int) -> Overflow:
        key = f"param_groups.{name}.{_MARK}"
        if not isinstance(self._state_dict[key], Overflow):
            self._state_dict[key] = Overflow({key: self._state_dict[key]})
            self._planner.mappings[key] = key, key
        overflow: Overflow = self._state_dict[key]
        return overflow

    def put(self, owner: _Path, key: str, value: Any) -> None:
        """The library reads into a tensor, and replaces any other value."""
        (part, name), place = owner, self.place(*owner, key)
        if not self._is_flat:
            holder, path = self._state_dict[part][name], (*self._path, *owner, key)
        elif self._path:
            holder, path = self._state_dict, (*self._path, f"{part}.{name}.{key}")
        else:
            holder, path = self._overflow(name), (f"param_groups.{name}.{_MARK}", place)
        holder[path[-1]] = self._planner.state_dict[place] = value
        self._planner.mappings[place] = path

    def drop(self, owner: _Path, key: str) -> None:
        (part, name), place = owner, self.place(*owner, key)
        self._planner.state_dict.pop(place, None)
        if not self._is_flat:
            del self._state_dict[part][name][key]
        elif self._path:
            del self._state_dict[f"{part}.{name}.{key}"]
        else:
            self._state_dict[place] = self._overflow(name)

    def replace_entry(self, name: Any, new: State) -> None:
        old, owner = self.entry(name), ("state", name)
        if not self._is_flat:  # The old entry may be the optimizer's own, which must not change.
            self._state_dict["state"][name] = dict(old)
        for key in old.keys() - new.keys():
            self.drop(owner, key)
        for key, value in new.items():
            is_same = key in old and value is old[key]
            # The planner leaves out a ShardedTensor of which this rank has nothing, and then
            # mistakes the checkpoint for one of PyTorch 2.3, whose groups it cannot find.
            is_planned = self.place(*owner, key) in self._planner.state_dict
            if not is_same or (isinstance(value, Tensor) and not is_planned):
                self.put(owner, key, value)


def _is_mark(value: object) -> bool:
    """`dcp_to_torch_save` makes a template of the checkpoint's own keys, which has no numbers."""
    return isinstance(value, int | float | Tensor)


def _is_ours(state_dict: Mapping[Any, Any]) -> bool:
    if isinstance(groups := state_dict.get("param_groups"), list):
        if "state" not in state_dict or not all(isinstance(group, Mapping) for group in groups):
            return False
        return any(_is_mark(group.get(_MARK)) for group in groups)
    marks = (key for key in state_dict if re.fullmatch(rf"param_groups\..+\.{_MARK}", str(key)))
    return any(_is_mark(state_dict[key]) for key in marks)


def _our_templates(planner: Any, value: Any, path: _Path = ()) -> Iterator[_Template]:
    if isinstance(value, Mapping) and _is_ours(value):
        yield _Template(planner, path, value)
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _our_templates(planner, item, (*path, key))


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
            result[key] = None
        elif _state.is_spoiled(key, each.properties.dtype):
            result.pop(key, None)
        elif key not in entry or (key == "step" and each.properties.dtype == torch.float64):
            result[key] = _room_for(key, each, entry)
    return result


def _warn(paths: list[str], fault: str) -> None:
    if paths:
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        warnings.warn(f"torch.distributed.checkpoint.load: {paths[0]}{more} {fault}", stacklevel=1)


def _check_numbers(template: _Template, saved: Mapping[str, Any]) -> None:
    """With names for numbers no entry would match, and the groups alone would load."""
    prefix = template.place("state", "")
    names = [owner.removeprefix(prefix) for owner in saved if owner.startswith(prefix)]
    if template.is_numbered and names and not any(name.isdigit() for name in names):
        raise ValueError(
            f"the checkpoint has the optimizer's state by name, as in {prefix}{names[0]}, but the "
            "state dict to load into has numbers; use get_state_dict and set_state_dict"
        )


def _take_saved_keys(planner: Any, template: _Template) -> None:
    saved = _by_owner(planner.metadata.state_dict_metadata)
    _check_numbers(template, saved)
    missing, left_out = [], []
    for owner, (group, _) in template.groups.items():
        settings = saved[template.place(*owner)]
        if _SQUARES in settings and _SQUARES not in group:
            template.put(owner, _SQUARES, None)
        for key in (key for key in group if key not in settings):
            if settings and key == _SQUARES:
                template.drop(owner, key)
            elif settings and key in _OPTIONAL_SETTINGS:
                planner.state_dict.pop(template.place(*owner, key), None)  # It keeps its value.
            else:
                missing.append(template.place(*owner, key))
    for name in template.names:
        path, old = template.place("state", name), template.entry(name)
        # A new optimizer has no entry for a frozen weight, or for one under plain SGD.
        if not (old or template.takes_any_entry or saved[path].keys() <= _NO_MOMENTS):
            left_out.append(path)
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
