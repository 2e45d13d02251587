"""The whole `step()` of stepwell.paddle's optimizers, beside that of Paddle's own."""

import importlib.util
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import fallbacks
from stepwell import _native
from stepwell._bench import SHAPES
from stepwell._timing import Step, compare


class Case(NamedTuple):
    optimizer: str
    workload: str
    is_clipped: bool
    target: float

    @property
    def title(self) -> str:
        return f"Paddle's {self.optimizer}{', clipped' * self.is_clipped}, {self.workload}"


_ROWS = (("AdamW", False, 3.5), ("AdamW", True, 4.5), ("Adam", True, 3), ("Momentum", True, 3))
CASES = (
    *(Case(name, model, *rest) for name, *rest in _ROWS for model in ("ResNet-50", "BERT")),
    Case("AdamW", "tiny", False, 2),
)
HEADER = (
    "| Workload | Ours, ms | Paddle, ms | Paddle's time / ours | With Paddle on one thread "
    "| Target |\n|---|--:|--:|--:|--:|--:|"
)


def _shapes(workload: str) -> list[tuple[int, ...]]:
    import paddle

    if workload == "ResNet-50":
        params = paddle.vision.models.resnet50().parameters()
        return [tuple(p.shape) for p in params if not p.stop_gradient]
    if workload == "BERT":  # The base model: embeddings and their norm, layers, and the pooler.
        layer = [
            tuple(p.shape) for p in paddle.nn.TransformerEncoderLayer(768, 12, 3072).parameters()
        ]
        return [(30522, 768), (512, 768), (2, 768), (768,), (768,), *layer * 12, (768, 768), (768,)]
    return SHAPES[workload]


def make_parameters(shapes: list[tuple[int, ...]]) -> list[Any]:
    """Random weights with random gradients."""
    import paddle

    start = paddle.nn.initializer.Uniform(-0.05, 0.05)
    params = [paddle.create_parameter(s, "float32", default_initializer=start) for s in shapes]
    for param in params:
        (param * paddle.uniform(param.shape, min=-0.01, max=0.01)).sum().backward()
    return params


def _step(library: Any, case: Case, shapes: list[tuple[int, ...]]) -> Step:
    import paddle

    params = make_parameters(shapes)
    options: dict[str, Any] = {} if case.optimizer == "AdamW" else {"use_multi_tensor": True}
    if case.is_clipped:
        options["grad_clip"] = paddle.nn.ClipGradByGlobalNorm(1.0)
    step: Step = getattr(library, case.optimizer)(1e-3, parameters=params, **options).step
    return step


def run_case(case: Case, seconds: float, *, torch_only: bool) -> Iterator[str]:
    if torch_only or importlib.util.find_spec("paddle") is None:
        return
    import paddle

    import stepwell.paddle

    fallbacks.check_paddle()
    shapes = _shapes(case.workload)
    ours, theirs = (_step(x, case, shapes) for x in (stepwell.paddle, paddle.optimizer))
    threads = _native.num_threads()
    stepwell.set_num_threads(threads)  # The two libraries may share OpenMP's setting.
    results = []
    for its_threads in (1, threads):  # Paddle takes one unless OMP_NUM_THREADS is set.
        paddle.base.core.set_num_threads(its_threads)
        results.append(compare(ours, theirs, seconds))
    stepwell.set_num_threads(0)
    default, best = results
    times = f"{best.ours:.4g} | {best.other:.4g}"
    yield f"| {case.title} | {times} | {best} | {default} | {case.target} |"
