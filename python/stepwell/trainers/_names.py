"""Which of our optimizers stands for the one that Transformers' arguments name."""

import copy
import inspect
from typing import Any, NamedTuple

import torch

from stepwell import optim
from stepwell.optim._base import Optimizer
from stepwell.optim._options import SMALLEST
from stepwell.trainers._adafactor import Adafactor


class _Recipe(NamedTuple):
    like: str  # The name whose arguments it has, and for which Transformers needs no other library.
    kind: type[Optimizer] | None = None  # None: our class of the same name.
    options: dict[str, Any] = {}  # noqa: RUF012


_RECIPES = {
    **{name: _Recipe(name) for name in ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad")},
    **dict.fromkeys(("rmsprop", "rmsprop_bnb", "rmsprop_bnb_32bit"), _Recipe("rmsprop")),
    "rmsprop_bnb_8bit": _Recipe("rmsprop", None, SMALLEST),
    "paged_adamw_32bit": _Recipe("adamw_torch"),
    **dict.fromkeys(
        ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"),
        _Recipe("adamw_torch", None, SMALLEST),
    ),
    **dict.fromkeys(("lion_32bit", "paged_lion_32bit"), _Recipe("adamw_torch", optim.Lion)),
    **dict.fromkeys(("lion_8bit", "paged_lion_8bit"), _Recipe("adamw_torch", optim.Lion, SMALLEST)),
    "adafactor": _Recipe("adafactor", None, {"master_weights": False}),
    "schedule_free_adamw": _Recipe("adamw_torch", optim.AdamWScheduleFree),
}

# With these, Transformers' dialect of Adafactor follows the trainer's rate.
_FIXED_RATE = {"scale_parameter": False, "relative_step": False}


def check(name: Any) -> None:
    if name not in _RECIPES:
        raise ValueError(
            f"attach: Stepwell has nothing to replace optim={getattr(name, 'value', name)!r} with; "
            f"it has {', '.join(_RECIPES)}"
        )


def without_other_libraries(arguments: Any) -> tuple[Any, dict[str, Any]]:
    """The arguments to ask the trainer with, and the options that make up for the difference."""
    check(arguments.optim)
    recipe, plain = _RECIPES[arguments.optim], copy.copy(arguments)
    plain.optim = type(arguments.optim)(recipe.like)
    options = recipe.options | ({"optimizer": recipe.kind} if recipe.kind else {})
    if recipe.kind is optim.AdamWScheduleFree:
        pairs = (each.split("=") for each in (arguments.optim_args or "").split(",") if each)
        options |= {name.strip(): float(value) for name, value in pairs}
        options["warmup_steps"] = arguments.warmup_steps
    return plain, options


def replacement(
    original: Any, arguments: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Our class and its arguments, for those that the trainer would have used."""
    options = dict(options)
    chosen, name = options.pop("optimizer", None), getattr(original, "__name__", "")
    if isinstance(original, type) and issubclass(original, Optimizer):
        same: Any = original
    elif name == "Adafactor" and original.__module__.startswith("transformers."):
        same = Adafactor
    elif name == "AdamWScheduleFree" or original is getattr(torch.optim, name, 0):
        same = getattr(optim, name, None)
    else:
        same = None
    if same is None:
        raise TypeError(f"attach: Stepwell has nothing to replace {original!r} with; leave it out")
    if chosen not in (None, same):
        # Adam's betas and epsilon mean the same only in a rule that has betas.
        builder = chosen.for_model if chosen is optim.Muon else chosen
        accepted = inspect.signature(builder).parameters
        foreign = {"fused"} | ({"betas", "eps", *_FIXED_RATE} - accepted.keys())
        foreign |= set() if "betas" in accepted else {"eps"}
        arguments = {name: value for name, value in arguments.items() if name not in foreign}
        arguments |= _FIXED_RATE if chosen is Adafactor else {}
    return chosen or same, arguments | options
