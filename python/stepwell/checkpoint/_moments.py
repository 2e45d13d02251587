"""Reads an optimizer's saved state, in any precision mode, into the tensors of a template."""

import collections
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell import _native
from stepwell._native import DType
from stepwell._tensors import is_dtensor, local, own_part
from stepwell.checkpoint._template import Template
from stepwell.optim import _checkpoint, _keys, _state

_Path = tuple[Any, ...]

_GROUP = re.compile(r"(|.*\.)param_groups\.(.+)\.lr")
_OPTIONAL_SETTINGS = _checkpoint.OPTIONAL_SETTINGS | {"param_names"}
_WIDE = {_keys.REMAINDER: torch.float32}  # FSDP1 cuts only floats.
_COPIES_OF_WEIGHT = (_keys.AVERAGE, _keys.TRAINING_POINT)


def _by_owner(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Turns {"a.b.c": value} into {"a.b": {"c": value}}."""
    result: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, value in values.items():
        owner, _, key = name.rpartition(".")
        result[owner][key] = value
    return result


def _encoding(name: str, entry: Mapping[str, Any]) -> DType | None:
    """The type in which an entry has this moment. A compact one hides the tripwire beside it."""
    found = (dtype for dtype in _keys.ENCODINGS[::-1] if _keys.of_moment(name, dtype)[0] in entry)
    return next(found, None)


def _fill(target: Any, whole: Tensor) -> None:
    if hasattr(target, "local_shards"):  # FSDP1's ShardedTensor.
        for shard in target.local_shards():
            box = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
            shard.tensor.copy_(whole[tuple(slice(start, start + size) for start, size in box)])
    else:
        local(target).copy_(local(own_part(whole, target) if is_dtensor(target) else whole))


def _convert(name: str, dtype: DType, targets: list[Any], read: list[Tensor]) -> None:
    spec = _native.moment_named(name)
    assert spec is not None
    converted = _state.encoded(spec, _state.Moment(*read), read[0], dtype)
    for target, whole in zip(targets, (t for t in converted if t is not None), strict=True):
        _fill(target, whole)


def _plan_moment(template: Template, owner: str, name: str, own: Any, saved: Any) -> None:
    have, want = _encoding(name, saved), _encoding(name, own)
    if have is None or want is None or (have == want == DType.float32):
        return
    sources, targets = (
        [f"{owner}.{key}" for key in _keys.of_moment(name, dtype) if key] for dtype in (have, want)
    )
    if want != DType.float32:
        template.skip(f"{owner}.{name}")
    if have == want:
        return
    tensors = [template.skip(target) for target in targets]
    if template.saved[sources[0]].size != tensors[0].size():
        shapes = list(template.saved[sources[0]].size), list(tensors[0].size())
        raise ValueError(f"{sources[0]} has shape {shapes[0]}, and its weight {shapes[1]}")
    if DType.int8 in (have, want):  # Its blocks span the shards, so it is read whole.
        template.read_then(sources, functools.partial(_convert, name, want, tensors))
    else:
        template.planned[sources[0]] = tensors[0]


def _plan_entry(template: Template, owner: str, own: Any, saved: Any, path: _Path | None) -> None:
    """Only an entry that has a `path`, and so is not flattened, can gain the keys that it lacks."""
    saved = {
        key: each
        for key, each in saved.items()
        if not (hasattr(each, "properties") and _keys.is_spoiled(key, each.properties.dtype))
    }
    moments = {name for name in map(_keys.moment_name, own) if _native.moment_named(name)}
    if not saved and moments:  # The library reports them, unless it may load in part.
        return
    for name in moments:
        if _encoding(name, saved) is None:
            raise ValueError(f"the checkpoint has {owner}, but not its {name}")
        _plan_moment(template, owner, name, own, saved)
    for key in own.keys() - saved.keys():
        if key in _COPIES_OF_WEIGHT:
            template.skip(f"{owner}.{key}").fill_(torch.nan)  # See _state.is_unset.
        elif key in (*_keys.OF_MASTERS, "step"):
            stale = template.skip(f"{owner}.{key}")
            if key != "step":
                stale.zero_()
            template.replace(f"{owner}.{key}", None)
    if "step" in own and "step" in saved and not hasattr(saved["step"], "size"):
        template.add(f"{owner}.step", template.path_of(f"{owner}.step"))
    # An entry with other keys needs no count, and FSDP1 takes no checksum.
    for key in sorted(saved.keys() - own.keys() - ({"step", _keys.CHECKSUM} if own else set())):
        name = _keys.moment_name(key)
        if name not in moments and path:
            template.add(f"{owner}.{key}", (*path, key), _WIDE.get(key))
        elif name not in moments and _native.moment_named(name):
            raise ValueError(
                f"the checkpoint has {owner}.{key}, which this flattened state dict cannot take; "
                "build the optimizer with the settings that it was saved with"
            )


def _groups(template: Template) -> Iterator[tuple[str, str, _Path | None]]:
    """For each group: its optimizer's prefix, its name there, and unless flattened its path."""
    for match in filter(None, map(_GROUP.fullmatch, list(template.planned))):
        path = template.path_of(match[0])
        yield match[1], match[2], path[:-1] if path[-1] == "lr" else None


def plan(template: Template) -> None:
    """Plans each optimizer in the template. One that is not flattened also gains what it lacks."""
    own, saved = _by_owner(template.planned), _by_owner(template.saved)
    for prefix, group, path in list(_groups(template)):
        owner = f"{prefix}param_groups.{group}"
        for key in own[owner].keys() - saved[owner].keys():
            if saved[owner] and key in _OPTIONAL_SETTINGS:
                template.skip(f"{owner}.{key}")
        for key in saved[owner].keys() - own[owner].keys() - {*_checkpoint.LOCAL, "param_names"}:
            if path:
                template.add(f"{owner}.{key}", (*path, key))
        names = own[owner].get("params", ()) if path else [group]
        for name in names:
            entry = f"{prefix}state.{name}"
            entry_path = path and (*path[:-2], "state", name)
            if entry_path and isinstance(name, int):
                _check_is_numbered(prefix, name, saved)
                template.ensure_entry(entry_path)
            _plan_entry(template, entry, own[entry], saved[entry], entry_path)


def _check_is_numbered(prefix: str, number: int, saved: Mapping[str, Any]) -> None:
    """With names for numbers no entry would match, and the groups alone would load."""
    start = f"{prefix}state."
    owners = (owner for owner, entry in saved.items() if entry and owner.startswith(start))
    if number == 0 and (first := next(owners, "0")) != "0" and not first[len(start) :].isdigit():
        raise ValueError(
            f"the checkpoint has the optimizer's state by name, as in {first}, but the state dict "
            "to load into has numbers; use get_state_dict and set_state_dict"
        )
