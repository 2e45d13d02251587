"""A real GPU and two stand-ins, behind the few calls that the tests need.

The simulated one is tests/cpp/simulator.cpp, with CPU tensors that say that they are on cuda:0. It
cannot follow autograd, so tests with a model are rehearsed on the plain CPU instead. All tests use
unittest alone, so that they need nothing beyond PyTorch.
"""

import contextlib
import ctypes
import unittest
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from stepwell import _native

SIMULATOR = Path(__file__).parents[2] / "build/release/tests/cpp/libsimulator.so"


class RealGpu:
    device, backend = "cuda", "nccl"
    session = staticmethod(contextlib.nullcontext)

    @contextlib.contextmanager
    def no_waiting(self):
        """The GPU spins for about a second, and must still be doing so at the end."""
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        spun = torch.cuda.current_stream().record_event()
        yield
        assert not spun.query(), "the host waited for the GPU"

    def warm_up(self, work):
        """On a stream of its own, as PyTorch asks before it captures a backward pass."""
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            work()
        torch.cuda.synchronize()

    def capture(self, work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    def finish(self):
        torch.cuda.synchronize()

    def give_sparse(self, param, grad):
        param.grad = grad.cuda()


class CpuAsGpu:
    """It shows only that a test's own logic is sound."""

    device, backend = "cpu", "gloo"
    session = no_waiting = staticmethod(contextlib.nullcontext)

    def warm_up(self, work):
        work()

    def capture(self, work):
        return work


_Export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
_Stream = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)


class _ExchangeTable(ctypes.Structure):
    _fields_ = (("head", ctypes.c_uint64 * 5), ("export", _Export), ("stream", _Stream))


def _is_cuda(value):
    return isinstance(value, (str, torch.device)) and str(value).startswith("cuda")


class OnGpu(torch.Tensor):
    device, is_cuda, is_cpu = torch.device("cuda:0"), True, False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __deepcopy__(self, memo):
        return memo.setdefault(id(self), self.detach().clone())


class SimulatedGpu(TorchFunctionMode):
    """Places the results of PyTorch's operations, and runs them in the stream's order."""

    _READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__")
    _NO_WORK = ("__get__", "__hash__", "device", "numel", "size", "dim")
    _NO_WORK += ("is_neg", "is_conj", "is_complex")

    def __init__(self):
        super().__init__()
        self.library = ctypes.PyDLL(SIMULATOR)
        for name in ("simulated_runtime", "simulator_last_stream"):
            getattr(self.library, name).restype = ctypes.c_void_p
        self.stream, self._reads, self._capturing, self._in_use = 0, 0, False, []

        api, name = ctypes.pythonapi, b"dlpack_exchange_api"
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        capsule = torch.Tensor.__dlpack_c_exchange_api__
        real = _ExchangeTable.from_address(get(("PyCapsule_GetPointer", api))(capsule, name))

        def export(tensor, out):
            self._in_use.append(tensor)  # A GPU's allocator would free it in the stream's order.
            result = real.export(tensor, out)
            (ctypes.c_int * 2).from_address(out + 8)[:] = (2, 0)
            return result

        def stream(_type, _index, out):
            ctypes.c_void_p.from_address(out).value = self.stream
            return 0

        self._table = _ExchangeTable(real.head, _Export(export), _Stream(stream))
        OnGpu.__dlpack_c_exchange_api__ = new(("PyCapsule_New", api))(
            ctypes.addressof(self._table), name, None
        )

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in self._NO_WORK:
            return func(*args, **kwargs)
        self.library.simulator_finish()
        from_gpu = any(isinstance(a, OnGpu) for a in args)
        told = [a for a in (*args, kwargs.get("device")) if isinstance(a, (str, torch.device))]
        to_gpu = name == "cuda" or (_is_cuda(told[0]) if told else from_gpu and name != "cpu")
        self._reads += from_gpu and (name in self._READS or not to_gpu)
        self._reads += to_gpu and not from_gpu and name in ("to", "cuda", "tensor")
        if "device" in kwargs and _is_cuda(kwargs["device"]):
            kwargs["device"] = "cpu"
        if name in ("cuda", "cpu") or (name == "to" and from_gpu != to_gpu):
            args = (args[0].clone(), *args[1:])
        func = torch.Tensor.cpu if name == "cuda" else func
        result = func(*("cpu" if _is_cuda(a) else a for a in args), **kwargs)
        if name == "empty":  # It may be scratch memory, which kernels know only by its address.
            self._in_use.append(result)
        if to_gpu and type(result) is torch.Tensor:
            return result.as_subclass(OnGpu)
        return result

    def _synchronize(self, _device=None):
        self._reads += 1
        self.finish()

    def _is_capturing(self):
        return self._capturing

    @contextlib.contextmanager
    def session(self):
        _native._use_cuda_runtime(self.library.simulated_runtime())
        try:
            with (
                self,
                mock.patch("torch.cuda.is_current_stream_capturing", self._is_capturing),
                mock.patch("torch.cuda.is_initialized", return_value=True),
                mock.patch("torch.cuda.device_count", return_value=1),
                mock.patch("torch._C._cuda_hasPrimaryContext", return_value=True, create=True),
                mock.patch("torch.cuda.synchronize", self._synchronize),
                mock.patch("torch.cuda.is_bf16_supported", return_value=False),
            ):
                yield
        finally:
            self.finish()
            _native._use_cuda_runtime(0)

    @contextlib.contextmanager
    def no_waiting(self):
        before = self._reads + self.library.simulator_waits()
        yield
        assert self._reads + self.library.simulator_waits() == before, "the host waited"

    def capture(self, work):
        self.library.simulator_begin_capture(None)
        self._capturing = True
        try:
            work()
        finally:
            self._capturing = False
            graph = self.library.simulator_end_capture()
        return lambda: self.library.simulator_replay(graph)

    def finish(self):
        self.library.simulator_finish()

    def give_sparse(self, param, grad):
        rows, values = grad._indices().cuda(), grad._values().cuda()
        param.grad = grad.clone()
        param.grad._indices, param.grad._values = lambda: rows, lambda: values


class _WithGpu(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        stack.enter_context(self.gpu.session())


@unittest.skipUnless(torch.cuda.is_available(), "there is no GPU")
class OnRealGpu(_WithGpu):
    gpu = RealGpu()


@unittest.skipUnless(SIMULATOR.exists(), "the simulated GPU is built by `make test-cpp`")
class OnSimulatedGpu(_WithGpu):
    @classmethod
    def setUpClass(cls):
        cls.gpu = SimulatedGpu()


class OnCpu(_WithGpu):
    gpu = CpuAsGpu()
