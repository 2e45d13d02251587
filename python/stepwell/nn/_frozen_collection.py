"""What `freeze` makes of an `EmbeddingBagCollection`. Pickled models refer to this file's path."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.nn._collection import EmbeddingBagCollection
from stepwell.nn._feature import Column, chosen, split
from stepwell.nn._frozen import Frozen, covers, integers, only_if
from stepwell.nn._frozen_rows import FrozenRows
from stepwell.nn._inputs import check_columns, check_feature, parts_of_feature, split_jagged


class _Tables(torch.nn.ModuleList):
    """A frozen collection's `rows`. It holds the tables, and calling it reads one."""

    like_output: Tensor

    def __init__(
        self, like_output: Tensor, rows: Mapping[str, FrozenRows], columns: dict[str, Column]
    ) -> None:
        super().__init__(rows.values())  # A table's name need not suit a module.
        self._names, self._columns = list(rows), columns
        self.register_buffer("like_output", like_output.clone(), persistent=False)

    def forward(self, name: str, ids: Tensor, *, count: bool = True) -> Tensor:
        column = chosen(self._columns, [name])[name]
        table = self[self._names.index(column.table)]
        rows: Tensor = table(integers("ids", ids), column.padding_idx)
        return rows.to(self.like_output.dtype)


class FrozenCollection(Frozen):
    """It takes every form of input that the collection does."""

    def __init__(self, module: EmbeddingBagCollection, rows: Mapping[str, FrozenRows]) -> None:
        super().__init__(module.handle)
        self._table_numbers = {name: number for number, name in enumerate(rows)}
        self._columns = dict(module._inputs.columns)
        self.rows = _Tables(self.like_output, rows, self._columns)
        self.dim = module.dim

    def forward(self, input: Any, *, only: Sequence[str] | None = None) -> Tensor:
        names, inputs = list(chosen(self._columns, only)), self._by_feature(input)
        ignores_others = only is not None or hasattr(input, "weights_or_none")
        has_unknown = len(inputs) > len(names) and not ignores_others
        if has_unknown or any(name not in inputs for name in names):
            raise ValueError(f"the input must have the features {names}, got {list(inputs)}")
        pooled = [self._pool(name, inputs[name]) for name in names]
        for name, rows in zip(names, pooled, strict=True):
            if not torch.compiler.is_compiling() and len(rows) != len(pooled[0]):
                raise ValueError(
                    f"feature {name!r} has {len(rows)} samples, and {names[0]!r} {len(pooled[0])}"
                )
        return torch.cat(pooled, 1).to(self.like_output.dtype)

    def split(self, output: Tensor, *, only: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Returns each feature's columns of `output`, as views."""
        return split(output, chosen(self._columns, only))

    def _by_feature(self, input: Any) -> Mapping[str, Any]:
        if isinstance(input, Tensor):
            check_columns(input.shape, self._columns)
            return dict(zip(self._columns, input.unbind(1), strict=True))
        if isinstance(input, Mapping):
            return input
        if hasattr(input, "weights_or_none"):
            return split_jagged(input)
        raise TypeError(
            "the input must be a dict of features, a tensor of ids or a KeyedJaggedTensor, got "
            f"{type(input).__name__}"
        )

    def _pool(self, name: str, given: Any) -> Tensor:
        feature = f"feature {name!r}"
        ids, lengths, weights = parts_of_feature(feature, given)
        ids = integers(f"the ids of {feature}", ids)
        lengths = None if lengths is None else integers(f"the lengths of {feature}", lengths)
        check_feature(feature, ids, lengths, weights)
        column = self._columns[name]
        rows: Any = self.rows[self._table_numbers[column.table]]
        if lengths is None and ids.ndim == 1:
            if weights is None:
                return rows(ids, column.padding_idx)  # type: ignore[no-any-return]
            ids, weights = ids.unsqueeze(1), weights.unsqueeze(1)
        mean = column.mode == "mean"
        pool = functools.partial(rows.pool, ids, lengths, weights, mean, column.padding_idx)
        if lengths is None:
            return pool()  # type: ignore[no-any-return]
        message = f"the lengths of {feature} must not be negative, and must add up to its ids"
        return only_if(covers(lengths, ids), pool, message)
