"""The check outlives cases that fail, crash and hang, and says what became of each."""

import os
import re
import sys
import tempfile
import unittest
from functools import partial
from pathlib import Path
from unittest import mock

import check
import test_gpu_bits
import torch
from isolation import Case, Logs, run_cases

from benchmarks import gpu
from stepwell._bench import SHAPES


def python(name, code):
    return Case(name, [sys.executable, "-c", code])


HANGS = python("hangs", "import time\ndef stuck_here(): time.sleep(600)\nstuck_here()")


class Check(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def test_each_outcome_is_logged_and_summarised(self):
        logs = Logs(self.folder)
        cases = [
            python("crashes", "import ctypes; ctypes.string_at(0)"),
            python("fails", "print('x' * 10**6); raise RuntimeError('an illegal access')"),
            Case("is missing", ["stepwell-no-such-program"]),
            python("skips", "print('OK (skipped=1)')"),
            python("passes", "print('| a | 1.5 |')"),
        ]
        run_cases(cases, partial(logs.add, "first"), seconds=60, each=60, at_once=2)
        deaf = Case("ignores signals", ["sh", "-c", "trap '' ABRT TERM; sleep 600 & wait"])
        run_cases([HANGS, deaf, cases[-1]], partial(logs.add, "last"), seconds=1, each=9, at_once=2)

        outcomes = {(stage, r.name): r.outcome for stage, all_ in logs.stages.items() for r in all_}
        assert outcomes == {
            ("first", "crashes"): "crashed",
            ("first", "fails"): "failed",
            ("first", "is missing"): "failed",
            ("first", "skips"): "skipped",
            ("first", "passes"): "passed",
            ("last", "hangs"): "timed out",
            ("last", "ignores signals"): "timed out",
            ("last", "passes"): "not run",
        }
        summary = (self.folder / "summary.md").read_text()
        assert summary.startswith("| a | 1.5 |\n")
        assert "fails failed: RuntimeError: an illegal access" in summary
        assert re.search(r'crashes crashed: File ".*", line \d+ in string_at', summary)
        assert "- last: 2 timed out, 1 not run" in summary
        assert "Segmentation fault" in (self.folder / "first.log").read_text()
        assert (self.folder / "first.log").stat().st_size < 10**6 // 2

    def run_check(self, *arguments, **cases):
        with (
            mock.patch.multiple(check, **{name: lambda *_, c=c: c for name, c in cases.items()}),
            mock.patch.object(sys, "argv", ["check", "--logs", str(self.folder), *arguments]),
            mock.patch.dict(os.environ),
            mock.patch("signal.signal"),
        ):
            code = check.main()
        return code, re.findall(r"(?m)^- (.*)", (self.folder / "summary.md").read_text())

    def test_a_stage_that_hangs_leaves_the_next_its_time(self):
        found = self.run_check(
            "streams", "bench=0.2", bench_cases=[HANGS], test_cases=[Case("test", ["true"])]
        )
        assert found == (1, ["bench: 1 timed out", "streams: 1 passed"])

    def test_nothing_follows_a_failed_build(self):
        found = self.run_check(build_cases=[Case("first", ["false"]), Case("second", ["true"])])
        assert found == (1, ["build: 1 failed"])

    def test_the_kit_has_a_part_of_each_requirement_of_the_build(self):
        names = {re.split("[<=>]", each)[0] for each in check.requirements()}
        kept = {"nanobind", *(part.split("/")[0].replace("_", "-") for part in check.HEADERS)}
        assert {name.removeprefix("apache-") for name in names} == kept

    def test_every_test_for_a_real_gpu_has_a_stage(self):
        files = [path for path in check.HERE.glob("test_*") if "\nclass Real(" in path.read_text()]
        staged = {name for own, stage in check.STAGES.items() for name in (own, *stage.also)}
        assert files
        assert {path.stem.removeprefix("test_gpu_") for path in files} <= staged

    def test_the_sanitizers_name_tests_that_exist(self):
        names = " ".join(unittest.TestLoader().getTestCaseNames(test_gpu_bits.Real))
        assert [
            word for words in check.SANITIZED.values() for word in words if word not in names
        ] == []

    def test_every_benchmark_prints_its_row(self):
        small = {name: [(70, 3)] for name in SHAPES} | {"convolutions": [(4, 4, 3, 3)]}
        with (
            mock.patch.dict(SHAPES, small),
            mock.patch.multiple(gpu, _COPIED_BYTES=64, _STEPS_PER_WAIT=1, _TABLE_ROWS=64),
            torch.sparse.check_sparse_tensor_invariants(),
        ):
            for case in gpu.CASES:
                cells = gpu.row(case, 0, "cpu").split("|")[1:-1]
                assert len(cells) == gpu.HEADER.split("\n")[0].count("|") - 1
                assert cells[0].strip() == case.title
                assert float(cells[1]) > 0
