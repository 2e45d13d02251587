"""What `Embedding` and `EmbeddingBag` share: being the module of exactly one table."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from typing_extensions import Unpack

from stepwell import _native
from stepwell._chosen import Chosen
from stepwell._rows import Rows
from stepwell._table_arguments import ModuleOptions, as_keys
from stepwell.nn import _settings
from stepwell.nn._module import Bytes, TableModule, new_table

_Init = TypeVar("_Init", bound=Callable[..., None])


@functools.lru_cache(maxsize=1024)
def _layout(dim: int, mean: bool, padding: int | None) -> _native.Layout:
    return _native.Layout([(dim, "", 1)], [("", 0, mean, padding)])


def without_vocabulary(init: _Init) -> _Init:
    """Has a constructor explain itself to those who pass it the arguments of `torch.nn`'s."""

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **options: Any) -> None:
        if len(args) > 1 or options.keys() & {"num_embeddings", "embedding_dim"}:
            raise TypeError(
                f"a table has no vocabulary size, so {type(self).__name__} takes only dim, the "
                "length of a row; max_rows= limits the number of rows"
            )
        init(self, *args, **options)

    return cast("_Init", checked)


class OneTableModule(TableModule):
    """A module with one table, `table`, and an id that stands for none, `padding_idx`."""

    @without_vocabulary
    def __init__(
        self,
        dim: int,
        *,
        padding_idx: int | None = None,
        local: bool = False,
        **options: Unpack[ModuleOptions],
    ) -> None:
        super().__init__({"": new_table(dim, options)}, local)
        self._link.chosen = {"": Chosen(self.table, options)}
        self.padding_idx = padding_idx

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "padding_idx" and value is not None:
            value = int(as_keys(value))
        elif "_link" in self.__dict__:
            in_subclass = not type(self).__module__.startswith(__package__)
            _settings.refuse_if_ignored(self._link.tables[""], name, value, in_subclass=in_subclass)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and not any(name in own for own in (self._parameters, self._buffers)):
            raise AttributeError(
                "a table has no weight; use module.table.lookup(ids), items() and assign()"
            )
        return super().__getattr__(name)

    @property
    def table(self) -> Any:
        """The rows: a `Table`, a `Snapshot`, or one of the tables of `stepwell.distributed`.

        Assigning a table shares it, without a copy. The table brings its own settings.
        """
        return self._named_tables()[""]

    @table.setter
    def table(self, table: Rows) -> None:
        self._assign_tables({"": table})

    def extra_repr(self) -> str:
        table = self.table
        return f"{table.dim}, {type(table).__name__ if table._is_shared else f'rows={len(table)}'}"

    def _layout(self, mean: bool = False) -> _native.Layout:
        return _layout(self._link.table_sets.dims[0], mean, self.padding_idx)

    def _join_saved(self, saved: dict[str, Bytes]) -> Bytes:
        return saved.get("", np.empty(0, np.uint8))

    def _split_saved(self, entry: Bytes, *, any_tables: bool = False) -> dict[str, Bytes]:
        return {"": entry}
