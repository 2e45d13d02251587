import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepwell.optim import _tables
from stepwell.optim._base import Optimizer
from stepwell.optim._call import Call
from stepwell.optim._contents import Rule
from stepwell.optim._options import Group, Options, require, settings_in


class Adagrad(Optimizer, torch.optim.Adagrad):  # type: ignore[override]
    """Adagrad, with the arguments of `torch.optim.Adagrad`. At a parameter's step t:

        g   = grad + weight_decay * p
        sum = sum + g * g
        p   = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(sum) + eps)

    Unlike PyTorch's, it makes a parameter's state at its first gradient, takes weight decay with
    sparse gradients, and lets each group have its own `initial_accumulator_value`.
    With `rowwise=True`, a group's tables keep one sum per row; its dense weights are unaffected.

    >>> import torch
    >>> embedding = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    >>> optimizer = Adagrad(embedding.parameters(), lr=0.5, lazy=True)
    >>> embedding(torch.tensor([1, 1])).sum().backward()
    >>> optimizer.step()
    >>> embedding.weight.flatten().tolist()
    [0.0, -0.5, 0.0]
    """

    _rule = Rule("Adagrad", mark="lr_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        rowwise: bool = False,
        **options: Unpack[Options],
    ) -> None:
        require(eps >= 0, "epsilon value", eps)
        super().__init__(params, settings_in(locals()), **options)

    @property
    def defaults(self) -> Group:
        """DeepSpeed's ZeRO reads these to build PyTorch's Adagrad in the place of this one."""
        groups = vars(self).get("param_groups", [])
        if any(group["params"] for group in groups) and self._parts.partitions.are_in(groups):
            self._check_for_partitions()
        defaults: Group = vars(self)["defaults"]
        return defaults

    @defaults.setter
    def defaults(self, defaults: Group) -> None:
        vars(self)["defaults"] = defaults

    def share_memory(self) -> None:
        """Makes all state now, in shared memory, for processes that train one model together."""
        call = Call(self._contents("share_memory"))
        for member in call.contents.members():
            if _tables.is_handle(member.param):
                raise ValueError("share_memory: a table cannot be shared between processes")
            for key, value in call.prepare_state(*member).items():
                if key != "step":
                    value.share_memory_()
        for write in call.pending_writes:
            write()
