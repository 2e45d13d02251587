import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepwell.optim._base import Optimizer
from stepwell.optim._contents import Rule
from stepwell.optim._options import SMALLEST, Group, Options, require, settings_in


class _Rule(Rule):
    def native_name(self, group: Group) -> str:
        return "AdamW" if group["decoupled_weight_decay"] else "Adam"

    def complete_loaded(self, group: Group) -> None:
        # AdamW stays so after loading Adam's checkpoint, as in PyTorch.
        group["decoupled_weight_decay"] |= self.name == "AdamW"


class Adam(Optimizer, torch.optim.Adam):  # type: ignore[override]
    """Adam, with the arguments of `torch.optim.Adam`. At a parameter's step t:

        g = grad + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g         amsgrad divides by the largest v so far
        p = p - lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    Unlike PyTorch's, it takes sparse gradients. With `amsgrad` and 8-bit moments, the largest v
    includes their rounding noise, so steps are somewhat smaller. With `rowwise=True`, a group's
    tables keep one v per row, of the mean of g * g; its dense weights are unaffected.

    >>> import torch
    >>> p = torch.nn.Parameter(torch.zeros(2))
    >>> optimizer = Adam([p], lr=0.1, skip_nonfinite=True)
    >>> p.grad = torch.tensor([1.0, torch.inf])
    >>> optimizer.step()
    >>> p.data, optimizer.skipped
    (tensor([0., 0.]), tensor(True))
    """

    _rule = _Rule("Adam", mark="amsgrad")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        rowwise: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = settings_in(locals()) | {"betas": tuple(betas)}
        require(eps >= 0, "epsilon value", eps)
        for index, beta in enumerate(betas):
            if isinstance(beta, Tensor) and beta.numel() != 1:
                raise ValueError(f"Tensor betas[{index}] must be 1-element")
            require(0 <= beta < 1, f"beta parameter at index {index}", beta)
        super().__init__(params, defaults, **options)


class AdamW(Adam, torch.optim.AdamW):  # type: ignore[override]
    """Adam with the decay taken out of the gradient, with the arguments of `torch.optim.AdamW`.

        p = p * (1 - lr * weight_decay)             before Adam's update

    Decay that is too small for a bf16 weight still adds up:

    >>> import torch
    >>> p = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    >>> optimizer = AdamW([p], lr=1e-3, weight_decay=0.1)
    >>> p.grad = torch.zeros_like(p)
    >>> optimizer.step()
    >>> p.item(), optimizer.master_weight(p)
    (1.0, tensor([0.9999]))
    """

    _rule = _Rule("AdamW", mark="amsgrad")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        rowwise: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, **settings_in(locals()), decoupled_weight_decay=True, **options)


class AdamW8bit(AdamW):
    """AdamW with 8-bit moments and no masters, for tools that import an optimizer by its name."""

    _presets = SMALLEST
