"""What an optimizer remembers between calls, and does not save."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stepwell.optim._matrix_ranks import Replicas
from stepwell.optim._options import Group
from stepwell.optim._ranks import FsdpGroups

if TYPE_CHECKING:
    from stepwell.optim._in_backward import BackwardHooks


@dataclasses.dataclass
class Bookkeeping:
    """It is one object, changed in place, since Lightning calls our methods on a wrapper."""

    # A step holds it, and so does whoever must not see half of one. A signal handler runs on the
    # thread that it interrupts, and may take it again.
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    # The thread that last stepped, or before the first step the one that built the optimizer.
    stepping_thread: threading.Thread = dataclasses.field(default_factory=threading.current_thread)

    has_scaled: bool = False  # Whether scale() has been called.
    # Whether the loss scale comes from a checkpoint alone, and scale() has not been called since.
    # If a step finds it so, the user has dropped loss scaling, and it is turned off.
    loss_scale_is_unclaimed: bool = False

    # The norm at which an attached trainer wants the next step to clip; infinity only measures it.
    trainer_limit: float | None = None

    backward_hooks: BackwardHooks | None = None  # With in_backward=True.
    # Whether those hooks are paused, as an attached trainer is not in a backward pass of its own.
    waits_for_trainer: bool = False

    was_captured: bool = False  # Whether a CUDA graph has captured a step.

    has_ruled_out_ddp: bool = False
    is_averaged: bool = False  # Within averaged().
    # Gives the ZeroRedundancyOptimizer around the optimizer, or None, once a swap has looked.
    zero_wrapper: Callable[[], Any] | None = None
    replicas: Replicas | None = None  # Of Muon's parameters, once a distributed step has looked.

    steps_without_gradients: int = 0
    has_warned_of_scale: bool = False
    skips_warned_of: int = 0  # The length of the run of skips at the last warning.

    # While load_state_dict() runs: the parameters' new state.
    loaded_state: dict[Tensor, Any] = dataclasses.field(default_factory=dict)
    fsdp_groups: FsdpGroups = dataclasses.field(default_factory=dict)
    # By id(): each parameter's group, and its position there.
    _places: dict[int, tuple[int, int]] = dataclasses.field(default_factory=dict)

    def group_index_of(self, param: Tensor, groups: list[Group]) -> int:
        """Groups may change at any time, so the remembered place is checked before it is used."""
        index, position = self._places.get(id(param), (len(groups), 0))
        params = groups[index]["params"] if index < len(groups) else ()
        if position < len(params) and params[position] is param:
            return index
        self._places = {
            id(p): (i, j) for i, group in enumerate(groups) for j, p in enumerate(group["params"])
        }
        if id(param) not in self._places:
            raise ValueError("master_weight: the tensor is not a parameter of this optimizer")
        return self._places[id(param)][0]
