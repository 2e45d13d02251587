import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepwell.optim._base import Optimizer
from stepwell.optim._contents import Rule
from stepwell.optim._options import Options, if_set, require, settings_in


class RMSprop(Optimizer, torch.optim.RMSprop):
    """RMSprop, with the arguments of `torch.optim.RMSprop`.

        g = grad + weight_decay * p
        v = alpha * v + (1 - alpha) * g * g
        m = alpha * m + (1 - alpha) * g             only if centered; otherwise m = 0
        u = momentum * u + g / (sqrt(v - m * m) + eps)
        p = p - lr * u

    Unlike PyTorch's, it takes sparse gradients, and where rounding makes v - m * m negative it uses
    zero and not NaN. If centered, v and m stay in full precision whatever the `state_dtype`.

    >>> import torch
    >>> p = torch.nn.Parameter(torch.zeros(2))
    >>> p.grad = torch.tensor([8.0, -0.5])
    >>> RMSprop([p], lr=0.5, alpha=0.75, eps=0).step()
    >>> p.tolist()
    [-1.0, 1.0]
    """

    _rule = Rule("RMSprop", mark="centered")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        require(eps >= 0, "epsilon value", eps)
        require(0 <= alpha <= 1, "alpha value", alpha)
        super().__init__(params, settings_in(locals(), "fused") | if_set(fused=fused), **options)
