"""Exports and their deltas, against the table itself and a reader written from docs/formats.md."""

import json
import pickle
import re
import shutil
import signal
import zlib

import numpy as np
import pytest
import torch

from helpers import LOCK_FILE, contents, run_python
from stepwell import Snapshot, Table, init, rules

TYPES = ("float32", "float16", "bfloat16", "int8")
MANIFEST = "stepwell-export.json"
ODD_KEYS = [0, -1, -2, -(2**63), 2**63 - 1]


def rounded(rows, dtype):
    """What a snapshot of this type must give for these rows."""
    if dtype != "int8":
        return torch.from_numpy(rows).to(getattr(torch, dtype)).float().numpy()
    scales = np.abs(rows).max(-1, keepdims=True) / np.float32(127)
    return np.rint(rows / np.where(scales > 0, scales, 1)).clip(-127, 127) * scales


def filled(dim, count, **options):
    table = Table(dim, init=init.Normal(0, 1), **options)
    table.pull([*ODD_KEYS, *range(1, count - len(ODD_KEYS) + 1)])
    return table


def segments(folder):
    (shard,) = json.loads((folder / MANIFEST).read_text())["shards"]
    return shard["segments"]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != LOCK_FILE}


def current_files(folder):
    """Without those of the generation before."""
    files = files_in(folder)
    previous = files.pop("stepwell-export.previous.json", b"").decode()
    return [name for name in files if name not in previous]


def assert_serves(snapshot, table, dtype="float32", universe=range(-10, 3000)):
    keys = np.union1d(table.keys(), universe)
    assert np.array_equal(snapshot.lookup(keys), rounded(table.lookup(keys), dtype))
    assert np.array_equal(snapshot.contains(keys), np.isin(keys, table.keys()))
    assert len(snapshot) == len(table)
    assert np.array_equal(snapshot.keys(), table.keys())
    batches = list(snapshot.items(333))
    assert sorted(key for own, _ in batches for key in own) == table.keys().tolist()
    for own, rows in batches:
        assert 0 < len(own) <= 333
        assert np.array_equal(rows, snapshot.lookup(own))


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def read_by_the_docs(folder, key):
    """The bytes of a key's row, or None. It checks every checksum and filter on its way."""
    manifest = json.loads((folder / MANIFEST).read_text())
    shards, dtype, hashed = manifest["shards"], manifest["dtype"], mix(key % 2**64)
    width = manifest["dim"] * getattr(torch, dtype).itemsize + 4 * (dtype == "int8")
    chain = shards[(mix(~key % 2**64) >> 32) * len(shards) >> 32]["segments"]
    for segment in reversed(chain):
        data = (folder / segment["file"]).read_bytes()
        index = -(-segment["rows"] * width // 64) * 64
        words = index + 64 * segment["buckets"]
        end = words + 8 * segment["homes"] * (segment is not chain[0])
        seed = zlib.crc32(segment["file"].encode())
        pages = [data[:end][at : at + 4096] for at in range(0, end, 4096)]
        sums = [zlib.crc32(page, (seed + i) % 2**32) for i, page in enumerate(pages)]
        assert np.frombuffer(data[end:], "<u4").tolist() == sums

        home = (hashed >> 32) * segment["homes"] >> 32
        buckets = np.frombuffer(data[index:words], "7<u8,<u4,<u4")
        for hashes, first_row, places in buckets[home:]:
            for i, listed in enumerate(hashes.tolist()):
                if listed == hashed and (place := int(places) >> 4 * i & 15) != 15:
                    word = int.from_bytes(data[words:end][8 * home :][:8], "little")
                    bits = [word >> (hashed >> shift & 63) & 1 for shift in (0, 6, 12, 18)]
                    assert all(bits) or segment is chain[0]
                    row = data[(int(first_row) + place) * width :][:width]
                    return None if place == 14 else row
    return None


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("dim", "count"), [(1, 5), (17, 2000), (64, 9000), (65536, 6)])
def test_an_export_holds_each_row_rounded_to_nearest(tmp_path, dtype, dim, count):
    table = filled(dim, count)
    table.assign([0], np.zeros((1, dim)))
    table.export(tmp_path, dtype)
    assert_serves(Snapshot(tmp_path), table, dtype, range(-5, 9))


def test_the_docs_define_the_format(tmp_path):
    table = filled(3, 300)
    table.export(tmp_path, "int8")
    table.erase(range(20))
    table.assign(np.arange(280, 320), np.random.default_rng(0).normal(size=(40, 3)))
    table.export(tmp_path, delta=True)
    assert [(each["rows"], each["erased"]) for each in segments(tmp_path)] == [(300, 0), (40, 20)]
    for key in [*ODD_KEYS, *range(330)]:
        row = read_by_the_docs(tmp_path, key)
        assert (row is not None) == np.isin(key, table.keys())
        if row:
            found = np.frombuffer(row[4:], np.int8) * np.frombuffer(row[:4], "<f4")
            assert np.array_equal(found, rounded(table.lookup(key), "int8"))


