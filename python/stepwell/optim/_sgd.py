import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepwell.optim._base import Optimizer
from stepwell.optim._contents import Rule
from stepwell.optim._options import Options, require, settings_in


class SGD(Optimizer, torch.optim.SGD):  # type: ignore[override]
    """Stochastic gradient descent, with the arguments of `torch.optim.SGD`.

        g = grad + weight_decay * p
        u = momentum * u + (1 - dampening) * g      u = g at the first step
        p = p - lr * u                              Nesterov: p - lr * (g + momentum * u)

    The state has a `step` too where dampening or stochastic rounding needs one. The buffer of a
    sparse gradient is dense.

    >>> import torch
    >>> p = torch.nn.Parameter(torch.zeros(2))
    >>> optimizer = SGD([p], lr=1.0, max_grad_norm=1.0)
    >>> p.grad = torch.tensor([30.0, -40.0])
    >>> optimizer.step()
    >>> p.data, optimizer.grad_norm.item()
    (tensor([-0.6000,  0.8000]), 50.0)
    """

    _rule = Rule("SGD", mark="dampening")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        require(0 <= dampening <= 1, "dampening value", dampening)
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(params, settings_in(locals()), **options)
