import errno
import json
import re
import signal
import subprocess
import sys
import zlib

import numpy as np
import pytest
import safetensors.numpy

from helpers import RULES, contents, run_python
from stepwell import Table, init, rules

ALL_RULES = [getattr(rules, name)(**options) for name, options in RULES]
ALL_RULES += [rules.Adagrad(rowwise=True), rules.AdamW(amsgrad=True, rowwise=True)]


def churn(table, seed):
    generator = np.random.default_rng(seed)
    keys = generator.integers(-300, 300, 400)
    table.pull(keys)
    table.push(keys, generator.normal(size=(400, table.dim)))
    table.set_row_lr(table.keys()[:5], generator.uniform())
    table.erase(generator.integers(-300, 300, 30))
    table.evict(unseen=2)
    table.lr *= 0.9


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("rule", ALL_RULES, ids=repr)
def test_resume_is_exact(tmp_path, rule, delta):
    options = {"min_count": 2, "admit_probability": 0.8, "max_rows": 200, "seed": 5}
    table = Table(3, rule=rule, init=init.TruncatedNormal(1, 2), **options)
    for step in range(6):
        churn(table, step)
        table.save(tmp_path, delta=delta and step > 0)
    resumed = Table.load(tmp_path)
    assert len(list(tmp_path.glob("part-*"))) == (6 if delta else 1)
    for step in range(6, 9):
        assert contents(resumed) == contents(table)
        churn(table, step)
        churn(resumed, step)


def test_a_delta_holds_only_the_changes_and_standard_tools_read_it(tmp_path):
    table = Table(2, rule=rules.SGD(1), init=init.Constant(0))
    table.pull(np.arange(1000))
    table.save(tmp_path)
    table.push([7], [[1, 2]])
    table.lookup([8])
    table.erase([9])
    table.save(tmp_path, delta=True)

    file = tmp_path / "part-000002.safetensors"
    arrays = {name: a.tolist() for name, a in safetensors.numpy.load_file(file).items() if a.size}
    assert arrays == {
        "keys": [7],
        "counts": [1],
        "ages": [0],
        "weights": [[-1, -2]],
        "erased_keys": [9],
        "rounds": [0],
    }
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["parts"][1]["crc32"] == zlib.crc32(file.read_bytes())


def test_a_delta_needs_its_own_base(tmp_path):
    table, other = Table(1), Table(1, seed=1)
    table.pull([1])
    table.save(tmp_path, delta=True)  # A first save is a full one.
    assert contents(Table.load(tmp_path)) == contents(table)
    other.save(tmp_path)
    with pytest.raises(ValueError, match="save in full first"):
        table.save(tmp_path, delta=True)


@pytest.mark.parametrize("note", ["", '"note": "AUC 0.78",'])
def test_a_copy_of_the_manifest_keeps_its_parts_even_while_it_is_edited(tmp_path, saved, note):
    before, text = contents(saved), (tmp_path / "manifest.json").read_text()
    (best := tmp_path / "best.json").write_text(text.replace("{", "{" + note, 1))
    for key in range(3):
        saved.pull([key])
        saved.save(tmp_path)
    best.write_text(text)
    assert contents(Table.load(best)) == before
    assert len(list(tmp_path.glob("part-*"))) == 1 + len(json.loads(text)["parts"])


def test_saves_to_other_folders_do_not_break_a_folders_deltas(tmp_path):
    table, live = Table(2, rule=rules.Adam()), tmp_path / "live"
    table.save(live)
    for day in range(3):
        for name in ("backup", f"export-{day}"):
            churn(table, day)
            table.save(tmp_path / name)
        for parts in (1, 2):  # The first is a full one, and the next a delta again.
            churn(table, day + parts)
            table.save(live, delta=True)
            assert contents(Table.load(live)) == contents(table)
            assert len(list(live.glob("part-*"))) == parts


def test_two_folders_with_the_same_checkpoint_both_take_deltas(tmp_path):
    table, folders = Table(1), [tmp_path / "live", tmp_path / "backup"]
    for folder in folders:
        table.save(folder)
    for key, folder in enumerate(folders * 2):
        table.pull([key])
        table.save(folder, delta=True)
        assert contents(Table.load(folder)) == contents(table)


def test_other_files_in_the_folder_are_safe(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(ValueError, match="no manifest of a Stepwell table"):
        Table(1).save(tmp_path)
    (tmp_path / "manifest.json").rename(tmp_path / "part-of-mine.safetensors")
    for _ in range(2):
        Table(1).save(tmp_path)
    assert (tmp_path / "part-of-mine.safetensors").read_text() == '{"name": "my app"}'


@pytest.fixture
def saved(tmp_path):
    table = Table(2, rule=rules.Adam(), min_count=2)
    table.pull([1, 1, 2])
    table.save(tmp_path)
    return table


@pytest.mark.parametrize("name", ["manifest.json", "part-000001.safetensors"])
def test_any_flipped_bit_or_cut_is_refused_by_name(tmp_path, saved, name):
    file = tmp_path / name
    good = file.read_bytes()
    for at in range(len(good.rstrip(b"\n"))):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            file.write_bytes(bad)
            with pytest.raises(ValueError, match=name):
                Table.load(tmp_path)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=name):
        Table.load(tmp_path)


