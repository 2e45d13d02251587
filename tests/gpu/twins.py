"""The same tensors on the CPU and on a GPU, and comparing them."""

import torch
from torch.nn import Parameter


def twins(*shapes, dtype=torch.float32):
    """The same parameters on the CPU and on the GPU."""
    values = [torch.randn(shape, dtype=dtype) for shape in shapes]
    return [Parameter(v) for v in values], [Parameter(v.cuda()) for v in values]


def give_gradients(cpu, gpu, fill=None):
    for p, q in zip(cpu, gpu, strict=True):
        p.grad = torch.randn_like(p) if fill is None else torch.full_like(p, fill)
        q.grad = p.grad.to(q.device, copy=True)


def assert_same(found, expected, tolerance=0.0):
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(
            a.detach().cpu(), b.detach().cpu(), rtol=tolerance, atol=tolerance, equal_nan=True
        )


def everything(optimizer):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    state = [(k, v) for p in params for k, v in sorted(optimizer.state[p].items())]
    return params + [v.double() if k == "step" else v for k, v in state]
