"""Support for ZeroRedundancyOptimizer, which wraps an optimizer without telling it.

It gives each rank's inner optimizer other parameters, so these must share their norm. It also saves
and loads its own copy of the groups, and copies those over the inner ones before each step.
"""

import functools
import sys
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from stepwell._tensors import LINK
from stepwell.optim import _checkpoint, _options

_OPTIONS = _options.IN_GROUPS


def restore_options(inner: Any) -> None:
    """If the wrapper has loaded a checkpoint into the groups, applies our rules of loading to them.

    Its load calls nothing of ours. It shows only in that the carried numbers are other objects.
    """
    built, groups = inner._books.groups_as_built, inner.param_groups
    if built is None or len(built) != len(groups):
        return
    if groups[0].get("dynamic_scale") is not built[0]["dynamic_scale"]:
        loaded = _checkpoint.merged_groups(inner, built, groups)
        for group, merged in zip(groups, loaded, strict=True):
            group.update({name: merged[name] for name in _OPTIONS})
        inner._books.groups_as_built, inner._books.has_restored_options = None, True


def _before_any_step(outer: Any, *_: object) -> None:
    zero = sys.modules.get("torch.distributed.optim")
    if not (zero and isinstance(outer, zero.ZeroRedundancyOptimizer)):
        return
    inner = getattr(outer, "optim", None)
    if inner is None or not hasattr(inner, "_process_group"):
        return
    if any(hasattr(p, LINK) and p.requires_grad for g in outer.param_groups for p in g["params"]):
        raise ValueError(
            "ZeroRedundancyOptimizer would step a table on one rank alone; give the table an "
            "optimizer of its own"
        )
    restore_options(inner)
    inner._leftover_masters.state_has_changed()  # A load may have written it.
    if inner._books.has_restored_options:
        inner._books.has_restored_options = False
        for own, copy in zip(inner.param_groups, outer.param_groups, strict=True):
            copy.update({name: own[name] for name in _OPTIONS})
    if inner._process_group is None:
        inner._process_group = outer.process_group
        outer.register_state_dict_post_hook(lambda _, saved: inner._put_numbers_into(saved))


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


def watch_for_wrapper(inner: Any) -> None:
    """Call it only in a distributed job, as it adds to the step of every optimizer."""
    inner._books.groups_as_built = [dict(group) for group in inner.param_groups]
    _watch_steps()
