"""Questions to torch.distributed that optimizers, modules and sharded tables all ask."""

import torch
import torch.distributed as dist

_IS_BUILT_IN = dist.is_available()


def is_running() -> bool:
    return _IS_BUILT_IN and dist.is_initialized()


def has_several_ranks() -> bool:
    """Whether this process is one of several ranks of `torch.distributed`."""
    return is_running() and dist.get_world_size() > 1


def device_of(group: "dist.ProcessGroup") -> torch.device:
    """Where a group takes its messages: on the host wherever it can."""
    backends = str(dist.get_backend_config(group))
    return torch.device("cpu" if "cpu:" in backends else "cuda")
