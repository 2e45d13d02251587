"""Serving lookups from a table's export, without loading it."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwell import _native
from stepwell._rows import Floats, Keys, Records, Rows, TableSet
from stepwell._signals import interruptibly
from stepwell._table_arguments import as_keys, native_options, whole

__all__ = ["Snapshot"]


class _SnapshotSet(TableSet):
    """The snapshots of one module. They only look up, also in training, and take no gradients."""

    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        self._mapped = [snapshot._mapped for snapshot in snapshots]

    def _embed(self, pass_: _native.ForwardPass, counts: bool, out: Floats) -> None:
        _native.embed_snapshots(self._mapped, pass_, out)

    def _executor(self, records: Records) -> None:
        return None


class Snapshot(Rows):
    """A read-only view of a folder that `Table.export` has written.

    The files are memory-mapped. So it opens at once, processes share its pages, and it may be
    larger than RAM. Any thread may call any method; each call releases the GIL and sees one version
    of the export. A call that needs a damaged part of a file raises ValueError.

    It can take the place of a module's table: `module.table = snapshot`. Those rows do not train.
    A pickle holds only the path, and opens the export that is there when it is loaded.

    >>> import tempfile
    >>> from stepwell import Table
    >>> table = Table(2)
    >>> table.assign([7], [[1, 2]])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     table.export(folder, dtype="float16")
    ...     Snapshot(folder).lookup([7, 8]).tolist()
    [[1.0, 2.0], [0.0, 0.0]]
    """

    _is_shared = True
    _is_read_only = True
    _set_class = _SnapshotSet

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._mapped = _native.Snapshot(path)
        self._native = _native.Table(self._mapped.dim(), native_options())  # It stays empty.
        self._path = pathlib.Path(os.fsdecode(path)).absolute()

    def lookup(self, keys: ArrayLike) -> Floats:
        """Returns a copy of the keys' rows, as float32. A key with no row gives zeros."""
        return self._mapped.lookup(as_keys(keys))

    def contains(self, keys: ArrayLike) -> NDArray[np.bool_]:
        """Whether each key has a row, in the shape of `keys`."""
        keys = as_keys(keys)
        found = np.empty(keys.shape, np.bool_)
        self._mapped.contains(keys, found)
        return found

    def keys(self) -> Keys:
        """The keys that have a row, ascending. It reads the whole export."""
        return np.sort(self._mapped.keys())

    def items(self, batch: int = 65536) -> Iterator[tuple[Keys, Floats]]:
        """As `Table.items`. All batches are from one version, whatever `refresh` does meanwhile."""
        items = self._mapped.items(whole("batch", batch))
        return ((keys, rows.reshape(-1, self.dim)) for keys, rows in iter(items.next, None))

    def refresh(self) -> bool:
        """Moves to the export that the folder holds now, and returns whether that is another one.

        It first reads and checks the files that are new, while lookups go on. If one is missing or
        damaged, it raises OSError or ValueError, and the old version stays in use.
        """
        return interruptibly(self._mapped.refresh)

    @property
    def dtype(self) -> str:
        """The type that the rows were exported in."""
        return self._mapped.dtype()

    def __len__(self) -> int:
        return self._mapped.size()

    def __repr__(self) -> str:
        return f"Snapshot({str(self._path)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self._path),)

    def __copy__(self) -> Snapshot:
        """A snapshot that starts on this one's version, and refreshes by itself."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _mapped=self._mapped.copy())
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Snapshot:
        return self.__copy__()
