"""Finds the rows that have changed, which are the ones that geo mode has to send."""

import numpy as np

from stepwell import _native
from stepwell._rows import Keys
from stepwell.table import Table


class ChangeLog:
    """The keys that were written in a shard, in order, for any number of readers.

    A reader keeps its own position, so the log holds nothing for each reader, and a reader that
    lost an answer simply asks again. Its size stays proportional to the number of rows.
    """

    _SPARE = 4096

    def __init__(self, rows: _native.Table) -> None:
        self.position = 0  # How many writes there have been.
        self._rows = rows
        self._entries = np.empty((2, self._SPARE), np.int64)  # Positions, ascending, and keys.
        self._size = 0

    def append(self, keys: Keys) -> None:
        if self._size + len(keys) > self._entries.shape[1]:
            self._compact(len(keys))
        added = self._entries[:, self._size : self._size + len(keys)]
        added[0], added[1] = self.position, keys
        self._size += len(keys)
        self.position += 1

    def since(self, position: int) -> Keys:
        """The distinct keys that were written from `position` on, and still have a row."""
        positions, keys = self._entries[:, : self._size]
        return self._present(keys[np.searchsorted(positions, position) :])

    def _present(self, keys: Keys) -> Keys:
        keys = np.unique(keys)
        return keys[Table._wrap(self._rows).contains(keys)]

    def _compact(self, incoming: int) -> None:
        """Keeps only the last write of each key that has a row, and makes room for more."""
        newest_first = self._entries[:, : self._size][:, ::-1]
        keys, last_writes = np.unique(newest_first[1], return_index=True)
        kept = newest_first[:, np.sort(last_writes[np.isin(keys, self._present(keys))])[::-1]]
        entries = np.empty((2, 2 * (kept.shape[1] + incoming) + self._SPARE), np.int64)
        entries[:, : kept.shape[1]] = kept
        self._entries, self._size = entries, kept.shape[1]
