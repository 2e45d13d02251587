"""The parts of `state_dict()` and `load_state_dict()` that differ from PyTorch's."""

import dataclasses
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell._native import Adoption, StateSpec
from stepwell._switch import Switch
from stepwell._tensors import any_is_dtensor, is_dtensor
from stepwell.optim import _bitsandbytes, _keys, _options, _state, _tables
from stepwell.optim._contents import Contents, Member, Rule
from stepwell.optim._graphs import replace_gpu_settings
from stepwell.optim._in_backward import SQUARES
from stepwell.optim._options import Group
from stepwell.optim._parts import Parts
from stepwell.optim._status import CARRIED

StateDict = dict[str, Any]

# These say how this process runs and stores the step, so a checkpoint does not change them.
LOCAL = ("foreach", "fused", "capturable", "differentiable", "master_weights", "state_dtype")

# What the steps record in a group.
_PROGRESS = (*CARRIED, SQUARES, _options.EMA_UPDATES)

# The keys of our groups that another mode's, or another library's, may lack.
OPTIONAL_SETTINGS = {*_options.IN_GROUPS, *LOCAL, *_PROGRESS, "maximize", "rowwise", "stacked"}

# Without a key of their own name beside these, PyTorch's SGD and Muon would start afresh.
_COMPACT_MOMENTUM = {_keys.of_moment("momentum_buffer", dtype)[0] for dtype in _keys.COMPACT}
_BESIDE_MOMENTS = {"step", *_keys.OF_MASTERS, _keys.AVERAGE, _keys.TRAINING_POINT}

# Settings of other libraries that change the rule, each with the value at which it does not.
_UNIMPLEMENTED = {
    **dict.fromkeys(("inner_momentum", "caution", "cautious", "kahan_sum", "gradient_release"), 0),
    **dict.fromkeys(("corrected_weight_decay", "decouple_lr", "max_unorm", "decoupled_decay"), 0),
    **dict.fromkeys(("correct_bias", "bias_correction", "grad_averaging"), 1),
}


def _check_saved_group(rule: Rule, saved: Group) -> None:
    foreign = [key for key in rule.foreign_marks if key in saved]
    if foreign or rule.mark not in saved:
        found = repr(foreign[0]) if foreign else f"no {rule.mark!r}"
        raise ValueError(
            f"load_state_dict: the groups have {found}, so this is not a checkpoint of {rule.name}"
        )
    for name in filter(_UNIMPLEMENTED.__contains__, saved):
        if saved[name] not in (None, _UNIMPLEMENTED[name]):
            raise _unimplemented(name, saved[name], rule)


def _unimplemented(name: str, value: object, rule: Rule) -> ValueError:
    return ValueError(
        f"load_state_dict: the checkpoint has {name}={value!r}, which {rule.name} does not "
        "implement; to train on without it, delete it from the checkpoint's groups"
    )


def _merged(rule: Rule, live: Group, saved: Group, turned_off: Collection[str]) -> Group:
    """A group's settings after a load. The saved ones win, as in PyTorch, with these exceptions.

    Our options keep their live value where the checkpoint has them off, and so do those in
    `turned_off`.
    """
    _check_saved_group(rule, saved)
    was_stopped, saved = saved.get("max_grad_norm") == 0, dict(saved)  # In the middle of its run.
    _options.normalize(saved)
    for name in saved.keys() & _options.DEFAULTS:
        if name in turned_off or saved[name] is None or saved[name] is _options.DEFAULTS[name]:
            del saved[name]
    merged = {key: value for key, value in live.items() if key not in _PROGRESS}
    merged |= {key: value for key, value in saved.items() if key not in LOCAL}
    _options.drop_those_that_are_off(merged)
    merged |= {"max_grad_norm": 0} if was_stopped else {}
    rule.complete_loaded(merged)
    return merged


def _unknown_settings(group: Group, live: Group) -> list[str]:
    """Those of a checkpoint that are turned on."""
    names = (name for name in group.keys() - live.keys() - OPTIONAL_SETTINGS if name[-2:] != "lr")
    return [name for name in names if isinstance(group[name], int | float) and group[name]]


def _check_saved_state(contents: Contents, member: Member, given: StateDict, unknown: str) -> None:
    """Refuses state that has a moment of a setting that we do not know."""
    ours = contents.spec(member).moment_names | _BESIDE_MOMENTS
    strangers = (given[key] for key in given if _keys.moment_name(key) not in ours)
    if any(isinstance(each, Tensor) and each.shape == member.param.shape for each in strangers):
        group, rule = contents.groups[member.group], contents.rules[member.group]
        raise _unimplemented(unknown, group[unknown], rule)


def _check_no_moment_was_left_out(
    live: Contents, new: Contents, entries: list[tuple[Member, StateDict]]
) -> None:
    """A template has room only for the moments that the optimizer's own settings need.

    Otherwise a moment may well be missing, as a setting can be turned on in the middle of a run.
    """
    held = set(map(_keys.moment_name, set().union(*(entry for _, entry in entries))))
    for member, entry in entries:
        missing = "step" in entry and new.spec(member).moment_names - held
        if missing and (lost := missing - live.spec(member).moment_names):
            raise ValueError(
                f"load_state_dict: {new.name(member.id)} has taken steps, but has no "
                f"{min(lost)}; build the optimizer with the checkpoint's settings"
            )


