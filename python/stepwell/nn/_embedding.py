"""`Embedding` and `EmbeddingBag`. Pickled models refer to both by this file's path."""

from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from stepwell._table_arguments import ModuleOptions
from stepwell.nn import _inputs
from stepwell.nn._autograd import Batch
from stepwell.nn._one_table import OneTableModule, without_vocabulary


class Embedding(OneTableModule):
    """`torch.nn.Embedding` for any int64 id, with no vocabulary size and no collisions.

    In training mode, new ids are counted and get a row. In `eval()`, or when the module is frozen,
    an id without a row reads as zeros. Train it with an optimizer of `stepwell.optim`.

    The module owns its rows, `module.table`, which stay on the CPU. The output has the
    module's dtype and the device of the ids. Threads may call it at the same time. A pass takes
    time in proportion to the number of ids, whatever the table's size.

    Args:
        dim: The length of a row.
        padding_idx: An id that reads as zeros and never gets a row.
        local: Lets each rank or worker train weights of its own.
        **options: `Table`'s `init`, `seed`, `min_count`, `admit_probability` and `max_rows`, and
            its `dtype` as `row_dtype`.

    >>> import stepwell
    >>> embedding = Embedding(2, init=stepwell.init.Constant(0))
    >>> optimizer = stepwell.optim.SGD(embedding.parameters(), lr=1)
    >>> embedding(torch.tensor([10**18, -1, 10**18])).sum().backward()
    >>> optimizer.step()
    >>> embedding.table.lookup([10**18, -1]).tolist()
    [[-2.0, -2.0], [-1.0, -1.0]]
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        """Returns the rows of ids of any shape, with one more dimension of size `dim`."""
        return self._read_rows(self._read, input)

    def _read(self, ids: Tensor) -> Batch:
        layout = self._layout()
        return layout.group_each(ids, _inputs.as_plain_ids), (*ids.shape, layout.dim), ids, None


class EmbeddingBag(OneTableModule):
    """`torch.nn.EmbeddingBag` for any int64 id: the sum or the mean of each bag's rows.

    It is `Embedding` in every other respect, and takes its arguments. An empty bag gives zeros. A
    mean leaves out `padding_idx`, but counts an id that has no row yet, as zeros.

    Args:
        mode: "sum" or "mean".
        include_last_offset: Whether `offsets` ends with the number of ids.

    >>> import stepwell
    >>> bags = EmbeddingBag(1, mode="sum", init=stepwell.init.Constant(1))
    >>> bags(torch.tensor([7, 8, 10**18]), offsets=torch.tensor([0, 2])).tolist()
    [[2.0], [1.0]]
    """

    @without_vocabulary
    def __init__(
        self,
        dim: int,
        *,
        mode: Literal["sum", "mean"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        local: bool = False,
        **options: Unpack[ModuleOptions],
    ) -> None:
        super().__init__(dim, padding_idx=padding_idx, local=local, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mode" and value not in ("sum", "mean"):
            raise ValueError(f"mode must be 'sum' or 'mean', got {value!r}")
        super().__setattr__(name, value)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Returns a row for each bag: each line of 2-D ids, or 1-D ids cut at `offsets`.

        In mode "sum", `per_sample_weights` multiplies each id's row, and has the ids' shape.
        """
        weights = per_sample_weights
        # PyTorch pools where the weights need a derivative, which can then be of any order.
        pools_here = not (isinstance(weights, Tensor) and _inputs.needs_derivative(weights))
        rows = self._read_rows(self._read, input, offsets, weights, pools_here)
        if pools_here or weights is None:
            return rows
        if offsets is None:
            offsets = torch.arange(len(input)) * input.shape[1]
        elif self.include_last_offset:
            offsets = offsets[:-1]
        return torch.nn.functional.embedding_bag(
            torch.arange(len(rows), device=rows.device),
            rows,
            offsets.to(rows.device, torch.int64),
            mode="sum",
            per_sample_weights=weights.flatten().to(rows.dtype),
        )

    def _read(
        self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, pools: bool
    ) -> Batch:
        keys = _inputs.to_integers("ids", ids)
        lengths = _inputs.bag_lengths(keys, offsets, self.include_last_offset)
        scales = None if weights is None else _inputs.to_floats("per_sample_weights", weights)
        if scales is not None:
            _inputs.check_bag_weights(scales, keys, self.mode)
        layout = self._layout(self.mode == "mean")
        bags = len(keys if lengths is None else lengths)
        if not pools:  # Each id is a bag of its own.
            bags, lengths, scales = keys.size, None, None
        return layout.group_bags(keys, bags, lengths, scales), (bags, layout.dim), ids, None
