"""The dense step in other libraries. Each function builds one library's step for a workload."""

import contextlib
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from benchmarks import fallbacks
from stepwell import _bench
from stepwell._bench import gradients, make_parameters
from stepwell._timing import Comparison, Step, alternate, compare


class Peer(NamedTuple):
    name: str
    package: str
    build: Callable[[str], Step]  # Takes the name of a workload.

    def compare_with(self, ours: Step, workload: str, seconds: float) -> Comparison:
        """Raises `Unavailable` if this peer cannot run at its best."""
        fallbacks.require_installed(self.package)
        _bench.check_pytorch()
        with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed prints as it compiles itself.
            return compare(ours, self.build(workload), seconds)


def fastest(steps: Sequence[Step]) -> Step:
    """The step with the lowest median time."""
    medians = [statistics.median(times) for times in alternate(steps, 0.5)]
    return steps[medians.index(min(medians))]


def _fused_sgd(workload: str) -> Step:
    return torch.optim.SGD(make_parameters(workload, torch.float32), momentum=0.9, fused=True).step


def _unscale_clip_and_step(workload: str) -> Step:
    params = make_parameters(workload, torch.float32)
    optimizer = torch.optim.AdamW(params, fused=True)
    # PyTorch rewrites the gradients in place, and the benchmark reuses them. A scale below 1 makes
    # unscaling enlarge them and clipping shrink them again, so they never become subnormal.
    scaler = torch.amp.GradScaler("cpu", init_scale=0.5, growth_interval=2**30)
    scaler.scale(torch.ones(()))

    def step() -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()

    return step


def _with_or_without_foreach(optimizer: torch.optim.Optimizer) -> Step:
    """For an optimizer that has no fused step: the faster of its two others."""

    def step(foreach: bool) -> None:
        optimizer.param_groups[0]["foreach"] = foreach
        optimizer.step()

    return fastest([partial(step, False), partial(step, True)])


def _rmsprop(workload: str) -> Step:
    return _with_or_without_foreach(torch.optim.RMSprop(make_parameters(workload, torch.float32)))


def _schedule_free(workload: str) -> Step:
    import schedulefree

    optimizer = schedulefree.AdamWScheduleFree(make_parameters(workload, torch.float32))
    optimizer.train()
    return _with_or_without_foreach(optimizer)


def _fused_adamw_and_ema(workload: str) -> Step:
    params = make_parameters(workload, torch.float32)
    optimizer = torch.optim.AdamW(params, fused=True)
    averages = [p.detach().clone() for p in params]

    @torch.no_grad()
    def step() -> None:
        optimizer.step()
        torch._foreach_lerp_(averages, params, 0.001)

    return step


def _deepspeed(workload: str) -> Step:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    fallbacks.check_deepspeed()
    params = make_parameters(workload, torch.float32)
    step: Step = DeepSpeedCPUAdam(params, weight_decay=0.01).step
    return step


def _paddle(workload: str, *, momentum: bool) -> Step:
    import paddle

    fallbacks.check_paddle()
    source = make_parameters(workload, torch.float32)
    params = [paddle.to_tensor(p.detach().numpy()) for p in source]
    grads = [paddle.to_tensor(g.numpy()) for g in gradients(source)]
    m = [paddle.zeros_like(p) for p in params]
    if momentum:
        # With a rate for each tensor, Paddle runs a vectorised loop over each. With one shared rate
        # it runs its GPU kernel on the CPU, which visits every tensor for every element's index.
        lr = [paddle.full([1], 1e-3) for _ in params]
        return lambda: paddle._C_ops.merged_momentum_(
            params, grads, m, lr, None, 0.9, False, [], [], False, 1.0
        )
    v = [paddle.zeros_like(p) for p in params]
    lr, pow1, pow2 = ([paddle.full([1], x) for _ in params] for x in (1e-3, 0.9, 0.999))
    return lambda: paddle._C_ops.merged_adam_(
        params, grads, lr, m, v, None, pow1, pow2, None, 0.9, 0.999, 1e-8, False, False, False
    )


FUSED_ADAMW = Peer("PyTorch fused, fp32", "torch", _bench.fused_adamw)
FUSED_SGD = Peer("PyTorch fused, fp32", "torch", _fused_sgd)
CLIP = Peer("PyTorch clip, fused", "torch", _bench.clip_and_fused_adamw)
UNSCALE_CLIP = Peer("PyTorch unscale, clip, fused", "torch", _unscale_clip_and_step)
MASTERS = Peer("PyTorch copy, clip, fused, copy", "torch", _bench.step_through_masters)
RMSPROP = Peer("PyTorch", "torch", _rmsprop)
SCHEDULE_FREE = Peer("schedulefree", "schedulefree", _schedule_free)
FUSED_ADAMW_AND_EMA = Peer("PyTorch fused, foreach lerp", "torch", _fused_adamw_and_ema)
DEEPSPEED = Peer("DeepSpeed CPUAdam", "deepspeed", _deepspeed)
PADDLE_ADAM = Peer("Paddle merged_adam", "paddle", lambda w: _paddle(w, momentum=False))
PADDLE_MOMENTUM = Peer("Paddle merged_momentum", "paddle", lambda w: _paddle(w, momentum=True))