def converted(
    live: Contents, parts: Parts, checkpoint: StateDict, given: Collection[str]
) -> StateDict:
    """The checkpoint in this optimizer's form. `given` names the options of its constructor.

    PyTorch's loader would cast all state to the parameter's dtype. It passes on what has another
    key than a parameter's number, so the state gets the parameter itself as its key.
    """
    saved = checkpoint["param_groups"]
    if [len(group["params"]) for group in live.groups] != [len(group["params"]) for group in saved]:
        return checkpoint  # PyTorch's loader refuses it.
    if is_foreign := _bitsandbytes.has_written(checkpoint.get("state", {})):
        saved = [_bitsandbytes.group_for(r.name, g) for r, g in zip(live.rules, saved, strict=True)]
    off = {name for name in ("max_grad_norm", "loss_scale") if not live.groups[0].get(name)}
    triples = zip(live.rules, live.groups, saved, strict=True)
    groups = [_merged(*triple, turned_off=off.intersection(given)) for triple in triples]
    pairs = zip(groups, live.groups, strict=True)
    with_params = [group | {"params": own["params"]} for group, own in pairs]
    new = Contents(live.operation, with_params, live.rules, live.state, live.stepper)
    new.check_settings()
    rest = dict(checkpoint.get("state", {}))  # dcp_to_torch_save leaves out an empty dict.
    moments = (new.spec(each).moments for each in new.members() if each.param.requires_grad)
    if not rest and parts.templates.was_filled_without_state(saved[0]) and any(moments):
        raise ValueError(
            "load_state_dict: torch.distributed.checkpoint has loaded no moments, as the optimizer "
            "had no state to fill; pass it planner=stepwell.checkpoint.LoadPlanner()"
        )
    unknown = list(map(_unknown_settings, groups, live.groups))
    adoption = Adoption() if parts.adopts_loaded_tensors else None
    keys, states, entries = (key for group in groups for key in group["params"]), {}, []
    for member, key in zip(new.members(), keys, strict=True):
        # torch.distributed.checkpoint stores a parameter's number as a string.
        if entry := rest.pop(key, None) or rest.pop(str(key), None):
            entry = dict(entry)
            # PyTorch 2.11 fills in {} for a key of the live state that a flattened dict lacks.
            if dict in map(type, entry.values()):
                held = live.state.get(member.param, {})
                for name in [k for k, v in entry.items() if type(v) is dict and not v]:
                    if torch.is_tensor(held.get(name)):
                        del entry[name]
            if is_foreign:
                entry = _bitsandbytes.state_for(live.rules[member.group].name, entry)
            adopted = adoption.of(entry, member.param) if adoption else None
            states[member.param] = new.conformed(member, entry, adopted)
            if unknown[member.group] and not _tables.is_handle(member.param):
                _check_saved_state(new, member, entry, unknown[member.group][0])
            entries.append((member, entry))
    _check_no_moment_was_left_out(live, new, entries)
    if "loss_scale" in off and "loss_scale" in groups[0]:
        parts.loss_scaling.is_inherited, parts.loss_scaling.is_in_use = True, False
    return checkpoint | {"param_groups": groups, "state": states | rest}


@dataclasses.dataclass(eq=False)
class Deferred:
    """Stands for a tensor of `like`'s shape, which `make` computes when it is needed."""

    like: Tensor
    make: Callable[[], Tensor]
    dtype: torch.dtype = torch.bfloat16  # That of a widened 8-bit moment.


# Keeps `state_dict()` from copying, for a caller that writes one tensor at a time.
widening_later = Switch("widening_later")


def _for_any_ranks(state: Mapping[str, Any], spec: StateSpec) -> _state.State:
    """Widens, without loss, the state of a DTensor that could not move between ranks as it is."""
    if widening_later.is_on():
        result = _state.widened(state, spec, Deferred)
    else:
        result = _state.widened(state, spec)
        if _keys.REMAINDER in result:  # gloo and NCCL lack int16.
            result[_keys.REMAINDER] = result[_keys.REMAINDER].int()
    if _keys.CHECKSUM in result:  # Each rank has that of its own shard.
        result[_keys.CHECKSUM] = torch.zeros_like(result[_keys.CHECKSUM])
    return result


def copy_gpu_settings(groups: list[Group]) -> None:
    """For groups that must keep their values, as a load writes to the optimizer's own tensors."""
    for group in groups if torch.cuda.is_initialized() else ():
        replace_gpu_settings(group, group, CARRIED, lambda _, own, __: own.detach().clone())


def portable(contents: Contents, parts: Parts, state_dict: StateDict) -> StateDict:
    """Completes what PyTorch's `state_dict()` has made."""
    parts.put_numbers_into(state_dict, contents.groups)
    saved_groups, states = state_dict.get("param_groups", ()), state_dict.get("state", {})
    copy_gpu_settings(saved_groups)
    for saved in saved_groups:
        if isinstance(saved.get("state_dtype"), torch.dtype):  # PyTorch's gathering refuses one.
            saved["state_dtype"] = str(saved["state_dtype"])
    keys = [key for group in saved_groups for key in group["params"]]
    is_usual = _COMPACT_MOMENTUM.isdisjoint(set().union(*filter(None, map(states.get, keys))))
    is_usual = is_usual and not any_is_dtensor(contents.params())
    for member, key in zip(() if is_usual else contents.members(), keys, strict=False):
        if (own := states.get(key)) and is_dtensor(member.param):
            states[key] = _for_any_ranks(own, contents.spec(member))
            for name, value in states[key].items():
                if is_dtensor(value) and value is not own.get(name):
                    parts.templates.note_copy(value)
        if own and not _COMPACT_MOMENTUM.isdisjoint(own):
            states[key] = states[key] | {"momentum_buffer": _state.tripwire(member.param)}
    parts.templates.note(state_dict)
    stepping = parts.guard.stepping_thread
    is_elsewhere = stepping is not threading.current_thread() and stepping.is_alive()
    return copied(state_dict) if is_elsewhere else state_dict


def copied(value: Any) -> Any:
    """`value`, with a copy in the place of each tensor within its dicts and lists."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return value.detach().clone() if isinstance(value, Tensor) else value
