import gzip
import re

import numpy as np
import pytest

from helpers import contents, run_python
from stepwell import Table, init, rules

META = """param=emb
shard_id=0
row_names=Param,Moment1,Moment2,Beta1Pow,Beta2Pow,LearningRate
row_dims=2,2,2,1,1,1
count=2
"""
LINES = """42\t3\t0\t1\t0.5,-0.25,0.002,-0.0001,4e-07,1e-09,0.9,0.999,0.001
18446744073709551615\t1\t5\t0\t0,0,0,0,0,0,1,1,1
"""


def write(folder, meta=META, lines=LINES, name="emb.shard", block=0):
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / name / f"emb.block{block}.meta").write_bytes(meta.encode())
    (folder / name / f"emb.block{block}.txt").write_bytes(lines.encode())
    return folder / name


def test_a_row_is_read_whole_and_trains_on(tmp_path):
    table = Table.load_paddle(write(tmp_path))
    found = contents(table)
    assert (table.rule, table.lr) == (rules.Adam(lr=0.001), 0.001)
    assert (found["keys"], found["counts"], found["weights"]) == ([42], [3], [[0.5, -0.25]])
    assert (found["pending_keys"], found["pending_ages"]) == ([2**64 - 1], [5])
    table.push([42], [[1, 0]])
    m, v = 0.9 * 0.002 + 0.1, 0.999 * 4e-7 + 0.001
    step = 0.001 * m / (1 - 0.9**2) / (np.sqrt(v / (1 - 0.999**2)) + 1e-8)
    assert table.lookup(42)[0] == pytest.approx(0.5 - step, abs=1e-7)


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n\n"),
    "no last newline": str.rstrip,
    "spaces": lambda text: text.replace(",", ", ").replace("=", " = ").replace("\n", " \n"),
    "trailing commas": lambda text: re.sub(r"(\t.*)\n", r"\1,\n", text),
    "signed keys": lambda text: text.replace("18446744073709551615", "-1"),
    "comments": lambda text: text.replace("param=emb", "# a note\nnew_name=1"),
    "another order": lambda text: re.sub(
        r"([=\t])((?:[^,\t\n]+,)+)(\S+)\n", r"\1\3,\2\n", text
    ).replace(",\n", "\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_table(tmp_path, form):
    changed = FORMS[form](META), FORMS[form](LINES)
    assert changed != (META, LINES)
    expected = contents(Table.load_paddle(write(tmp_path / "clean")))
    assert contents(Table.load_paddle(write(tmp_path / "odd", *changed))) == expected


@pytest.mark.parametrize("path", ["", "emb", "emb_txt"])
def test_the_oldest_form_by_any_path(tmp_path, path):
    write(tmp_path, "row_names=Param\nrow_dims=2\n", "7\t1.5,2,\n", "emb_txt")
    table = Table.load_paddle(tmp_path / path)
    assert (table.rule, table.lookup(7).tolist()) == (rules.Sum(), [1.5, 2])


@pytest.mark.parametrize("rule", [rules.Sum(), rules.SGD(lr=1), rules.Adam(lr=1)], ids=repr)
def test_a_round_trip_keeps_every_bit(tmp_path, rule):
    generator = np.random.default_rng(0)
    floats = generator.integers(2**32, size=(5000, 40), dtype=np.uint32).view(np.float32)
    keys = generator.integers(2**64, size=5000, dtype=np.uint64)
    table = Table(40, rule=rule, min_count=2)
    table.assign(keys, np.nan_to_num(floats, posinf=1e-45, neginf=-0.0))
    table.evict(unseen=9)
    table.pull([1, 2, 2])
    table.push(keys[:99], generator.normal(size=(99, 40)))
    if rule != rules.Sum():
        table.set_row_lr(keys[:9], 0.1)
    table.save_paddle(tmp_path, name="emb", servers=5)
    table.save_paddle(tmp_path / "emb.shard", servers=3)
    assert contents(Table.load_paddle(tmp_path, min_count=2)) == contents(table)
    assert len(list(tmp_path.glob("emb.shard/emb.*"))) == 6


def test_the_text_that_is_written(tmp_path):
    table = Table(2, rule=rules.SGD(lr=0.5))
    table.assign([-1], [[0.1, 1e-9]])
    table.set_row_lr([-1], 0.25)
    table.save_paddle(tmp_path, name="w")
    files = {file.name: file.read_text() for file in tmp_path.glob("w.shard/w.*")}
    assert files == {
        "w.block0.meta": "param=w\nshard_id=0\n"
        "row_names=Param,LearningRate\nrow_dims=2,1\ncount=1\nservers=1\nexport=8737545851575036316\n",
        "w.block0.txt": "18446744073709551615\t0\t0\t1\t0.1,1e-09,0.125\n",
    }


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (rules.AdamW(), "AdamW"),
        (rules.SGD(momentum=0.9), "momentum = 0.9"),
        (rules.Adam(eps=1), "eps = 1"),
    ],
)
def test_a_rule_that_paddle_lacks_is_refused(tmp_path, rule, words):
    with pytest.raises(ValueError, match=f"cannot express {words}"):
        Table(1, rule=rule).save_paddle(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("steps", [1, 30, 3000])
def test_a_second_moment_that_six_decimals_lose_does_not_blow_up_the_next_step(tmp_path, steps):
    """Paddle's row after so many steps with a gradient of 0.0005. Adam then moves by its lr."""
    powers = 0.9**steps, 0.999**steps
    numbers = 0, 0, 5e-4 * (1 - powers[0]), 0, 25e-8 * (1 - powers[1]), 0, *powers, 0.001
    line = "42\t3\t0\t1\t" + ",".join(f"{x:.6f}" for x in numbers) + "\n"
    for grad, least in [(5e-4, 0.99e-3), (0, 0.6e-3)]:
        table = Table.load_paddle(write(tmp_path, META.replace("count=2", ""), line))
        table.push([42], [[grad, 0]])
        assert least < -table.lookup(42)[0] < 1.01e-3


BAD_FILES = {
    "txt, line 1: Param must be a finite number, got 'nan'": ("0.5", "nan"),
    "txt, line 1: Param must be a finite number, got '1e99'": ("0.5", "1e99"),
    "txt, line 1: Moment2 is out of range": ("4e-07", "-1"),
    "txt, line 1: expected 9 numbers between commas, got 10": ("0.5", "0,5"),
    "txt, line 1: expected 5 columns between tabs, or 2, got 4": ("42\t", ""),
    "txt, line 1: the key must be a whole number in range, got '4.2E+1'": ("42", "4.2E+1"),
    "txt, line 1: it has a NUL byte": ("42", "4\x002\x00"),
    "txt, line 1: it is longer than": ("42", "4" * 10_000),
    "txt, line 2: admitted must be 0 or 1": ("5\t0", "5\t2"),
    "txt, line 4: key 42 is there twice": ("18446744073709551615", "\r\n\n42"),
    "txt: it has 2 lines, but its meta file says count=3": ("count=2", "count=3"),
    "meta: row_names must be": ("Moment1", "Velocity"),
    "meta: row_dims must give": ("=2,2,2", "=99999999999,2,2"),
    "meta, line 1: expected name=value": ("param=", "param "),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_reported_with_its_name_line_and_cause(tmp_path, words):
    folder = write(tmp_path, META.replace(*BAD_FILES[words]), LINES.replace(*BAD_FILES[words]))
    with pytest.raises(ValueError, match=re.escape(f"emb.block0.{words}")):
        Table.load_paddle(folder)


@pytest.mark.parametrize("block", [1, 2])
def test_a_missing_block_is_noticed(tmp_path, block):
    table = Table(1, rule=rules.Sum())
    table.pull(np.arange(30))
    table.save_paddle(tmp_path, servers=3)
    for file in tmp_path.glob(f"*/*block{block}*"):
        file.unlink()
    with pytest.raises(ValueError, match="missing"):
        Table.load_paddle(tmp_path)


def test_the_command_line(tmp_path):
    def command(*words, **options):
        return run_python("-m", "stepwell", *words, cwd=tmp_path, **options)

    original = write(tmp_path)
    assert command("convert", original, "ours") == "wrote 1 rows to ours\n"
    command("convert", "ours", "back.shard", "--servers", 2)
    assert contents(Table.load_paddle(tmp_path / "back")) == contents(Table.load_paddle(original))
    for path, kind in (("ours", "Stepwell checkpoint"), ("back.shard", "Paddle text")):
        lines = command("inspect", path).splitlines()
        assert {f"format: {kind}", "dim: 2", "rows: 1", "pending: 1"} <= set(lines)
    assert command("inspect", "absent", check=False).startswith("error: ")


def exported(folder, value=0.0, **options):
    table = Table(1, rule=rules.Sum())
    table.assign(range(100), np.full((100, 1), value))
    table.save_paddle(folder, **options)
    return table


def test_missing_blocks_are_noticed_even_if_the_rest_fit_fewer_servers(tmp_path):
    exported(tmp_path, servers=2)
    for file in tmp_path.glob("*/*.block1.*"):
        file.unlink()
    with pytest.raises(ValueError, match="it says servers=2, but there are 1 blocks"):
        Table.load_paddle(tmp_path)


def test_blocks_of_two_exports_do_not_load_together(tmp_path):
    exported(tmp_path / "old", 0, servers=2)
    exported(tmp_path / "new", 1, servers=2)
    for file in tmp_path.glob("new/*/*.block0.*"):
        file.replace(tmp_path / "old" / "table.shard" / file.name)
    with pytest.raises(ValueError, match="from another export than block 0"):
        Table.load_paddle(tmp_path / "old")


def test_a_file_that_may_be_cut_short_is_refused(tmp_path):
    exported(tmp_path / "number", 1.2345e-7)
    write(tmp_path / "uncounted", META.replace("count=2", ""))
    write_parts(tmp_path, short=0)
    for path, file, dim in [
        ("number", "*/*.txt", None),
        ("uncounted", "*/*.txt", None),
        ("000", "*3", 9),
    ]:
        (file,) = (tmp_path / path).glob(file)
        file.write_bytes(file.read_bytes()[: -5 if path == "number" else -1])
        with pytest.raises(ValueError, match="it has no ending, so the file may be cut short"):
            Table.load_paddle(tmp_path / path, dim=dim)


def test_an_export_that_would_not_load_back_is_refused(tmp_path):
    table = exported(tmp_path, 3e38, name="emb")
    with pytest.raises(ValueError, match="already stands for the table in"):
        table.save_paddle(tmp_path / "emb")
    with pytest.raises(ValueError, match="the path names the table 'emb'"):
        table.save_paddle(tmp_path / "emb.shard", name="other")
    with pytest.raises(ValueError, match="it has the blocks of emb"):
        table.save_paddle((tmp_path / "emb.shard").rename(tmp_path / "v2.shard"))
    table.push([7], [[3e38]])
    with pytest.raises(ValueError, match="the Param of key 7 is inf"):
        table.save_paddle(tmp_path / "fresh")


def test_counts_and_ages_stop_at_the_largest_that_paddle_reads(tmp_path):
    (tmp_path / "t.block0.meta").write_text("row_names=Param\nrow_dims=1\n")
    (tmp_path / "t.block0.txt").write_text(f"1\t{2**31}\t{2**32 - 1}\t1\t0.5\n")
    Table.load_paddle(tmp_path).save_paddle(tmp_path / "out")
    line = (tmp_path / "out/table.shard/table.block0.txt").read_text()
    assert line == f"1\t{2**31 - 1}\t{2**31 - 1}\t1\t0.5\n"


def test_new_rows_train_at_the_commonest_rate(tmp_path):
    lines = "1\t0,0.01\n2\t0,0.5\n3\t0,0.01\n4\t0,0\n"
    folder = write(tmp_path, "row_names=Param,LearningRate\nrow_dims=1,1\n", lines)
    table = Table.load_paddle(folder, init=init.Constant(0))
    table.pull([5])
    table.push([1, 2, 3, 4, 5], -np.ones((5, 1)))
    assert table.lr == 0.01
    assert table.lookup([1, 2, 3, 4, 5]).ravel() == pytest.approx([0.01, 0.5, 0.01, 0, 0.01])


@pytest.mark.parametrize("present", [1, 2, 3])
def test_the_keys_show_that_paddles_last_blocks_are_missing(tmp_path, present):
    for block in range(present):
        lines = "".join(f"{key}\t0.5\n" for key in range(block, 600, 6))
        write(tmp_path, "row_names=Param\nrow_dims=1\n", lines, block=block)
    with pytest.raises(ValueError, match=f"as if over 6, .* pass blocks={present}"):
        Table.load_paddle(tmp_path)
    with pytest.raises(ValueError, match=f"it has {present} blocks, not 6"):
        Table.load_paddle(tmp_path, blocks=6)
    assert len(Table.load_paddle(tmp_path, blocks=present)) == 100 * present


STATE_SIZES = {
    "naive": lambda n: 0,
    "adagrad": lambda n: 1,
    "std_adagrad": lambda n: n,
    "adam": lambda n: 2 * n + 2,
    "shared_adam": lambda n: 4,
}


def write_parts(folder, rule="adagrad", dim=9, short=3, zipped=()):
    """Two servers with two shards each. Returns the rows of the keys from 0."""
    rows = np.arange(1, 1 + 80 * dim, dtype=np.float32).reshape(80, dim) / 8
    rows[:short, 1:] = 0
    (folder / "000").mkdir()
    for shard in range(4):
        text = ""
        for key in range(shard, 80, 4):
            cells = [
                key,
                6,
                key % 5,
                0.25,
                key + 0.25,
                1,
                rows[key, 0],
                *[-7] * STATE_SIZES[rule](1),
            ]
            if key >= short:
                cells += [*rows[key, 1:], *[-7] * STATE_SIZES[rule](dim - 1)]
            text += " ".join(map(str, cells)) + "\n"
        file = folder / "000" / f"part-{shard // 2:03}-{shard:05}"
        if shard in zipped:
            file.with_suffix(".gz").write_bytes(gzip.compress(text.encode()))
        else:
            file.write_text(text)
    return rows


@pytest.mark.parametrize("dim", [1, 2, 3, 5, 8, 9])
@pytest.mark.parametrize("rule", STATE_SIZES)
def test_the_present_format(tmp_path, rule, dim):
    rows = write_parts(tmp_path, rule, dim, zipped=range(dim % 5))
    table = Table.load_paddle(tmp_path / ("000" if dim % 2 else ""), dim=dim)
    found = contents(table)
    assert (table.rule, found["weights"]) == (None, rows.tolist())
    assert (found["counts"], found["ages"]) == (list(range(80)), [k % 5 for k in range(80)])


def test_columns_that_fit_two_rules_need_its_name(tmp_path):
    rows = write_parts(tmp_path, "shared_adam", 8, short=0)
    with pytest.raises(ValueError, match="both of Paddle's rules std_adagrad and shared_adam"):
        Table.load_paddle(tmp_path, dim=8)
    run_python(
        "-m", "stepwell", "convert", ".", "out", "--dim=8", "--saved-by=shared_adam", cwd=tmp_path
    )
    assert Table.load(tmp_path / "out").lookup(range(80)).tolist() == rows.tolist()


def cut(file):
    file.write_bytes(file.read_bytes()[:-9])


BAD_PARTS = {
    "pass dim": (None, lambda _: None),
    "is dim right": (11, lambda _: None),
    "shard 1 is missing": (9, lambda parts: parts[1].unlink()),
    "as if over 4": (9, lambda parts: [part.unlink() for part in parts[2:]]),
    "line 20: it has no ending": (9, lambda parts: cut(parts[0])),
    "00003.gz: it cannot be unpacked": (9, lambda parts: cut(parts[3])),
    "key 0 is there twice": (9, lambda parts: parts[1].write_text(parts[0].read_text())),
}


@pytest.mark.parametrize("words", BAD_PARTS)
def test_bad_parts_are_refused(tmp_path, words):
    write_parts(tmp_path, zipped=[3])
    dim, damage = BAD_PARTS[words]
    damage(sorted(tmp_path.glob("000/*")))
    with pytest.raises(ValueError, match=words):
        Table.load_paddle(tmp_path, dim=dim)
