"""The base class of all tables, whether their rows are in this process or in others."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwell import _native, rules
from stepwell import init as initializers
from stepwell._native import ForwardPass, Table, TableUpdate, embed, executor, pass_for
from stepwell._signals import interruptibly
from stepwell._table_arguments import as_keys, native_options, settings_from, whole
from stepwell.rules import Rule

Keys = NDArray[np.int64]
Floats = NDArray[np.float32]

# Each forward pass of a step, with the gradient of its output.
Records = Sequence[tuple[ForwardPass, Floats]]

native_of = operator.attrgetter("_native")

# The settings that `configure()` can change.
LIMITS = ("min_count", "admit_probability", "max_rows")
_OF_REMOTE_TABLES = ("shards", "max_in_flight", "actor_options", "workers", "every")
_CONSTRUCTOR_ONLY = ("dim", "dtype", "init", "seed", *_OF_REMOTE_TABLES)
_RULE_FIELDS = [f.name for name in rules.__all__ for f in dataclasses.fields(getattr(rules, name))]
_SETTINGS = frozenset([*LIMITS, *_CONSTRUCTOR_ONLY, "rule", *_RULE_FIELDS])


class TableSet:
    """Tables that are read by one call, and updated by one. Any table is also a set of one."""

    _is_read_first: ClassVar[bool] = False  # Before the other table sets of its module.
    _is_read_only: ClassVar[bool] = False  # A Snapshot: its rows are in an export, and never train.
    # Whether all ranks must take part in the next step, even those that have no gradient.
    _awaits_step = False
    _lr_scales: Sequence[float]  # Of a module's sharded tables, whose gradients may lack a pass.

    def _checking_arguments(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds what may fail before `_embed`, so that sharded tables can tell other ranks."""
        return contextlib.nullcontext()

    def _natives(self) -> list[Table]:
        """The rows that this process holds of each table."""
        raise NotImplementedError

    def _embed(self, pass_: ForwardPass, counts: bool, out: Floats) -> None:
        """Writes the pooled rows to `out`: by a pull if `counts`, and else by a lookup."""
        embed(self._natives(), pass_, counts, out)

    def _executor(self, records: Records) -> TableUpdate | None:
        """The set's part in a step, or None if it has none. The step has written nothing yet."""
        return executor(self._natives(), records) if records else None

    def _after_step(self) -> None:
        """Runs after a step that had this table set's executor. It must raise no Exception."""