def test_empty_tables_and_pending_keys_have_no_rows(tmp_path):
    table = Table(4, min_count=2)
    for keys in ([], [1, 2], [2]):
        table.pull(keys)
        table.export(tmp_path, delta=True)
        assert_serves(Snapshot(tmp_path), table)
    assert len(table) == 1


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_deltas_of_exports_and_checkpoints_interleave_freely(tmp_path, dtype):
    """Both go to one folder. Rows leave by erase, evict and max_rows, and some come back."""
    generator = np.random.default_rng(0)
    table = filled(5, 1500, rule=rules.SGD(lr=0.1), max_rows=1600)
    table.save(tmp_path)
    table.export(tmp_path, dtype)
    served, lengths = Snapshot(tmp_path), set()
    for _ in range(150):
        keys = generator.integers(3000, size=30)
        match generator.integers(7):
            case 0 | 1:
                table.push(keys, table.pull(keys))
            case 2:
                table.erase(keys)
            case 3:
                table.pull(np.setdiff1d(table.keys(), keys))
                table.evict(1)
            case 4:
                table.save(tmp_path, delta=True)
                resumed = Table.load(tmp_path)
                assert contents(resumed) == contents(table)
                table = resumed if keys[0] % 2 else table
            case _:
                table.export(tmp_path, delta=True)
                served.refresh()
                assert_serves(served, table, dtype)
                lengths.add(len(segments(tmp_path)))
    assert max(lengths) > 5
    table.configure(max_rows=len(table) - 10)
    table.export(tmp_path, delta=True)
    assert_serves(Snapshot(tmp_path), table, dtype)


def test_sizes_on_disk(tmp_path):
    table = filled(64, 20_000)
    table.export(tmp_path, "int8")
    full = sum(map(len, files_in(tmp_path).values()))
    assert full <= 90 * len(table)
    table.assign(np.arange(200), -table.lookup(np.arange(200)))
    table.export(tmp_path, delta=True)
    assert sum(map(len, files_in(tmp_path).values())) - full <= 0.03 * full


def test_a_delta_leaves_out_rows_that_round_as_before(tmp_path):
    table = filled(2, 100)
    table.assign([1], [[1, 2]])
    table.export(tmp_path, "bfloat16")
    served, before = Snapshot(tmp_path), files_in(tmp_path)
    table.assign([1], [[1.0001, 2]])
    table.export(tmp_path, delta=True)
    assert files_in(tmp_path) == before
    assert served.refresh() is False


@pytest.mark.parametrize(("changed", "lengths"), [(1, [*range(2, 18), 1, 2]), (200, [2, 3, 1, 2])])
def test_deltas_start_a_new_base_when_many_or_large(tmp_path, changed, lengths):
    table = filled(2, 1000)
    table.export(tmp_path)
    for step, length in enumerate(lengths):
        table.assign(np.arange(changed), np.full((changed, 2), step))
        table.export(tmp_path, delta=True)
        assert len(segments(tmp_path)) == len(current_files(tmp_path)) - 1 == length
        assert_serves(Snapshot(tmp_path), table)


def test_a_delta_of_another_type_is_full_and_one_of_another_dim_is_refused(tmp_path):
    table = filled(2, 100)
    table.export(tmp_path, "int8")
    served = Snapshot(tmp_path)
    table.export(tmp_path, "float16", delta=True)
    assert served.refresh()
    assert_serves(served, table, "float16")
    with pytest.raises(ValueError, match="another table's export, with dim 2 instead of 3"):
        Table(3).export(tmp_path, delta=True)
    Table(3).export(tmp_path)
    with pytest.raises(ValueError, match="now have dim 3 instead of 2"):
        served.refresh()
    assert_serves(served, table, "float16")


def test_a_delta_does_not_guess_the_type_of_an_export_that_lost_its_manifest(tmp_path):
    table = filled(2, 10)
    for _ in range(2):
        table.export(tmp_path, "int8")
    (tmp_path / MANIFEST).unlink()
    with pytest.raises(ValueError, match="its type is unknown"):
        table.export(tmp_path, delta=True)


