"""Signals and progress callbacks during saves and loads. No test depends on timing."""

import contextlib
import fcntl
import os
import signal
import sys
import threading

import numpy as np
import pytest

from helpers import SignallingPath, contents
from stepwell import Table, rules
from stepwell._signals import interruptibly

OPERATIONS = {
    "save": lambda table, path, **options: table.save(path, **options),
    "delta": lambda table, path, **options: table.save(path, delta=True, **options),
    "export": lambda table, path, **options: table.export(path, **options),
    "load": lambda _, path, **options: Table.load(path, **options),
    "save_paddle": lambda table, path, **options: table.save_paddle(path, **options),
    "load_paddle": lambda _, path, **options: Table.load_paddle(path, **options),
}


@pytest.fixture
def table(tmp_path):
    """Saved in both formats, and changed since. It is large enough for several reports."""
    table = Table(64, rule=rules.Sum())
    table.pull(np.arange(3))
    table.save(tmp_path)
    table.save_paddle(tmp_path)
    table.assign(np.arange(12_000), np.ones((12_000, 64)))
    return table


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_ctrl_c_stops_an_operation_that_has_no_progress_callback(tmp_path, table, operation):
    before = files_in(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        OPERATIONS[operation](table, SignallingPath(tmp_path, signal.SIGINT))
    assert files_in(tmp_path) == before
    table.save(tmp_path, delta=True)
    assert len(Table.load(tmp_path)) == len(table)


def test_ctrl_c_stops_a_copy_in_memory(table):
    state, finished = table._serialize(), []
    for operation in (table._native.serialize, lambda: type(table._native).deserialize(state)):
        with pytest.raises(KeyboardInterrupt):
            interruptibly(
                lambda operation=operation: (
                    signal.raise_signal(signal.SIGINT),
                    operation(),
                    finished.pop(),
                )
            )


@pytest.mark.parametrize("operation", ["save", "delta", "export", "save_paddle"])
def test_a_save_can_be_stopped_at_its_last_report(tmp_path, table, operation):
    shares = []
    table.save(spare := tmp_path / "spare")
    OPERATIONS[operation](table, spare, progress=shares.append)
    assert shares == sorted(shares)
    assert shares[-1] == 1
    table.assign(table.keys(), np.full((len(table), 64), 2))
    before = files_in(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        OPERATIONS[operation](
            table, spare, progress=lambda s: s == 1 and signal.raise_signal(signal.SIGINT)
        )
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("operation", OPERATIONS)
def test_ctrl_c_stops_the_wait_for_a_folder(tmp_path, table, operation):
    folder = os.open(tmp_path / "table.shard" if "paddle" in operation else tmp_path, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    with pytest.raises(KeyboardInterrupt):
        OPERATIONS[operation](table, SignallingPath(tmp_path, signal.SIGINT))
    os.close(folder)


def test_ctrl_c_stops_the_wait_for_another_threads_save(tmp_path, table):
    started, stopped = threading.Event(), threading.Event()
    options = {"progress": lambda _: (started.set(), stopped.wait())}
    other = threading.Thread(target=table.save, args=[tmp_path], kwargs=options)
    other.start()
    started.wait()
    with pytest.raises(KeyboardInterrupt):
        table.save(SignallingPath(tmp_path / "second", signal.SIGINT))
    stopped.set()
    other.join()


@pytest.mark.parametrize("progress", [None, lambda _: None])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_handler_may_change_the_table_and_save_it_to_the_same_folder(
    tmp_path, table, operation, progress
):
    def rescue(*_):
        table.erase(np.arange(10, 12_000))
        table.save(tmp_path)
        table.save_paddle(tmp_path)

    with handling(signal.SIGTERM, rescue):
        OPERATIONS[operation](table, SignallingPath(tmp_path, signal.SIGTERM), progress=progress)
    assert len(table) == len(Table.load_paddle(tmp_path)) == 10
    assert contents(Table.load(tmp_path)) == contents(table)


def test_a_signal_that_keeps_coming_cannot_starve_a_save(tmp_path, table):
    calls = []
    with handling(signal.SIGINT, lambda *_: calls.append(len(table))):
        table.save(tmp_path, progress=lambda _: signal.raise_signal(signal.SIGINT))
    assert calls == [12_000] * 4
    assert len(Table.load(tmp_path)) == 12_000


@pytest.mark.skipif(sys.version_info < (3, 11), reason="older versions look for signals on return")
def test_a_signal_that_comes_too_late_is_raised_after_the_save_has_returned(tmp_path, table):
    steps = []

    def save_and_go_on():
        table.save(tmp_path, progress=lambda s: s == 1 and signal.raise_signal(signal.SIGTERM))
        steps[:] = ["saved"]
        len(table)
        steps[:] = ["the signal was lost"]

    with handling(signal.SIGTERM, lambda *_: sys.exit()), pytest.raises(SystemExit):
        save_and_go_on()
    assert steps == ["saved"]
    assert len(Table.load(tmp_path)) == 12_000


@pytest.mark.parametrize("operation", ["save", "save_paddle"])
def test_a_progress_callback_may_read_the_table_and_is_refused_any_change(
    tmp_path, table, operation
):
    table.erase(np.arange(5, 12_000))
    row, reports = np.ones((1, 64)), []
    changes = [
        lambda: table.pull([1]),
        lambda: table.push([1], row),
        lambda: table.assign([1], row),
        lambda: table.erase([1]),
        lambda: table.evict(0),
        lambda: table.configure(max_rows=1),
        lambda: table.set_row_lr([1], 2),
        lambda: setattr(table, "lr", 1),
        lambda: table.save(tmp_path / "other"),
        lambda: OPERATIONS[operation](Table(1, rule=rules.Sum()), tmp_path),
    ]

    def progress(_):
        if reports:
            return
        reports.append((contents(table), table.lookup(1).sum(), len(table.keys())))
        assert len((Table.load if operation == "save" else Table.load_paddle)(tmp_path)) == 3
        for change in changes:
            with pytest.raises(RuntimeError, match="it is busy"):
                change()

    OPERATIONS[operation](table, tmp_path, progress=progress)
    assert reports == [(contents(table), 64, 5)]


def test_callbacks_that_read_each_others_table_do_not_deadlock(tmp_path):
    tables, both_inside, outcomes = [Table(1), Table(1)], threading.Barrier(2), []

    def save(own):
        waits = [both_inside.wait]

        def progress(_):
            while waits:
                waits.pop()()
            len(tables[1 - own])

        try:
            outcomes.append(tables[own].save(tmp_path / str(own), progress=progress))
        except RuntimeError as error:
            outcomes.append(str(error))

    other = threading.Thread(target=save, args=[1])
    other.start()
    save(0)
    other.join()
    assert len(outcomes) == 2
    assert any("busy on another thread" in str(outcome) for outcome in outcomes)
