"""`EmbeddingBagCollection`. Pickled models refer to it by this file's path."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell._chosen import Chosen
from stepwell._rows import Rows
from stepwell.nn import _settings
from stepwell.nn._feature import Feature, as_features, chosen, column_of, split
from stepwell.nn._feature_inputs import FeatureInputs
from stepwell.nn._module import Bytes, TableModule, new_table

# A collection's entry in state_dict() has its serialized tables end to end; a JSON object with the
# features in order, each with its table's size, or null if it shares one; that object's length in 8
# bytes, little-endian; and this mark. Earlier releases left out the features that share a table.
_MARK = b"stepwell tables 1"


class _Tables(Mapping[str, Any]):
    """A live view of a collection's tables. An assignment puts another table in one's place."""

    def __init__(self, module: TableModule) -> None:
        self._module = module

    def __getitem__(self, name: str) -> Any:
        tables = self._module._named_tables()
        if name not in tables:
            raise KeyError(f"{name!r} has no table of its own; the tables are {list(tables)}")
        return tables[name]

    def __setitem__(self, name: str, table: Rows) -> None:
        if name not in self:
            raise KeyError(f"there is no table {name!r} to replace; the tables are {list(self)}")
        self._module._assign_tables({name: table})

    def __iter__(self) -> Iterator[str]:
        return iter(self._module._link.tables)

    def __len__(self) -> int:
        return len(self._module._link.tables)

    def __repr__(self) -> str:
        return repr(dict(self))


class EmbeddingBagCollection(TableModule):
    """All of a model's id features in one module: a bag of ids for each, pooled side by side.

    It behaves as one `EmbeddingBag` for each feature would, but has one handle, and spreads the
    work of all its tables over the threads. `state_dict()` and `deepcopy` copy one table after
    another, so other threads must not step meanwhile.

    Args:
        features: By name, in the order of the output's columns: a `Feature`, or just its dim.
        local: Lets each rank or worker train weights of its own.

    >>> from stepwell.init import Constant
    >>> features = EmbeddingBagCollection({
    ...     "item": Feature(2, init=Constant(1)),
    ...     "history": Feature(table="item"),
    ... })
    >>> history = torch.tensor([7, 8, 9]), torch.tensor([3, 0])
    >>> features({"item": torch.tensor([7, 10**18]), "history": history}).tolist()
    [[1.0, 1.0, 3.0, 3.0], [1.0, 1.0, 0.0, 0.0]]
    >>> len(features.tables["item"])
    4
    """

    def __init__(self, features: Mapping[str, int | Feature], *, local: bool = False) -> None:
        given = as_features(features)
        columns = {name: column_of(name, given) for name in given}
        tables: dict[str, Rows] = {}
        for name, feature in given.items():
            if feature._dim is not None:
                try:
                    tables[name] = new_table(feature._dim, feature._options)
                except (TypeError, ValueError) as error:
                    raise type(error)(f"feature {name!r}: {error}") from None
        super().__init__(tables, local, [columns[name].lr_scale for name in tables])
        self._inputs = FeatureInputs(columns, list(tables))
        self._link.chosen = {name: Chosen(tables[name], given[name]._options) for name in tables}

    def __setattr__(self, name: str, value: Any) -> None:
        if "_link" in self.__dict__:
            _settings.refuse_if_ignored_by_collection(name)
        super().__setattr__(name, value)

    @property
    def dim(self) -> int:
        """The number of columns in the output: the sum of the features' dims."""
        return self._inputs.dim

    @property
    def tables(self) -> _Tables:
        """The table of each feature that has its own, by name.

        `tables[name] = table` shares that table, without a copy. It brings its own settings.
        """
        return _Tables(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Any, *, only: Sequence[str] | None = None) -> Tensor:
        """Returns each sample's pooled rows, as one tensor of shape [batch, dim].

        The input is one of:

        - A dict with, for each feature, ids of shape [batch] or [batch, bag]; `(values, lengths)`
          for bags of any lengths; or `(values, lengths, weights)`, where lengths may be None.
        - A tensor of shape [batch, features] or [batch, features, bag].
        - TorchRec's `KeyedJaggedTensor`, or any object with its `keys()`, `values()`, `lengths()`
          and `weights_or_none()`. It may hold the features of other collections too.

        With `only`, the output has the columns of these features, in this order. The input of the
        others is ignored, and a dict or a `KeyedJaggedTensor` may lack it.
        """
        return self._read_rows(self._inputs.read, input, only)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def rows(self, name: str, ids: Tensor, *, count: bool = True) -> Tensor:
        """Returns the rows of a feature's table for ids of any shape, as `Embedding` would.

        Their gradients join the table's others, and each row is updated once in a step. With
        `count=False`, as for sampled negatives, the rows that exist still train, but no id is
        counted, admitted or kept from eviction.
        """
        return self._read_rows(self._inputs.read_each, name, ids, count=count)

    def split(self, output: Tensor, *, only: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Returns each feature's columns of `output`, as views. `only` is that of the call."""
        return split(output, chosen(self._inputs.columns, only))

    def extra_repr(self) -> str:
        tables, lines = self._named_tables(), []
        for name, column in self._inputs.columns.items():
            if column.table != name:
                rows = f"table={column.table!r}"
            else:
                table: Any = tables[name]
                rows = type(table).__name__ if table._is_shared else f"rows={len(table)}"
                rows += f", lr_scale={column.lr_scale}" if column.lr_scale != 1 else ""
            lines.append(f"{name!r}: {column.dim}, {column.mode}, {rows}")
        return "\n".join(lines)

    def _features_of(self, name: str) -> dict[str, int]:
        columns = enumerate(self._inputs.columns.items())
        return {feature: place for place, (feature, column) in columns if column.table == name}

    def _join_saved(self, saved: dict[str, Bytes]) -> Bytes:
        own = {name: len(saved.get(name, ())) for name in self.tables}
        sizes = json.dumps({name: own.get(name) for name in self._inputs.columns}).encode()
        footer = sizes + len(sizes).to_bytes(8, "little") + _MARK
        return np.concatenate([*saved.values(), np.frombuffer(footer, np.uint8)])

    def _split_saved(self, entry: Bytes, *, any_tables: bool = False) -> dict[str, Bytes]:
        damaged = ValueError("this state is not that of an EmbeddingBagCollection, or is damaged")
        rest, length, mark = np.split(entry, [-len(_MARK) - 8, -len(_MARK)])
        rows, footer = np.split(rest, [max(0, len(rest) - int.from_bytes(length.data, "little"))])
        if mark.tobytes() != _MARK:
            raise damaged
        try:
            features = json.loads(footer.tobytes())
            sizes = {name: size for name, size in features.items() if size is not None}
            pieces = np.split(rows, np.cumsum(list(sizes.values()), dtype=np.int64)[:-1])
        except (ValueError, TypeError, AttributeError, OverflowError):
            raise damaged from None
        order = [name for name in self._inputs.columns if name in features]
        if order != [name for name in features if name in order]:
            raise ValueError(
                f"the saved collection has its features in the order {list(features)}, and this "
                f"one {order}, so later layers would get other columns; declare them as saved"
            )
        if sizes.keys() != self._link.tables.keys() and not any_tables:
            raise ValueError(
                f"the saved collection has the tables {list(sizes)}, and this one has "
                f"{list(self.tables)}; to take some over, load it into a collection like the "
                "saved one, and assign new.tables[name] = old.tables[name]; or use "
                "stepwell.checkpoint, whose load() takes skip="
            )
        return {name: piece for name, piece in zip(sizes, pieces, strict=True) if len(piece)}
