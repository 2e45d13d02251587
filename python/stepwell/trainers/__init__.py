"""Joins a training framework to a Stepwell optimizer. Each is imported only when it is used."""

import importlib
from typing import Any

from stepwell.trainers._adafactor import Adafactor

__all__ = ["Adafactor", "attach"]

# By the package and name of a framework's class: the module that supports it.
_MODULES = {
    ("transformers", "Trainer"): "_transformers",
    ("lightning", "Trainer"): "_lightning",
    ("pytorch_lightning", "Trainer"): "_lightning",
    ("accelerate", "Accelerator"): "_accelerate",
    ("torch", "ZeroRedundancyOptimizer"): "_zero",
}


def attach(trainer: Any, **options: Any) -> None:
    """Moves a trainer's clipping and unscaling into the optimizer's step. Call it before training.

    `trainer` is a `transformers.Trainer` or subclass, a `lightning.Trainer` or an
    `accelerate.Accelerator`. It then logs the step's own norm, and learns of skipped steps.

    Transformers builds a Stepwell optimizer in place of PyTorch's, from its own arguments.
    `optimizer=` picks another class, `publish="master"` or `"average"` has `save_model` write those
    values in fp32, and the other `options` go to the constructor. With Lightning and Accelerate you
    build the optimizer, and `options` such as `state_dtype` replace its own.

    It also takes a `ZeroRedundancyOptimizer`, which then loads as the optimizer within it does.
    """
    for base in type(trainer).__mro__:
        if name := _MODULES.get((base.__module__.partition(".")[0], base.__name__)):
            importlib.import_module(f"{__name__}.{name}").attach(trainer, options)
            return
    raise TypeError(
        "attach: expected a transformers.Trainer, a lightning.Trainer or an "
        f"accelerate.Accelerator, got {type(trainer).__module__}.{type(trainer).__name__}"
    )
