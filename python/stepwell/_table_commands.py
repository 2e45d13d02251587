"""The commands `python -m stepwell inspect` and `python -m stepwell convert`."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepwell.checkpoint import _inspect
from stepwell.snapshot import Snapshot
from stepwell.table import Progress, Table

_SECONDS_BETWEEN_REPORTS = 1
_EXPORT_MANIFEST = "stepwell-export.json"


@contextlib.contextmanager
def _progress(action: str) -> Iterator[Progress]:
    """A progress callback that prints to stderr, once the work has taken more than a second."""
    started = last = time.monotonic()
    end = "\r" if sys.stderr.isatty() else "\n"

    def report(share: float) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_REPORTS:
            last = time.monotonic()
            print(f"{action}: {share:.0%}", end=end, file=sys.stderr, flush=True)

    yield report
    if last != started:
        print(f"{action}: 100%", file=sys.stderr)


def _is_checkpoint(path: Path) -> bool:
    is_manifest = path.suffix == ".json" and path.is_file()
    return is_manifest or (path / "manifest.json").exists() or any(path.glob("part-*.safetensors"))


def _is_export(path: Path) -> bool:
    return (path / _EXPORT_MANIFEST).exists() or any(path.glob("rows-*.bin"))


def _read(path: Path, **paddle_options: Any) -> Table:
    if _is_export(path) and not _is_checkpoint(path):
        raise ValueError(f"{path}: it is an export, which has no optimizer state; use a checkpoint")
    with _progress(f"reading {path}") as progress:
        if _is_checkpoint(path):
            return Table.load(path, progress=progress)
        return Table.load_paddle(path, progress=progress, **paddle_options)


def _inspect_export(path: Path) -> None:
    snapshot = Snapshot(path)
    with _progress(f"reading {path}") as progress:
        shards, deltas, size = snapshot._mapped.inspect(progress)
    print(f"format: Stepwell export\ndim: {snapshot.dim}\ndtype: {snapshot.dtype}")
    print(f"rows: {len(snapshot)}\nshards: {shards}\ndeltas: {deltas}\nbytes: {size}")


def inspect(path: Path, **paddle_options: Any) -> None:
    """Prints a table's settings and counts. It reads the whole table, so it also finds damage."""
    if path.name == _EXPORT_MANIFEST:
        _inspect_export(path.parent)
        return
    is_model, is_export = _inspect.is_model_checkpoint(path), _is_export(path)
    if is_model:
        with _progress(f"reading {path}") as progress:
            facts = list(_inspect.describe(path, progress))
        print(*(f"{name}: {value}" for name, value in facts), sep="\n")
    if is_export:
        _inspect_export(path)
    if is_model or (is_export and not _is_checkpoint(path)):
        return
    if path.is_dir() and not any(path.iterdir()):
        raise ValueError(f"{path}: the folder is empty")
    table = _read(path, **paddle_options)
    kind = "Stepwell checkpoint" if _is_checkpoint(path) else "Paddle text"
    settings = {"format": kind, "dim": table.dim} | table._settings()
    for name, value in (settings | table.stats()).items():
        print(f"{name}: {value}")


def convert(source: Path, target: Path, servers: int | None, **paddle_options: Any) -> None:
    """Writes a checkpoint in Paddle's text format, or Paddle's files as a checkpoint."""
    if _inspect.is_model_checkpoint(source):
        raise ValueError(
            f"{source}: it is a model's checkpoint; convert one of the tables that `inspect` lists"
        )
    to_paddle = _is_checkpoint(source)
    if servers is not None and not to_paddle:
        raise ValueError("--servers applies only when writing Paddle's format")
    table = _read(source, **paddle_options)
    with _progress(f"writing {target}") as progress:
        if to_paddle:
            table.save_paddle(target, servers=1 if servers is None else servers, progress=progress)
        else:
            table.save(target, progress=progress)
    print(f"wrote {len(table)} rows to {target}")