class Rows(TableSet):
    """What `stepwell.nn` and the optimizers need of a table, and what all tables have in common."""

    # Whether other processes train the same rows.
    _is_shared: ClassVar[bool] = False
    # Tables of a module that have the same one are joined by it. With None, each works alone.
    _set_class: ClassVar[type[TableSet] | None] = None
    # For a table that is spread over ranks: which shard this process has, and of how many.
    _shard: tuple[int, int] | None = None

    # The rows that this process holds, which may be none. Its settings are the whole table's.
    _native: Table

    # A weak reference that lives while a module holds the table, once an optimizer has stepped it.
    _trained_through: Callable[[], object] | None = None
    _frozen_by: Callable[[], object] | None = None  # The same, for a module with its lr_scale at 0.

    @property
    def _has_other_workers(self) -> bool:
        """Whether other Ray workers are known to train the rows at the same time as this one."""
        return False

    def _age_limit(self, unseen: int) -> int:
        """Checks the argument of `evict`."""
        if self._frozen_by and self._frozen_by():
            raise ValueError(
                "evict: this table has lr_scale=0, so no id counts as seen and none could come "
                "back; leave it out, or call erase()"
            )
        return whole("unseen", unseen)

    def __contains__(self, key: object) -> NoReturn:
        raise TypeError("a table has no `in`; call contains(keys), which takes many at once")

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses to store a setting as a plain attribute, where it would have no effect."""
        if name in _SETTINGS:
            self._check_assignment(name, value)
        super().__setattr__(name, value)

    def _check_assignment(self, name: str, value: Any) -> None:
        member = getattr(type(self), name, None)
        if isinstance(member, property):
            if member.fset and not (self._trained_through and self._trained_through()):
                return
        elif not hasattr(self, "_native") or self._settings().get(name, ...) == value:
            return  # A subclass may keep a note of its constructor's arguments.
        if name in LIMITS and hasattr(self, "configure"):
            advice = f"call configure({name}={value!r})"
        elif name == "lr":
            advice = "set it in the optimizer's param_groups"
        elif name in _CONSTRUCTOR_ONLY or name in LIMITS:
            advice = "it is fixed when the table is made"
        else:
            advice = "a table's rule comes from its constructor, reset_state() or its optimizer"
        raise AttributeError(f"{type(self).__name__}.{name} cannot be assigned: {advice}")

    def _natives(self) -> list[Table]:
        return [self._native]

    def _serialize(self) -> NDArray[np.uint8]:
        """The rows of this process, with their state and settings, as a checkpoint in memory."""
        return interruptibly(self._native.serialize)

    def _deserialize(self, serialized: NDArray[np.uint8]) -> Table:
        """This process's share of the table that `_serialize` wrote, in this table's dtype."""
        if self._is_shared:
            raise ValueError(f"a {type(self).__name__} cannot take rows from a state_dict()")
        return interruptibly(lambda: Table.deserialize(serialized, self._native.options().dtype))

    def _read(self, keys: ArrayLike, counts: bool) -> Floats:
        with self._checking_arguments():
            keys = as_keys(keys)
            rows = np.empty((*keys.shape, self.dim), np.float32)
            pass_ = pass_for([keys], [(self.dim, "", 1)])
        self._embed(pass_, counts, rows)
        return rows

    def lookup(self, keys: ArrayLike) -> Floats:
        """Returns a copy of the keys' rows, and changes nothing. A key with no row gives zeros."""
        return self._read(keys, counts=False)

    @property
    def dim(self) -> int:
        """The number of floats in a row."""
        return self._native.dim()

    @property
    def dtype(self) -> str:
        """How weights and moments are stored: "float32" or "bfloat16"."""
        return self._native.options().dtype.name

    @property
    def rule(self) -> Rule | None:
        """The rule that updates the rows, or None if the table has none yet."""
        named = self._native.options().rule
        return None if named is None else settings_from(rules, *named)

    def _settings(self) -> dict[str, Any]:
        """The keyword arguments for an empty `Table` like this one."""
        options = self._native.options()
        plain = {name: getattr(options, name) for name in ("seed", *LIMITS)}
        settings = {"rule": self.rule, "init": settings_from(initializers, *options.init)}
        return settings | plain | {"dtype": self.dtype}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({self.dim}, {settings})"


class LocalSet(TableSet):
    """Tables whose rows are all in this process."""

    def __init__(self, tables: Sequence[Rows]) -> None:
        self._tables = tables

    def _natives(self) -> list[Table]:
        return [*map(native_of, self._tables)]


class TrainableRows(Rows):
    """A table that can also be trained without an optimizer, by `pull` and its own `push`."""

    def pull(self, keys: ArrayLike) -> Floats:
        """The read for training: counts the keys, admits those that qualify, and returns rows.

        A key that is not admitted yet gives zeros.
        """
        return self._read(keys, counts=True)

    def reset_state(self, rule: Rule | None = None) -> None:
        """Drops the optimizer's state of all rows, so that `rule` or any optimizer may follow.

        Weights, counts, ages and the rows' factors stay. The next save is a full one.
        """
        _native.prepare_reset(self._native, native_options(rule)).apply()

    @property
    def lr(self) -> float:
        """The rule's learning rate, which may be assigned between pushes."""
        return self._native.lr()

    @lr.setter
    def lr(self, value: float) -> None:
        self._native.set_lr(value)
