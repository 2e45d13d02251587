"""Refuses what would be silently wrong with `in_backward=True`. Each error names a way out."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell import _torch_private
from stepwell._process_groups import is_running
from stepwell._tensors import is_dtensor, local
from stepwell._wrapping import run_around

if TYPE_CHECKING:
    from stepwell.optim._base import Optimizer
    from stepwell.optim._in_backward import BackwardHooks

_living: weakref.WeakSet[BackwardHooks] = weakref.WeakSet()
# A callback for each running backward pass whose loss a GradScaler has scaled. Only the pass holds
# it, so it goes when the pass ends, even by an exception.
_scaled_passes: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()


def claim(hooks: BackwardHooks) -> None:
    """Stops older optimizers of the same parameters, which a scheduler may have kept alive."""
    for other in list(_living):
        if other is not hooks and other.shares_parameters_with(hooks):
            other.stop(superseded=True)
    _living.add(hooks)


def check_parameters(params: list[Tensor], optimizer: Optimizer) -> None:
    """At the start of a step, before any write."""
    addresses = [local(p).data_ptr() for p in params if local(p).numel()]
    if len(set(addresses)) < len(addresses):
        raise ValueError("step: two parameters share their memory; tie them as one Parameter")
    if not is_running():
        return
    if any(map(_torch_private.is_flattened_by_fsdp, params)):
        raise RuntimeError(
            "in_backward=True would take FullyShardedDataParallel's gradients before they are "
            "reduced; use fully_shard, or leave in_backward off"
        )
    if dist.get_world_size(optimizer._process_group) > 1 and not all(map(is_dtensor, params)):
        raise RuntimeError(
            "in_backward=True would take this rank's gradients before DDP or anything else has "
            "reduced them; shard all parameters with fully_shard, or leave in_backward off. If "
            "each rank trains a model of its own, pass a process_group of only this rank"
        )
    if not optimizer._books.has_ruled_out_ddp:  # Looking for it is slow.
        if _torch_private.ddp_of([p for p in params if not is_dtensor(p)])[0] is not None:
            raise RuntimeError(
                "in_backward=True cannot work under DDP, even on one rank, as DDP puts the "
                "gradients back; use the model without it, or leave in_backward off"
            )
        optimizer._books.has_ruled_out_ddp = True


def check_backward_pass() -> None:
    """Before the running pass updates a weight."""
    if _scaled_passes:
        refuse_grad_scaler()
    if _torch_private.backward_retains_graph():
        raise RuntimeError(
            "in_backward=True would change weights that a graph with retain_graph=True or "
            "create_graph=True still needs; run this backward() within optimizer.no_step(), or add "
            "the losses up and call it once"
        )


def refuse_second_gradient(name: str) -> NoReturn:
    raise RuntimeError(
        f"in_backward=True: {name} has a second gradient before step(), which was dropped. To "
        "accumulate, run every backward() but the last within optimizer.no_step(), and likewise "
        "one that is meant for another optimizer, as in a GAN. If parts of the model share it "
        "under activation checkpointing, pass use_reentrant=False. If the last iteration was "
        "interrupted, call step() to end it. If this optimizer is no longer in use, delete it"
    )


def refuse_discarding() -> NoReturn:
    raise RuntimeError(
        "zero_grad: in_backward=True has already updated the weights with these gradients; call "
        "step() to end that iteration. Run a backward() whose gradients are not meant for this "
        "optimizer, as in a GAN, within optimizer.no_step()"
    )


def refuse_grad_scaler() -> NoReturn:
    raise RuntimeError(
        "in_backward=True cannot work under a GradScaler, whose scale comes too late for the "
        "updates; pass loss_scale=DynamicLossScale() to the optimizer, and use its scale()"
    )


def _clip(function: Callable[..., Any], parameters: Any, *arguments: Any, **keywords: Any) -> Any:
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if any(hooks.has_taken_any(params) for hooks in list(_living)):
        raise RuntimeError(
            "in_backward=True has already used and freed these gradients, so they cannot be "
            "clipped or measured here; pass max_grad_norm to the optimizer and read its grad_norm, "
            "and in a trainer use stepwell.trainers.attach"
        )
    return function(params, *arguments, **keywords)


def _clip_by_method(method: Any, owner: object, *arguments: Any, **keywords: Any) -> Any:
    return _clip(functools.partial(method, owner), *arguments, **keywords)


_wrap_once = functools.cache(run_around)


def _note_scaled_pass(_: Tensor) -> None:
    def at_end() -> None:
        _scaled_passes.clear()

    _scaled_passes.add(at_end)
    _torch_private.after_backward(at_end)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _scale(method: Any, scaler: Any, *arguments: Any, **keywords: Any) -> Any:
    scaled = method(scaler, *arguments, **keywords)
    if _living and scaler.is_enabled():
        for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
            if isinstance(loss, Tensor) and loss.requires_grad:
                loss.register_hook(_note_scaled_pass)
    return scaled


def watch_grad_scalers() -> None:
    """An optimizer would learn of a GradScaler only in `step()`, with its weights ruined."""
    _wrap_once(torch.amp.GradScaler, "scale", _scale)


def watch_clipping() -> None:
    """The usual ways to clip would find no gradients, and return as if they had clipped."""
    for name in ("clip_grad_value_", "clip_grads_with_norm_"):
        _wrap_once(torch.nn.utils, name, _clip)
    _wrap_once(*_torch_private.CLIPPING_HALF_OF_CLIP_GRAD_NORM, _clip)
    # Transformers clips through this, which leaves out parameters that have no gradient.
    if accelerator := getattr(sys.modules.get("accelerate"), "Accelerator", None):
        _wrap_once(accelerator, "clip_grad_norm_", _clip_by_method)
