"""Support for ZeroRedundancyOptimizer, which wraps an optimizer without telling it.

It gives each rank's inner optimizer other parameters, so these must share their norm. It also saves
and loads its own copy of the groups, and copies those over the inner ones before each step.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from stepwell._tensors import LINK
from stepwell._wrapping import run_around
from stepwell.optim import _checkpoint
from stepwell.optim._checkpoint import StateDict

_LIBRARY = "torch.distributed.optim"


def _load(original: Callable[..., None], outer: Any, state_dict: StateDict) -> None:
    """The wrapper would assign to our state and groups. Instead we load this rank's part."""
    inner = _checkpoint.unwrapped(getattr(outer, "optim", None))
    if inner is None:
        return original(outer, state_dict)
    saved_groups = state_dict["param_groups"]
    sizes = [[len(g["params"]) for g in groups] for groups in (saved_groups, outer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"load_state_dict: the groups must have {sizes[1]} parameters, got {sizes[0]}"
        )
    groups = []
    for saved, whole, own in zip(saved_groups, outer.param_groups, inner.param_groups, strict=True):
        keys = dict(zip(whole["params"], saved["params"], strict=True))
        groups.append(saved | {"params": [keys[param] for param in own["params"]]})
    rest = dict(state_dict["state"])
    states = {key: _checkpoint.take_entry(rest, key) for group in groups for key in group["params"]}
    inner.load_state_dict({"state": states, "param_groups": groups})
    pairs = zip(inner.param_groups, saved_groups, strict=True)
    merged = [own | {"params": saved["params"]} for own, saved in pairs]
    return original(outer, state_dict | {"state": {}, "param_groups": merged})


def _before_any_step(outer: Any, *_: object) -> None:
    if not isinstance(outer, sys.modules[_LIBRARY].ZeroRedundancyOptimizer):
        return
    inner = _checkpoint.unwrapped(getattr(outer, "optim", None))
    if inner is None:
        return
    if any(hasattr(p, LINK) and p.requires_grad for g in outer.param_groups for p in g["params"]):
        raise ValueError(
            "ZeroRedundancyOptimizer would step a table on one rank alone; give the table an "
            "optimizer of its own"
        )
    if inner._process_group is None:
        inner._process_group = outer.process_group
        outer.register_state_dict_post_hook(lambda _, saved: inner._put_numbers_into(saved))


@functools.cache
def _extend(wrapper: type) -> None:
    register_optimizer_step_pre_hook(_before_any_step)
    run_around(wrapper, "load_state_dict", _load)


def watch_for_wrapper() -> None:
    """Call it only in a distributed job, as it adds to the step of every optimizer.

    The wrapper builds its inner optimizer itself, so its module has been imported by then.
    """
    if wrapper := getattr(sys.modules.get(_LIBRARY), "ZeroRedundancyOptimizer", None):
        _extend(wrapper)
