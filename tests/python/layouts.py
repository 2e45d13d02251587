"""A small training run in each precision mode and each way to spread it over ranks.

Its state is read without any of the code that saves it: every weight starts with a value of its
own, which tells where in the whole model each of a rank's elements belongs.
"""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from stepwell import optim

LAYOUTS = ("alone", "ddp", "zero", "fsdp1", "fsdp1-orig", "fsdp1-mesh", "fsdp2")

# The library, the weights' dtype, and options.
MODES = {
    "torch": (torch.optim, torch.float32, {}),
    "torch-bf16": (torch.optim, torch.bfloat16, {}),
    "fp32": (optim, torch.float32, {}),
    "bf16": (optim, torch.bfloat16, {}),
    "fp16": (optim, torch.float16, {}),
    "bf16-int8": (optim, torch.bfloat16, {"state_dtype": torch.int8}),
    "all-bf16": (optim, torch.bfloat16, {"state_dtype": torch.bfloat16, "master_weights": False}),
}

SIZE = 30 * 7 + 7 + 7 + 1
_FIRST_WEIGHT = 0x3D00  # In bf16's bits. The others count up from it, and fp16 holds them too.


def make_model(dtype):
    """Its first layer has uneven shards and several 8-bit blocks. Its last has empty shards."""
    model = torch.nn.Sequential(torch.nn.Linear(30, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    weights = (_FIRST_WEIGHT + torch.arange(SIZE)).short().view(torch.bfloat16).float()
    torch.nn.utils.vector_to_parameters(weights, model.parameters())
    for p in model.parameters():
        p.data = p.data.to(dtype, copy=True)
    return model


def batch_of(step):
    return torch.randn(4, 30, generator=torch.Generator().manual_seed(step))


def loss_of(model, inputs):
    return (model(inputs.to(next(model.parameters()).dtype)).float() - 1).square().mean()


def is_first_rank():
    return not dist.is_initialized() or dist.get_rank() == 0


@functools.cache
def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def spread(model, layout):
    if layout in ("ddp", "zero"):
        return DistributedDataParallel(model)
    if layout.startswith("fsdp1"):
        return FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            use_orig_params=layout == "fsdp1-orig",
            device_mesh=_mesh() if layout == "fsdp1-mesh" else None,
        )
    return fully_shard(model, mesh=_mesh()) if layout == "fsdp2" else model


def _flat(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().view(-1)


def _moment(state, name):
    """In fp32, by the encoding that docs/formats.md gives."""
    if f"{name}_int8" not in state:
        return _flat(state[name if name in state else f"{name}_bf16"]).float()
    levels = 127 if name in ("exp_avg", "momentum_buffer") else 255
    byte = _flat(state[f"{name}_int8"]).int() & 255
    top = (state[f"{name}_scales"].view(torch.int32) >> 20).repeat_interleave(64)[: len(byte)]
    code = byte & levels
    magnitude = ((top.clamp(min=levels) - levels + code) << 20).view(torch.float32) * (code > 0)
    return torch.where(byte > levels, -magnitude, magnitude)


class Run:
    def __init__(self, mode, layout, build=None, **options):
        """`build(params, **options)` makes the optimizer, which by default is AdamW."""
        library, self.dtype, own = MODES[mode]
        self.layout, self.model = layout, spread(make_model(self.dtype), layout)
        params = list(self.model.parameters())
        self._places = {p: _flat(p).bfloat16().view(torch.int16) - _FIRST_WEIGHT for p in params}
        if layout.startswith("fsdp1") and library is optim:
            options["process_group"] = self.model.process_group
        if layout == "zero":
            self.optimizer = ZeroRedundancyOptimizer(params, library.AdamW, **own, **options)
        else:
            self.optimizer = (build or library.AdamW)(params, **own, **options)
        self.inner = getattr(self.optimizer, "optim", self.optimizer)
        self.is_ours = library is optim

    def _elements(self, p):
        """Which of this rank's elements are not padding, and their places in the whole model."""
        is_real = (self._places[p] >= 0) & (self._places[p] < SIZE)
        return is_real, self._places[p][is_real].long()

    def train(self, steps):
        for step in steps:
            loss = loss_of(self.model, batch_of(step))
            getattr(self.inner, "scale", lambda loss: loss)(loss).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def settings(self):
        group = self.inner.param_groups[0]
        return {key: group[key] for key in ("lr", "dynamic_scale", "finite_streak") if key in group}

    def set_weights(self, weights):
        for p in self._places:
            is_real, places = self._elements(p)
            _flat(p.data)[is_real] = weights[places].to(self.dtype)

    def whole_state(self):
        """For each kind of state, a vector over the whole model. NaN where there is none."""
        parts = []
        for p in (p for group in self.inner.param_groups for p in group["params"]):
            (is_real, places), state = self._elements(p), self.inner.state.get(p, {})
            master = getattr(self.inner, "master_weight", torch.clone)(p)
            found = {"weight": _flat(p).float(), "master": _flat(master).float()}
            for name in ("exp_avg", "exp_avg_sq", "momentum_buffer", "ema", "z", "y"):
                if {name, f"{name}_bf16", f"{name}_int8"} & state.keys():
                    found[name] = _moment(state, name)
            if "step" in state:
                found["step"] = state["step"].float().expand(len(is_real))
            parts += [(name, places, v[is_real]) for name, v in found.items() if len(places)]
        gathered = [parts] * (1 if self.layout == "alone" else dist.get_world_size())
        if self.layout != "alone":
            dist.all_gather_object(gathered, parts)
        whole = {}
        for name, places, values in (part for parts in gathered for part in parts):
            vector = whole.setdefault(name, torch.full((SIZE,), torch.nan))
            # Replicas must agree. Where they do not, the result equals nothing.
            agrees = vector[places].isnan() | (vector[places] == values)
            vector[places] = torch.where(agrees, values, torch.inf)
        return whole
