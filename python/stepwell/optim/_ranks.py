"""Agreeing with other ranks on the norm, and so on the clip factor, the skip and the loss scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell import _torch_private
from stepwell._link_protocol import link_of
from stepwell._process_groups import device_of
from stepwell._tensors import LINK, is_dtensor, local
from stepwell.optim._graphs import is_capturing
from stepwell.optim._options import Group

# For each parameter of FSDP1, by id(): the parameter, which keeps that id its own, and its group.
FsdpGroups = dict[int, tuple[Tensor, Any]]


class _Scope(NamedTuple):
    """Some ranks, and groups that reach them all when summed over one after the other."""

    ranks: list[int]
    groups: Sequence[dist.ProcessGroup]


def _scope_of(group: dist.ProcessGroup) -> _Scope:
    return _Scope(dist.get_process_group_ranks(group), [group])


def _transport_of(group: dist.ProcessGroup) -> torch.device:
    """Where the norm travels. All ranks must choose alike, so it depends on the group alone.

    A group with backends for both may be that of ranks without a GPU, unless it is bound to one.
    """
    if group.bound_device_id and "cuda:nccl" in str(dist.get_backend_config(group)):
        return group.bound_device_id
    return device_of(group)


class Ranks:
    """The ranks that share one step's norm. bindings/torch calls its methods."""

    def __init__(
        self,
        given: dist.ProcessGroup | None,
        meshes: Sequence[Any],
        tables: Sequence[Any],
        fsdp: FsdpGroups,
    ) -> None:
        """`given` is the optimizer's `process_group`. The rest spread its parameters."""
        spread = {id(m): _Scope(m.mesh.flatten().tolist(), m.get_all_groups()) for m in meshes}
        fsdp_groups = {id(group): group for _, group in fsdp.values() if group}
        spread |= {key: _scope_of(group) for key, group in fsdp_groups.items()}
        scopes = [*(_scope_of(table._group) for table in tables), *spread.values()]
        widest = _scope_of(given) if given else max(scopes, key=lambda scope: len(scope.ranks))
        for scope in scopes:
            if not set(scope.ranks) <= set(widest.ranks):
                raise ValueError(
                    f"step: parameters are spread over ranks {scope.ranks}, but the norm is over "
                    f"{widest.ranks}; "
                    "pass a process_group that has them all, with disjoint plain parameters"
                )
        if not (given or spread) and len(widest.ranks) < dist.get_world_size():
            raise ValueError(
                "step: a table is sharded over only some ranks, so it is unclear which share the "
                "norm; pass a process_group, whose ranks must have disjoint parameters"
            )
        self.has_tables = bool(tables)
        self.has_added_up = False
        self._groups = widest.groups
        self._fsdp = fsdp
        # Unless a group was given, whatever is spread over only some ranks is repeated on the
        # others, and the copy that includes the first rank counts.
        first = dist.get_rank() if given else widest.ranks[0]
        self._plain_counts = first == dist.get_rank()
        self._spread_counts = {key: first in scope.ranks for key, scope in spread.items()}

    def adds_to_norm(self, param: Any) -> bool:
        """Whether this rank adds the gradient of `param`. A replicated one counts on one only."""
        if not is_dtensor(param):
            _, group = self._fsdp.get(id(param), (param, None))
            return self._spread_counts[id(group)] if group else self._plain_counts
        mesh = param.device_mesh
        places = zip(param.placements, mesh.get_coordinate(), strict=True)
        return self._spread_counts[id(mesh)] and not any(p.is_replicate() and i for p, i in places)

    def add_up(self, sums: Tensor) -> None:
        """Replaces `sums` by their totals over the ranks."""
        self.has_added_up = True
        for group in self._groups:
            device = _transport_of(group)
            if device.type == "cpu" and is_capturing():
                raise ValueError(
                    "step: the ranks add up the norm on the host, which a CUDA graph cannot "
                    "capture; use NCCL alone, or give init_process_group a device_id"
                )
            message = sums if sums.device.type == device.type else sums.to(device)
            dist.all_reduce(message, group=group)
            sums.copy_(message)

    def add_numbers(self, *squares: float) -> list[float]:
        sums = torch.tensor(squares, dtype=torch.float64, device="cpu")
        self.add_up(sums)
        if sums[0] < 0:
            raise RuntimeError("step: another rank has refused this step, so no rank has taken it")
        return sums.tolist()

    def report_failure(self, groups: Sequence[Group]) -> None:
        """Tells the ranks, if they still expect our sums, that this one has refused the step.

        It sends a sum that no squares can have. Ranks that add up on the host then raise. Those
        that do so on their GPU do not wait for the result, and so only skip the step.
        """
        if self.has_added_up:
            return
        homes = {local(p).device for group in groups for p in group["params"] if p.requires_grad}
        on_one_gpu = len(homes) == 1 and next(iter(homes)).type == "cuda" and not self.has_tables
        device = homes.pop() if on_one_gpu else "cpu"
        self.add_up(torch.tensor([-math.inf, 0, 0], dtype=torch.float64, device=device))


