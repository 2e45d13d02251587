"""An embedding table for any 64-bit keys, on NumPy arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwell import _native
from stepwell import init as initializers
from stepwell._paddle_parts import unzipped
from stepwell._rows import Floats, Keys, LocalSet, TrainableRows
from stepwell._signals import interruptibly
from stepwell._table_arguments import (
    Duplicates,
    Initializer,
    Options,
    as_factors,
    as_floats,
    as_keys,
    native_changes,
    native_options,
    row_type_or_saved,
    type_name,
    whole,
)
from stepwell.rules import Rule

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Table"]

Path = str | os.PathLike[str]
Progress = Callable[[float], None]
ExportType = Literal["float32", "float16", "bfloat16", "int8"]
_DUPLICATES = dict(_native.Duplicates.__members__)


class Table(TrainableRows):
    """Holds a row of `dim` floats for any 64-bit key, and updates it in place.

    Args:
        dim: The floats in a row, from 1 to 65,536.
        rule: How `push` updates a row, from `stepwell.rules`. Under an optimizer, leave it out.
        init: What a new row holds, from `stepwell.init`.
        seed: For new rows and for admission.
        min_count: How often a key must be pulled before it is admitted, and gets a row.
        admit_probability: The chance of being admitted in each pull from then on. Paddle's
            `probability_entry:q` is 1 - q.
        max_rows: Past this many rows, a sixteenth are evicted, never the call's own: the oldest by
            `evict`'s age, then those unseen for the most such rounds, then the least counted. Keys
            without a row are limited in the same way, to twice as many.
        dtype: How weights and moments are stored: "float32", or "bfloat16" in half the memory.
            Arrays pass in and out as float32 either way. Updates of bfloat16 rows are rounded at
            random, by the seed, the key and the number of updates; other writes to the nearest.

    Keys may have any shape, and their rows have that shape plus `(dim,)`. The table owns its rows:
    arrays are copied in and out. Any thread may call any method; each call is atomic and releases
    the GIL, and one that raises has changed nothing. A call's time is proportional to its keys
    times `dim`, unless it says that it scans the table.

    >>> from stepwell import init, rules
    >>> table = Table(2, rule=rules.SGD(lr=0.5), init=init.Constant(1), min_count=2)
    >>> table.pull([7, -3, 7]).tolist()
    [[1.0, 1.0], [0.0, 0.0], [1.0, 1.0]]
    >>> table.push([7], [[1, 2]])
    >>> table.lookup(7).tolist(), len(table)
    ([0.5, 0.0], 1)
    """

    _set_class = LocalSet

    def __init__(
        self,
        dim: int,
        *,
        rule: Rule | None = None,
        init: Initializer = initializers.Normal(),
        seed: int = 0,
        min_count: int = 1,
        admit_probability: float = 1.0,
        max_rows: int | None = None,
        dtype: str = "float32",
    ) -> None:
        options = native_options(rule, init, seed, min_count, admit_probability, max_rows, dtype)
        self._native = _native.Table(whole("dim", dim), options)

    @classmethod
    def _wrap(cls, native: _native.Table) -> Table:
        table = cls.__new__(cls)
        table._native = native
        return table

    def _read(self, keys: ArrayLike, counts: bool) -> Floats:
        return self._native.read(as_keys(keys), counts)

    def push(self, keys: ArrayLike, grads: ArrayLike, *, duplicates: Duplicates = "sum") -> None:
        """Updates each key's row by the rule. Gradients of keys with no row are dropped.

        The gradients of a key that occurs more than once are added up, averaged, or applied one
        after the other, as `duplicates` says. Gradients that are not finite raise ValueError.
        """
        if duplicates not in _DUPLICATES:
            raise ValueError(
                f"duplicates must be 'sum', 'mean' or 'sequential', got {duplicates!r}"
            )
        keys = as_keys(keys)
        grads = as_floats("grads", grads, (*keys.shape, self.dim))
        self._native.push(keys, grads, _DUPLICATES[duplicates])

    def assign(self, keys: ArrayLike, rows: ArrayLike) -> None:
        """Creates rows, or overwrites their weights and keeps their state. The last row wins."""
        keys = as_keys(keys)
        self._native.assign(keys, as_floats("rows", rows, (*keys.shape, self.dim)))

    def erase(self, keys: ArrayLike) -> int:
        """Forgets keys, with their counts and state. Returns how many had a row."""
        return self._native.erase(as_keys(keys))

    def evict(self, unseen: int) -> int:
        """Adds 1 to every key's age, and erases the keys that are then older than `unseen`.

        `pull` and `assign` reset a key's age to 0. Returns how many of the erased keys had a row.
        It scans the table. Paddle calls it `shrink(unseen + 1)`.
        """
        return self._native.evict(self._age_limit(unseen))

    def configure(
        self,
        *,
        max_rows: int | EllipsisType | None = ...,
        min_count: int | EllipsisType = ...,
        admit_probability: float | EllipsisType = ...,
    ) -> None:
        """Changes the settings that are passed, and keeps the others.

        `max_rows=None` lifts the limit. A limit below `len(table)` evicts down to it at once, which
        scans the table. Rows that exist stay admitted; the other keys meet the new `min_count` and
        `admit_probability` at their next pull.

        >>> table = Table(2, max_rows=100)
        >>> _ = table.pull([1, 1, 2, 2, 3])
        >>> table.configure(max_rows=2)
        >>> table.keys().tolist()
        [1, 2]
        """
        self._native.configure(native_changes(max_rows, min_count, admit_probability))

    def set_row_lr(self, keys: ArrayLike, factors: ArrayLike) -> None:
        """Sets the factor that multiplies `lr` for these rows: one number, or one for each key."""
        keys = as_keys(keys)
        self._native.set_row_lr(keys, as_factors(factors, keys.shape))

    def __len__(self) -> int:
        return self.stats()["rows"]

    def keys(self) -> Keys:
        """The keys that have a row, ascending. It scans the table.

        `.view(np.uint64)` makes them unsigned.
        """
        keys = self._native.keys()
        keys.sort()
        return keys

    def contains(self, keys: ArrayLike) -> NDArray[np.bool_]:
        """Whether each key has a row, in the shape of `keys`."""
        keys = as_keys(keys)
        _native.contains(self._native, keys, found := np.empty(keys.shape, np.bool_))
        return found

    def counts(self, keys: ArrayLike) -> NDArray[np.int64]:
        """How often each key has been pulled, with a row or not. It is 0 for an unknown key."""
        keys = as_keys(keys)
        _native.counts(self._native, keys, counts := np.empty(keys.shape, np.int64))
        return counts

    def items(self, batch: int = 65536) -> Iterator[tuple[Keys, Floats]]:
        """Yields copies of all keys and their rows, at most `batch` at a time, in any order.

        The table may change meanwhile. Each batch is from one moment, no key comes twice, and
        every key that keeps its row throughout comes once.

        >>> table = Table(2)
        >>> table.assign([7], [[1, 2]])
        >>> [(keys.tolist(), rows.tolist()) for keys, rows in table.items()]
        [([7], [[1.0, 2.0]])]
        """
        items, dim = _native.items(self._native, whole("batch", batch)), self.dim
        return ((keys, rows.reshape(-1, dim)) for keys, rows in iter(items.next, None))

    def stats(self) -> dict[str, int]:
        """Counts of `rows`, `pending` keys, `dropped_gradients`, `evicted` rows, and `bytes` held.

        A pending key has been counted but has no row yet.
        """
        names = ("rows", "pending", "dropped_gradients", "evicted", "bytes")
        return dict(zip(names, self._native.stats(), strict=True))

    def save(self, path: Path, *, delta: bool = False, progress: Progress | None = None) -> None:
        """Writes a checkpoint folder. With `delta`, adds only the changes to the one there.

        A delta is written in full if the folder has no checkpoint, or one with a damaged part.
        It streams through a fixed buffer, and other threads' calls wait meanwhile. If it fails, is
        stopped by Ctrl-C or is killed, the checkpoint that was there still loads. `progress` is
        called with the share that is done; it may read the table, and may raise to stop the save.
        """
        interruptibly(lambda: self._native.save(path, bool(delta), progress))

    @classmethod
    def load(
        cls, path: Path, *, progress: Progress | None = None, dtype: str | None = None
    ) -> Table:
        """Reads a checkpoint folder, which any number of shards may have written.

        With a `dtype` other than the saved one, weights and moments are converted to the nearest.
        """
        wanted = row_type_or_saved(dtype)
        return cls._wrap(interruptibly(lambda: _native.Table.load(path, progress, wanted)))

    def export(
        self,
        path: Path,
        dtype: ExportType | None = None,
        *,
        delta: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Writes the weights alone, as a folder that a `Snapshot` serves.

        "int8" has a scale for each row. Without a `dtype`, a delta keeps the folder's and a full
        export is "float32". A weight that the type cannot hold raises ValueError.

        With `delta`, it compares the table with the folder's export, and adds only the rows that
        differ and the keys that are gone. Failures and `progress` are as for `save`.
        """
        name = type_name(dtype)
        interruptibly(lambda: _native.export_table(self._native, path, name, bool(delta), progress))

    def save_paddle(
        self, path: Path, *, name: str = "table", servers: int = 1, progress: Progress | None = None
    ) -> None:
        """Writes PaddlePaddle's text format, with a block for each of its `servers`.

        The files go into `path/<name>.shard`, or into `path` itself if that ends in ".shard".
        """
        servers = whole("servers", servers)
        interruptibly(lambda: self._native.save_paddle(path, name, servers, progress))

    @classmethod
    def load_paddle(
        cls,
        path: Path,
        *,
        dim: int | None = None,
        saved_by: str | None = None,
        blocks: int | None = None,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Table:
        """Reads either of Paddle's text formats. `options` are `Table`'s, apart from `rule`.

        The present format needs `dim`, and gives a table without a rule. Where the columns fit
        several of Paddle's rules, `saved_by` names one. In the older format each row has its own
        rate: the commonest becomes `lr`, and each row's factor is relative to that. A second
        moment that Paddle's six decimals have rounded to zero is estimated from the first.

        `blocks` is how many files of rows there should be. Without it, files whose keys are
        spread as if over more are refused.
        """
        settings = native_options(**options)
        dim = None if dim is None else whole("dim", dim)
        blocks = None if blocks is None else whole("blocks", blocks)
        with unzipped(path) as plain:
            native = interruptibly(
                lambda: _native.Table.load_paddle(plain, settings, progress, dim, saved_by, blocks)
            )
        return cls._wrap(native)

    def __getstate__(self) -> NDArray[np.uint8]:
        return self._serialize()

    def __setstate__(self, state: NDArray[np.uint8]) -> None:
        self._native = interruptibly(lambda: _native.Table.deserialize(state))

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), self.__getstate__()
