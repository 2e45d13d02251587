"""The calls around the step, beside what a user of PyTorch would write."""

import copy
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.survey import models, steps
from benchmarks.survey.cases import Contest, product
from benchmarks.survey.models import PRECISIONS
from stepwell import optim
from stepwell._bench import gradients


class _Setting:
    """Our model and the peer's. Beside 16-bit weights, the peer trains masters in fp32."""

    def __init__(self, shapes: list[models.Shape], precision: str, workload: str) -> None:
        self.mode, self._workload = PRECISIONS[precision], workload
        self.params = models.parameters(shapes, self.mode.dtype)
        self.model = torch.nn.ParameterList(self.params)
        self.masters = models.parameters(shapes, torch.float32)
        is_plain = self.mode.dtype == torch.float32
        self.weights = self.masters if is_plain else models.parameters(shapes, self.mode.dtype)
        self.peer_model = torch.nn.ParameterList(self.weights)

    def ours(self, rule: str = "AdamW", **options: Any) -> Any:
        groups = models.grouped(self.params, self._workload)
        optimizer = steps.optimizer_of(optim, rule, groups, **self.mode.options, **options)
        optimizer.step()
        return optimizer

    def theirs(self, rule: str = "AdamW") -> Any:
        groups = models.grouped(self.masters, self._workload)
        options = {"fused": True} if rule == "AdamW" else {}
        optimizer = steps.optimizer_of(steps.peer_library(rule), rule, groups, **options)
        optimizer.step()
        return optimizer

    def peer_dict(self, values: list[Tensor]) -> dict[str, Tensor]:
        names = self.peer_model.state_dict()
        return {name: value.detach().clone() for name, value in zip(names, values, strict=True)}


def _first_step(setting: _Setting) -> Contest:
    return Contest(setting.ours, {"PyTorch fused": setting.theirs})


def _zero_grad(setting: _Setting) -> Contest:
    def call(optimizer: Any, params: list[Tensor]) -> Callable[[], None]:
        pairs = list(zip(params, gradients(params), strict=True))

        def run() -> None:
            for param, grad in pairs:
                param.grad = grad
            optimizer.zero_grad()

        return run

    peer = call(setting.theirs(), setting.masters)
    return Contest(call(setting.ours(), setting.params), {"PyTorch": peer})


def _state_dict(setting: _Setting) -> Contest:
    return Contest(setting.ours().state_dict, {"PyTorch": setting.theirs().state_dict})


def _load_state_dict(setting: _Setting) -> Contest:
    """Our load copies the tensors. PyTorch's shares them, so its caller has to copy."""
    ours, theirs = setting.ours(), setting.theirs()
    own, other = copy.deepcopy(ours.state_dict()), theirs.state_dict()

    def copy_and_load() -> None:
        state = {i: {key: t.clone() for key, t in s.items()} for i, s in other["state"].items()}
        theirs.load_state_dict(other | {"state": state})

    return Contest(lambda: ours.load_state_dict(own), {"clone, PyTorch": copy_and_load})


def _masters_out(setting: _Setting) -> Contest:
    ours = setting.ours()
    peer = {"clone": lambda: setting.peer_dict(setting.masters)}
    return Contest(lambda: ours.master_state_dict(setting.model), peer)


def _masters_in(setting: _Setting) -> Contest:
    ours, values = setting.ours(), setting.peer_dict(setting.masters)

    @torch.no_grad()
    def load() -> None:
        setting.peer_model.load_state_dict(values)
        torch._foreach_copy_(setting.masters, list(values.values()))

    return Contest(lambda: ours.load_master_state_dict(setting.model, values), {"copy": load})


def _ema_state_dict(setting: _Setting) -> Contest:
    ours = setting.ours(ema_decay=0.999)
    peer = {"clone": lambda: setting.peer_dict(setting.masters)}
    return Contest(lambda: ours.ema_state_dict(setting.model), peer)


def _averaged(setting: _Setting) -> Contest:
    ours = setting.ours(ema_decay=0.999)
    averages = [p.detach().clone() for p in setting.masters]

    def swap() -> None:
        with ours.averaged():
            pass

    @torch.no_grad()
    def copy_in_and_out() -> None:
        kept = [p.clone() for p in setting.weights]
        torch._foreach_copy_(setting.weights, averages)
        torch._foreach_copy_(setting.weights, kept)

    return Contest(swap, {"clone, copy, copy": copy_in_and_out})


def _eval_and_train(setting: _Setting) -> Contest:
    ours, theirs = setting.ours("schedule-free"), setting.theirs("schedule-free")
    peer = {"schedulefree": lambda: (theirs.eval(), theirs.train())}
    return Contest(lambda: (ours.eval(), ours.train()), peer)


_CALLS = {
    "first step": _first_step,
    "zero_grad": _zero_grad,
    "state_dict": _state_dict,
    "load_state_dict": _load_state_dict,
    "master_state_dict": _masters_out,
    "load_master_state_dict": _masters_in,
    "ema_state_dict": _ema_state_dict,
    "averaged": _averaged,
    "eval and train": _eval_and_train,
}


def _call(chance: random.Random, call: str, precision: str, workload: str) -> Contest:
    return _CALLS[call](_Setting(models.shapes_of(workload, chance), precision, workload))


def _exists(call: str, precision: str, workload: str) -> bool:
    mode = PRECISIONS[precision]
    if "master" in call:
        return mode.has_master
    return not (mode.state_dtype and call == "eval and train")


CASES = product(
    _call,
    "around the step",
    _CALLS,
    ("fp32", "bf16 with master", "fp16 with master", "bf16 without master and 8-bit state"),
    models.WORKLOADS,
    exists=_exists,
)
