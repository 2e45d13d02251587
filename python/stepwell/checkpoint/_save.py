"""`save`: all ranks write their files under new names, and then the first commits the manifest."""

import contextlib
from pathlib import Path
from typing import Any

from torch.nn import Module

from stepwell import table
from stepwell._native import CheckpointContents, ModelWriter
from stepwell._table_arguments import whole
from stepwell.checkpoint._blocks import add_tensor
from stepwell.checkpoint._load import resumed_from
from stepwell.checkpoint._model import LiveModel
from stepwell.checkpoint._operation import Operation
from stepwell.checkpoint._optimizers import Optimizers, live_optimizers
from stepwell.checkpoint._values import Encoder

_CALL = "checkpoint.save"


def save(
    path: table.Path,
    model: Module,
    optimizer: Optimizers,
    delta: bool = False,
    extra: Any = None,
    keep: int = 2,
    *,
    progress: table.Progress | None = None,
) -> None:
    """Adds a checkpoint to the folder `path`. Every rank calls it, between two steps.

    If it fails or is killed on any rank, the folder's previous checkpoint stays whole.

    Args:
        path: A folder that all ranks share. It is created if need be.
        model: Its weights, buffers and tables are saved. It may be wrapped, compiled or sharded.
        optimizer: Ours or another library's, a list of several, or None.
        delta: Whether to write only the rows that changed since this model last saved or loaded
            the folder's newest checkpoint. A table is written whole when that is not possible.
        extra: What `load` returns, such as the step and a scheduler's `state_dict()`. It may hold
            plain Python values, tensors and NumPy arrays, and may differ between ranks.
        keep: How many checkpoints the folder keeps, counting this one.
        progress: Called with the share of this rank's work that is done. It may raise to stop.
    """
    operation = Operation(_CALL, progress)
    return operation.run(lambda: _Save(operation).run(path, model, optimizer, delta, extra, keep))


def _contents_of(model: LiveModel, given: Optimizers, extra: Any, rank: int) -> CheckpointContents:
    encoder = Encoder()
    values = {name: encoder.encode(value, f"model/{name}") for name, value in model.values.items()}
    live = live_optimizers(_CALL, given, model.parameter_names)
    optimizers = [each.encode(encoder, f"optimizer {index}") for index, each in enumerate(live)]
    contents = CheckpointContents(values, encoder.encode(extra, "extra"))
    for optimizer in optimizers:
        contents.add_optimizer(*optimizer)
    for label, tensor in encoder.tensors.items():
        add_tensor(contents, label, tensor)
    for own in model.tables:
        contents.add_table(own.rows._native, own.names, own.shard_ranks(rank), own.may_be_replica)
    return contents


class _Save:
    """One attempt at a save. C++ does each stage, and this carries its messages between ranks."""

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def run(
        self, path: table.Path, model: Module, given: Optimizers, delta: bool, extra: Any, keep: int
    ) -> None:
        operation, report = self._operation, self._operation.report

        def offer() -> str:
            self._model = LiveModel(_CALL, model)
            contents = _contents_of(self._model, given, extra, operation.rank)
            folder, number = resumed_from.get(model, (None, None))
            resumed = number if folder == Path(path).resolve() else None
            options = bool(delta), whole("keep", keep), resumed
            self._writer = ModelWriter(Path(path), contents, *options, operation.rank)
            cleanup.callback(self._writer.close)
            return self._writer.offer(operation.size, report)

        with contextlib.ExitStack() as cleanup:
            offers = operation.on_each_rank(offer)
            plan = operation.on_first_rank(lambda: self._writer.begin(offers, report))
            reports = operation.on_each_rank(lambda: self._write(plan))
            receipt = operation.on_first_rank(lambda: self._writer.commit(reports, report))
            self._writer.confirm(receipt)
        resumed_from.pop(model, None)

    def _write(self, plan: str) -> str:
        report = self._writer.write(plan, self._operation.report)
        self._operation.report(1)
        if self._model.has_changed():
            raise RuntimeError(
                f"{_CALL}: the model was trained meanwhile, so the checkpoint would mix several "
                "steps; save between two steps, and have other threads wait"
            )
        return report
