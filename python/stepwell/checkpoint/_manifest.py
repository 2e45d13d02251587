"""A checkpoint's manifest, which C++ has read and checked, as parsed JSON. See docs/formats.md."""

import errno
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FILES = "checkpoint-files"

# The manifest without the tensors' pieces, or an object within it.
Entry = dict[str, Any]


def no_checkpoint(path: Path) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "there is no checkpoint", str(path))


def of_rank(choices: Iterable[Entry], rank: int) -> Entry:
    """Empty if there is none."""
    return next((choice for choice in choices if rank in choice["ranks"]), {})


def name_of_table(names: list[list[str]]) -> str:
    """For messages, as in "table 'user' of 'features'"."""
    return " = ".join(
        f"table {table!r} of {module!r}" if table and module else f"table {table or module!r}"
        for module, table in names
    )
