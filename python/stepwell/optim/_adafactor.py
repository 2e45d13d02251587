import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepwell import _torch_private
from stepwell.optim import _tables
from stepwell.optim._base import Optimizer
from stepwell.optim._contents import Rule
from stepwell.optim._options import Group, Options, settings_in


class AdafactorRule(Rule):
    """For both dialects."""

    def check_new(self, group: Group, first: Group) -> None:
        if any(map(_tables.is_handle, group["params"])):
            raise ValueError("Adafactor cannot train a table; give it another rule, in a Combined")
        if group.get("state_dtype") not in (None, torch.float32, torch.float64):
            raise ValueError("Adafactor keeps its state in full precision; leave out state_dtype")

    def check_step(self, index: int, group: Group) -> None:
        if any(map(_torch_private.is_flattened_by_fsdp, group["params"])):
            raise ValueError(
                "step: Adafactor needs the rows and columns of each weight, which "
                "FullyShardedDataParallel has flattened; use fully_shard"
            )


class Adafactor(Optimizer, torch.optim.Adafactor):
    """Adafactor, with the arguments and state of `torch.optim.Adafactor`. At step t:

        R = R + t^beta2_decay * (mean of grad^2 by row - R);  C likewise, by column
        U = grad / max(sqrt(R C / max(mean(R), eps[0])), eps[0])
        rate = min(lr, 1 / sqrt(t)) * max(rms(p), eps[1])
        p = p * (1 - lr * weight_decay) - rate * U / max(1, rms(U) / d)

    Rows and columns are those of the last two dimensions. A vector keeps a whole second moment.

    16-bit weights get the formula of fp32: the state is in fp32, and `eps[0]=None` is the epsilon
    of fp32, where PyTorch takes that of the weight's type. Under `fully_shard` the result is that
    of the whole matrix, for up to two small all-reduces for each weight.

    >>> import torch
    >>> p = torch.nn.Parameter(torch.ones(2, 2))
    >>> p.grad = torch.tensor([[1.0, -2.0], [3.0, 6.0]])
    >>> Adafactor([p], lr=0.5).step()
    >>> p.data.round(decimals=3)
    tensor([[0.5000, 1.5000],
            [0.5000, 0.5000]])
    """

    _rule = AdafactorRule("Adafactor", mark="beta2_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if not beta2_decay <= 0:
            raise ValueError(f"beta2_decay should be <= 0 but is: {beta2_decay}")
        if eps[0] is not None and not eps[0] >= 0:
            raise ValueError(f"epsilon1 should be >= 0 but is: {eps[0]}")
        if not d >= 1:
            raise ValueError(f"Clipping threshold d should be >= 1 but is: {d}")
        super().__init__(params, settings_in(locals()), **options)
