"""`Feature`: one input of an `EmbeddingBagCollection`. Pickled models refer to this file's path."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from torch import Tensor
from typing_extensions import Unpack

from stepwell._table_arguments import ModuleOptions, as_keys, whole


class Feature:
    """Describes one feature: the table that it reads, and how it pools each sample's ids.

    Args:
        dim: The length of a row. The feature gets a table of its own, under its name.
        table: Instead, the name of another feature, whose rows this one shares.
        mode: "sum", or "mean" to divide the sum by the number of ids.
        padding_idx: An id that is left out of the bags. A feature that shares a table has that of
            the table's own feature by default.
        lr_scale: Multiplies the optimizer's learning rate for this table. 0 freezes the table: it
            then admits no ids, keeps no optimizer state, and has no part in the gradient norm.
        **options: `Table`'s `init`, `seed`, `min_count`, `admit_probability` and `max_rows`, and
            its `dtype` as `row_dtype`.
    """

    _lr_scale = 1.0

    def __init__(
        self,
        dim: int | None = None,
        *,
        table: str | None = None,
        mode: Literal["sum", "mean"] = "sum",
        padding_idx: int | None = None,
        lr_scale: float = 1.0,
        **options: Unpack[ModuleOptions],
    ) -> None:
        if (dim is None) == (table is None):
            raise TypeError("a Feature needs either a dim, or the name of a table to share")
        known = {*ModuleOptions.__annotations__, "rule", "dtype"}
        if unknown := sorted(options.keys() - known):
            raise TypeError(f"Feature got an unexpected keyword argument {unknown[0]!r}")
        if table is not None and (options or lr_scale != 1):
            raise TypeError(
                f"a Feature that shares table {table!r} cannot set {[*options, 'lr_scale'][0]}; "
                f"give it to feature {table!r}"
            )
        if mode not in ("sum", "mean"):
            raise ValueError(f"mode must be 'sum' or 'mean', got {mode!r}")
        if isinstance(dim, bool):
            raise TypeError(f"dim must be an integer, got {dim}")
        if padding_idx is not None and not hasattr(padding_idx, "__index__"):
            raise TypeError(f"padding_idx must be an integer, got {padding_idx!r}")
        if not (isinstance(lr_scale, int | float) and 0 <= lr_scale < math.inf):
            raise ValueError(
                f"lr_scale must be a finite number, and not negative, got {lr_scale!r}"
            )
        self._lr_scale = float(lr_scale)
        self._dim = None if dim is None else whole("dim", dim)
        self._table, self._mode, self._options = table, mode, options
        self._padding_idx = None if padding_idx is None else int(as_keys(padding_idx))

    def __repr__(self) -> str:
        scale = None if self._lr_scale == 1 else self._lr_scale
        own = {"table": self._table, "mode": self._mode, "padding_idx": self._padding_idx}
        shown = {**own, "lr_scale": scale, **self._options}
        parts = [] if self._dim is None else [str(self._dim)]
        parts += [f"{name}={value!r}" for name, value in shown.items() if value is not None]
        return f"Feature({', '.join(parts)})"


class Column(NamedTuple):
    """A feature, with all that it takes from the one whose table it shares."""

    table: str
    dim: int
    mode: str
    padding_idx: int | None
    lr_scale: float = 1.0


def chosen(columns: dict[str, Column], only: Sequence[str] | None) -> dict[str, Column]:
    """The columns of the features that `only` names, in its order. None means all."""
    if only is None:
        return columns
    if not isinstance(only, list | tuple) or not only or len(set(only)) < len(only):
        raise ValueError(f"only must be a list of features, with each once, got {only!r}")
    if unknown := [name for name in only if name not in columns]:
        raise ValueError(f"there is no feature {unknown[0]!r}; the features are {list(columns)}")
    return {name: columns[name] for name in only}


def split(output: Tensor, columns: dict[str, Column]) -> dict[str, Tensor]:
    dims = [column.dim for column in columns.values()]
    if output.shape[-1:] != (sum(dims),):
        raise ValueError(f"expected {sum(dims)} columns, got shape {list(output.shape)}")
    return dict(zip(columns, output.split(dims, dim=-1), strict=True))


def as_features(given: Mapping[str, int | Feature]) -> dict[str, Feature]:
    """Checks the argument of a collection, and writes out the dims that are short for a Feature."""
    if not isinstance(given, Mapping) or not given:
        raise TypeError(f"features must be a dict with at least one feature, got {given!r}")
    for name, feature in given.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"a feature's name must be a string that is not empty, got {name!r}")
        if not isinstance(feature, Feature) and not hasattr(feature, "__index__"):
            raise TypeError(f"feature {name!r} must be a dim or a Feature, got {feature!r}")
    return {name: f if isinstance(f, Feature) else Feature(f) for name, f in given.items()}


def column_of(name: str, features: dict[str, Feature]) -> Column:
    feature = features[name]
    table = name if feature._table is None else feature._table
    owner = features.get(table) if isinstance(table, str) else None
    if owner is None or owner._dim is None:
        raise ValueError(
            f"feature {name!r} shares table {table!r}, which must be the name of a feature with a "
            f"dim: one of {[other for other, f in features.items() if f._dim is not None]}"
        )
    padding = owner._padding_idx if feature._padding_idx is None else feature._padding_idx
    return Column(table, owner._dim, feature._mode, padding, owner._lr_scale)
