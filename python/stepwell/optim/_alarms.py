"""Notices training that runs, but not as the user meant."""

import warnings
import weakref

from torch import Tensor

from stepwell._tensors import local
from stepwell.optim._contents import Contents
from stepwell.optim._graphs import is_capturing
from stepwell.optim._options import Group
from stepwell.optim._status import Status
from stepwell.optim._tables import is_handle, version_of_gradient

_SKIPS_BEFORE_WARNING = 20  # A dynamic loss scale needs 16 skips to fall from its start to 1.
_IDLE_STEPS_BEFORE_WARNING = 3


def _first_gradient(groups: list[Group]) -> tuple[weakref.ref[Tensor], int] | None:
    """Values that differ after another backward pass. None if there is no gradient."""
    param = next((p for group in groups for p in group["params"] if p.grad is not None), None)
    return None if param is None else (weakref.ref(param.grad), version_of_gradient(param))


class LossScaling:
    """Refuses a step that would unscale gradients which were not scaled."""

    def __init__(self) -> None:
        self.is_in_use = False  # Whether a loss has been scaled since the last step.
        self.is_inherited = False  # Whether only a checkpoint has asked for a scale.
        self._is_captured = False  # A CUDA graph's replay scales the loss without telling us.
        self._stepped: tuple[weakref.ref[Tensor], int] | None = None  # It may be used again.

    def watch(self, scaled: Tensor) -> Tensor:
        """A scaled loss counts once a backward pass has gone through it."""
        if scaled.requires_grad:
            scaled.register_hook(self._note_use)
        else:
            self._note_use(scaled)
        return scaled

    def _note_use(self, _: Tensor) -> None:
        self.is_in_use, self.is_inherited = True, False
        self._is_captured |= is_capturing()

    def check(self, groups: list[Group]) -> None:
        if self.is_in_use or groups[0].get("loss_scale") is None:
            return
        new, old = _first_gradient(groups), self._stepped
        if not new or (old and old[0]() is new[0]() and old[1] == new[1]):
            return
        if not self.is_inherited:
            raise RuntimeError(
                "step: the gradients would be divided by loss_scale, but scale() has not been "
                "called for them; use optimizer.scale(loss).backward() before each step, and join "
                "optimizers that share one loss with Combined"
            )
        for group in groups:
            del group["loss_scale"]
        warnings.warn(
            "the checkpoint's loss_scale is turned off, as scale() has not been called; "
            "give the optimizer loss_scale to keep it, or loss_scale=None to drop it silently",
            stacklevel=1,
        )

    def after_step(self, groups: list[Group]) -> None:
        if groups[0].get("loss_scale") is not None:
            self._is_captured |= is_capturing()
            self.is_in_use, self._stepped = self._is_captured, _first_gradient(groups)


class Alarms:
    def __init__(self) -> None:
        self.skips_warned_of = 0  # The length of the run of skips at the last warning.
        self._idle_steps = 0

    def after_step(self, contents: Contents, status: Status, had_gradients: bool) -> None:
        self._idle_steps = 0 if had_gradients else self._idle_steps + 1
        if self._idle_steps == _IDLE_STEPS_BEFORE_WARNING:
            warnings.warn(
                f"{self._idle_steps} steps in a row have found no gradient. If the model's "
                "parameters were replaced, as by load_adapter(), fully_shard() or "
                "load_state_dict(assign=True), build the optimizer afterwards",
                RuntimeWarning,
                stacklevel=1,
            )
        streak = status.skipped_streak
        if streak < self.skips_warned_of:
            self.skips_warned_of = 0
        if streak >= max(_SKIPS_BEFORE_WARNING, 2 * self.skips_warned_of):
            self.skips_warned_of = streak
            message = f"{streak} steps in a row were skipped{_cause(contents, status)}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _cause(contents: Contents, status: Status) -> str:
    culprit = status.first_nonfinite
    # GradScaler found it, and no pass of ours looked. Looking now would wait for a GPU.
    if culprit is None and status.on_device is None:
        grads = (None if is_handle(each.param) else each.param.grad for each in contents.members())
        faults = (g is not None and not local(g).to_dense().isfinite().all() for g in grads)
        culprit = next((i for i, fault in enumerate(faults) if fault), None)
    return "" if culprit is None else f": the gradient of {contents.name(culprit)} is not finite"
