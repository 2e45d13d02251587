"""The step through Paddle, the operators on NumPy, and C++."""

import ctypes
import functools
import random
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import fallbacks, paddle_step
from benchmarks.survey import models, steps
from benchmarks.survey.cases import Contest, product
from benchmarks.survey.models import PRECISIONS, WORKLOADS
from stepwell import ops, optim
from stepwell._bench import Unavailable, gradients
from stepwell.optim._options import native_dtype

_PREFIX = Path(__file__).parents[2] / "build" / "prefix"


def _paddle(chance: random.Random, rule: str, workload: str, option: str) -> Contest:
    """Paddle has its default of one thread. A second pool would spin on the cores of ours."""
    fallbacks.require_installed("paddle")
    fallbacks.check_paddle()
    import paddle

    import stepwell.paddle

    shapes = models.shapes_of(workload, chance)

    def step_of(library: Any, **options: Any) -> Any:
        params = paddle_step.make_parameters(shapes)
        if option == "clipping":
            options["grad_clip"] = paddle.nn.ClipGradByGlobalNorm(1.0)
        if workload == "many groups":
            params = [{"params": [p], "learning_rate": 0.99**i} for i, p in enumerate(params)]
        return getattr(library, rule)(1e-3, parameters=params, **options).step

    peers = {"Paddle": step_of(paddle.optimizer)}
    if rule in ("Adam", "Momentum") and workload != "many groups":
        peers["Paddle, use_multi_tensor"] = step_of(paddle.optimizer, use_multi_tensor=True)
    return Contest(step_of(stepwell.paddle), peers)


def _numpy(chance: random.Random, operator: str, precision: str, workload: str) -> Contest:
    tensors = models.parameters(models.shapes_of(workload, chance), PRECISIONS[precision].dtype)
    params, grads = [p.detach().numpy() for p in tensors], [g.numpy() for g in gradients(tensors)]
    first, second, scratch = ([np.zeros_like(p) for p in params] for _ in range(3))

    def momentum() -> None:
        for p, g, u, t in zip(params, grads, first, scratch, strict=True):
            u *= 0.9
            u += g
            p -= np.multiply(u, 1e-3, out=t)

    def adam() -> None:
        for p, g, m, v, t in zip(params, grads, first, second, scratch, strict=True):
            if operator == "merged_adamw":
                p *= 1 - 1e-5
            m *= 0.9
            m += np.multiply(g, 0.1, out=t)
            v *= 0.999
            v += np.multiply(np.square(g, out=t), 0.001, out=t)
            np.add(np.sqrt(v, out=t), 1e-8, out=t)
            p -= np.multiply(np.divide(m, t, out=t), 1e-3, out=t)

    if operator == "merged_momentum":
        ours = functools.partial(ops.merged_momentum, params, grads, first, 1e-3, mu=0.9)
        return Contest(ours, {"NumPy, in place": momentum})
    powers = ([np.array([beta]) for _ in params] for beta in (0.9, 0.999))
    ours = functools.partial(getattr(ops, operator), params, grads, 1e-3, first, second, *powers)
    return Contest(ours, {"NumPy, in place": adam})


@functools.cache
def _cpp_library() -> ctypes.CDLL | None:
    """Builds optimizer.cpp against the installed C++ package. None if there is none."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).parent
        configure = ["cmake", "-S", str(source), "-B", folder, f"-DCMAKE_PREFIX_PATH={_PREFIX}"]
        if not _PREFIX.exists() or subprocess.run(configure, capture_output=True).returncode:
            return None
        subprocess.run(["cmake", "--build", folder], check=True, stdout=subprocess.DEVNULL)
        library = ctypes.CDLL(str(Path(folder, "liboptimizer.so")))
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    library.optimizer_new.restype = pointer
    library.optimizer_add.argtypes = [pointer, pointer, pointer, integer, integer, ctypes.c_bool]
    library.optimizer_step.argtypes = library.optimizer_delete.argtypes = [pointer]
    return library


def _cpp(chance: random.Random, rule: str, precision: str, workload: str) -> Contest:
    if not (library := _cpp_library()):
        raise Unavailable("C++ needs CMake, and the package that `make library` installs")
    mode = PRECISIONS[precision]
    params = models.parameters(models.shapes_of(workload, chance), mode.dtype)
    state = native_dtype(mode.state_dtype).value if mode.state_dtype else 0
    name, dtype = steps.RULES[rule].name.encode(), native_dtype(mode.dtype).value
    optimizer = library.optimizer_new(name, mode.master_weights, state)
    for p, grad in zip(params, gradients(params), strict=True):
        addresses = p.data_ptr(), grad.data_ptr()
        library.optimizer_add(optimizer, *addresses, dtype, p.numel(), workload == "many groups")
    step = functools.partial(library.optimizer_step, optimizer)
    weakref.finalize(step, library.optimizer_delete, optimizer)
    twin = steps.optimizer_of(optim, rule, params, **mode.options)  # It has state of the same size.
    return Contest(step, {}, models.memory_traffic(twin))


CASES = [
    *product(
        _paddle, "Paddle", ("SGD", "Momentum", "Adam", "AdamW"), WORKLOADS, ("plain", "clipping")
    ),
    *product(
        _numpy,
        "NumPy",
        ("merged_momentum", "merged_adam", "merged_adamw"),
        ("fp32", "fp64"),
        WORKLOADS,
    ),
    *product(
        _cpp,
        "C++",
        ("SGD", "AdamW", "Adagrad", "Lion"),
        ("fp32", "bf16 with master", "bf16 without master and 8-bit state"),
        WORKLOADS,
    ),
]