def test_a_manifest_survives_an_editor(tmp_path, saved):
    file = tmp_path / "manifest.json"
    file.write_text(file.read_text().replace("  ", "\t"), encoding="utf-8-sig", newline="\r\n")
    assert contents(Table.load(tmp_path)) == contents(saved)


def rewrite_manifest(folder, change):
    """With a valid checksum, made as the docs define it."""
    manifest = json.loads((folder / "manifest.json").read_text()) | {"checksum": "00000000"}
    change(manifest)
    manifest["checksum"] = f"{zlib.crc32(re.sub(r'[ ]', '', json.dumps(manifest)).encode()):08x}"
    (folder / "manifest.json").write_text(json.dumps(manifest))


LIES = {
    "format version 3 is newer": lambda m: m.update(version=3),
    "too short for 1000000000000000 rows": lambda m: m["parts"][0].update(rows=10**15),
    "does not hold the arrays": lambda m: m.update(dim=1),
    "dim must be from 1 to 65536": lambda m: m.update(dim=2**40),
    "does not know 'Unborn'": lambda m: m["rule"].update(name="Unborn"),
    "rows is not a count": lambda m: m.update(rows=-1),
    "not what it says": lambda m: m.update(rows=2),
}


@pytest.mark.parametrize("words", LIES)
def test_a_manifest_that_is_newer_or_untrue(tmp_path, saved, words):
    rewrite_manifest(tmp_path, LIES[words])
    with pytest.raises(ValueError, match=words):
        Table.load(tmp_path)


SAVING = """
import os, resource, signal, sys, numpy as np, stepwell
folder, delta = sys.argv[1], sys.argv[2] == "True"
table = stepwell.Table(64, rule=stepwell.rules.Sum(), init=stepwell.init.Constant(0))
keys = np.arange(20_000)
ones = table.pull(keys) + 1
table.save(folder)
table.push(keys, ones)
"""


def value_in(folder):
    (value,) = np.unique(Table.load(folder).lookup(np.arange(20_000)))
    return value


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("share", [0.1, 1])
def test_a_save_that_is_killed_leaves_the_last_checkpoint(tmp_path, delta, share):
    kill = f"lambda done: done >= {share} and os.kill(os.getpid(), signal.SIGKILL)"
    script = SAVING + f"table.save(folder, delta=delta, progress={kill})"
    run_python("-c", script, tmp_path, delta, check=False)
    assert any(tmp_path.glob("*.partial"))
    assert value_in(tmp_path) == 0
    Table.load(tmp_path).save(tmp_path, delta=delta)
    assert not any(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("saves", [1, 2, 3])
def test_a_kill_from_outside_while_loading_goes_on(tmp_path, saves):
    script = (
        SAVING
        + "for i in range(200): table.save(folder, delta=i % 2); table.push(keys, ones); print()"
    )
    with subprocess.Popen(
        [sys.executable, "-uc", script, tmp_path, ""], stdout=subprocess.PIPE
    ) as child:
        for done in range(1, saves + 1):
            child.stdout.readline()
            assert value_in(tmp_path) >= done
        child.send_signal(signal.SIGKILL)
    assert value_in(tmp_path) >= saves


@pytest.mark.parametrize("delta", [False, True])
def test_a_save_that_runs_out_of_room_loses_nothing(tmp_path, delta):
    script = """
resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, -1))
try:
    table.save(folder, delta=delta)
except OSError as error:
    print(error.errno, len(os.listdir(folder)), stepwell.Table.load(folder).lookup(keys).max())
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
table.save(folder, delta=delta)
"""
    assert run_python("-c", SAVING + script, tmp_path, delta) == f"{errno.EFBIG} 3 0.0\n"
    assert value_in(tmp_path) == 1


def test_a_full_disk(tmp_path, saved):
    before = contents(saved)
    saved.pull([2, 3])
    link = tmp_path / "manifest.json.partial"
    with pytest.raises(OSError, match="No space left"):
        saved.save(
            tmp_path, delta=True, progress=lambda _: link.exists() or link.symlink_to("/dev/full")
        )
    assert contents(Table.load(tmp_path)) == before
    saved.save(tmp_path, delta=True)
    assert contents(Table.load(tmp_path)) == contents(saved)


def test_another_programs_parts_and_manifest_survive(tmp_path):
    (part := tmp_path / "part-000001.safetensors").write_text("theirs")
    (manifest := tmp_path / "manifest.json").write_text('{"format": "theirs"}')
    with pytest.raises(ValueError, match="not the manifest of a Stepwell table"):
        Table(1).save(tmp_path)
    manifest.unlink()
    for _ in range(2):
        Table(1).save(tmp_path)
    assert part.read_text() == "theirs"


def test_loading_keys_without_rows_reserves_no_rows(tmp_path):
    table = Table(4096, rule=rules.Adam(), min_count=5)
    for keys in np.arange(32768).reshape(-1, 128):
        table.pull(keys)
    table.save(tmp_path)
    script = f"""
import re, stepwell
size = lambda: int(re.findall(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[0])
before, table = size(), stepwell.Table.load({str(tmp_path)!r})
print((size() - before) // 1024)
"""
    assert int(run_python("-c", script, OMP_NUM_THREADS="1")) < 300
