"""A table's rows as buffers, found and pooled by operators that ONNX has too.

Pickled frozen models refer to `FrozenRows` by this file's path.
"""

import numpy as np
import torch
from torch import Tensor

from stepwell import _native
from stepwell._rows import Floats, Keys
from stepwell._torch_private import active_transform

# ONNX has no searchsorted. A wide tree needs far fewer operators than a binary search does.
_FAN_OUT = 16
_LARGEST_ID = np.iinfo(np.int64).max


def _tree_levels(keys: Keys) -> list[Keys]:
    """The levels of a search tree over ascending keys, from the root down, as [nodes, _FAN_OUT].

    The lowest holds the keys, and each other one the last entry of every node below it. Each ends
    in `_LARGEST_ID`, so that no search can run past it.
    """
    levels: list[Keys] = []
    entries = np.append(keys, _LARGEST_ID)
    while not levels or len(entries) > 1:
        padded = np.pad(entries, (0, -len(entries) % _FAN_OUT), constant_values=_LARGEST_ID)
        levels.insert(0, padded.reshape(-1, _FAN_OUT))
        entries = levels[0][:, -1]
    return levels


def _is_eager(ids: Tensor) -> bool:
    """Whether no tool is recording operators, so that one native call may stand for dozens."""
    is_usual = not torch.compiler.is_compiling() and type(ids) is Tensor and ids.is_cpu
    return is_usual and not active_transform() and _native.is_plain_tensor(ids)


class FrozenRows(torch.nn.Module):
    """`weight` has a row for each key, in ascending order, and then a row of zeros."""

    tree: Tensor
    weight: Tensor

    def __init__(self, keys: Keys, weight: Floats) -> None:
        super().__init__()
        levels = _tree_levels(keys)
        self._level_sizes = [len(level) for level in levels]
        self.register_buffer("tree", torch.from_numpy(np.concatenate(levels)))
        self.register_buffer("weight", torch.from_numpy(weight))

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, rows={len(self.weight) - 1}"

    def forward(self, ids: Tensor, padding: int | None) -> Tensor:
        """The float32 rows of int64 ids of any shape. An unknown id and `padding` give zeros."""
        tree, weight = self.tree, self.weight
        count, first = weight.shape[0] - 1, sum(self._level_sizes[:-1]) * _FAN_OUT
        place = torch.empty_like(ids) if _is_eager(ids) else None
        if place is None or not _native.find_in_tree(tree, first, count, ids, padding, place):
            flat = ids.reshape(-1)
            place, level_start = torch.zeros_like(flat), 0
            for size in self._level_sizes:
                node = tree.index_select(0, place + level_start)
                place = place * _FAN_OUT + (node < flat.unsqueeze(1)).sum(1)
                level_start += size
            has_row = tree.view(-1).index_select(0, place + first) == flat
            if padding is not None:
                has_row = has_row & (flat != padding)
            place = torch.where(has_row, place, count).view(ids.shape)
        return torch.embedding(weight, place).float()

    def pool(
        self,
        ids: Tensor,
        lengths: Tensor | None,
        weights: Tensor | None,
        mean: bool,
        padding: int | None,
    ) -> Tensor:
        """A row for each bag: each line of 2-D ids, or 1-D ids cut into pieces of `lengths`."""
        is_member = torch.ones_like(ids, dtype=torch.bool) if padding is None else ids != padding
        rows = self(ids, padding)
        if weights is not None:
            rows = rows * torch.where(is_member, weights.float(), 0.0).unsqueeze(-1)
        bags = None if lengths is None else _bag_of_each_id(ids, lengths)

        def sum_by_bag(values: Tensor) -> Tensor:
            if lengths is None or bags is None:
                return values.sum(1)
            sums = values.new_zeros(lengths.shape[0], values.shape[1])
            return sums.scatter_add(0, bags.unsqueeze(1).expand_as(values), values)

        if not mean:
            return sum_by_bag(rows)
        return sum_by_bag(rows) / sum_by_bag(is_member.float().unsqueeze(-1)).clamp(min=1)


def _bag_of_each_id(ids: Tensor, lengths: Tensor) -> Tensor:
    """Counts the bags that end at or before each id. No shape here depends on a value."""
    ends = lengths.cumsum(0)
    ended = ends.new_zeros(ids.shape[0] + 1).scatter_add(0, ends, torch.ones_like(ends))
    return ended.cumsum(0).narrow(0, 0, ids.shape[0])
