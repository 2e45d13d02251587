"""The benchmark commands, their refusal of peers on a fallback, and the README's chart."""

import copy
import itertools
import random
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import stepwell
from benchmarks import chart, fallbacks
from benchmarks.__main__ import run
from benchmarks.limit import Traffic
from benchmarks.survey import cases, worker
from benchmarks.table_limit import BareTables
from helpers import ROOT, assert_same, run_python
from stepwell import _bench

needs_avx2 = pytest.mark.skipif(
    not stepwell.info()["instruction_set"].startswith("avx"), reason="needs AVX2"
)


RATIO = r"[\d.]+ \([\d.]+ to [\d.]+\)"


def test_the_packages_benchmark_needs_no_checkout(tmp_path):
    output = run_python("-m", "stepwell", "bench", "tiny", "--seconds", 0, cwd=tmp_path)
    assert re.search(rf"\| tiny, AdamW \| [\d.]+ \| [\d.]+ \| {RATIO} \|", output)
    with pytest.raises(ValueError, match="python -m benchmarks"):
        _bench.run(["llama"], 0)


def test_the_limit_changes_no_value():
    streams = [[torch.randn(size), torch.randn(size).bfloat16()] for size in (1, 64, 2**20 + 70)]
    before = copy.deepcopy(streams)
    Traffic(streams, writes=True).run(2, 256, 4)
    assert_same(streams, before)


def test_the_bare_table_loop_does_the_work_of_a_collection():
    keys = torch.arange(1, 300) << 20
    feature = stepwell.nn.Feature(5, init=stepwell.init.Constant(0))
    bare = BareTables(2, 5, keys)
    ours = stepwell.nn.EmbeddingBagCollection(dict.fromkeys("ab", feature))
    optimizer = stepwell.optim.Adagrad(ours.parameters(), lr=0.01, rowwise=True)
    for _ in range(4):
        ids, grad = keys[torch.randint(len(keys), (2, 100, 3))], torch.randn(100, 10)
        out = ours(ids.transpose(0, 1))
        torch.testing.assert_close(bare.step(ids, grad), out)
        out.backward(grad)
        optimizer.step()
        optimizer.zero_grad()


def test_the_benchmark_prints_its_row_with_the_floor():
    output = run_python("-m", "benchmarks", "tiny", "--torch-only", "--seconds", 0, cwd=ROOT)
    assert re.search(rf"\| tiny, AdamW .* \| {RATIO} \| {RATIO} \| .* \| 16\.02 \|", output)
    assert chart.fastest_peers(output)["tiny, AdamW"].peer == "PyTorch fused, fp32"


def test_the_survey_prints_the_worst_case_first():
    words = "NumPy", "one small tensor", "~merged_adam", stepwell.info()["instruction_set"]
    output = run_python("-m", "benchmarks.survey", *words, cwd=ROOT)
    ratios = [float(x) for x in re.findall(r"\| NumPy, in place \| ([\d.]+) ", output)]
    assert len(ratios) == 4
    assert ratios == sorted(ratios)


def test_the_surveys_sample_has_every_pair_of_facets():
    def pairs(chosen):
        return {pair for case in chosen for pair in itertools.combinations(case.facets, 2)}

    every = cases.matching(worker.all_cases(), ["PyTorch", "~MLP", "~LoRA"])
    sample = cases.sample(every, random.Random(0))
    assert pairs(sample) == pairs(every)
    assert len(sample) < len(every) / 20


@pytest.mark.parametrize("words", ["AdamW|fp32|8-bit|gaps", "SGD|complex", "around the step|fp16"])
def test_the_surveys_cases_run(words, monkeypatch):
    monkeypatch.setattr(worker, "_SECONDS_PER_ROW", 1e-9)
    words = [*words.split("|"), "one small tensor", "~eval"]
    assert min(row.result.ratio for row in worker.measure(words, 0)) > 0
    with pytest.raises(ValueError, match="no case has the words"):
        worker.measure([*words, "nothing"], 0)


@needs_avx2
def test_pytorch_without_vectors_is_refused(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    with pytest.raises(ValueError, match="PyTorch is on its scalar fallback"):
        run(["table, Adam"], 0, torch_only=True, picture=None)
    with pytest.raises(ValueError, match="PyTorch is on its scalar fallback"):
        _bench.run(["tiny"], 0)


@needs_avx2
def test_fbgemm_on_its_fallback_gets_no_row(tmp_path, monkeypatch, capsys):
    """FBGEMM needs an older PyTorch, so a library with its one function stands in for it."""
    source = "namespace fbgemm { bool fbgemmHasAvx2Support() { return false; } }"
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "fbgemm.so"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setitem(sys.modules, "fbgemm_gpu", SimpleNamespace(__file__=tmp_path / "a.py"))
    monkeypatch.setattr(fallbacks, "require_installed", lambda package: None)
    monkeypatch.setattr(fallbacks.ctypes, "RTLD_GLOBAL", 0)  # Leaves this process's symbols alone.
    run(["bags", "16", "Zipf"], 0, torch_only=False, picture=None)
    output, errors = capsys.readouterr()
    assert "FBGEMM is on its scalar fallback" in errors
    assert "FBGEMM" not in output


def test_the_chart_takes_each_workloads_fastest_peer():
    tables = """
| Workload | Peer | Peer's time / ours |
|---|---|--:|
| a | slow | 3.00 (2.90 to 3.10) |
| | fast | 0.50 (0.40 to 0.60) |
| b | only | 2.00 (1.00 to 3.00) |

| Workload | Other |
|---|---|
| c | 1 |
"""
    assert chart.fastest_peers(tables) == {"a": ("fast", 0.5), "b": ("only", 2.0)}
    documented = chart.fastest_peers((ROOT / "docs" / "benchmarks.md").read_text())
    assert "FBGEMM, re-encoded" in {bar.peer for bar in documented.values()}


def test_the_chart_takes_each_modes_peak():
    table = f"""
| Workload | Peer | {chart.PEAK} | Peer's peak |
|---|---|--:|--:|
| llama, bf16 | PyTorch | 14.5 | 18.0 |
| llama, bf16, in backward | {chart.OURSELVES} | 12.5 | 14.4 |
"""
    assert chart.peaks(table) == ({"PyTorch": 18}, {"bf16": 14.5, "bf16, in backward": 12.5})
