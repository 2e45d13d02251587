"""What the native step asks of Python when it meets something that a steady step does not.

bindings/torch/reader.cpp calls these methods, all before the step's first write. A parameter's id
counts through all groups, as in `state_dict()`.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._link_protocol import link_of
from stepwell._rows import Team
from stepwell._signals import uninterrupted
from stepwell._tensors import LINK, local, placed_like, readable, why_unreadable
from stepwell.optim import _state, _stored_masters
from stepwell.optim._graphs import refuse_capture
from stepwell.optim._matrices import MatrixWorker
from stepwell.optim._options import Group, native_dtype
from stepwell.optim._ranks import Ranks

_Result = TypeVar("_Result")


class GradScalerFacts(NamedTuple):
    """What `GradScaler.step` has left on the optimizer."""

    found_inf: Tensor | float
    grad_scale: Tensor | float
    has_unchecked_tables: bool  # If so, the step itself must look for an overflow in their rows.


def _why_unwritable(weight: Tensor) -> str | None:
    """Of the weights that are not plain, only those with a lazy sign can be updated."""
    if _torch_private.materialized(weight) is not weight:
        return "has no memory of its own: it is lazily zero, or waits for a collective"
    if reason := why_unreadable(weight):
        return reason
    if weight.layout != torch.strided:
        return f"must be dense, got {weight.layout}"
    if weight.is_neg() or weight.is_conj():
        return None
    return f"is a {weight.dtype} tensor on {weight.device}, which is not supported"


class Call:
    """One step, or one load. It changes no state itself, but lists changes in `pending_writes`."""

    state_keys = staticmethod(_state.keys_of)
    average_key = _state.AVERAGE
    ranks: Ranks | None = None
    matrix_worker: MatrixWorker | None = None
    grad_scaler: GradScalerFacts | None = None

    def __init__(
        self,
        operation: str,
        stepper: _native.Stepper,
        groups: list[Group],
        rules: list[str],
        state: MutableMapping[Any, Any],
    ) -> None:
        self._operation = operation
        self._stepper = stepper
        self._groups = groups
        self.rules = rules
        self._state = state
        # The step makes these together with its own writes. None may run Python code, where a
        # signal could interrupt it, so each is a method of a built-in type.
        self.pending_writes: list[Callable[[], object]] = []
        # By id: state that was made ahead, for parameters that may be about to need their first.
        self.fresh_state: dict[int, _state.State] = {}
        self._kept_alive: list[object] = []
        self.teams: list[Team] = []  # The tables that take part.
        self._table_ids: set[int] = set()

    def run(self, step: Callable[[], _Result]) -> _Result:
        """Muon's products run Python code between the writes, so signals must wait for its end."""
        return uninterrupted(step) if self.matrix_worker else step()

    def name(self, id_: int) -> str:
        index = id_
        for group in self._groups:
            if index < len(group["params"]):
                if names := group.get("param_names"):
                    return f"parameter {id_} ({names[index]!r})"
                break
            index -= len(group["params"])
        return f"parameter {id_}"

    def conformed_state(
        self, id_: int, group_index: int, param: Tensor, given: _state.State
    ) -> _state.State:
        """`given` in the form that the group asks for. It reuses the parameter's own tensors."""
        if hasattr(param, LINK) and "table" in given:
            return dict(given)
        group = self._groups[group_index]
        try:
            refuse_capture(param)
            if group.get("capturable") and not param.is_cuda:
                raise ValueError("capturable=True needs parameters on a GPU")
            spec = self._stepper.state_spec(
                group, self.rules[group_index], native_dtype(param.dtype)
            )
            if self._operation == "load_state_dict" and (lost := _state.lost_moments(given, spec)):
                warnings.warn(
                    f"load_state_dict: the checkpoint has steps but no {lost}, which starts afresh",
                    stacklevel=1,
                )
            if _state.loses_master(given, spec):
                warnings.warn(
                    f"{self._operation}: the masters are of another 16-bit type than {param.dtype}"
                    ", and are dropped; to keep them, save master_state_dict() and pass it to "
                    "load_master_state_dict()",
                    stacklevel=1,
                )
            return _state.conform(given, param, spec, own=self._state.get(param, {}))
        except ValueError as error:
            raise ValueError(f"{self._operation}: {self.name(id_)}: {error}") from None

    def prepare_state(self, id_: int, group_index: int, param: Tensor) -> _state.State:
        """Returns the state that the parameter will have once the pending writes are made."""
        held, fresh = self._state.get(param), self.fresh_state.pop(id_, None)
        state = (
            fresh
            if fresh and not held
            else self.conformed_state(id_, group_index, param, held or {})
        )
        if self._groups[group_index].get("ema_decay") is not None and _state.AVERAGE not in state:
            start = _stored_masters.value_of(param, state)
            state[_state.AVERAGE] = _state.conform_weight_copy(_state.AVERAGE, start, param, {})
        self._install_later(param, state)
        return state

    def _install_later(self, param: Tensor, state: _state.State) -> None:
        held = self._state.get(param)
        if isinstance(held, dict):  # The user may hold this dict too, so it is refilled.
            self._kept_alive.append(dict(held))  # Freeing a tensor can run Python code.
            self.pending_writes += held.clear, partial(held.update, state)
        else:  # An assignment would hash the tensor, which is Python code. update() does not.
            self.pending_writes.append(partial(self._state.update, {param: state}))

    def stand_in_for_weight(self, id_: int, param: Tensor) -> Tensor:
        """For a weight that is not plain: a plain copy to update, which is then copied back."""
        weight = local(param)
        if reason := _why_unwritable(weight):
            raise ValueError(f"step: the weight of {self.name(id_)} {reason}")
        plain = weight.detach().resolve_conj().resolve_neg()
        self.pending_writes.append(partial(weight.data.copy_, plain))
        return plain

    @staticmethod
    def local_gradient(param: Tensor) -> Tensor:
        return local(placed_like(param.grad, param))

    def unpack_gradient(self, id_: int, grad: Tensor, lazy: bool) -> tuple[Tensor | None, Tensor]:
        """For a gradient that is not plain: its row numbers (None if dense) and its values."""
        name = f"step: the gradient of {self.name(id_)}"
        if grad.is_sparse and grad.sparse_dim() == 1 and not why_unreadable(grad):
            # With its duplicates: coalesce() would sum them in 16 bits.
            indices, values = _torch_private.sparse_parts(grad)
            return indices[0], readable(name, values)
        grad = readable(name, grad)
        if grad.layout == torch.strided:
            return None, grad
        shapes = "dense or sparse in its first dimension alone"
        if lazy:
            raise ValueError(f"{name} must be {shapes}, since lazy=True updates whole rows")
        if grad.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError(f"{name} must be {shapes}, for a CUDA graph to capture the step")
        if grad.is_sparse:  # to_dense() trusts the indices.
            indices = _torch_private.sparse_parts(grad)[0].T
            sizes = indices.new_tensor(grad.shape[: grad.sparse_dim()])
            if ((indices < 0) | (indices >= sizes)).any():
                raise ValueError(f"{name} has an index out of range")
        return None, readable(name, grad.to_dense())

    def table_updates(self, id_: int, handle: Tensor) -> list[_native.TableUpdate]:
        """The gradients of the tables behind `handle`: an update for each team that has some."""
        link = link_of(handle)
        assert handle.grad is not None
        updates = []
        try:
            if not self._table_ids.isdisjoint(link.teams.table_ids):
                raise ValueError("is that of another parameter too; share the module instead")
            for team, records in link.teams.divide(link.records(handle.grad)):
                if (update := team._executor(records)) is not None:
                    self.teams.append(team)
                    updates.append(update)
        except ValueError as error:
            raise ValueError(f"step: the table of {self.name(id_)} {error}") from None
        if not self._state.get(handle):
            self._install_later(handle, _state.of_handle())
        if updates:
            self._table_ids |= link.teams.table_ids
            self._kept_alive.append(updates)
        return updates
