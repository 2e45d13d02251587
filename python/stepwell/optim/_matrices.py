"""PyTorch's share of a Muon step: scratch memory, matrix products and exchanges between ranks.
Adafactor needs it only for sharded weights.

bindings/torch/matrices.h calls it, also between the step's writes.
"""

import functools
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell._native import DType
from stepwell._process_groups import is_running
from stepwell.optim._contents import Contents
from stepwell.optim._matrix_ranks import MatrixRanks, agreed
from stepwell.optim._state import torch_dtype


@functools.cache
def cpu_has_bf16_products() -> bool:
    """Without them, PyTorch's bf16 products are many times slower than its fp32 ones."""
    flags = re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text())
    return bool(flags and torch.backends.mkldnn.is_available())


class MatrixWorker:
    """Serves one native call. Devices are numbered as GPUs are, and -1 is the CPU."""

    def __init__(self, ranks: MatrixRanks | None) -> None:
        self.ranks = ranks
        self._scratch: dict[int, list[Tensor]] = {}
        self._views: dict[tuple[object, ...], Tensor] = {}
        # Ranks must exchange one type, and their processors may differ.
        on_cpu = cpu_has_bf16_products() and not (ranks and ranks.may_share)
        on_gpu = torch.cuda.is_initialized() and torch.cuda.is_bf16_supported(False)
        self.cpu_dtype = DType.bfloat16 if on_cpu else DType.float32
        self.gpu_dtype = DType.bfloat16 if on_gpu else DType.float32
        backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        self.float32_is_exact = all(each.fp32_precision in ("ieee", "none") for each in backends)

    def allocate(self, size: int, device: int) -> int:
        """Returns the address."""
        where = "cpu" if device < 0 else f"cuda:{device}"
        scratch = torch.empty(size, dtype=torch.uint8, device=where)
        self._scratch.setdefault(device, []).append(scratch)
        return scratch.data_ptr()

    def view(
        self, device: int, address: int, dtype: DType, shape: list[int], transposed: bool
    ) -> Tensor:
        """A part of the scratch memory: flat, or a batch of matrices."""
        key = device, address, dtype, transposed, *shape  # An iteration uses the same few again.
        if (found := self._views.get(key)) is None:
            found = self._views[key] = self._new_view(device, address, dtype, shape, transposed)
        return found

    def _new_view(
        self, device: int, address: int, dtype: DType, shape: list[int], transposed: bool
    ) -> Tensor:
        before = (s for s in self._scratch[device] if s.data_ptr() <= address)
        scratch = max(before, key=Tensor.data_ptr).view(torch_dtype(dtype))
        offset = (address - scratch.data_ptr()) // scratch.element_size()
        if len(shape) == 1:
            return scratch.narrow(0, offset, shape[0])
        _, rows, columns = shape
        strides = (1, rows) if transposed else (columns, 1)
        if shape[0] == 1:  # PyTorch has faster code for one matrix than for a batch of one.
            return scratch.as_strided((rows, columns), strides, offset)
        return scratch.as_strided(shape, (rows * columns, *strides), offset)

    @staticmethod
    def multiply(
        out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None, alpha: float, beta: float
    ) -> None:
        product = torch.addmm if out.dim() == 2 else torch.baddbmm
        product(out if addend is None else addend, left, right, alpha=alpha, beta=beta, out=out)


def worker_for(contents: Contents, replicas: Any) -> MatrixWorker | None:
    """None for a step that needs none. All of `replicas` must call it together."""
    has_muon = "Muon" in contents.names
    if not has_muon and not any(name.startswith("Adafactor") for name in contents.names):
        return None
    if not is_running() or dist.get_world_size() == 1:
        return MatrixWorker(None) if has_muon else None
    members = list(contents.members())
    if not has_muon:
        ranks = MatrixRanks([each.param for each in members], None, set())
        return MatrixWorker(ranks) if ranks.may_share else None
    own = [each.param for each in members if contents.names[each.group] == "Muon"]
    replicated = agreed(own, replicas) if replicas and replicas.size() > 1 else set()
    return MatrixWorker(MatrixRanks([each.param for each in members], replicas, replicated))
