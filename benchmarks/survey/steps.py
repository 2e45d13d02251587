"""The step of stepwell.optim: each rule, precision, layout, workload and option."""

import functools
import importlib
import inspect
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import fallbacks
from benchmarks.survey import models
from benchmarks.survey.cases import Contest, product
from benchmarks.survey.models import CONTIGUOUS, EMBEDDING, PRECISIONS, SPARSE
from stepwell import optim
from stepwell._bench import gradients
from stepwell._timing import Step


class Rule(NamedTuple):
    name: str  # Of the class, ours and the peer's.
    settings: Mapping[str, Any] = {}
    peer: str | None = "torch.optim"


RULES = {
    "SGD": Rule("SGD"),
    "SGD with momentum": Rule("SGD", {"momentum": 0.9}),
    "Adam": Rule("Adam"),
    "AdamW": Rule("AdamW"),
    "AMSGrad": Rule("AdamW", {"amsgrad": True}),
    "Adagrad": Rule("Adagrad"),
    "RMSprop": Rule("RMSprop"),
    "centered RMSprop": Rule("RMSprop", {"centered": True, "momentum": 0.9}),
    "Lion": Rule("Lion", peer=None),
    "FTRL": Rule("FTRL", peer=None),
    "schedule-free": Rule("AdamWScheduleFree", peer="schedulefree"),
    "Adafactor": Rule("Adafactor"),
    "Muon": Rule("Muon"),
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "clipping": {"max_grad_norm": 1.0},
    "EMA": {"ema_decay": 0.999},
}


def optimizer_of(library: Any, rule: str, groups: Any, **options: Any) -> Any:
    name, settings, _ = RULES[rule]
    optimizer = getattr(library, name)(groups, **settings, **options)
    if rule == "schedule-free":
        optimizer.train()
    return optimizer


def peer_library(rule: str) -> Any:
    name = RULES[rule].peer
    assert name is not None
    fallbacks.require_installed(name)
    return importlib.import_module(name)


def _peer_step(
    build: Callable[[list[Tensor]], Any], params: list[Tensor], option: str, *, copies: bool
) -> Step:
    """A step in plain PyTorch. With `copies` it updates fp32 masters, and copies them back."""
    trained = params
    if copies:
        trained = [torch.nn.Parameter(p.detach().float()) for p in params]
        for master in trained:
            master.grad = torch.empty_like(master)
    optimizer, given, used = build(trained), gradients(params), gradients(trained)
    averages = [p.detach().clone() for p in trained] if option == "EMA" else []

    @torch.no_grad()
    def step() -> None:
        if copies:
            torch._foreach_copy_(used, given)
        if option == "clipping":
            torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        if averages:
            torch._foreach_lerp_(averages, trained, 0.001)
        if copies:
            torch._foreach_copy_(params, trained)

    step_alone: Step = optimizer.step
    return step if copies or option != "plain" else step_alone


def _late(build: Callable[[], Step]) -> Step:
    """Builds the step at its first call, where a peer's refusal of the case is expected."""
    built = functools.cache(build)
    return lambda: built()()


def _after_conversion(params: list[Tensor], build: Callable[[], Step]) -> Step:
    """First gives each gradient its weight's type and layout, as fused steps assume."""
    given = gradients(params)
    for param in params:
        param.grad = None
        param.grad_dtype = param.dtype
        param.grad = torch.empty_like(param)
    pairs, inner = list(zip(gradients(params), given, strict=True)), build()

    def step() -> None:
        for target, grad in pairs:
            target.zero_().add_(grad) if grad.is_sparse else target.copy_(grad)
        inner()

    return step


def _peers(
    rule: str, precision: str, layout: str, workload: str, option: str, shapes: list[models.Shape]
) -> dict[str, Step]:
    library, mode = peer_library(rule), PRECISIONS[precision]
    known = inspect.signature(getattr(library, RULES[rule].name)).parameters
    ways = {way: {way: True} for way in ("fused", "foreach") if way in known}
    ways["loop"] = {"foreach": False} if "foreach" in known else {}
    # A fused step refuses complex weights, and takes any weight to be dense.
    if mode.dtype.is_complex or (layout == "gaps" and not mode.has_master):
        ways.pop("fused", None)

    def peer(way: str, converts: bool) -> Step:
        def build(trained: list[Tensor]) -> Any:
            groups = models.grouped(trained, workload)
            if way == "SparseAdam":
                return torch.optim.SparseAdam(groups)
            return optimizer_of(library, rule, groups, **ways[way])

        params = models.parameters(shapes, mode.dtype, layout)
        make = functools.partial(_peer_step, build, params, option, copies=mode.has_master)
        return _after_conversion(params, make) if converts else make()

    is_odd = layout in (*SPARSE, "transposed gradient", "fp32 gradient")
    converted = list(ways)[:1] if is_odd and (layout in SPARSE or not mode.has_master) else []
    direct = [way for way in ways if not (converted and way == "fused")]
    if layout == SPARSE[1] and rule == "Adam":
        direct.append("SparseAdam")
    steps = {way: functools.partial(peer, way, False) for way in direct}
    steps |= {f"convert, {way}": functools.partial(peer, way, True) for way in converted}
    return {f"{library.__name__} {way}": _late(build) for way, build in steps.items()}


def _step(
    chance: random.Random, rule: str, precision: str, layout: str, workload: str, option: str
) -> Contest:
    mode, shapes = PRECISIONS[precision], models.shapes_of(workload, chance)
    if rule == "Muon":
        shapes = [shape for shape in shapes if len(shape) == 2]
    if layout == "channels_last":
        shapes = models.as_convolutions(shapes)

    def ours(layout: str) -> Any:
        groups = models.grouped(models.parameters(shapes, mode.dtype, layout), workload)
        lazy = {"lazy": True} if layout == SPARSE[1] else {}
        return optimizer_of(optim, rule, groups, **mode.options, **_OPTIONS[option], **lazy)

    optimizer, has_peer = ours(layout), RULES[rule].peer is not None
    peers = _peers(rule, precision, layout, workload, option, shapes) if has_peer else {}
    if layout in (CONTIGUOUS, "fp32 gradient") and not has_peer:
        return Contest(optimizer.step, peers, models.memory_traffic(optimizer))
    has_limit = layout not in (CONTIGUOUS, "fp32 gradient", *SPARSE) or not has_peer
    limits = {"the same, contiguous": ours(CONTIGUOUS).step} if has_limit else {}
    return Contest(optimizer.step, peers, limits)


def _exists(rule: str, precision: str, layout: str, workload: str, option: str) -> bool:
    mode, is_lazy = PRECISIONS[precision], layout == SPARSE[1]
    takes_matrices = rule in ("Adafactor", "Muon")
    return not (
        (layout == "fp32 gradient" and mode.dtype.itemsize > 2)
        or (workload == EMBEDDING and layout not in SPARSE)
        or (mode.state_dtype and rule in ("SGD", "FTRL", "schedule-free", "Adafactor"))
        or (is_lazy and (option == "EMA" or rule == "schedule-free"))
        or (takes_matrices and (mode.dtype.is_complex or layout in SPARSE))
        # Large products take seconds, and benchmarks/muon.py times them.
        or (rule == "Muon" and (workload == "large" or layout == "channels_last"))
    )


CASES = product(
    _step,
    "PyTorch",
    RULES,
    PRECISIONS,
    models.LAYOUTS,
    [*models.WORKLOADS, EMBEDDING],
    _OPTIONS,
    exists=_exists,
)
