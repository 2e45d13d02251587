from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepwell.optim._base import Optimizer
from stepwell.optim._contents import Rule
from stepwell.optim._options import SMALLEST, HintedOptions, settings_in


class Lion(Optimizer):
    """Lion (Chen et al., 2023), which keeps one moment and moves each weight by lr.

        p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * grad)
        m = beta2 * m + (1 - beta2) * grad

    PyTorch has none. `fused` is only for GradScaler, as in the other classes.

    >>> import torch
    >>> p = torch.nn.Parameter(torch.zeros(3))
    >>> p.grad = torch.tensor([100.0, -0.01, 0.0])
    >>> Lion([p], lr=0.5).step()
    >>> p.tolist()
    [-0.5, 0.5, 0.0]
    """

    _rule = Rule("Lion", mark="betas", foreign_marks=("eps",))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        **options: Unpack[HintedOptions],
    ) -> None:
        options.pop("foreach", None)
        super().__init__(params, settings_in(locals()) | {"betas": tuple(betas)}, **options)  # type: ignore[misc]


class Lion8bit(Lion):
    """Lion with an 8-bit moment and no masters, for tools that import an optimizer by its name."""

    _presets = SMALLEST
