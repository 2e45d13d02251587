"""Tables on several machines: sharded over torch.distributed, or served by Ray actors."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepwell.distributed._geo import GeoTable
    from stepwell.distributed._server import ParameterServer
    from stepwell.distributed._sharded import ShardedTable, shard

__all__ = ["GeoTable", "ParameterServer", "ShardedTable", "shard"]


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used: sharding needs PyTorch, and the server needs Ray."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"GeoTable": "geo", "ParameterServer": "server"}.get(name, "sharded")
    return getattr(importlib.import_module(f"{__name__}._{module}"), name)
