"""Every use that Stepwell's Python makes of a private part of PyTorch. A test covers each.

The extension has its own in bindings/torch/private.h.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_Step = TypeVar("_Step", bound=Callable[..., Any])

# Kinds of tensor.


def local_part(dtensor: Any) -> Tensor:
    """This rank's elements of a DTensor, in the same memory. `to_local()` would use autograd."""
    local: Tensor = dtensor._local_tensor
    return local


def offset_of_local_part(dtensor: Any) -> tuple[int, ...]:
    """Where this rank's elements start within the whole, as torch.distributed.checkpoint has it."""
    (chunk,) = dtensor.__create_chunk_list__()
    return tuple(chunk.offsets)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor only stands for values, like a fake tensor, a DTensor or a vmap batch."""
    # Newer releases also have fake tensors in C++, whose Python type is plain Tensor.
    is_native_fake = getattr(torch._C, "_is_fake_tensor", None)
    return bool(
        type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._is_functional_tensor(tensor)
        or (is_native_fake and is_native_fake(tensor))
    )


def materialized(tensor: Tensor) -> Tensor:
    """Waits for the result of an asynchronous collective, and gives a lazy zero tensor memory."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        result: Tensor = tensor.wait()  # type: ignore[attr-defined]
        return result
    return tensor.clone() if tensor._is_zerotensor() else tensor


def as_subclass(tensor: Tensor, kind: type[Tensor]) -> Any:
    """As the method of that name, which fails for a class with `__torch_dispatch__`."""
    return Tensor._make_subclass(kind, tensor)


def without_memory(kind: type[Tensor], shape: torch.Size, dtype: Any, device: Any) -> Any:
    """A tensor of this class, which has `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor. The public accessors refuse one with duplicates."""
    return tensor._indices(), tensor._values()


# Autograd and tracing.


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def backward_pass_number() -> int:
    """Tells the running backward pass from all others, even nested ones. -1 if there is none."""
    return int(torch._C._current_graph_task_id())


def backward_retains_graph() -> bool:
    """Whether a backward pass is running, and has `retain_graph=True` or `create_graph=True`."""
    return in_backward() and bool(torch._C._autograd._get_current_graph_task_keep_graph())


def will_accumulate(leaf_node: torch.autograd.graph.Node) -> bool:
    """Whether the running backward pass fills this leaf's `.grad`. `autograd.grad` does not."""
    try:
        return bool(torch._C._will_engine_execute_node(leaf_node))
    except RuntimeError:  # PyTorch's answer for a leaf whose gradient autograd.grad returns.
        return False


def after_backward(callback: Callable[[], None]) -> None:
    """Has `callback` called when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version_of(tensor: Tensor) -> int:
    """A counter that grows with each in-place write, except those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def shares_memory(tensor: Tensor) -> bool:
    """Whether another tensor uses the same storage."""
    # The tensor holds one reference, and the storage object that we ask through holds another.
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


# Within it, the `__torch_function__` of tensor subclasses is not called.
without_torch_function = torch._C.DisableTorchFunctionSubclass

# The function by which GradScaler unscales gradients, and looks for an overflow.
GRAD_SCALERS_CHECK = "_amp_foreach_non_finite_check_and_unscale_"


def wait_for_gpus() -> None:
    """For those that this process has used. Waiting for another would create a context on it."""
    for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch._C._cuda_hasPrimaryContext(device):
            torch.cuda.synchronize(device)


def device_of_scale(scaler: Any) -> torch.device:
    """For a GradScaler that has scaled a loss. It copies to other devices without waiting."""
    return scaler._scale.device if scaler._scale is not None else torch.device("cpu")


def asking_grad_scaler() -> Any:
    """The GradScaler whose method has called this function's caller, or None."""
    frame = sys._getframe(2)
    is_scaler = frame.f_globals.get("__name__") == "torch.amp.grad_scaler"
    return frame.f_locals["self"] if is_scaler else None


