"""What the tests of `stepwell.trainers` share."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

TOKENS = (torch.arange(64)[:, None] * 3 + torch.arange(8)) % 16


class GradientWatch(TorchDispatchMode):
    """Lists PyTorch's operators that touch a gradient of the model outside the backward pass."""

    def __init__(self, model):
        super().__init__()
        self.model, self.operators = model, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if torch._C._current_graph_task_id() == -1:
            grads = {id(p.grad) for p in self.model.parameters() if p.grad is not None}
            if any(id(each) in grads for each in torch.utils._pytree.tree_leaves(args)):
                self.operators.add(str(function))
        return function(*args, **(kwargs or {}))


def overflow_at(param, *passes):
    """Makes the parameter's gradient infinite in these backward passes, counted from 1."""
    count = 0

    def hook(grad):
        nonlocal count
        count += 1
        return grad + torch.inf if count in passes else grad

    param.register_hook(hook)


def masters(optimizer, model):
    return {name: value.clone() for name, value in optimizer.master_state_dict(model).items()}
