"""`load(skip=...)`: takes names out of the checkpoint and the model before they are matched."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import Tensor

from stepwell.checkpoint._match import Match
from stepwell.checkpoint._model import LiveModel
from stepwell.checkpoint._optimizers import LiveOptimizer


def _joined(names: Iterable[Sequence[str]]) -> list[str]:
    """A table's names as patterns see them."""
    return [".".join(filter(None, name)) for name in names]


def _matching(patterns: Sequence[str], names: set[str]) -> set[str]:
    """A module's name stands for all that is in it, and "name.*" also for a module's only table."""
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise TypeError(f"checkpoint.load: skip must be a list of names, got {patterns!r}")
    skipped: set[str] = set()
    for pattern in patterns:
        own = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(f"{n}.", f"{pattern}.*")}
        own |= {name for name in names if fnmatchcase(f"{name}.", pattern)}
        if not own:
            raise ValueError(
                f"checkpoint.load: skip has {pattern!r}, which matches nothing in the model or the "
                f"checkpoint. Their names are like {sorted(names)[:: len(names) // 6 + 1]}. A "
                "feature that shares a table has no name here"
            )
        skipped |= own
    return skipped


def skip_matching(
    patterns: Sequence[str], saved: Match, model: LiveModel, optimizers: list[LiveOptimizer]
) -> None:
    tables = [_joined(table.names) for table in model.tables]
    all_tables = tables + [_joined(table["names"]) for table in saved.saved_tables]
    skipped = _matching(patterns, {*model.values, *saved.state["model"]}.union(*all_tables))
    if not skipped:
        return
    tied: dict[int, list[str]] = {}
    for name, value in model.values.items():
        if isinstance(value, Tensor):
            tied.setdefault(id(value), []).append(name)
    for names in (*tables, *tied.values()):
        if 0 < len(skipped.intersection(names)) < len(names):
            raise ValueError(f"checkpoint.load: the model ties {names}, so skip all or none")

    def is_loaded(names: Iterable[Sequence[str]]) -> bool:
        return not skipped.issuperset(_joined(names))

    model.tables = [table for table in model.tables if is_loaded(table.names)]
    saved.saved_tables = [table for table in saved.saved_tables if is_loaded(table["names"])]
    for name in skipped:
        model.values.pop(name, None)
        saved.state["model"].pop(name, None)
    for optimizer in optimizers:
        optimizer.skipped = skipped
