"""Runs commands in processes of their own and within time limits, and reports on them.

After one bad access, every CUDA call of a process fails. So no two cases share a process.
"""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

_MOST_LOGGED = 200_000  # Characters from one case: half from its start, and half from its end.
_MOST_LISTED = 12  # Cases that the summary names, for each stage.


class Case(NamedTuple):
    name: str
    command: list[str]
    env: dict[str, str] | None = None  # On top of this process's.


class Result(NamedTuple):
    name: str
    outcome: str  # passed, skipped, failed, crashed, timed out or not run
    seconds: float = 0
    output: str = ""

    @property
    def is_good(self):
        return self.outcome in ("passed", "skipped")

    @property
    def cause(self):
        """The line of the output that most likely says what happened."""
        pattern = r"^.*(?:Error\b.*:|\berror:|ERROR SUMMARY: [1-9]| skipped ['\"]).*$"
        if self.outcome in (
            "timed out",
            "crashed",
        ):  # Python has printed its innermost frame first.
            pattern = r"(?<=most recent call first\):\n).*$"
        lines = re.findall(pattern, self.output, re.MULTILINE) or self.output.splitlines()[-1:]
        return lines[0].strip()[-160:] if lines else ""


class _Running:
    def __init__(self, case, seconds):
        self.name, self.start = case.name, time.monotonic()
        self.deadline = self.start + seconds
        self.output = tempfile.TemporaryFile()  # noqa: SIM115  # A pipe would fill up.
        # The shell reports a missing program as any other failure.
        self.process = subprocess.Popen(
            ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", *map(str, case.command)],
            env=os.environ
            | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
            | (case.env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=subprocess.STDOUT,
            preexec_fn=os.setpgrp,
        )

    def is_over(self):
        return self.process.poll() is not None or time.monotonic() > self.deadline

    def finish(self):
        """Ends the process and its children. At SIGABRT, Python prints where it was stuck."""
        code = self.process.poll()
        for number in (signal.SIGABRT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self.process.pid, number)
                self.process.wait(1)  # One that is stuck in the driver may never end.
        with self.output:
            self.output.seek(0)
            text = self.output.read().decode(errors="replace")
        if len(text) > _MOST_LOGGED:
            text = f"{text[: _MOST_LOGGED // 2]}\n[...]\n{text[-_MOST_LOGGED // 2 :]}"
        if code is None:
            outcome = "timed out"
        elif code < 0:
            outcome = "crashed"
        elif re.search(r"^(OK|NO TESTS RAN) \(skipped=", text, re.MULTILINE):  # From unittest.
            outcome = "skipped"
        else:
            outcome = "failed" if code else "passed"
        return Result(self.name, outcome, time.monotonic() - self.start, text)


def run_cases(cases, report, *, seconds, each, at_once=1):
    """Calls `report` with each case's Result. All together have `seconds`, and one has `each`."""
    deadline, waiting, running = time.monotonic() + seconds, list(cases), []
    try:
        while running or (waiting and time.monotonic() < deadline):
            while waiting and len(running) < at_once and time.monotonic() < deadline:
                running.append(_Running(waiting.pop(0), min(each, deadline - time.monotonic())))
            time.sleep(0.02)
            for over in [one for one in running if one.is_over()]:
                running.remove(over)
                report(over.finish())
    finally:  # Also at Ctrl-C.
        for one in running:
            report(one.finish())
        for case in waiting:
            report(Result(case.name, "not run"))


class Logs:
    """A folder with a log for each stage, and a summary. Both are written after every case."""

    def __init__(self, folder):
        self.folder, self.stages = Path(folder), {}
        self.folder.mkdir(parents=True, exist_ok=True)

    def add(self, stage, result):
        heading = f"{stage}: {result.name}: {result.outcome} after {result.seconds:.0f} s"
        print(heading, flush=True)
        with open(self.folder / f"{stage}.log", "a" if stage in self.stages else "w") as log:
            log.write(f"==== {heading}\n{result.output}\n")
        self.stages.setdefault(stage, []).append(result)
        (self.folder / "summary.md").write_text(self.summary())

    def all_are_good(self):
        return all(result.is_good for results in self.stages.values() for result in results)

    def summary(self):
        """The rows of any Markdown tables that cases have printed, and then the outcomes."""
        outputs = (r.output for results in self.stages.values() for r in results if r.is_good)
        rows = dict.fromkeys(re.findall(r"^\|.*\|$", "\n".join(outputs), re.MULTILINE))
        lines = [*rows, ""] if rows else []
        for stage, results in self.stages.items():
            counts = Counter(result.outcome for result in results)
            lines.append(f"- {stage}: " + ", ".join(f"{n} {word}" for word, n in counts.items()))
            notable = [r for r in results if r.outcome not in ("passed", "not run")]
            for result in sorted(notable, key=lambda r: r.is_good)[:_MOST_LISTED]:
                lines.append(f"  - {result.name} {result.outcome}: {result.cause}")
        return "\n".join(lines) + "\n"
