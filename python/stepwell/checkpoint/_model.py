"""What a model has to save, under names that do not depend on how it is wrapped."""

import contextlib
import copy
import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from stepwell import _native, _torch_private
from stepwell._model_names import plain_name
from stepwell._rows import Rows
from stepwell._tensors import is_dtensor, local
from stepwell.checkpoint._manifest import name_of_table
from stepwell.distributed._sharded import ShardedTable
from stepwell.nn._module import TableModule
from stepwell.nn._state_dicts import rows_left_out
from stepwell.table import Table


@dataclasses.dataclass
class LiveTable:
    """A table with rows to save, and all its uses in the model."""

    rows: Rows
    names: list[list[str]] = dataclasses.field(default_factory=list)
    uses: list[tuple[TableModule, str]] = dataclasses.field(default_factory=list)

    def shard_ranks(self, own_rank: int) -> list[int]:
        """The ranks that hold its shards, in their order."""
        if isinstance(self.rows, ShardedTable):
            return dist.get_process_group_ranks(self.rows._group)
        return [own_rank]

    @property
    def may_be_replica(self) -> bool:
        """On several ranks, a table that is neither sharded nor local cannot be trained."""
        return isinstance(self.rows, Table) and not any(module.local for module, _ in self.uses)


class LiveModel:
    """The model's own tensors and tables. It copies none."""

    def __init__(self, call: str, model: Module) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"{call}: the model must be a torch.nn.Module, got {type(model)}")
        if any(map(_torch_private.is_flattened_by_fsdp, model.parameters())):
            raise TypeError(
                f"{call}: FullyShardedDataParallel is not supported; use fully_shard, or "
                "torch.distributed.checkpoint"
            )
        self._model = model
        with rows_left_out.turned_on():  # First, as it makes FSDP2 put its sharded parameters back.
            self._state_dict = model.state_dict(keep_vars=True)
        self._keys = {plain_name(model, key): key for key in self._state_dict}
        self.values = {name: self._state_dict[key] for name, key in self._keys.items()}
        named = model.named_parameters()
        self.parameter_names: dict[Tensor, str] = {p: plain_name(model, key) for key, p in named}
        self._entries: dict[str, TableModule] = {}  # By the name of its `_extra_state`.
        self.tables: list[LiveTable] = []
        self.snapshots: list[list[str]] = []  # The names of tables that have no rows to save.
        self.placeholders: set[str] = set()  # The values that only stand for rows.
        self._find_tables(call)
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        counted = (p for p in self.parameter_names if not (is_lazy(p) or p.is_inference()))
        versions = [_torch_private.version_of(local(parameter)) for parameter in counted]
        return versions + [module._link.steps_begun for module in self._entries.values()]

    def has_changed(self) -> bool:
        """Whether a parameter was written, or a table took a step, since this was made."""
        return self._read_versions() != self._versions

    def _find_tables(self, call: str) -> None:
        by_identity: dict[int, LiveTable] = {}
        for path, module in self._model.named_modules(remove_duplicate=False):
            if not isinstance(module, TableModule):
                continue
            keys = (f"{path}.{key}".lstrip(".") for key in ("handle", "_extra_state"))
            handle, entry = (plain_name(self._model, key) for key in keys)
            self.placeholders |= {handle, entry}
            self._entries[entry] = module
            for own_name, rows in module._named_tables().items():
                name = [plain_name(self._model, path), own_name]
                if isinstance(rows, Table | ShardedTable):
                    table = by_identity.setdefault(id(rows), LiveTable(rows))
                    table.names = sorted([*table.names, name])
                    table.uses.append((module, own_name))
                elif not rows._is_read_only:
                    raise TypeError(
                        f"{call}: {name_of_table([name])} is a {type(rows).__name__}, whose rows "
                        "other workers change at any time, so they cannot be part of one commit; "
                        "use the server's save() and load(), and checkpoint the other modules"
                    )
                else:
                    self.snapshots.append(name)
        self.tables = list(by_identity.values())

    def check_features(self, values: dict[str, Any]) -> None:
        """Refuses a collection that was saved with its features in another order."""
        for name, module in self._entries.items():
            if isinstance(entry := values.get(name), Tensor) and len(entry):
                module._split_saved(entry.numpy(), any_tables=True)

    def may_fail_half_way(self) -> bool:
        """Whether a load runs a hook or an override, or meets a tensor that refuses a write."""
        for value in self.values.values():
            is_dense = isinstance(value, Tensor) and value.layout == torch.strided
            if is_dense and (value.is_inference() or 0 in value.stride()):
                return True
        modules = list(self._model.modules())
        methods = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
        homes = {getattr(type(module), name).__module__ for module in modules for name in methods}
        has_override = not all(home.startswith(("torch.nn.", "stepwell.")) for home in homes)
        return has_override or any(map(_torch_private.has_load_hooks, modules))

    def prepare_undo(self, undo: contextlib.ExitStack) -> None:
        """Copies the values, and has `undo` bring them back after a later `load_values`."""

        def copy_of(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value)
            value = value.detach()
            return value.clone() if is_dtensor(value) else value.to("cpu", copy=True)

        live = {name: each for name, each in self.values.items() if name not in self.placeholders}
        old = {name: copy_of(each) for name, each in live.items()}

        @torch.no_grad()
        def restore() -> None:
            # The code that failed may fail again, but by then it has undone what it had done.
            with contextlib.suppress(Exception):
                self.load_values(old)
            for name, value in live.items():
                if isinstance(value, Tensor):
                    with contextlib.suppress(RuntimeError):  # It has refused the load too.
                        local(value).copy_(local(old[name]))

        undo.callback(restore)

    def load_values(self, values: dict[str, Any]) -> None:
        self._state_dict.update({self._keys[name]: value for name, value in values.items()})
        with rows_left_out.turned_on():
            self._model.load_state_dict(self._state_dict)

    def take_tables(self, tables: list[_native.Table]) -> None:
        """Takes a table for each of `self.tables`. It cannot fail."""
        loaded: dict[TableModule, dict[str, _native.Table]] = {}
        for table, native in zip(self.tables, tables, strict=True):
            for module, name in table.uses:
                loaded.setdefault(module, {})[name] = native
        for module, natives in loaded.items():
            module._take_loaded(natives)
