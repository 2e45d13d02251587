"""The calls of tables and snapshots, beside a dict of row numbers over a NumPy array."""

import itertools
import os
import random
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.survey.cases import Contest, product
from stepwell import Snapshot, Table, rules
from stepwell._timing import Step

_BATCHES = {"one key": 1, "32 keys": 32, "4096 keys": 4096}
_PEER = "dict and NumPy"


class _Setting:
    def __init__(self, chance: random.Random, dtype: str) -> None:
        self.dim, count = chance.choice((8, 16, 20, 64)), chance.randint(50_000, 150_000)
        self.draws = np.random.default_rng(chance.getrandbits(32))
        self.keys = self.draws.integers(2**62, size=count)
        self.rows = self.draws.random((count, self.dim), np.float32)
        self.index = dict(zip(self.keys.tolist(), range(count), strict=True))
        self.table = Table(self.dim, rule=rules.SGD(lr=1e-3), dtype=dtype)
        self.table.assign(self.keys, self.rows)
        self._folder = tempfile.TemporaryDirectory()
        self.path = Path(self._folder.name)


def _keyed(chance: random.Random, call: str, dtype: str, batch: str) -> Contest:
    setting = _Setting(chance, dtype)
    table, rows, index = setting.table, setting.rows, setting.index
    keys = setting.draws.choice(setting.keys, _BATCHES[batch], replace=False)
    values = rows[: len(keys)].copy()

    def places() -> list[int]:
        return list(map(index.__getitem__, keys.tolist()))

    def push() -> None:
        rows[places()] -= 1e-3 * values

    if call == "push":
        return Contest(lambda: table.push(keys, values), {_PEER: push})
    if call == "assign":
        peer = {_PEER: lambda: rows.__setitem__(places(), values)}
        return Contest(lambda: table.assign(keys, values), peer)
    read = table.pull if call == "pull" else table.lookup
    if call == "snapshot lookup":
        table.export(setting.path, "int8" if dtype == "bfloat16" else "float32")
        read = Snapshot(setting.path).lookup
    return Contest(lambda: read(keys), {_PEER: lambda: setting.rows.take(places(), 0)})


def _churn(chance: random.Random, _call: str, dtype: str) -> Contest:
    """A table in its steady state: a fiftieth of the keys arrive, and as many have grown old."""
    setting = _Setting(chance, dtype)
    keys, rows, index, table = setting.keys, setting.rows, setting.index, setting.table
    ages, size = np.zeros(len(keys), np.int32), len(keys) // 50
    own, other = (itertools.cycle(range(0, 50 * size, size)) for _ in range(2))
    values = rows[:size].copy()

    def ours() -> None:
        first = next(own)
        table.assign(keys[first : first + size], values)
        table.evict(49)

    def peer() -> None:
        first = next(other)
        index.update(zip(keys[first : first + size].tolist(), itertools.count(first)))
        rows[first : first + size], ages[first : first + size] = values, 0
        for key in keys[np.add(ages, 1, out=ages) == 50].tolist():
            del index[key]

    for _ in range(100):
        ours()
        peer()
    return Contest(ours, {_PEER: peer})


def _whole(chance: random.Random, call: str, dtype: str) -> Contest:
    setting = _Setting(chance, dtype)
    table, ages = setting.table, np.zeros(len(setting.keys), np.int32)

    def write() -> None:
        with (setting.path / "peer.npz").open("wb") as file:
            np.savez(file, keys=setting.keys, rows=setting.rows)
            os.fsync(file.fileno())

    def read() -> object:
        with np.load(setting.path / "peer.npz") as saved:
            keys = saved["keys"].tolist()
            return dict(zip(keys, range(len(keys)), strict=True)), saved["rows"]

    def evict() -> None:
        for key in setting.keys[np.add(ages, 1, out=ages) > 2**30].tolist():
            del setting.index[key]

    if call == "load":
        table.save(setting.path / "saved")
        write()
    calls: dict[str, tuple[Step, Step]] = {
        "evict": (lambda: table.evict(2**15), evict),
        "keys": (table.keys, lambda: np.sort(np.fromiter(setting.index, np.int64))),
        "export": (lambda: table.export(setting.path / "export"), write),
        "save": (lambda: table.save(setting.path / "saved"), write),
        "load": (lambda: Table.load(setting.path / "saved"), read),
    }
    ours, peer = calls[call]
    return Contest(ours, {_PEER: peer})


_DTYPES = ("float32", "bfloat16")
CASES = [
    *product(
        _keyed, "table", ("lookup", "pull", "push", "assign", "snapshot lookup"), _DTYPES, _BATCHES
    ),
    *product(_whole, "table", ("evict", "keys", "export", "save", "load"), _DTYPES),
    *product(_churn, "table", ("assign and evict",), _DTYPES),
]
