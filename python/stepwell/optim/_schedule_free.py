from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepwell.optim import _tables
from stepwell.optim._averages import SCHEDULE_FREE
from stepwell.optim._base import Optimizer
from stepwell.optim._contents import Rule
from stepwell.optim._options import Group, Options, if_set, require, settings_in

# What each group records of its steps, under the schedulefree package's keys.
_FIRST_PROGRESS = {"k": 0, "lr_max": -1.0, "weight_sum": 0.0, "scheduled_lr": 0.0}


class _Rule(Rule):
    def check_new(self, group: Group, first: Group) -> None:
        # With beta1 = 0, y is z and tells nothing of x.
        require(group["betas"][0] > 0, "beta parameter at index 0", group["betas"][0])
        if _tables.links_in([group]):
            raise ValueError(
                "AdamWScheduleFree cannot train a table; give that another rule, within Combined"
            )
        group["train_mode"] = first["train_mode"]

    def check_step(self, index: int, group: Group) -> None:
        if not group["train_mode"]:
            raise RuntimeError(
                "step: AdamWScheduleFree is in eval mode, so the gradients are not those of its "
                "training point; call optimizer.train() before the forward pass"
            )


class AdamWScheduleFree(Optimizer):
    """Schedule-free AdamW, with the arguments of the schedulefree package's. At step t:

        rate = lr * min(1, t / warmup_steps)
        v = beta2 * v + (1 - beta2) * grad * grad
        z = z - rate * (grad / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * y)
        x = the mean of z so far, in which step t counts as t^r * (the highest rate)^weight_lr_power
        y = beta1 * x + (1 - beta1) * z

    After `train()` the weights are y, and after `eval()` they are x. It starts as after `eval()`.
    Unlike the package's, it leaves the gradients alone, and `train()` restores y bit for bit,
    from a copy that the state holds in eval mode. z keeps full precision with any `state_dtype`.

    >>> import torch
    >>> p = torch.nn.Parameter(torch.zeros(1))
    >>> optimizer = AdamWScheduleFree([p], lr=1, betas=(0.5, 0), eps=0)
    >>> optimizer.train()
    >>> p.grad = torch.ones(1)
    >>> optimizer.step(), optimizer.step(), p.item()
    (None, None, -1.75)
    >>> optimizer.eval(), p.item()
    (None, -1.5)
    """

    _rule = _Rule(SCHEDULE_FREE, mark="weight_lr_power")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = settings_in(locals(), "maximize") | if_set(maximize=maximize)
        super().__init__(params, defaults | _FIRST_PROGRESS | {"train_mode": False}, **options)

    def train(self) -> None:
        """Sets the weights to the point that training goes on from."""
        self._switch(train=True)

    def eval(self) -> None:
        """Sets the weights to the average that is to be evaluated or published."""
        self._switch(train=False)
