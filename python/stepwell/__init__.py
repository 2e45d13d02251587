"""The optimizer step of model training, in one or two passes over memory.

`stepwell.optim` holds drop-ins for `torch.optim`, and `stepwell.nn` embedding layers for any id.
`stepwell.paddle` has both for PaddlePaddle. It, `stepwell.ops` and `Table` do not need PyTorch.
`stepwell.distributed` spreads tables over several machines.
`stepwell.checkpoint` saves a model, its tables and its optimizer together.
`stepwell.trainers.attach` joins Transformers, Lightning or Accelerate to the optimizers.
"""

import importlib
from types import ModuleType

from stepwell import _native, init, ops, rules
from stepwell._hash_keys import hash_keys
from stepwell._threads import set_num_threads
from stepwell.snapshot import Snapshot
from stepwell.table import Table

__all__ = ["Snapshot", "Table", "hash_keys", "info", "init", "ops", "rules", "set_num_threads"]
__version__ = _native.version()

_SLOW_TO_IMPORT = ("checkpoint", "distributed", "nn", "optim", "paddle", "trainers")


def info() -> dict[str, object]:
    """Describes this copy of Stepwell.

    The keys are `version`, the `instruction_set` in use, the number of `threads`, whether the
    `cuda` back end was built, and if it was not, the `no_cuda_reason`, which is otherwise None.
    """
    from stepwell._build import NO_CUDA_REASON

    return {
        "version": __version__,
        "instruction_set": _native.instruction_set(),
        "threads": _native.num_threads(),
        "cuda": _native.has_cuda(),
        "no_cuda_reason": NO_CUDA_REASON or None,
    }


def __getattr__(name: str) -> ModuleType:
    if name in _SLOW_TO_IMPORT:
        return importlib.import_module(f"stepwell.{name}")
    raise AttributeError(f"module 'stepwell' has no attribute {name!r}")
