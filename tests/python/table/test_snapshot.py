"""Snapshots under refreshes, damage, threads and forks, and those of sharded tables."""

import contextlib
import copy
import json
import os
import pickle
import re
import shutil
import signal
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import run_python
from ranks import on_ranks
from stepwell import Snapshot, Table, nn, optim
from stepwell.distributed import shard
from test_export import MANIFEST, assert_serves, files_in, filled, segments


def replace(file, data):
    file.unlink()
    file.write_bytes(data)


def flip(file, place):
    data = bytearray(file.read_bytes())
    data[place] ^= 4
    replace(file, data)


def rewrite_manifest(folder, edit):
    """Edits the manifest, and gives it a checksum that fits."""
    manifest = json.loads((folder / MANIFEST).read_text()) | {"checksum": "0" * 8}
    edit(manifest)
    checksum = zlib.crc32(json.dumps(manifest, separators=",:").encode())
    (folder / MANIFEST).write_text(json.dumps(manifest | {"checksum": f"{checksum:08x}"}))


def test_keys_take_any_shape_and_type(tmp_path):
    table = filled(3, 10)
    table.export(tmp_path)
    served = Snapshot(tmp_path)
    for keys in (
        2,
        [],
        [[1, 99], [-1, 1]],
        np.array([2**64 - 1], "u8"),
        np.arange(9, dtype="i2")[::2],
    ):
        assert np.array_equal(served.lookup(keys), table.lookup(keys))
        assert np.array_equal(served.contains(keys), table.lookup(keys).any(-1))
    with pytest.raises(TypeError, match="keys must be integers"):
        served.lookup([1.5])


def test_items_stay_on_one_version_and_stop_at_damage(tmp_path):
    table = filled(100, 200)
    table.export(tmp_path)
    served, expected = Snapshot(tmp_path), table.lookup(table.keys())
    items = served.items(7)
    filled(100, 50, seed=1).export(tmp_path)
    served.refresh()
    keys, rows = map(np.concatenate, zip(*items, strict=True))
    assert np.array_equal(rows[keys.argsort()], expected)
    with pytest.raises(ValueError, match="batch must be at least 1"):
        served.items(0)
    flip(tmp_path / segments(tmp_path)[0]["file"], 9000)
    with pytest.raises(ValueError, match="damaged"):
        list(Snapshot(tmp_path).items(7))


def test_a_folder_that_is_no_export_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=MANIFEST):
        Snapshot(tmp_path)
    Table(2).save(tmp_path)
    with pytest.raises(ValueError, match="seems to hold a table's checkpoint"):
        Snapshot(tmp_path)


def test_a_snapshot_keeps_its_version_until_it_refreshes(tmp_path, monkeypatch):
    """Also when its files are gone, the directory has changed, and its link leads elsewhere."""
    old, new = filled(4, 2000), filled(4, 1000, seed=1)
    old.export(tmp_path / "a")
    new.export(tmp_path / "b")
    monkeypatch.chdir(tmp_path)
    os.symlink("a", "current")
    served = Snapshot("current")
    twin = copy.deepcopy(served)
    shutil.rmtree("a")
    with pytest.raises(FileNotFoundError):
        served.refresh()
    os.unlink("current")
    os.symlink("b", "current")
    monkeypatch.chdir("b")
    assert_serves(served, old)
    assert (served.refresh(), served.refresh()) == (True, False)
    assert_serves(served, new)
    assert_serves(twin, old)
    assert_serves(pickle.loads(pickle.dumps(twin)), new)


@pytest.mark.parametrize("delta", [False, True])
def test_refresh_stays_on_the_old_version_until_the_new_one_is_whole(tmp_path, delta):
    old, new = filled(8, 2000), filled(8, 2000)
    old.export(tmp_path)
    served, (other,) = Snapshot(tmp_path), (f.read_bytes() for f in tmp_path.glob("rows-*"))
    new.assign(np.arange(500), np.ones((500, 8)))
    new.export(tmp_path, delta=delta)
    for file in (tmp_path / segments(tmp_path)[-1]["file"], tmp_path / MANIFEST):
        whole = file.read_bytes()
        places = np.linspace(0, len(whole) - 2, 12).astype(int)
        flipped = [whole[:i] + bytes([whole[i] ^ 4]) + whole[i + 1 :] for i in places]
        for data in (*flipped, b"", whole[:-3], whole + b"1", bytes(len(whole)), other):
            replace(file, data)
            with pytest.raises(ValueError, match=file.name):
                served.refresh()
        file.unlink()
        with pytest.raises(FileNotFoundError, match=file.name):
            served.refresh()
        file.write_bytes(whole)
    assert_serves(served, old)
    assert served.refresh()
    assert_serves(served, new)


