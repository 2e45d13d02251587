"""The modules that `freeze` puts in the place of `Embedding` and `EmbeddingBag`.

Pickled frozen models refer to these classes by this file's path.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from stepwell._torch_private import assert_in_graph
from stepwell.nn._embedding import Embedding, EmbeddingBag
from stepwell.nn._frozen_rows import FrozenRows
from stepwell.nn._inputs import check_bag_weights, kind_of


def integers(name: str, tensor: Tensor) -> Tensor:
    """Converts ids, offsets or lengths to int64."""
    is_real = isinstance(tensor, Tensor) and not tensor.is_complex()
    if not is_real or tensor.is_floating_point() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must be a tensor of integers, got {kind_of(tensor)}")
    return tensor.long()


def covers(lengths: Tensor, ids: Tensor) -> Tensor:
    """Whether bags of these lengths hold exactly the 1-D ids."""
    out_of_range = (lengths < 0) | (lengths > ids.shape[0])
    return (out_of_range.sum() == 0) & (lengths.sum() == ids.shape[0])


def only_if(condition: Tensor, compute: Callable[[], Tensor], message: str) -> Tensor:
    """Raises unless the condition holds. ONNX drops that check, and then gets NaN instead."""
    assert_in_graph(condition, message)
    return torch.where(condition, compute(), torch.nan)


class Frozen(torch.nn.Module):
    """`like_output` is empty. It has the output's dtype, and follows `to()` as a handle does."""

    like_output: Tensor

    def __init__(self, handle: Tensor) -> None:
        super().__init__()
        self.register_buffer("like_output", handle.detach().new_empty(0), persistent=False)


class FrozenEmbedding(Frozen):
    def __init__(self, module: Embedding, rows: FrozenRows) -> None:
        super().__init__(module.handle)
        self.rows, self.padding_idx = rows, module.padding_idx

    def forward(self, input: Tensor) -> Tensor:
        rows: Tensor = self.rows(integers("ids", input), self.padding_idx)
        return rows.to(self.like_output.dtype)


class FrozenEmbeddingBag(Frozen):
    def __init__(self, module: EmbeddingBag, rows: FrozenRows) -> None:
        super().__init__(module.handle)
        self.rows, self.padding_idx = rows, module.padding_idx
        self.mode, self.include_last_offset = module.mode, module.include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        ids, weights = integers("ids", input), per_sample_weights
        bounds = None if ids.ndim == 2 and offsets is None else self._bounds(ids, offsets)
        lengths = None if bounds is None else bounds[1:] - bounds[:-1]
        if weights is not None:
            check_bag_weights(weights, ids, self.mode)

        def pool() -> Tensor:
            return self.rows.pool(ids, lengths, weights, self.mode == "mean", self.padding_idx)

        if bounds is None or lengths is None:
            return pool().to(self.like_output.dtype)
        message = "offsets must start at 0, never decrease, and cover the ids"
        is_valid = (bounds[0] == 0) & covers(lengths, ids)
        return only_if(is_valid, pool, message).to(self.like_output.dtype)

    def _bounds(self, ids: Tensor, offsets: Tensor | None) -> Tensor:
        bounds = None if offsets is None else integers("offsets", offsets)
        if ids.ndim != 1 or bounds is None or bounds.ndim != 1:
            raise ValueError("ids must be 2-D, with no offsets, or 1-D, with 1-D offsets")
        if not self.include_last_offset:
            bounds = torch.cat([bounds, bounds.new_full((1,), ids.shape[0])])
        return bounds
