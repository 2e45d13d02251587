"""Keeps CUDA graphs valid. A replay runs no Python, and uses the addresses that it has captured."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell._tensors import local

_Holder = dict[str, Any]  # A group, or the state of one parameter.


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(param: Tensor) -> None:
    if param.is_cuda and is_capturing():
        raise ValueError(
            "a CUDA graph would make the optimizer's state anew at each replay; "
            "take one step before the capture"
        )


def _on_gpu(holder: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: v for key, v in holder.items() if isinstance(v, Tensor) and local(v).is_cuda}


def _fits(new: object, old: Tensor) -> bool:
    return isinstance(new, Tensor) and (new.dtype, new.shape) == (old.dtype, old.shape)


def _captured_tensors(
    optimizer: torch.optim.Optimizer, loaded: Mapping[str, Any], spared: tuple[str, ...]
) -> Iterator[tuple[_Holder, str, Tensor]]:
    """Each tensor that a graph may use, after the place in `loaded` that has its new value."""
    for own, group in zip(optimizer.param_groups, loaded["param_groups"], strict=True):
        for key, old in _on_gpu(own).items():
            if key in group and key not in spared:
                yield group, key, old
    params = (p for group in optimizer.param_groups for p in group["params"])
    for number, param in enumerate(params):
        state = loaded["state"].get(param, {})
        for key, old in _on_gpu(optimizer.state.get(param, {})).items():
            if not _fits(state.get(key), old):
                raise ValueError(
                    f"load_state_dict: a CUDA graph has captured the {key} of parameter {number}, "
                    "and the checkpoint has none like it; load before the capture, or into a new "
                    "optimizer"
                )
            yield state, key, old


@torch.no_grad()
def load_in_place(
    optimizer: torch.optim.Optimizer, loaded: Mapping[str, Any], spared: tuple[str, ...]
) -> None:
    """Copies the state and the settings of `loaded` into the optimizer's tensors on GPUs.

    `loaded` then holds those tensors. The groups' keys in `spared` are left as they are.
    """
    copies = list(_captured_tensors(optimizer, loaded, spared))
    rates: dict[int, float] = {}  # By id() of a setting's tensor, which groups may share.
    for holder, key, old in copies:
        if "params" in holder and rates.setdefault(id(old), new := float(holder[key])) != new:
            raise ValueError(
                f"load_state_dict: a CUDA graph has captured one tensor as the {key} of several "
                "groups, and the checkpoint has different values for them; load before the capture"
            )
    for holder, key, old in copies:
        if "params" in holder:
            old.fill_(rates[id(old)])
        else:
            local(old).copy_(local(holder[key]))
        holder[key] = old
