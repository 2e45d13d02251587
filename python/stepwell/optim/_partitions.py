"""DeepSpeed replaces a group's parameters by flat fp32 partitions, and steps one at a time.

A rule that works element by element does not notice. Anything that needs all gradients at once,
whole matrices or the model's own weights cannot be right there, and is refused.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from stepwell._process_groups import is_running
from stepwell.optim import _tables
from stepwell.optim._options import Group

_ELEMENTWISE = ("SGD", "Adam", "AdamW", "RMSprop", "Lion", "FTRL")
_INSTEAD = {
    "max_grad_norm": "set gradient_clipping in its config",
    "skip_nonfinite": "it skips overflows by itself",
    "loss_scale": "set fp16.loss_scale in its config",
    "ema_decay": "it would average partitions, and not the model",
}


class Partitions:
    """Remembers what kinds of parameter the optimizer was given."""

    def __init__(self) -> None:
        self._had_parameters = self._had_tables = False

    def note(self, group: Group) -> None:
        self._had_parameters |= any(isinstance(p, torch.nn.Parameter) for p in group["params"])
        self._had_tables |= bool(_tables.links_in([group]))

    def are_in(self, groups: list[Group]) -> bool:
        """The partitions are plain tensors. Under ZeRO 3, the groups are empty between steps."""
        if not (self._had_parameters and "deepspeed" in sys.modules):
            return False
        return not any(isinstance(p, torch.nn.Parameter) for g in groups for p in g["params"])

    def _obstacles(self, rule: str, groups: list[Group], in_backward: bool) -> Iterator[str]:
        if rule == "Adagrad":
            yield "Stepwell's Adagrad, which it would replace; pass torch.optim.Adagrad"
        if rule not in _ELEMENTWISE:
            yield f"{rule}; use a rule that works element by element, such as AdamW, or FSDP2"
        if self._had_tables:
            yield "a table; give it an optimizer of its own"
        if in_backward:
            yield "in_backward=True; it reduces and frees the gradients by itself"
        for name, advice in _INSTEAD.items():
            if any(group.get(name) not in (None, False) for group in groups):
                yield f"{name}; {advice}"

    def check(self, rule: str, groups: list[Group], in_backward: bool) -> None:
        if obstacle := next(self._obstacles(rule, groups, in_backward), None):
            raise ValueError(f"DeepSpeed steps flat partitions, which rules out {obstacle}")


def with_own_seed(groups: list[Group], state: Mapping[Any, Any]) -> list[Group]:
    """Each partition is parameter 0 of its step, so all would round with the same random draws."""
    first = next((p for group in groups for p in group["params"]), None)
    number = next((i for i, param in enumerate(state) if param is first), len(state))
    offset = (number << 32) + (dist.get_rank() << 48 if is_running() else 0)
    return [group | {"seed": group.get("seed", 0) + offset} for group in groups]
