"""The parts of an optimizer that outlast a call. Each owns its state; none knows the optimizer."""

from collections.abc import Callable
from typing import Any

import torch

from stepwell import _native, _torch_private
from stepwell.optim._alarms import Alarms, LossScaling
from stepwell.optim._contents import Contents
from stepwell.optim._guard import Guard
from stepwell.optim._masters import Keeper
from stepwell.optim._options import STATE_DTYPES, Group
from stepwell.optim._partitions import Partitions
from stepwell.optim._ranks import Peers
from stepwell.optim._status import Status
from stepwell.optim._templates import Templates, make_state


class Parts:
    def __init__(self, peers: Peers) -> None:
        self.stepper = _native.Stepper(STATE_DTYPES)
        self.guard = Guard(self.stepper)
        self.status = Status()
        self.peers = peers
        self.masters = Keeper()
        self.loss_scaling = LossScaling()
        self.alarms = Alarms()
        self.is_captured = False  # A CUDA graph has captured a step, with the state's addresses.
        self.partitions = Partitions()
        self.templates = Templates()
        self.adopts_loaded_tensors = False  # Otherwise a load copies them.
        self.whole: Callable[[], Any] | None = None  # For a member, it gives the Combined.

    def restart(self, groups: list[Group]) -> None:
        """For groups and state that are new: after construction, copying and loading."""
        self.status = self.status.restarted(groups)
        self.alarms.skips_warned_of = self.status.skipped_streak
        self.masters.state_has_changed()

    def make_state(self, contents: Contents) -> None:
        make_state(contents)
        self.masters.state_has_changed(has_placeholders=True)

    def fetch_status(self, groups: list[Group]) -> None:
        """Waits for the GPUs, and raises what one has found wrong."""
        if self.status.on_device is not None:
            self.status.follow(groups)
            self.stepper.fetch_status(self.status)
        elif torch.cuda.is_initialized() and any(p.is_cuda for g in groups for p in g["params"]):
            _torch_private.wait_for_gpus()  # Steps inside backward keep no status there.
            self.stepper.raise_gpu_fault()

    def put_numbers_into(self, state_dict: dict[str, Any], groups: list[Group]) -> None:
        """The groups may hold views of a status on a GPU, which a saved copy must not."""
        self.fetch_status(groups)
        self.status.put_numbers_into(state_dict.get("param_groups", []))
