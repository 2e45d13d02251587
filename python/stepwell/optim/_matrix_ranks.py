"""Which ranks share out Muon's matrices: those of a DTensor's mesh, or DDP's replicas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell import _torch_private
from stepwell._process_groups import device_of
from stepwell._tensors import is_dtensor


class Team(NamedTuple):
    """As `MatrixPeers::Team` in internal/step.h. Sums over each of `groups` reach all its ranks."""

    number: int
    groups: Sequence[dist.ProcessGroup]
    size: int
    rank: int
    holds_parts: bool = False
    repeats_a_part: bool = False


class Place(NamedTuple):
    team: Team
    whole_shape: Sequence[int]
    offsets: Sequence[int]


class Replicas:
    """The parameters that one DistributedDataParallel keeps equal on all its ranks."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.world = dist.group.WORLD
        self._wrapper, self._ids = _torch_private.ddp_of([p for p in params if not is_dtensor(p)])

    def agreed(self, params: Sequence[Tensor]) -> tuple[Any, set[int]]:
        """The group, and the id() of each parameter to share out in this step.

        The ranks first compare their gradients. Those differ after `no_sync()`, in local SGD, and
        where each rank steps other parameters; then each rank works alone.
        """
        if self._wrapper is None or _torch_private.may_have_left_ranks(self._wrapper):
            return None, set()
        group = self._wrapper.process_group
        stepped = [p for p in params if id(p) in self._ids and p.grad is not None]
        dense = [p.grad for p in stepped if p.grad is not None and p.grad.layout == torch.strided]
        norm = torch.nn.utils.get_total_norm(dense).item()
        shapes = hash(tuple(tuple(p.shape) for p in stepped)) % 2**52
        own = torch.tensor([norm, shapes, not math.isfinite(norm)], dtype=torch.float64)
        extremes = torch.stack([own, -own]).nan_to_num().to(device_of(group))
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        is_same = torch.equal(extremes[0], -extremes[1]) and not extremes[0, 2]
        return group, set(map(id, stepped)) if is_same else set()


class MatrixRanks:
    """Serves one native call. `params` are all of the optimizer's, by id."""

    def __init__(self, params: Sequence[Any], group: Any, replicated: set[int]) -> None:
        self._params, self._group, self._replicated = params, group, replicated
        self._teams: dict[object, Team] = {}
        self.may_share = bool(replicated) or any(map(is_dtensor, params))

    def place_of(self, id_: int) -> Place | None:
        param = self._params[id_]
        if is_dtensor(param):
            key = (param.device_mesh, param.placements)
            team = self._teams.get(key) or self._teams.setdefault(key, self._team_of(param))
            return Place(team, param.shape, _torch_private.offset_of_local_part(param))
        if id(param) not in self._replicated:
            return None
        team = Team(len(self._teams) + 1, [self._group], self._group.size(), self._group.rank())
        return Place(self._teams.setdefault("replicas", team), param.shape, [0] * param.dim())

    def _team_of(self, param: Any) -> Team:
        mesh, rank = param.device_mesh, 0
        if any(placement.is_partial() for placement in param.placements):
            raise ValueError("step: Muon needs weights that are sharded or replicated, not Partial")
        coordinates = mesh.get_coordinate()
        for size, coordinate in zip(mesh.shape, coordinates, strict=True):
            rank = rank * size + coordinate
        replicated = [placement.is_replicate() for placement in param.placements]
        repeats = any(copy and i for copy, i in zip(replicated, coordinates, strict=True))
        number = len(self._teams) + 1  # 0 is a rank on its own.
        return Team(number, mesh.get_all_groups(), mesh.size(), rank, not all(replicated), repeats)

    def add_up(self, number: int, values: Tensor) -> None:
        for group in list(self._teams.values())[number - 1].groups:
            dist.all_reduce(values, group=group)
