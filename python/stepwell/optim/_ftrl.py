from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepwell.optim._base import Optimizer
from stepwell.optim._contents import Rule
from stepwell.optim._options import Group, HintedOptions, settings_in


class _Rule(Rule):
    def native_name(self, group: Group) -> str:
        # Scripts often build their groups with one, whatever the optimizer.
        if decay := group.get("weight_decay"):
            raise ValueError(f"FTRL has no weight_decay, but a group has {decay}; use l2")
        return self.name


class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose L1 term makes weights exactly zero.

        sigma = (sqrt(n + g * g) - sqrt(n)) / lr
        z = z + g - sigma * p
        n = n + g * g
        p = 0 if |z| <= l1 else -(z - sign(z) * l1) / ((beta + sqrt(n)) / lr + l2)

    Each step solves for p anew, from z and n, which start at zero. So the first step discards most
    of a weight's first value: use it for weights that start at zero. Lowering lr shrinks the
    weights with it, but a step with lr = 0 changes nothing. A weight that you overwrite goes most
    of the way back at its next update. PyTorch has no FTRL.

    A rate within 1e-12 of zero counts as zero. n stops at the largest float, so a gradient above
    about 1e19 gives a finite but inexact weight. There is no `state_dtype`, as the rounding errors
    of z and n would stay in the weights.

    >>> import torch
    >>> p = torch.nn.Parameter(torch.zeros(3))
    >>> p.grad = torch.tensor([3.0, -7.0, 0.5])
    >>> FTRL([p], lr=1.0, l1=1.0).step()
    >>> p.tolist()
    [-0.5, 0.75, 0.0]
    """

    _rule = _Rule("FTRL", mark="l1")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.05,
        beta: float = 1.0,
        l1: float = 0.0,
        l2: float = 0.0,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        **options: Unpack[HintedOptions],
    ) -> None:
        options.pop("foreach", None)
        super().__init__(params, settings_in(locals()), **options)  # type: ignore[misc]
