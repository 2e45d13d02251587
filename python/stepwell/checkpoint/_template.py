"""The state dict that `torch.distributed.checkpoint.load` will fill, and changes to its plan.

The library knows each value by its *name*, which is its path in the template joined with dots.
"""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor


class Template:
    def __init__(self, planner: Any) -> None:
        self._root, self._paths = planner.original_state_dict, planner.mappings
        self.planned: dict[str, Any] = planner.state_dict  # By name, what is to be read into.
        self.saved: dict[str, Any] = planner.metadata.state_dict_metadata
        # By name: all the names that a function waits for, and that function.
        self._waiting: dict[str, tuple[list[str], Callable[[list[Tensor]], None]]] = {}
        self._unread = collections.Counter[str]()

    def path_of(self, name: str) -> tuple[Any, ...]:
        """The library has turned the numbers among a dict's keys into strings."""
        holder, path = self._root, []
        for key in self._paths[name]:
            is_number = isinstance(holder, Mapping) and key not in holder
            path.append(int(key) if is_number else key)
            holder = holder[path[-1]]
        return tuple(path)

    def _holder(self, path: tuple[Any, ...]) -> Any:
        return functools.reduce(operator.getitem, path[:-1], self._root)

    def ensure_entry(self, path: tuple[Any, ...]) -> None:
        """Puts a dict of its own there, as the one that is there may be a live optimizer's."""
        holder = self._holder(path)
        holder[path[-1]] = dict(holder.get(path[-1], {}))

    def skip(self, name: str) -> Any:
        """Returns the value, which will not be read."""
        return self.planned.pop(name, None)

    def replace(self, name: str, value: Any) -> None:
        """Gives the caller another value in this place."""
        path = self.path_of(name)
        if len(path) > 1:
            self.ensure_entry(path[:-1])
        self._holder(path)[path[-1]] = value

    def _room_for(self, name: str, dtype: torch.dtype | None = None) -> Tensor | None:
        """The library reads into a tensor, and replaces any other value."""
        saved = self.saved[name]
        if not hasattr(saved, "properties"):
            return None
        return torch.empty(saved.size, dtype=dtype or saved.properties.dtype, device="cpu")

    def add(self, name: str, path: tuple[Any, ...], dtype: torch.dtype | None = None) -> None:
        """Reads a saved value, whole, into a new place."""
        self._paths[name], self.planned[name] = path, self._room_for(name, dtype)
        if isinstance(self._holder(path[:-1]), dict):
            self.ensure_entry(path[:-1])
        self._holder(path)[path[-1]] = self.planned[name]

    def read_then(self, names: list[str], use: Callable[[list[Tensor]], None]) -> None:
        """Reads these tensors whole, and frees them once `use` has had them."""
        for name in names:
            self.planned[name], self._waiting[name] = self._room_for(name), (names, use)

    def expect(self, reads: Iterable[str]) -> None:
        """`reads` has a name for each piece that this rank will read."""
        self._unread.update(reads)
        for name in list(self._waiting):  # An empty tensor has no piece.
            self._use_if_complete(name)

    def has_read(self, name: str) -> None:
        self._unread[name] -= 1
        self._use_if_complete(name)

    def _use_if_complete(self, name: str) -> None:
        names, use = self._waiting.get(name, ([], None))
        if use and not any(self._unread[each] for each in names):
            for each in names:
                del self._waiting[each]
            with torch.no_grad():
                use([self.planned.pop(each) for each in names])
