"""Keeps tensors on GPUs in their place through a load, where others hold them.

A CUDA graph replays with the addresses that it has captured, and the user fills a setting's tensor.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell._tensors import local
from stepwell.optim._options import Group


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(param: Tensor) -> None:
    if param.is_cuda and is_capturing():
        raise ValueError(
            "a CUDA graph would make the optimizer's state anew at each replay; "
            "take one step before the capture"
        )


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and local(value).is_cuda


def replace_gpu_settings(
    own: Group, group: Group, spared: tuple[str, ...], by: Callable[[str, Tensor, Any], object]
) -> None:
    """Where `own` has a number on a GPU, `group` gets `by(key, that tensor, its own value)`."""

    def replaced(key: str, old: Any, new: Any) -> object:
        if type(old) in (tuple, list) and type(new) in (tuple, list) and len(old) == len(new):
            return type(new)(replaced(key, *pair) for pair in zip(old, new, strict=True))
        return by(key, old, new) if _is_on_gpu(old) and old.numel() == 1 else new

    if torch.cuda.is_initialized():
        for key in (own.keys() & group).difference(spared, ("params", "param_names")):
            group[key] = replaced(key, own[key], group[key])


def _captured_state(
    optimizer: torch.optim.Optimizer, loaded: Mapping[Tensor, Any]
) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """Each tensor that a graph may use, after the place in `loaded` that has its new value."""
    for number, param in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        state = loaded.get(param, {})
        for key, old in optimizer.state.get(param, {}).items():
            if not _is_on_gpu(old):
                continue
            new = state.get(key)
            if not isinstance(new, Tensor) or (new.dtype, new.shape) != (old.dtype, old.shape):
                raise ValueError(
                    f"load_state_dict: a CUDA graph has captured the {key} of parameter {number}, "
                    "and the checkpoint has none like it; load before the capture, or into a new "
                    "optimizer"
                )
            yield state, key, old


def load_in_place(
    optimizer: torch.optim.Optimizer,
    loaded: Mapping[str, Any],
    spared: tuple[str, ...],
    is_captured: bool,
) -> None:
    """Copies the settings of `loaded`, and its state if `is_captured`, into the optimizer's tensors
    on GPUs. `loaded` then holds those tensors. The groups' keys in `spared` are left as they are.
    """
    settings: dict[Tensor, Tensor] = {}  # The new value of each. Groups may share one.

    def keep(key: str, old: Tensor, new: Any) -> Tensor | None:
        if new is None:
            return None
        value = torch.full((), float(new), dtype=old.dtype, device="cpu")
        if not settings.setdefault(old, value).allclose(value, 0, 0, equal_nan=True):
            raise ValueError(
                f"load_state_dict: one tensor is the {key} of several groups, and the checkpoint "
                "has different values for them; give each group a tensor of its own"
            )
        return old

    for own, group in zip(optimizer.param_groups, loaded["param_groups"], strict=False):
        replace_gpu_settings(own, group, spared, keep)
    for state, key, old in list(_captured_state(optimizer, loaded["state"]) if is_captured else ()):
        local(old).detach().copy_(local(state[key]).detach())
        state[key] = old
    for old, value in settings.items():
        old.detach().fill_(value.item())
