"""Keeps a module from training without an option that its constructor was given.

A table that is loaded or assigned brings its own options. Where they differ from the constructor's,
only the user knows which are meant: the program may have been edited, or the saved run may have
called `configure`. So the step is refused, and not the load, after which the user may still decide.
"""

from collections.abc import Collection
from typing import Any

from stepwell._rows import LIMITS, Rows


class Chosen:
    """The constructor's options for one table. A seed is state, which a load may replace."""

    def __init__(self, table: Rows, options: Collection[str]) -> None:
        given = {option.removeprefix("row_") for option in options} - {"seed"}
        self._wanted = {name: table._settings()[name] for name in sorted(given)}
        self._overruled: dict[str, Any] = {}

    def note_replacement(self, old: Rows, new: Rows) -> None:
        if not self._wanted or new._is_read_only:  # A Snapshot has no options.
            return
        before, after = self._wanted if old._is_read_only else old._settings(), new._settings()
        self._overruled = {
            name: after[name]
            for name, value in self._wanted.items()
            if after[name] != value and (before[name] == value or name in self._overruled)
        }

    def check(self, table: Rows, subject: str) -> None:
        """Before a step. The error's text starts with `subject`."""
        for name, value in self._overruled.items():
            if not table._is_read_only and table._settings()[name] == value:
                own = f"{name}={self._wanted[name]}"
                raise ValueError(
                    f"{subject}was built with {own}, but a load or an assignment has given it "
                    f"{value}. To accept that, leave the option out of the constructor"
                    + (f"; or call the table's configure({own}) afterwards" * (name in LIMITS))
                )
        self._overruled = {}
