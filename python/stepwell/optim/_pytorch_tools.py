"""Joins our optimizers to those of PyTorch's tools that work on an optimizer without telling it.

The tools for checkpoints expect whoever loads to have the same keys as whoever saved, and drop or
refuse the rest. Our keys depend on the precision mode, and torch.optim has fewer. So one rule holds
wherever such a tool meets our state: **the checkpoint decides the keys, and `load_state_dict`
converts.** The tools have no hooks, so they are wrapped. For other optimizers nothing changes.

    _dcp_planner.py     torch.distributed.checkpoint.load
    _dcp_state_dict.py  get_state_dict and set_state_dict
    _fsdp1.py           FullyShardedDataParallel's optim_state_dict and optim_state_dict_to_load
    _zero.py            ZeroRedundancyOptimizer
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from stepwell import _torch_private
from stepwell._process_groups import is_running
from stepwell._wrapping import run_before
from stepwell.optim import _checkpoint, _dcp_planner, _dcp_state_dict, _fsdp1, _zero


def _only_for_ours(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A call without one of our optimizers goes straight to PyTorch, whatever its arguments."""

    def choose(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        given = [*arguments, *keywords.values()]
        given += [item for each in given if isinstance(each, tuple) for item in each]
        if any(map(_checkpoint.unwrapped, given)):
            return wrapper(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    return choose


@functools.cache
def _wrap_checkpoint_tools() -> None:
    # PyTorch's constructor of an optimizer has already imported nearly all that this needs.
    library = importlib.import_module("torch.distributed.checkpoint")
    run_before(library.DefaultLoadPlanner, "create_local_plan", _dcp_planner.take_saved_keys)
    _torch_private.wrap_get_and_set_state_dict(
        _only_for_ours(_dcp_state_dict.make_state), _only_for_ours(_dcp_state_dict.load)
    )
    _torch_private.wrap_fsdp_optimizer_state(
        _only_for_ours(_fsdp1.gather), _only_for_ours(_fsdp1.scatter)
    )


def watch() -> None:
    if dist.is_available():
        _wrap_checkpoint_tools()
    if is_running():
        _zero.watch_for_wrapper()
