"""How a `Table` updates its rows. Names, defaults and formulas are those of `stepwell.optim`.

Each class is a frozen dataclass that mirrors a struct of include/stepwell/rules.h.

>>> from stepwell import rules
>>> rules.SGD(lr=0.5).momentum
0.0
"""

from dataclasses import dataclass

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "AdamW", "Lion", "RMSprop", "Sum"]


class Rule:
    """The base of the classes below."""


@dataclass(frozen=True)
class SGD(Rule):
    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    maximize: bool = False


@dataclass(frozen=True)
class Adam(Rule):
    """With `rowwise`, a row keeps one second moment, of the mean of its squared gradient."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    maximize: bool = False
    rowwise: bool = False


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam, with the decay taken out of the gradient."""

    weight_decay: float = 1e-2


@dataclass(frozen=True)
class Adagrad(Rule):
    """With `rowwise`, a row keeps one sum, of the mean of its squared gradient."""

    lr: float = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    maximize: bool = False
    rowwise: bool = False


@dataclass(frozen=True)
class Sum(Rule):
    """p += x, where x is a difference of weights and not a gradient."""


@dataclass(frozen=True)
class Lion(Rule):
    lr: float = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0
    maximize: bool = False


@dataclass(frozen=True)
class RMSprop(Rule):
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    maximize: bool = False


@dataclass(frozen=True)
class FTRL(Rule):
    """It discards most of a row's first value, so use it with `init.Constant(0)`."""

    lr: float = 0.05
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0
    maximize: bool = False
