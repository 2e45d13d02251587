"""The one autograd node of a table module's forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._tensors import readable
from stepwell.nn._link import Link

# Per-id weights that need a gradient, and the features whose weights they hold, end to end.
Weights = tuple[Sequence[Tensor], Sequence[int]]

# A forward pass's input once it is checked, before any table is read: its keys, the shape of the
# output, a tensor on the output's device, and its weights. A class would slow a small pass down.
Batch = tuple[_native.ForwardPass, tuple[int, ...], Tensor, Weights | None]

# What backward needs: the link, the pass, whether ids may lack rows, and the weights.
_Call = tuple[Link, _native.ForwardPass, bool, Weights | None]


def _weight_gradients(pass_: _native.ForwardPass, given: Weights, grad: Tensor) -> list[Tensor]:
    tensors, features = given
    sizes = [weights.numel() for weights in tensors]
    flat = torch.empty(sum(sizes), dtype=torch.float32, device="cpu")
    pass_.weight_gradients(grad.detach().numpy(), features, flat.numpy())
    pieces = zip(flat.split(sizes), tensors, strict=True)
    return [piece.view(weights.shape).to(weights.device) for piece, weights in pieces]


class ReadRows(torch.autograd.Function):
    """Makes rows that have been read depend on the handle, so that backward reaches them."""

    @staticmethod
    def forward(
        ctx: Any, handle: Tensor | None, rows: list[Tensor], call: _Call, *_: Tensor
    ) -> Tensor:
        ctx.call = handle, *call
        return rows[0]  # In a list, since autograd would return a view of an argument.

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        handle, link, pass_, may_lack_rows, weights = ctx.call
        if weights and grad.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True cannot differentiate the gradients of a collection's weights"
            )
        if not (_native.is_plain_tensor(grad) and grad.is_cpu and grad.dtype is torch.float32):
            grad = readable("the gradient of a table's output", grad).to_dense()
            grad = grad.to("cpu", torch.float32)
        if not weights:  # Then this node runs only for the handle's sake.
            link.record(handle, pass_, may_lack_rows, grad)
            return None, None, None
        if handle is not None and _torch_private.will_accumulate(ctx.next_functions[0][0]):
            link.record(handle, pass_, may_lack_rows, grad)
        return None, None, None, *_weight_gradients(pass_, weights, grad.contiguous())
