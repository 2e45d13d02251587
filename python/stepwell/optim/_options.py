"""Our additions to torch.optim's options, and how they are kept in parameter groups.

Groups hold plain values only, so that `torch.load(weights_only=True)` reads a checkpoint. They are
also the one place outside per-parameter state that PyTorch's tools save. Those tools need the same
keys on both sides, so a group has none for an option that is off.
"""

import functools
import operator
from typing import Any, NamedTuple, TypedDict

import torch

from stepwell import _native

Group = dict[str, Any]


class DynamicLossScale(NamedTuple):
    """A loss scale that halves after a non-finite step, never below 1, and doubles after
    `growth_interval` finite steps in a row."""

    init_scale: float = 65536.0
    growth_interval: int = 2000


class StepOptions(TypedDict, total=False):
    """These govern a step as a whole, so all its groups must agree on them."""

    max_grad_norm: float | None
    skip_nonfinite: bool | None
    loss_scale: float | DynamicLossScale | None
    seed: int
    process_group: "torch.distributed.ProcessGroup | None"
    in_backward: bool


class Options(StepOptions, total=False):
    """Each group may have its own value of those that are added here."""

    master_weights: bool
    state_dtype: torch.dtype | str | None
    lazy: bool
    ema_decay: float | None
    ema_warmup: bool


class HintedOptions(Options, total=False):
    """For a rule that PyTorch lacks. Callers may still pass PyTorch's hint, which is dropped."""

    foreach: bool | None


DEFAULTS: Group = {
    "max_grad_norm": None,
    "skip_nonfinite": None,
    "loss_scale": None,
    "master_weights": True,
    "state_dtype": None,
    "seed": 0,
    "lazy": False,
    "process_group": None,
    "in_backward": False,
    "ema_decay": None,
    "ema_warmup": False,
}
# The others say how this process runs, so the optimizer keeps them, and no checkpoint has them.
IN_GROUPS = DEFAULTS.keys() - {"process_group", "in_backward"}

# Settings that some of PyTorch's classes lack, with the values at which a group leaves them out.
_OFF: Group = {name: DEFAULTS[name] for name in IN_GROUPS} | {"rowwise": False, "stacked": False}

# For the recipes that exist to save memory. The libraries that they name keep no masters either.
SMALLEST: Group = {"state_dtype": torch.int8, "master_weights": False}

# With `ema_warmup`, a group counts the updates of its averages under this key.
EMA_UPDATES = "ema_updates"

# Settings that no rule's constructor takes below zero.
_OF_ADAGRAD, _OF_FTRL = ("lr_decay", "initial_accumulator_value"), ("beta", "l1", "l2")
NOT_NEGATIVE = ("weight_decay", "momentum", *_OF_ADAGRAD, *_OF_FTRL)

# The step options that groups hold.
SHARED_BY_GROUPS = ("max_grad_norm", "skip_nonfinite", "loss_scale", "seed")

# Each way to name a state_dtype: torch.int8, "int8" or "torch.int8".
_TORCH_DTYPES: dict[object, torch.dtype] = {
    name: dtype
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int8)
    for name in (dtype, str(dtype), str(dtype).removeprefix("torch."))
}


@functools.cache
def native_dtype(dtype: torch.dtype) -> _native.DType:
    name = str(dtype).removeprefix("torch.")
    if name not in _native.DType.__members__:
        raise ValueError(f"{dtype} weights are not supported")
    return _native.DType[name]


STATE_DTYPES: dict[object, _native.DType] = {
    None: _native.DType.none,
    **{name: native_dtype(dtype) for name, dtype in _TORCH_DTYPES.items()},
}


def require(holds: Any, what: str, value: object) -> None:
    """Refuses a constructor's argument in torch.optim's words."""
    if not holds:
        raise ValueError(f"Invalid {what}: {value}")


def flag(name: str, value: object) -> bool:
    if isinstance(value, str):  # "false" would count as true.
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def settings_in(arguments: Group, *others: str) -> Group:
    """A constructor's settings, from its `locals()` while those are only its arguments."""
    left_out = ("self", "__class__", "params", "options", *others)
    return {name: value for name, value in arguments.items() if name not in left_out}


def if_set(**settings: object) -> Group:
    """Those that are true, for settings that a class has beyond its namesake's."""
    return {name: value for name, value in settings.items() if value}


def drop_those_that_are_off(group: Group) -> None:
    for name in group.keys() & _OFF:
        if type(group[name]) is type(_OFF[name]) and group[name] == _OFF[name]:
            del group[name]
    if group.get("ema_warmup") and "params" in group:
        group.setdefault(EMA_UPDATES, 0)


def takes_norm(group: Group) -> bool:
    skips = group.get("skip_nonfinite")
    return bool(group.get("max_grad_norm") or skips or (group.get("loss_scale") and skips is None))


def normalize(group: Group) -> None:
    """Gives each option one spelling, which `torch.load(weights_only=True)` can read."""
    if isinstance(group.get("loss_scale"), (tuple, list)):
        init_scale, growth_interval = group["loss_scale"]
        group["loss_scale"] = (float(init_scale), operator.index(growth_interval))
    if isinstance(group.get("max_grad_norm"), (int, float)) and group["max_grad_norm"] == 0:
        group["max_grad_norm"] = None
    if isinstance(name := group.get("state_dtype"), str):
        group["state_dtype"] = _TORCH_DTYPES.get(name, name)
