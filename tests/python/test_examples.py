"""The example programs, and the code in docstrings and docs."""

import doctest
import functools
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import ROOT, fragments, run_python
from ratings import read_ratings
from stepwell import Snapshot, Table, hash_keys, nn, ops, optim

DEMO = ROOT / "examples" / "demo.py"
SHAKESPEARE = ROOT.parent / "shared" / "data" / "tinyshakespeare.txt"
RATINGS = SHAKESPEARE.with_name("movietweetings-100k.dat")


def test_the_demo_follows_pytorchs_loss_curve_in_less_memory():
    text = [SHAKESPEARE] if SHAKESPEARE.exists() else []
    rows = (re.split(r"  +", row) for row in run_python(DEMO, *text, "--steps", 6).splitlines())
    found = {
        label: list(map(float, cells)) for label, *cells in rows if re.search("loss|MB", label)
    }
    theirs, default, smallest = found["held-out loss"]
    assert (default, smallest) == (pytest.approx(theirs, 1e-3), pytest.approx(theirs, 0.05))
    assert theirs < 0.9 * found["loss at step 1"][0]
    theirs, _, smallest = found["peak memory, MB"]
    assert smallest < 0.7 * theirs


def test_the_demo_explains_a_file_that_it_cannot_use(tmp_path):
    (tmp_path / "short.txt").write_text("To be")
    assert "has 5 characters" in run_python(DEMO, tmp_path / "short.txt", check=False)


@functools.cache
def recommender_errors(*arguments, **environment):
    if not RATINGS.exists():
        pytest.skip(f"{RATINGS} is absent")
    output = run_python(ROOT / "examples" / "recommender.py", RATINGS, *arguments, **environment)
    return [float(error) for error in re.findall(r"^  .* (\d\.\d+)$", output, re.MULTILINE)]


def test_retrieval_matches_pytorch_beats_popularity_and_serves_its_export():
    if not RATINGS.exists():
        pytest.skip(f"{RATINGS} is absent")
    output = run_python(ROOT / "examples" / "retrieval.py", RATINGS, "--compare", "--query", 9)
    popular, _, ours, plain, served = map(float, re.findall(r": (0\.\d+)$", output, re.MULTILINE))
    assert ours > 1.1 * popular
    assert (plain, served) == (pytest.approx(ours, abs=0.002), pytest.approx(ours, abs=0.002))
    assert len(set(output.partition("for user 9:")[2].split())) == 10


def test_the_recommender_beats_the_mean_and_hashing():
    mean, hashed, ours = recommender_errors("--epochs", 2)
    assert ours < 0.98 * hashed < mean


@pytest.mark.parametrize("engine", ["--ray", "--geo"])
def test_the_recommender_on_ray_ends_near_one_process(engine):
    found = recommender_errors("--epochs", 2, engine, 2)[-1]
    assert found == pytest.approx(recommender_errors("--epochs", 2)[-1], 0.02)


def test_the_recommender_on_ranks_ends_near_one_process(tmp_path):
    """With torchrun's variables, as its own store would listen on every interface."""
    launch = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    arguments = "--epochs", 2, "--rendezvous", f"file://{tmp_path}/store"
    expected = recommender_errors("--epochs", 2)[-1]
    with ThreadPoolExecutor() as pool:
        run = functools.partial(recommender_errors, *arguments, **launch, OMP_NUM_THREADS="1")
        first, second = pool.map(lambda rank: run(RANK=rank), "01")
    assert (first[-1], second) == (pytest.approx(expected, 0.001), [])


def ratings_file(folder, first_lines, row):
    path = folder / "ratings.csv"
    path.write_text(first_lines + "".join(row.format(i=i) + "\n" for i in range(10)))
    return path


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "u{i}::m{i}::{i}.5::1365029107"),
        ("0,1,2\n", "\ufeffu{i},m{i},{i}.5"),
        ("user;item;rating\n", "u{i};m{i};{i},5"),
        ("", 'u{i},m{i},{i}.5,"Heat; II"'),
        ("", 'u{i}::m{i}::{i}.5::"Heat" (1995)'),
        ("user,item,timestamp,rating\n", "u{i},m{i},1365029107,{i}.5"),
        ("\ufeff\nScore;Movie ID;user_id\r\n;;\n", "{i}.5;m{i};u{i}\r"),
        (",userId,movieId,review,rating\n", '{i}, "u{i}",m{i},"long,\nand a::b",{i}.5'),
    ],
)
def test_ratings_follow_their_header(tmp_path, header, row):
    keys, ratings = read_ratings(ratings_file(tmp_path, header, row))
    assert keys.tolist() == hash_keys([[f"u{i}", f"m{i}"] for i in range(10)]).tolist()
    assert ratings.tolist() == [i + 0.5 for i in range(10)]


@pytest.mark.parametrize(
    ("first_lines", "message"),
    [
        ("user,item,timestamp\n", "line 1: .*a header that names"),
        ("user,rating,score\n", "line 1: .*each of these once"),
        ("u,m,4\nu,m\n", "line 2: expected 3 cells"),
        ("u,m,4\nu,m,4,5\n", "Expected 3 fields in line 2"),
        ("u,m,4\n\nu,m,nan\n", "line 3: expected a rating .* got 'nan'"),
        ("u,m,4\nuser,item,rating\n", "line 2: expected a rating"),
        (",m,4\n", "line 1: expected a user"),
        ('u,"m,4\nv,n",5\n', "line 1: .*on one line"),
        ('u,m,4\nu,m,"4\n', "cannot read .* end of data"),
    ],
)
def test_no_row_of_ratings_is_dropped_or_misread(tmp_path, first_lines, message):
    with pytest.raises(SystemExit, match=message):
        read_ratings(ratings_file(tmp_path, first_lines, "u{i},m{i},{i}"))


@pytest.mark.parametrize(
    "documented",
    [
        ops.merged_momentum,
        ops.merged_adam,
        optim.SGD,
        optim.Adam,
        optim.AdamW,
        optim.Adagrad,
        optim.Lion,
        optim.FTRL,
        hash_keys,
        Table.items,
        Table,
        Snapshot,
        nn.freeze,
        nn.Embedding,
    ],
)
def test_docstring_example(documented):
    (example, *_) = doctest.DocTestFinder().find(documented)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


def anchors_of(page):
    """As GitHub makes them."""
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_the_docs_code_runs_and_their_links_lead_somewhere(page, tmp_path, monkeypatch):
    """Blocks marked `python` run, in order. Other tests run the `py` fragments."""
    text, names = page.read_text(), {}
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", ["cpp.md", "serving.md"])
def test_the_docs_cpp_compiles(page):
    (code,) = fragments(page, "cpp")
    include, body = code.split("\n", 1)
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", "-xc++", "-"]
    program = f"{include}\nint main() {{{body}}}"
    assert subprocess.run(command, input=program, text=True, check=False).returncode == 0