def active_transform() -> str | None:
    """Names the tracer or function transform that is intercepting operators, if there is one."""
    if torch._C._is_tracing():
        return "torch.jit.trace or ONNX export"
    if torch._C._are_functorch_transforms_active():
        return "vmap, grad or another torch.func transform"
    # A tracer that runs before dispatch has a function mode.
    if not (torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()):
        return None
    mode_key = torch._C._TorchDispatchModeKey
    if torch._C._get_dispatch_mode(mode_key.PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(
        mode_key.PROXY
    ):
        return "make_fx, torch.export or ONNX export"
    if torch._C._get_dispatch_mode(mode_key.FAKE) is not None:
        return "FakeTensorMode"
    return None


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Raises RuntimeError unless the condition holds. `torch.export` keeps it; ONNX drops it."""
    torch._assert_async(condition, message)


def has_load_hooks(module: torch.nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def only_copies_on_load(model: torch.nn.Module) -> bool:
    """Whether no hook or override of `load_state_dict` could look at the weights that it loads."""
    base = torch.nn.Module
    return type(model).load_state_dict is base.load_state_dict and not any(
        type(each)._load_from_state_dict is not base._load_from_state_dict or has_load_hooks(each)
        for each in model.modules()
    )


def copy_forward_hooks(source: torch.nn.Module, target: torch.nn.Module, memo: Any) -> None:
    """Gives `target` the hooks around `source`'s forward, as `copy.deepcopy` would with `memo`."""
    for name, hooks in vars(source).items():
        if name.startswith(("_forward_hooks", "_forward_pre_hooks")):
            setattr(target, name, copy.deepcopy(hooks, memo))


# Optimizers.


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def with_step_hooks(step: _Step) -> _Step:
    """Wraps an optimizer's `step` as PyTorch would, but enters a profiler's scope only if needed.

    That scope takes a third of a small step. PyTorch's own wrapper runs if anything is watching.
    """
    full = torch.optim.Optimizer.profile_hook_step(step)
    module = sys.modules["torch.optim.optimizer"]
    before, after = module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks

    @functools.wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or is_profiling()
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or after
        ):
            return full(self, *args, **kwargs)
        given = (self, *args), kwargs
        for hook in before.values():
            given = hook(self, *given) or given
        return step(*given[0], **given[1])

    wrapper.hooked = True  # type: ignore[attr-defined]  # PyTorch then leaves it as it is.
    return cast("_Step", wrapper)


def has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether any hook is registered on its step, its state_dict() or its loading."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or optimizer._optimizer_state_dict_pre_hooks
        or optimizer._optimizer_state_dict_post_hooks
        or optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )


def mark_as_stepped(optimizer: Any) -> None:
    """Keeps the optimizer's schedulers from warning that they were stepped before it."""
    optimizer._opt_called = True


# Distributed training.

# The attributes in which torch.compile and activation checkpointing keep the module that they wrap.
WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def hide_from_ddp(model: torch.nn.Module, names: list[str]) -> None:
    """Has DistributedDataParallel neither broadcast nor reduce these parameters of the model."""
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    # DDP looks for a parameter of the root module both with and without a leading dot.
    ignored += [f".{name}" for name in names if "." not in name]
    ddp = torch.nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(model, ignored)


def may_have_left_ranks(ddp: Any) -> bool:
    """Whether it has been under `Join`, where a rank that has run out of data takes no steps."""
    return bool(ddp._join_config.enable)


def broadcast_weights_of_zero(wrapper: Any) -> None:
    """Each rank sends the weights that it owns to the others, as at the end of a step."""
    wrapper._sync_params()


def reshard(params: Iterable[Tensor]) -> None:
    """Frees the whole copies of these weights that `fully_shard` has kept since a forward pass."""
    states, wanted = sys.modules.get("torch.distributed._composable_state"), set(map(id, params))
    for module, state in list(states._module_state_mapping.items()) if states else ():
        if hasattr(type(module), "reshard"):
            groups = getattr(state(), "_fsdp_param_groups", None) or [state()._fsdp_param_group]
            held = (each.sharded_param for group in groups if group for each in group.fsdp_params)
            if not wanted.isdisjoint(map(id, held)):
                module.reshard()


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Whether FSDP has taken over the module's parameters."""
    return bool(module.__dict__.get("_is_fsdp_managed_module", False))


def is_flattened_by_fsdp(param: Tensor) -> bool:
    """Whether FullyShardedDataParallel (FSDP1) has made this parameter, or a view of one."""
    attributes = vars(param)
    return "_is_flat_param" in attributes or "_fsdp_flattened" in attributes


def has_flattened_parameters(model: torch.nn.Module) -> bool:
    """`model.parameters()` would take several times as long."""
    params = [p for module in model.modules() for p in module._parameters.values() if p is not None]
    return any(map(is_flattened_by_fsdp, params))