def _sharded_team(handle: Tensor) -> Any:
    """The sharded tables behind a handle, or None. They are always its first team."""
    team = link_of(handle).teams.all[0]
    return team if hasattr(team, "_exchange") else None


def _exchange_table_gradients(handles: Sequence[Tensor]) -> None:
    """Sends the gradients of sharded tables to the ranks that have their rows."""
    work: list[tuple[Any, Any]] = []
    failure = None
    for handle in handles:
        if handle.grad is None:  # A rank without a gradient takes part too.
            handle.grad = torch.zeros_like(handle)
        link = link_of(handle)
        try:
            work.append(link.teams.divide(link.records(handle.grad))[0])
        except Exception as error:
            is_ours = isinstance(error, ValueError)
            failure = ValueError(f"step: a sharded table {error}") if is_ours else error
            work.append((_sharded_team(handle), []))
    work[0][0]._exchange(work, failure)


def _fsdp_groups(params: Sequence[Tensor], known: FsdpGroups, has_group: bool) -> FsdpGroups:
    """Looks up the groups of FSDP1's parameters, and remembers them in `known`."""
    flattened = [p for p in params if _torch_private.is_flattened_by_fsdp(p)]
    if new := [p for p in flattened if id(p) not in known]:
        found = _torch_private.fsdp_groups(new)
        if not has_group and any(id(p) not in found for p in new):
            raise ValueError(
                "step: FullyShardedDataParallel has sharded these parameters, but its process "
                "group cannot be found; pass it to the optimizer as process_group"
            )
        known.update({id(p): (p, found.get(id(p))) for p in new})
    return {id(p): known[id(p)] for p in flattened if known[id(p)][1]}


def _meshes(params: Sequence[Any]) -> list[Any]:
    return list({id(p.device_mesh): p.device_mesh for p in params if is_dtensor(p)}.values())


def of_dtensors(groups: Sequence[Group], given: dist.ProcessGroup | None) -> Ranks | None:
    """The ranks that share each tensor's norm in a step inside backward, if there are any."""
    meshes = _meshes([p for group in groups for p in group["params"] if p.requires_grad])
    return Ranks(given, meshes, [], {}) if meshes else None


def join(
    groups: Sequence[Group],
    given: dist.ProcessGroup | None,
    known: FsdpGroups,
    must_measure: bool,
) -> Ranks | None:
    """Starts a step on all ranks. Returns those that share its norm, or None if it needs none.

    `must_measure` says that the step takes the norm, whatever its options say.
    """
    params = [p for group in groups for p in group["params"] if p.requires_grad]
    handles = [p for p in params if hasattr(p, LINK)]
    sharded = [p for p in handles if _sharded_team(p)]
    if sharded:
        _exchange_table_gradients(sharded)

    options = groups[0]
    skips = must_measure or options["skip_nonfinite"]
    if not (
        sharded or options["max_grad_norm"] or skips or (options["loss_scale"] and skips is None)
    ):
        return None
    meshes = _meshes(params)
    fsdp = _fsdp_groups(params, known, has_group=bool(given))
    if given or meshes or sharded or fsdp:
        return Ranks(given, meshes, [_sharded_team(p) for p in sharded], fsdp)
    if 0 < len(handles) < len(params) and dist.get_world_size() > 1:
        raise ValueError(
            "step: each rank has its own gradients for a table, so each would clip and skip in its "
            "own way, and the dense replicas would drift apart; give the table its own optimizer"
        )
    return None
