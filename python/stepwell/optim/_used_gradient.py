"""What `.grad` holds once a step inside backward has used it, so that no code misses that."""

import functools
from typing import Any

import torch
from torch import Tensor

from stepwell import _torch_private


class UsedGradient(Tensor):
    """It has the gradient's shape and no memory. Every operation on it raises."""

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"in_backward=True has already used and freed this gradient, which {function} needs.\n"
            "- To clip or measure, pass max_grad_norm, or use stepwell.trainers.attach.\n"
            "- In place of a GradScaler, pass loss_scale; in place of DDP, use fully_shard.\n"
            "- To accumulate, or for another optimizer's backward(), use optimizer.no_step().\n"
            "- Under activation checkpointing, pass use_reentrant=False.\n"
            "- To edit gradients, use register_hook.\n"
            "- If the last iteration was interrupted, call step() to end it."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that in_backward=True has used>"


def like(grad: Tensor) -> Tensor:
    return _shared(grad.shape, grad.dtype, grad.device)


@functools.lru_cache(maxsize=1024)
def _shared(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A new one for each gradient would lie beside it in the heap, and so keep glibc from giving
    its memory to the next gradient."""
    used: Tensor = _torch_private.without_memory(UsedGradient, shape, dtype, device)
    return used