@pytest.mark.parametrize("place", [0, 50_000, -1, "missing", "manifest"])
def test_a_delta_replaces_a_damaged_export(tmp_path, place):
    table = filled(8, 2000)
    table.export(tmp_path)
    (file,) = tmp_path.glob(MANIFEST if place == "manifest" else "rows-*")
    data = bytearray(file.read_bytes())
    data[place if isinstance(place, int) else 20] ^= 1
    file.unlink()
    if place != "missing":
        file.write_bytes(data)
    if place == "manifest":
        with pytest.raises(ValueError, match="its type is unknown"):
            table.export(tmp_path, delta=True)
    table.export(tmp_path, "float32", delta=True)
    assert_serves(Snapshot(tmp_path), table)
    assert len(current_files(tmp_path)) == 2


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize(
    ("dtype", "largest", "too_large"),
    [("float16", 65519, -65520), ("bfloat16", 3.39e38, 3.4e38), ("int8", 3.4e38, 3.4028235e38)],
)
def test_a_weight_that_the_type_cannot_hold_is_refused(tmp_path, dtype, largest, too_large, delta):
    table = filled(19, 100)
    table.assign([-2, 3], [[1] * 18 + [largest], [1e-44] * 19])
    table.export(tmp_path, dtype)
    assert_serves(Snapshot(tmp_path), table, dtype)
    before = files_in(tmp_path)
    table.assign(-2, [1] * 18 + [too_large])
    with pytest.raises(ValueError, match=rf"key {2**64 - 2} \(-2\) has .* {dtype} cannot hold"):
        table.export(tmp_path, dtype, delta=delta)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("dtype", TYPES)
def test_a_weight_that_has_overflowed_is_refused(tmp_path, dtype):
    table = filled(2, 10, rule=rules.SGD(lr=1e30))
    table.push(4, [0, 1e30])
    with pytest.raises(ValueError, match="key 4 has the weight -inf, which is not finite"):
        table.export(tmp_path, dtype)


def test_bad_arguments_write_nothing(tmp_path):
    with pytest.raises(ValueError, match="float32, float16, bfloat16 or int8, got int4"):
        Table(2).export(tmp_path / "new", "int4")
    with pytest.raises(ValueError, match="got int16"):
        Table(2).export(tmp_path / "new", torch.int16)
    assert not files_in(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot create the folder"):
        Table(2).export(tmp_path / "file")


def test_an_export_leaves_other_files_alone(tmp_path):
    others = ["rows-1.bin", "rows-0123456789abcdef.bin.old", "rows-", "notes.partial"]
    for name in others:
        (tmp_path / name).touch()
    filled(2, 10).export(tmp_path)
    assert set(others) < set(files_in(tmp_path))


@pytest.mark.parametrize("delta", [False, True])
def test_progress_may_read_the_table_and_stop_the_export_at_any_report(tmp_path, delta):
    table = filled(4, 20)
    table.export(tmp_path / "export")
    table.erase([1, 2])
    table.assign([3], [[1, 2, 3, 4]])
    shutil.copytree(tmp_path / "export", tmp_path / "spare")
    shares = []
    table.export(
        tmp_path / "spare", delta=delta, progress=lambda s: shares.append(s + 18 - len(table))
    )
    assert shares == sorted(shares)
    assert shares[-1] == 1
    before = files_in(tmp_path / "export")
    for reports in range(len(shares)):
        left = list(range(reports))
        with pytest.raises(IndexError):
            table.export(tmp_path / "export", delta=delta, progress=lambda _, x=left: x.pop())
        assert files_in(tmp_path / "export") == before
    with pytest.raises(RuntimeError, match="busy"):
        table.export(tmp_path / "export", progress=lambda _: table.erase([5]))


FAILING = """
import os, pickle, resource, signal, sys
folder, delta = sys.argv[1], sys.argv[2] == "True"
table = pickle.load(open(sys.argv[3], "rb"))
for share in (0.3, 0.85, 1):
    if os.fork() == 0:
        kill = lambda done: done >= share and os.kill(os.getpid(), signal.SIGKILL)
        table.export(folder, delta=delta, progress=kill)
    print(os.wait()[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, -1))
try:
    table.export(folder, delta=delta)
except OSError as error:
    print(error)
"""


@pytest.mark.parametrize("delta", [False, True])
def test_an_export_that_is_killed_or_fills_the_disk_leaves_the_last_one(tmp_path, delta):
    old, table, folder = filled(64, 9000), filled(64, 9000), tmp_path / "export"
    old.export(folder)
    table.assign(np.arange(4000), np.ones((4000, 64)))
    (tmp_path / "table").write_bytes(pickle.dumps(table))
    output = run_python("-c", FAILING, folder, delta, tmp_path / "table")
    assert re.fullmatch(rf"({signal.SIGKILL:d}\n){{3}}.*cannot write .*too large\n", output)
    assert_serves(Snapshot(folder), old)
    table.export(folder, delta=delta)
    assert_serves(Snapshot(folder), table)
    assert len(current_files(folder)) == 2 + delta
