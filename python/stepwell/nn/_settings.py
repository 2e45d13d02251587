"""Keeps a setting that the user gives a table module from having no effect, unnoticed."""

from typing import Any

from stepwell._rows import LIMITS, Rows

# What to do instead of assigning to these attributes of a module.
_ADVICE = {
    **{name: f"call module.table.configure({name}=...)" for name in LIMITS},
    **dict.fromkeys(("dim", "init", "seed", "row_dtype"), "pass it to the constructor"),
    **dict.fromkeys(("lr", "rule"), "the optimizer sets it"),
}

# The same for the attributes of torch.nn.Embedding that ours do not have.
_PYTORCH_ADVICE = {
    "weight": "call module.table.assign(ids, rows)",
    "max_norm": "normalize the module's output",
    "scale_grad_by_freq": "scale the gradient of the module's output",
}


def refuse_if_ignored(table: Rows, name: str, value: Any, *, in_subclass: bool) -> None:
    """For `module.<name> = value`. A subclass may have a `weight` of its own, for example."""
    advice = _ADVICE.get(name) or (None if in_subclass else _PYTORCH_ADVICE.get(name))
    if advice is None:
        return
    current = (table._settings() | {"dim": table.dim, "row_dtype": table.dtype}).get(name)
    if type(value) is not type(current) or value != current:  # Repeating a setting is harmless.
        raise AttributeError(f"assigning to module.{name} would not affect its table; {advice}")


def refuse_if_ignored_by_collection(name: str) -> None:
    """For `collection.<name> = value`."""
    advice = _ADVICE.get(name)
    if name in LIMITS:
        advice = f"call module.tables[name].configure({name}=...)"
    elif name in ("mode", "padding_idx"):
        advice = "pass it to Feature"
    if advice and name != "dim":  # That assignment raises.
        raise AttributeError(f"assigning to module.{name} would not affect its tables; {advice}")


def table_named(name: str) -> str:
    """How a message refers to one of a module's tables."""
    return f"table {name!r}" if name else "table"
