"""Turns each form of a collection's input into a `Batch`, or refuses it by the feature's name."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell import _native
from stepwell.nn import _inputs
from stepwell.nn._autograd import Batch
from stepwell.nn._feature import Column, chosen
from stepwell.nn._inputs import as_plain_ids, to_floats, to_integers

_MOST_SUBSETS = 1024


def _needs_gradient(name: str, weights: object) -> bool:
    if not isinstance(weights, Tensor):
        return False
    if _inputs.has_tangent(weights):
        raise NotImplementedError(f"the weights of {name} cannot be differentiated in forward mode")
    return weights.requires_grad and torch.is_grad_enabled()


class FeatureInputs:
    """Knows a collection's features, in order. Pickled models refer to this class by its path."""

    def __init__(
        self, columns: dict[str, Column], tables: list[str], only: Sequence[str] | None = None
    ) -> None:
        self._all, self._tables, self._ignores_others = columns, tables, only is not None
        self.columns = chosen(columns, only)
        self._names = list(self.columns)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        table_numbers = {name: number for number, name in enumerate(tables)}
        self._layout = _native.Layout(
            [(columns[name].dim, repr(name), columns[name].lr_scale) for name in tables],
            [
                (name, table_numbers[column.table], column.mode == "mean", column.padding_idx)
                for name, column in self.columns.items()
            ],
        )
        self.dim: int = self._layout.dim
        self._subsets: dict[tuple[str, ...], FeatureInputs] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureInputs, (self.columns, self._tables)

    def _subset(self, only: Sequence[str]) -> FeatureInputs:
        if not isinstance(only, list | tuple) or (subset := self._subsets.get(tuple(only))) is None:
            if len(self._subsets) >= _MOST_SUBSETS:
                self._subsets.clear()
            subset = self._subsets[tuple(only)] = FeatureInputs(self.columns, self._tables, only)
        return subset

    def read_each(self, name: str, ids: Tensor) -> Batch:
        """A row of one feature's table for each id."""
        layout = self._subset((name,))._layout
        return layout.group_each(ids, as_plain_ids), (*ids.shape, layout.dim), ids, None

    def read(self, given: Any, only: Sequence[str] | None) -> Batch:
        if only is not None:
            return self._subset(only).read(given, None)
        if isinstance(given, Tensor):
            return self._read_tensor(given)
        if isinstance(given, Mapping):
            return self._read_dict(given)
        if hasattr(given, "weights_or_none") and hasattr(given, "keys"):
            return self._read_jagged(given)
        raise TypeError(
            "the input must be a dict of features, a tensor of ids or a KeyedJaggedTensor, got "
            f"{type(given).__name__}"
        )

    def _check_names(self, names: Collection[str]) -> None:
        if len(names) == len(self._names) and all(map(self._numbers.__contains__, names)):
            return
        missing = [name for name in self._names if name not in names]
        unknown = [name for name in names if name not in self._numbers and not self._ignores_others]
        faults = [f"lacks the features {missing}"] if missing else []
        if unknown:
            faults.append(f"has the unknown features {unknown}, which only= would ignore")
        if faults:
            raise ValueError(f"the input {', and '.join(faults)}")

    def _read_tensor(self, ids: Tensor) -> Batch:
        keys = to_integers("ids", ids)
        _inputs.check_columns(keys.shape, self._all)
        if self._ignores_others:
            keys = keys.take([*map(list(self._all).index, self._names)], axis=1)
        return self._layout.group_columns(keys), (len(keys), self.dim), ids, None

    def _read_dict(self, given: Mapping[str, Any]) -> Batch:
        self._check_names(list(given.keys()))
        inputs = tuple(map(given.__getitem__, self._names))
        weighted = [
            number
            for number, parts in enumerate(inputs)
            if type(parts) is not Tensor
            and isinstance(parts, (tuple, list))
            and len(parts) == 3
            and _needs_gradient(f"feature {self._names[number]!r}", parts[2])
        ]
        pass_ = self._layout.group_features(inputs, weighted, self._conform)
        first = inputs[0] if isinstance(inputs[0], Tensor) else inputs[0][0]
        shape = (pass_.output_size // self.dim, self.dim)
        weights = ([inputs[number][2] for number in weighted], weighted) if weighted else None
        return pass_, shape, first, weights

    def _conform(self, number: int, given: Any) -> tuple[Tensor | None, ...]:
        """For a feature that C++ cannot read as it is: its ids, lengths and weights, converted."""
        name = f"feature {self._names[number]!r}"
        ids, lengths, weights = _inputs.parts_of_feature(name, given)
        ids = to_integers(f"the ids of {name}", ids)
        if lengths is not None:
            lengths = to_integers(f"the lengths of {name}", lengths)
        if weights is not None:
            weights = np.require(to_floats(f"the weights of {name}", weights), requirements="A")
        _inputs.check_feature(name, ids, lengths, weights)
        return tuple(None if a is None else torch.from_numpy(a) for a in (ids, lengths, weights))

    def _read_jagged(self, given: Any) -> Batch:
        names = list(given.keys())
        if len(set(names)) < len(names):
            repeated = sorted({name for name in names if names.count(name) > 1})
            raise ValueError(f"the input has the features {repeated} more than once")
        self._check_names([name for name in names if name in self._numbers])
        ids, weights = given.values(), given.weights_or_none()
        values, lengths = to_integers("values()", ids), to_integers("lengths()", given.lengths())
        if lengths.ndim != 1 and (lengths.ndim != 2 or len(lengths) != len(names)):
            raise ValueError(
                "lengths() must be 1-D, with one feature's after another's, or have shape "
                f"[{len(names)}, batch], got {list(lengths.shape)}"
            )
        is_ragged = hasattr(given, "variable_stride_per_key") and given.variable_stride_per_key()
        if is_ragged or lengths.size % len(names):
            raise ValueError(
                f"the features {names} must all have one batch size, got {lengths.size} lengths"
                + (" with a stride for each feature" if is_ragged else "")
            )
        lengths = lengths.reshape(len(names), lengths.size // len(names))
        sizes = lengths.sum(axis=1).tolist()
        if values.ndim != 1 or min(sizes) < 0 or sum(sizes) != len(values):
            raise ValueError(
                f"the features' lengths add up to {dict(zip(names, sizes, strict=True))}, or "
                f"{sum(sizes)} in all, but values() has shape {list(values.shape)}"
            )
        scales = None if weights is None else to_floats("weights_or_none()", weights)
        if scales is not None and scales.shape != values.shape:
            raise ValueError(
                f"weights_or_none() must have the values' shape {list(values.shape)}, got "
                f"{list(scales.shape)}"
            )
        if len(names) > len(self._names):  # The others are for other collections.
            parts = _inputs.split_jagged(given)
            return self._read_dict({name: parts[name] for name in self._names})
        order = [self._numbers[name] for name in names]
        is_weighted = _needs_gradient("the input", weights)
        pass_ = self._layout.group_jagged(values, lengths, scales, order, sizes, is_weighted)
        shape = (lengths.shape[1], self.dim)
        return pass_, shape, ids, ([weights], order) if is_weighted else None
