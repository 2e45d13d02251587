"""Planners for `torch.distributed.checkpoint`, for what its default ones cannot do."""

import collections
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import default_planner
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan

from stepwell.checkpoint import _moments
from stepwell.checkpoint._template import Template
from stepwell.nn import _state_dicts
from stepwell.nn._state_dicts import RowsElsewhere

_SHARD = re.compile(r"(.*)/shard-(\d+)-of-(\d+)", re.DOTALL)


class SavePlanner(default_planner.DefaultSavePlanner):
    """Saves sharded tables too: each shard under a name of its own, beside an empty entry."""

    def create_local_plan(self) -> SavePlan:
        for key, entry in list(self.state_dict.items()):
            if isinstance(entry, RowsElsewhere):
                self.state_dict = self.state_dict | {key: torch.empty(0, dtype=torch.uint8)}
                for name, (index, count), rows in entry.own_shards():
                    shard = f"{key}/{name}/shard-{index}-of-{count}"
                    self.state_dict[shard], self.mappings[shard] = rows, (shard,)
        return super().create_local_plan()

    def create_global_plan(self, all_plans: list[SavePlan]) -> Any:
        names = collections.Counter(item.index.fqn for plan in all_plans for item in plan.items)
        if twice := [name for name, count in names.items() if count > 1 and _SHARD.fullmatch(name)]:
            raise ValueError(
                f"several groups of ranks have their own {twice[0]}, and only one's would be kept; "
                "use stepwell.checkpoint.save"
            )
        return super().create_global_plan(all_plans)


class LoadPlanner(default_planner.DefaultLoadPlanner):
    """Loads tables, and optimizer state from any precision mode, library or earlier release.

    Moments are converted into the tensors that it is given. A table takes its rows at once.
    """

    def set_up_planner(self, state_dict: Any, *arguments: Any, **keywords: Any) -> None:
        self._modules = dict(_table_modules(state_dict))  # The library drops a RowsElsewhere.
        self.flatten_sharded_tensors = False  # That hides those of which this rank has no part.
        super().set_up_planner(state_dict, *arguments, **keywords)

    def create_local_plan(self) -> LoadPlan:
        if not self.flatten_state_dict or self.metadata is None:
            raise ValueError("stepwell.checkpoint.LoadPlanner needs flatten_state_dict=True")
        self._template = template = Template(self)
        _moments.plan(template)
        _plan_tables(template, self._modules)
        plan = default_planner.create_default_local_load_plan(
            template.planned, self.metadata, strict=not self.allow_partial_load
        )
        template.expect(item.dest_index.fqn for item in plan.items)
        return plan

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        self._template.has_read(read_item.dest_index.fqn)


def _table_modules(value: Any, *path: object) -> Iterator[tuple[str, Any]]:
    """Each table module in a template, after the name of its entry."""
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _table_modules(item, *path, key)
    elif (module := _state_dicts.module_of(value)) is not None:
        yield ".".join(map(str, path)), module


def _plan_tables(template: Template, modules: dict[str, Any]) -> None:
    saved_shards: dict[str, dict[tuple[int, int], str]] = collections.defaultdict(dict)
    for shard in filter(None, map(_SHARD.fullmatch, template.saved)):
        saved_shards[shard[1]][int(shard[2]), int(shard[3])] = shard[0]
    for key in sorted(modules.keys() & template.saved.keys()):
        module, entry, needed = modules[key], template.planned[key], {}
        for name, rows in module._named_tables().items():
            if shards := saved_shards.get(f"{key}/{name}"):
                own = [rows._shard] if rows._shard in shards else sorted(shards)
                needed[name] = [shards[each] for each in own]
        if needed or not isinstance(entry, Tensor):
            entry = None
            template.replace(key, RowsElsewhere(module, "ShardedTable"))
        names = [key, *(name for shards in needed.values() for name in shards)]
        template.read_then(names, functools.partial(_take_rows, module, entry, needed))


def _take_rows(
    module: Any, entry: Tensor | None, needed: dict[str, list[str]], read: list[Tensor]
) -> None:
    rest = iter(read[1:])
    module._load_tables(read[0], {name: [next(rest) for _ in needed[name]] for name in needed})
    if entry is not None:
        entry.data = read[0]
