"""Names within a model that do not depend on how it is wrapped."""

import torch
from torch.nn import Module

from stepwell import _torch_private

_REPLICATING = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def plain_name(model: Module, name: str) -> str:
    """Without the levels that DDP, `torch.compile` and activation checkpointing add."""
    kept, owner = [], model
    for part in name.split(".") if name else ():
        replicates = part == "module" and isinstance(owner, _REPLICATING)
        if not replicates and part not in _torch_private.WRAPPED_MODULE_NAMES:
            kept.append(part)
        owner = getattr(owner, part, None)  # type: ignore[assignment]
    return ".".join(kept)


def some_of(names: list[str]) -> str:
    """For a message: the first few, and how many more there are."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more
