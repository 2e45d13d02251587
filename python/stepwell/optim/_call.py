"""What the native step asks of Python when it meets something that a steady step does not.

bindings/torch/reader.cpp calls these methods, all before the step's first write.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._tensors import local, placed_like, readable, why_unreadable
from stepwell.optim import _keys, _masters, _state, _tables
from stepwell.optim._contents import Contents, Member
from stepwell.optim._matrices import MatrixWorker
from stepwell.optim._ranks import Ranks
from stepwell.optim._used_gradient import UsedGradient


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
    """One native call. It changes no state itself, but lists changes in `pending_writes`."""

    ranks: Ranks | None = None
    matrix_worker: MatrixWorker | None = None
    grad_scaler: _tables.GradScalerFacts | None = None
    has_made_state = False

    def __init__(self, contents: Contents) -> None:
        self.contents, self._state, self.name = contents, contents.state, contents.name
        # The step makes these together with its own writes. None may run Python code, where a
        # signal could interrupt it, so each is a method of a built-in type.
        self.pending_writes: list[Callable[[], object]] = []
        # By id: state that was made ahead, for parameters that may be about to need their first.
        self.fresh_state: dict[int, _state.State] = {}
        self.tables = _tables.Updates()
        self._kept_alive: list[object] = []

    def prepare_state(self, id_: int, group_index: int, param: Tensor) -> _state.State:
        """Returns the state that the parameter will have once the pending writes are made."""
        member = Member(id_, group_index, param)
        held, fresh = self._state.get(param), self.fresh_state.pop(id_, None)
        state = fresh if fresh and not held else self.contents.conformed(member, held or {})
        if self.contents.has_average(member) and _keys.AVERAGE not in state:
            state[_keys.AVERAGE] = _masters.value_of(param, state)
        self._install_later(param, state)
        self.has_made_state = True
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
        if isinstance(grad, UsedGradient):
            raise ValueError(
                f"{name} has been used by another optimizer, with in_backward=True; "
                "delete that one, and its scheduler"
            )
        if grad.is_sparse and grad.sparse_dim() == 1 and not _torch_private.is_wrapper(grad):
            # With its duplicates: coalesce() would sum them in 16 bits.
            indices, values = _torch_private.sparse_parts(grad)
            return readable(name, indices)[0], readable(name, values)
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
        if _tables.link_of(handle).pending is None:
            return []
        try:
            updates = self.tables.add(handle)
        except ValueError as error:
            raise ValueError(f"step: the table of {self.name(id_)} {error}") from None
        if not self._state.get(handle):
            self._install_later(handle, _tables.state_of_handle())
        return updates
