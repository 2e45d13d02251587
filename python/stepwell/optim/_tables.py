"""All that an optimizer knows of tables. A module's tables are one parameter, its handle."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._rows import Records, TableSet
from stepwell._table_sets import TableSets
from stepwell._tensors import LINK
from stepwell.optim._options import Group


class TableLink(Protocol):
    """What an optimizer may use of a handle's `Link`, whose package imports `stepwell.optim`."""

    table_sets: TableSets
    optimizers: WeakSet[Any]  # Each of ours that holds the handle adds itself.

    @property
    def pending(self) -> Sequence[object] | None:
        """An item for each kept gradient. None where a dense parameter's `.grad` would be."""

    def records(self) -> Records:
        """The gradients that wait for a step."""


def link_of(handle: Tensor) -> TableLink:
    link: TableLink = getattr(handle, LINK)
    return link


def is_handle(param: Tensor) -> bool:
    return hasattr(param, LINK)


def version_of_gradient(param: Any) -> int:
    """For any parameter. It changes when something adds to the gradient, or scales it."""
    if not is_handle(param):
        return _torch_private.version_of(param.grad)
    records = link_of(param).pending
    return id(records[-1]) if records else 0


def claim(optimizer: torch.optim.Optimizer, groups: Iterable[Group]) -> None:
    """Lets another library's optimizer hold these groups' handles too, as a wrapper around ours."""
    for group in groups:
        for handle in filter(is_handle, group["params"]):
            link_of(handle).optimizers.add(optimizer)


def links_in(groups: Iterable[Group]) -> list[TableLink]:
    """Of the tables that are not frozen."""
    params = (p for group in groups for p in group["params"])
    return [link_of(p) for p in params if p.requires_grad and is_handle(p)]


def state_of_handle() -> dict[str, Any]:
    """A table keeps its own state, but distributed checkpoints want some for every parameter."""
    return {"table": torch.ones((), device="cpu")}


class Updates:
    """The tables that take part in one step. It keeps their updates alive."""

    def __init__(self) -> None:
        self._updates: list[tuple[TableSet, _native.TableUpdate]] = []
        self._table_ids: set[int] = set()

    def add(self, handle: Tensor) -> list[_native.TableUpdate]:
        """An update for each set with gradients. A ValueError's text continues "the table ..."."""
        link, added = link_of(handle), []
        table_sets = link.table_sets
        if not self._table_ids.isdisjoint(table_sets.table_ids):
            raise ValueError("is that of another parameter too; share the module instead")
        for table_set, records in table_sets.divide(link.records()):
            if (update := table_set._executor(records)) is not None:
                self._updates.append((table_set, update))
                added.append(update)
        if added:
            self._table_ids |= table_sets.table_ids
        return added

    def after_step(self) -> None:
        for table_set, _ in self._updates:
            table_set._after_step()


def _sharded_set(handle: Tensor) -> Any:
    """The sharded tables behind a handle, or None. They are always its first table set."""
    table_set = link_of(handle).table_sets.all[0]
    return table_set if hasattr(table_set, "_exchange") else None


def exchange_gradients(params: Sequence[Tensor]) -> list[Any]:
    """Sends the gradients of sharded tables to the ranks with their rows. Returns their sets."""
    work: list[tuple[Any, Any]] = []
    failure = None
    for handle in (p for p in params if is_handle(p) and _sharded_set(p)):
        if handle.grad is None:  # A rank without a gradient takes part too.
            handle.grad = torch.zeros_like(handle)
        link = link_of(handle)
        try:
            work.append(link.table_sets.divide(link.records())[0])
        except Exception as error:
            is_ours = isinstance(error, ValueError)
            failure = ValueError(f"step: a sharded table {error}") if is_ours else error
            work.append((_sharded_set(handle), []))
    if work:
        work[0][0]._exchange(work, failure)
    return [table_set for table_set, _ in work]


class GradScalerFacts(NamedTuple):
    """What `GradScaler.step` has left on the optimizer."""

    found_inf: Tensor | float
    grad_scale: Tensor | float
    must_check: bool  # Whether the step itself must look for an overflow.


def grad_scaler_facts(optimizer: torch.optim.Optimizer) -> GradScalerFacts | None:
    """None if no GradScaler is in use. An attached one gives no `found_inf`."""
    found_inf = getattr(optimizer, "found_inf", None)
    grad_scale = getattr(optimizer, "grad_scale", None)
    if found_inf is None and grad_scale is None:
        return None
    if optimizer.param_groups[0].get("loss_scale") is not None:
        raise ValueError("step: use either loss_scale or a GradScaler, not both")
    return GradScalerFacts(
        found_inf=0.0 if found_inf is None else found_inf,
        grad_scale=1.0 if grad_scale is None else grad_scale,
        must_check=found_inf is None,
    )