def test_damage_that_opening_does_not_read_stops_the_lookups_that_need_it(tmp_path):
    """Rows of 1,004 bytes straddle pages."""
    table = filled(1000, 40)
    table.export(tmp_path / "clean", "int8")
    expected = Snapshot(tmp_path / "clean").lookup(table.keys())
    for place, lost in [(0, 5), (4095, 5), (4096, 5), (30_000, 5)]:
        folder = shutil.copytree(tmp_path / "clean", tmp_path / str(place))
        flip(*folder.glob("rows-*"), place)
        served, errors = Snapshot(folder), []
        for key, row in zip(table.keys(), expected, strict=True):
            try:
                assert np.array_equal(served.lookup(key), row)
            except ValueError as error:
                errors.append(str(error))
        assert len(errors) == lost
        assert f"damaged: the page at byte {place // 4096 * 4096} " in errors[0]
        with pytest.raises(ValueError, match="damaged"):
            served.lookup(np.tile(table.keys(), 50))


def with_deltas(folder, rows, count):
    """Each delta changes, erases and adds keys. Some change in all of them."""
    table, generator = filled(2, rows), np.random.default_rng(0)
    table.export(folder)
    for _ in range(count):
        keys = np.append(generator.integers(rows + 100, size=rows // 50), range(9))
        table.assign(keys, generator.normal(size=(len(keys), 2)))
        table.erase(generator.choice(np.append(keys[-50:], table.keys()[:: rows // 50]), 30))
        table.export(folder, delta=True)
    assert len(segments(folder)) == count + 1
    return table


@pytest.mark.parametrize("repeats", [1, 3])
def test_the_newest_of_many_deltas_decides(tmp_path, repeats):
    """The format allows more deltas than we write. Applying them all again changes nothing."""
    table = with_deltas(tmp_path, 30_000, 16)
    again = segments(tmp_path)[1:] * (repeats - 1)
    rewrite_manifest(tmp_path, lambda m: m["shards"][0]["segments"].extend(again))
    served = Snapshot(tmp_path)
    for keys in ([5], range(37), range(-9, 31_000), range(-9, 31_000)):
        assert np.array_equal(served.lookup(keys), table.lookup(keys))
    assert_serves(served, table)


def test_damage_in_a_delta_never_serves_an_older_row(tmp_path):
    table, errors = with_deltas(tmp_path, 50_000, 2), 0
    file = tmp_path / segments(tmp_path)[1]["file"]
    for place in range(100, file.stat().st_size, 4096):
        flip(file, place)
        with contextlib.suppress(ValueError):
            served, before = Snapshot(tmp_path), errors
            for keys in np.tile(np.arange(50_200).reshape(-1, 20), (2, 1)):
                try:
                    assert np.array_equal(served.lookup(keys), table.lookup(keys))
                except ValueError:
                    errors += 1
            assert errors > before
        flip(file, place)
    assert errors


def first_segment(manifest):
    return manifest["shards"][0]["segments"][0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(version=2), "version 2 is newer"),
        (lambda m: m.update(format="other"), "not the manifest of a Stepwell export"),
        (lambda m: m.update(dim=0), "dim must be from 1"),
        (lambda m: m.update(dtype="int4"), "got int4"),
        (lambda m: m.update(shards=[]), "from 1 to 16384 shards"),
        (lambda m: m["shards"][0].update(segments=[]), "no segments"),
        (lambda m: first_segment(m).update(file="../rows-0123456789abcdef.bin"), "no segment"),
        (lambda m: first_segment(m).update(homes=0), "homes must be"),
        (lambda m: first_segment(m).update(rows=2**32), "rows is not a count"),
        (lambda m: first_segment(m).update(buckets=2**32 - 1), "bytes instead of"),
    ],
)
def test_a_manifest_with_a_right_checksum_is_still_checked(tmp_path, edit, message):
    filled(2, 10).export(tmp_path)
    rewrite_manifest(tmp_path, edit)
    with pytest.raises(ValueError, match=message):
        Snapshot(tmp_path)


def test_an_export_may_be_larger_than_memory(tmp_path):
    """Puts a hole of twice the RAM before the rows of a small export, and moves its index along."""
    table, width = filled(1024, 5), 4096
    table.export(tmp_path)
    (file,) = tmp_path.glob("rows-*")
    hole = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // width
    data = bytearray(file.read_bytes()[: 5 * width + 64 * segments(tmp_path)[0]["buckets"]])
    np.frombuffer(data, "7<u8,<u4,<u4", offset=5 * width)["f1"] += hole
    seed = zlib.crc32(file.name.encode()) + hole
    sums = [zlib.crc32(data[i * width :][:width], (seed + i) % 2**32) for i in range(6)]
    file.unlink()
    with file.open("wb") as out:
        for skipped, piece in ((hole * width, data), (hole * 4, np.array(sums, "<u4").tobytes())):
            out.seek(skipped, os.SEEK_CUR)
            out.write(piece)
    rewrite_manifest(tmp_path, lambda m: first_segment(m).update(rows=hole + 5))

    served = Snapshot(tmp_path)
    assert_serves(served, table, universe=range(9))
    mapping = Path("/proc/self/smaps").read_text().split(file.name)[1]
    assert "rr" in re.findall("VmFlags:(.*)", mapping)[0].split()  # Advised of random reads.


def test_a_manifest_may_be_saved_by_an_editor(tmp_path):
    table = filled(2, 10)
    table.export(tmp_path)
    text = (tmp_path / MANIFEST).read_text()
    (tmp_path / MANIFEST).write_text(text.replace("  ", "\t"), "utf-8-sig", newline="\r\n")
    assert_serves(Snapshot(tmp_path), table)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_workers_see_whole_versions(tmp_path):
    """Each export gives all of `keys` one new value. Every third is full, and removes files."""
    table, keys, done, errors = filled(4, 5000), np.arange(500), threading.Event(), []
    table.assign(keys, np.zeros((500, 4)))
    table.export(tmp_path)
    served = Snapshot(tmp_path)

    def read(snapshot):
        snapshot.refresh()
        (value,) = np.unique(snapshot.lookup(keys))
        return value

    def repeat(work):
        try:
            last = 0
            while not done.is_set():
                assert last <= (last := work())
        except Exception as error:
            errors.append(error)

    jobs = [lambda: read(served), lambda: read(served), lambda: read(Snapshot(tmp_path))]
    threads = [threading.Thread(target=repeat, args=[job]) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        for version in range(1, 13):
            table.assign(keys, np.full((500, 4), version))
            table.export(tmp_path, delta=version % 3 > 0)
            if (child := os.fork()) == 0:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    os._exit(int(read(served)))
                finally:
                    os._exit(0)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == version
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not errors


def test_inspect_describes_an_export_and_finds_its_damage(tmp_path):
    table = filled(64, 1000)
    table.export(tmp_path, "float16")
    table.erase([1])
    table.export(tmp_path, delta=True)
    script = "import sys, stepwell.__main__ as m; m.main(); assert 'torch' not in sys.modules"
    size = sum(file.stat().st_size for file in tmp_path.glob("rows-*"))
    assert run_python("-c", script, "inspect", tmp_path).splitlines() == [
        "format: Stepwell export",
        "dim: 64",
        "dtype: float16",
        "rows: 999",
        "shards: 1",
        "deltas: 1",
        f"bytes: {size}",
    ]
    flip(tmp_path / segments(tmp_path)[0]["file"], 50_000)
    assert re.match("error: .*damaged", run_python("-c", script, "inspect", tmp_path, check=False))


def export_from_shards(rank, world, folder):
    module, whole = nn.Embedding(3), filled(3, 2000)
    module.table = copy.deepcopy(whole)
    shard(module)
    module.table.export(folder, "float16", delta=True)  # Over an export of one shard.
    served = Snapshot(folder)
    for table in (module.table, whole):
        table.erase(np.arange(50))
        table.assign([5000, 70], [[1, 2, 3], [4, 5, 6]])
    module.table.export(folder, delta=True)
    assert served.refresh()
    assert_serves(served, whole, "float16")
    with pytest.raises(TypeError, match="rows of a ShardedTable are in other processes"):
        nn.freeze(module)

    # Only the shard of key 70 gets another delta, so the two chains differ in length.
    for table in (module.table, whole):
        table.assign([70], [[7, 8, 9]])
    module.table.export(folder, delta=True)
    assert served.refresh()
    assert_serves(served, whole, "float16")

    # A snapshot beside a sharded table, which must still be the first to be read.
    features = nn.EmbeddingBagCollection({"served": 3, "trained": 2})
    features.tables["served"] = served
    shard(features)
    optimizer = optim.SGD(features.parameters(), lr=1)
    out = features(torch.tensor([[70, 5]]))
    out.sum().backward()
    optimizer.step()
    assert out[0, :3].tolist() == [7, 8, 9]
    assert np.array_equal(features.tables["trained"].lookup(5), out[0, 3:].detach() - 1)

    before = files_in(folder)
    with pytest.raises(Exception, match="the same dim and dtype"):
        module.table.export(folder, ["int8", "float16"][rank])
    module.table.assign([70], [[1e9, 0, 0]])
    with pytest.raises(Exception, match="key 70 has the weight"):
        module.table.export(folder, "float16")
    module.table.stats()  # Waits for rank 0 to clean up.
    assert files_in(folder) == before


def test_shards_export_as_one_table(tmp_path):
    filled(3, 2000).export(tmp_path, "float16")
    on_ranks(2, export_from_shards, tmp_path)
    shards = json.loads((tmp_path / MANIFEST).read_text())["shards"]
    assert sorted(len(each["segments"]) for each in shards) == [2, 3]
    assert len(list(tmp_path.glob("rows-*"))) == 5 + 1  # And the base of the generation before.
