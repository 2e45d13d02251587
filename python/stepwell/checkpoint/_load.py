"""`load`: all ranks read and check all that they need, and only then change their models."""

import contextlib
import json
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from stepwell import _native, table
from stepwell._table_arguments import row_type
from stepwell.checkpoint import _blocks
from stepwell.checkpoint._manifest import no_checkpoint
from stepwell.checkpoint._match import Match
from stepwell.checkpoint._model import LiveModel
from stepwell.checkpoint._operation import Operation
from stepwell.checkpoint._optimizers import Optimizers, live_optimizers
from stepwell.checkpoint._skip import skip_matching
from stepwell.checkpoint._values import DTYPES, Encoded, MalformedError, decode

_CALL = "checkpoint.load"

# By model: the folder and the number of the checkpoint that it has loaded, until its next save.
resumed_from: weakref.WeakKeyDictionary[Module, tuple[Path, int]] = weakref.WeakKeyDictionary()


def load(
    path: table.Path,
    model: Module,
    optimizer: Optimizers,
    *,
    skip: Sequence[str] = (),
    progress: table.Progress | None = None,
) -> Any:
    """Restores a checkpoint, and returns its `extra`. Every rank calls it.

    Args:
        path: A folder, for its newest checkpoint, or the manifest of one that it has kept.
        model: It may be wrapped or sharded in another way than the one that was saved.
        optimizer: As for `save`. With None, the saved optimizers are left unread.
        skip: Names of modules, weights and tables, which may have `fnmatch`'s wildcards. These and
            their optimizer state are left as they are, and may differ from the checkpoint's or be
            in only one of the two. A collection's table is named as in "features.country".
        progress: Called with the share of this rank's work that is done. It may raise to stop.

    Raises:
        FileNotFoundError: Nothing has been saved there yet. No other cause raises it.
        ValueError: The checkpoint is damaged, or is another model's.

    Whatever it raises, the model and the optimizers are as they were.
    """
    operation = Operation(_CALL, progress)
    try:
        return operation.run(lambda: _Load(operation, skip).run(path, model, optimizer))
    except _NothingSavedError:
        raise no_checkpoint(Path(path)) from None
    except FileNotFoundError as error:  # As from a hook. The caller would start its run afresh.
        raise RuntimeError(
            f"{_CALL}: {path} has a checkpoint, but loading it failed: {error}"
        ) from error


class _NothingSavedError(Exception):
    pass


class _Load:
    """One attempt at a load. Its methods are the stages, in their order."""

    def __init__(self, operation: Operation, skip: Sequence[str]) -> None:
        self._operation, self._patterns = operation, skip

    def run(self, path: table.Path, model: Module, given: Optimizers) -> Any:
        operation = self._operation
        with contextlib.ExitStack() as cleanup:
            found = set(operation.on_each_rank(lambda: self._open(Path(path), cleanup)))
            if found == {None}:
                raise _NothingSavedError
            if len(found) > 1:
                raise ValueError(
                    f"{path}: the ranks see different checkpoints there, or only some see one; "
                    "all must load from one shared folder"
                )
            operation.on_each_rank(lambda: self._read(model, given))
        # Optimizers and hooks may still refuse, so all but the last step can be undone.
        with contextlib.ExitStack() as undo:
            if any(operation.on_each_rank(self._model.may_fail_half_way)):
                operation.on_each_rank(lambda: self._model.prepare_undo(undo))
            operation.on_each_rank(lambda: self._load_optimizers(undo))
            operation.on_each_rank(lambda: self._model.load_values(self._values))
            undo.pop_all()
        self._model.take_tables(self._tables)
        resumed_from[model] = self._path.parent.resolve(), self._manifest["number"]
        return self._extra

    def _open(self, path: Path, cleanup: contextlib.ExitStack) -> tuple[str, ...] | None:
        """Returns what tells this checkpoint from all others, or None if there is none."""
        if not _native.checkpoint_exists(path):
            return None
        self._reader = _native.ModelReader(path, self._operation.rank)
        cleanup.callback(self._reader.close)
        self._path, self._manifest = self._reader.path(), json.loads(self._reader.manifest())
        return tuple(header["file"] for header in self._manifest["headers"][:1])

    def _read(self, model: Module, given: Optimizers) -> None:
        operation = self._operation
        files, ranks = self._manifest["files"], self._manifest["world_size"]
        self._model = LiveModel(_CALL, model)
        self._optimizers = live_optimizers(_CALL, given, self._model.parameter_names)
        self._saved = saved = Match(self._path, self._manifest, operation.rank, operation.size)
        operation.expect(sum(files.values()) // (1 if operation.size == 1 else ranks))
        try:
            skip_matching(self._patterns, saved, self._model, self._optimizers)
            saved.check_values(self._model)
            places, states = saved.tables(self._model), saved.optimizers(self._optimizers)
            with torch.no_grad():
                self._values = self._read_values()
                self._model.check_features(self._values)
                pairs = zip(self._optimizers, states, strict=True)
                self._states = [live.decode(state, self._decode) for live, state in pairs]
                self._extra = self._decode(saved.extra, None, saved.extra_rank)
        except MalformedError as error:
            raise ValueError(f"{self._path}: it is damaged: {error}") from None
        table_bytes = sum(size for name, size in files.items() if name.startswith("part-"))
        self._tables = []
        for live, place in zip(self._model.tables, places, strict=True):
            shard, shards = live.rows._shard or (0, 1)
            dtype = row_type(live.rows.dtype)
            progress = operation.stage(table_bytes // ranks // len(places))
            self._tables.append(self._reader.read_table(place, dtype, shard, shards, progress))
        operation.report(1)

    def _decode(self, encoded: Encoded, like: Tensor | None, rank: int | None = None) -> Any:
        owner = self._saved.rank if rank is None else rank

        def read(label: str) -> Tensor:
            saved = self._saved.tensor(label, owner)
            if (dtype := DTYPES.get(saved["dtype"])) is None:
                raise MalformedError(f"a tensor cannot have the type {saved['dtype']!r}")

            def fill(block: _blocks.Block, out: _blocks.Bytes) -> None:
                self._reader.read(label, owner, block, out, self._operation.stage(out.nbytes))

            return _blocks.read_tensor(fill, saved["shape"], dtype, like)

        return decode(encoded, read)

    def _read_values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        tied: dict[int, Tensor] = {}
        for name, encoded in self._saved.state["model"].items():
            live = self._model.values[name]
            like = live if isinstance(live, Tensor) else None
            if isinstance(live, torch.nn.Parameter) and id(live) in tied:
                values[name] = tied[id(live)]
                continue
            values[name] = tied[id(live)] = value = self._decode(encoded, like)
            if like is not None and like.is_sparse and isinstance(value, Tensor):
                dtype = _blocks.name_of_dtype(value.dtype)
                self._saved.check_form(name, like, dtype, list(value.shape))
        return values

    def _load_optimizers(self, undo: contextlib.ExitStack) -> None:
        for live in self._optimizers:
            undo.callback(live.restorer())
            try:
                live.load(self._states.pop(0))
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise ValueError(
                    f"{self._path}: the optimizer refuses its saved state: {error}"
                ) from error
