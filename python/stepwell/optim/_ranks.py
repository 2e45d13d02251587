"""Agreeing with other ranks on the norm, and so on the clip factor, the skip and the loss scale."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell import _torch_private
from stepwell._process_groups import device_of, is_running
from stepwell._tensors import is_dtensor, local
from stepwell.optim import _tables
from stepwell.optim._graphs import is_capturing
from stepwell.optim._options import Group, takes_norm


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
        self, given: Any, meshes: Sequence[Any], tables: Sequence[Any], has_fsdp1: bool = False
    ) -> None:
        """`given` is the optimizer's `process_group`. The rest spread its parameters."""
        spread = {id(m): _Scope(m.mesh.flatten().tolist(), m.get_all_groups()) for m in meshes}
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
        self._groups, self._size = widest.groups, len(widest.ranks)
        self._has_replicas = self._size > 1 and (has_fsdp1 or not given)
        # Unless a group was given, whatever is spread over only some ranks is repeated on the
        # others, and the copy that includes the first rank counts.
        first = dist.get_rank() if given else widest.ranks[0]
        self._plain_counts = (widest.ranks[0] if has_fsdp1 else first) == dist.get_rank()
        self._spread_counts = {key: first in scope.ranks for key, scope in spread.items()}

    def adds_to_norm(self, param: Any) -> bool:
        """Whether this rank adds the gradient of `param`. A replicated one counts on one only."""
        if not is_dtensor(param):
            return self._plain_counts or _torch_private.is_flattened_by_fsdp(param)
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

    def replicas_agree(self, groups: Sequence[Group]) -> bool:
        """Whether the gradients that only one rank adds to the norm have that norm on all."""
        if not self._has_replicas or is_capturing():
            return True
        params = (p for group in groups for p in group["params"] if p.requires_grad)
        norm = math.hypot(*(_norm_of(p.grad) for p in params if _is_plain_with_gradient(p)))
        total, squares, _ = self.add_numbers(norm, norm * norm, 0)
        self.has_added_up = False  # The step's own sums are still to come.
        return not squares * self._size > total * total * (1 + 1e-6)  # NaN is the step's affair.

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


def _is_plain_with_gradient(param: Tensor) -> bool:
    is_spread = is_dtensor(param) or _torch_private.is_flattened_by_fsdp(param)
    return not (is_spread or _tables.is_handle(param) or param.grad is None)


def _norm_of(grad: Tensor) -> float:
    values = grad.coalesce().values() if grad.is_sparse else grad.to_dense()
    return float(values.detach().norm(dtype=torch.promote_types(grad.dtype, torch.float32)))


def _meshes(params: Sequence[Any]) -> list[Any]:
    return list({id(p.device_mesh): p.device_mesh for p in params if is_dtensor(p)}.values())


class Peers:
    """What an optimizer has been told of other ranks."""

    def __init__(self, process_group: Any) -> None:
        self.process_group = process_group  # Its ranks have other parameters, and share the norm.
        self.replicas: Any = None  # Its ranks have equal gradients, and share out Muon's matrices.
        self.ddp: Callable[[], Any] | None = None  # Gives a model whose ranks serve as replicas.
        # Gives the ZeroRedundancyOptimizer around the optimizer, or None. It is None itself while
        # that is not known, which is until the first step or load: see _zero.py.
        self.wrapper: Callable[[], Any] | None = None
        self._norms = 0  # The steps in a row that have taken a norm, which all ranks count alike.

    def replicas_now(self) -> Any:
        ddp = self.ddp() if self.ddp and not (self.replicas or self.process_group) else None
        if ddp is None or _torch_private.may_have_left_ranks(ddp):
            return self.replicas
        return ddp.process_group

    def learn_from(self, model: Any) -> None:
        """Takes the ranks of a model under DDP or FSDP1. Any that the user has named come first."""
        model = getattr(model, _torch_private.WRAPPED_MODULE_NAMES[0], model)
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            self.ddp = weakref.ref(model)
        elif getattr(getattr(model, "sharding_strategy", None), "name", "NO_SHARD") != "NO_SHARD":
            self.process_group = self.process_group or model.process_group

    def rule_out_wrapper(self) -> None:
        self.wrapper = self.wrapper or type(None)

    def of_dtensors(self, groups: Sequence[Group]) -> Ranks | None:
        """The ranks that share each tensor's norm in a step inside backward, if there are any."""
        meshes = _meshes([p for group in groups for p in group["params"] if p.requires_grad])
        return Ranks(self.process_group, meshes, []) if meshes else None

    def check_replicas(self, ranks: Ranks, groups: Sequence[Group]) -> None:
        """It takes a pass and a message, and waits for a GPU. Gradients that nothing reduces
        differ in nearly every step, so it looks at steps 1, 2, 4 and so on, and then every 64th."""
        is_due = self._norms and (self._norms.bit_count() == 1 or self._norms % 64 == 0)
        if is_due and not ranks.replicas_agree(groups):
            self._norms = 0
            raise ValueError(
                "step: the gradients of the parameters that are not sharded differ from rank to "
                "rank, so they have no one norm. Reduce them first, as DDP and fully_shard do; or "
                "if each rank has its own parameters, give the optimizer process_group"
            )

    def begin_step(self, groups: Sequence[Group], must_measure: bool) -> Ranks | None:
        """Starts a step on all ranks. Returns those that share its norm, or None if it needs none.

        `must_measure` says that the step takes the norm, whatever its options say.
        """
        given = self.process_group
        if not (given or is_running()):
            return None
        params = [p for group in groups for p in group["params"] if p.requires_grad]
        sharded = _tables.exchange_gradients(params)
        measures = must_measure or takes_norm(groups[0])
        self._norms = self._norms + 1 if measures else 0
        if not (sharded or measures):
            return None
        has_fsdp1 = any(map(_torch_private.is_flattened_by_fsdp, params))
        if has_fsdp1 and not given and dist.get_world_size() > 1:
            raise ValueError(
                "step: FullyShardedDataParallel has sharded these parameters; for their norm, give "
                "the optimizer process_group=model.process_group, or under NO_SHARD a group of "
                "only this rank"
            )
        if given or sharded or any(map(is_dtensor, params)):
            return Ranks(given, _meshes(params), sharded, has_fsdp1)
        if 0 < sum(map(_tables.is_handle, params)) < len(params) and dist.get_world_size() > 1:
            raise ValueError(
                "step: each rank has its own gradients for a table, so each would clip and skip in "
                "its own way, and the dense replicas would drift apart; give the table its own "
                "optimizer"
            )
        return None
