"""Whole training iterations of a Llama: their time and their peak memory.

The two modes of a row take turns in one process, since the same mode's time differs by a tenth
between processes. For its peak on a CPU, each mode then runs in a process of its own.
"""

import contextlib
import gc
import importlib.util
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch

from benchmarks import bf16_products, chart, memory
from stepwell import optim, trainers
from stepwell._timing import Comparison, comparison_of

# With 171M and 1.1B weights.
_SIZES: dict[str, dict[str, Any]] = {
    "cpu": {
        "hidden_size": 1024,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "intermediate_size": 2816,
        "vocab_size": 8192,
        "attn_implementation": "eager",
    },
    "cuda": {
        "hidden_size": 2048,
        "num_hidden_layers": 22,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "intermediate_size": 5632,
        "vocab_size": 32000,
    },
}
_TOKENS = {"cpu": 128, "cuda": 2048}
_WARM_UP_ROUNDS = 2
_MIN_ROUNDS = 9
_ITERATIONS_FOR_PEAK = 6

_Iteration = Callable[[], float]  # Returns its seconds.
_Result = TypeVar("_Result")


class Mode(NamedTuple):
    name: str
    options: dict[str, Any] | None = None  # Of our optimizer. None is PyTorch's fused AdamW.
    dtype: torch.dtype = torch.float32
    autocast: bool = False
    trainer: bool = False  # If so, only the time from the end of backward to that of the step.
    kind: Callable[..., torch.optim.Optimizer] = optim.AdamW
    device: str = "cpu"


class Case(NamedTuple):
    ours: Mode
    peer: Mode

    @property
    def title(self) -> str:
        return f"{'cuda, ' * (self.ours.device == 'cuda')}llama, {self.ours.name}"


_FP32 = Mode("PyTorch fused, fp32")
_AUTOCAST = Mode("PyTorch fused, autocast", autocast=True)
_8_BIT = {"master_weights": False, "state_dtype": "int8"}
_MASTER = Mode("bf16, master", {}, torch.bfloat16)
_COMPACT = Mode("bf16, no master, 8-bit moments", _8_BIT, torch.bfloat16)
_ADAFACTOR = Mode(
    "bf16, no master, Adafactor", {"master_weights": False}, torch.bfloat16, kind=optim.Adafactor
)


def _in_backward(mode: Mode) -> Mode:
    options = (mode.options or {}) | {"in_backward": True}
    return mode._replace(name=f"{mode.name}, in backward", options=options)


_IN_BF16 = [
    Case(mode, _AUTOCAST) for mode in (Mode("autocast", {}, autocast=True), _MASTER, _COMPACT)
]
GPU_CASES = [
    Case(*(mode._replace(device="cuda") for mode in case))
    for case in (*_IN_BF16, Case(_in_backward(_COMPACT), _AUTOCAST))
]
CASES = (
    Case(Mode("fp32", {}), _FP32),
    *_IN_BF16,
    *(
        Case(_in_backward(mode), mode._replace(name=chart.OURSELVES))
        for mode in (Mode("fp32", {}), _MASTER, _COMPACT)
    ),
    Case(_in_backward(_ADAFACTOR), _FP32),
    Case(
        Mode("fp32, Trainer after backward", {}, trainer=True),
        Mode("Trainer's own fused AdamW", trainer=True),
    ),
    *GPU_CASES * torch.cuda.is_available(),
)
HEADER = (
    "| Workload | Ours, ms | Peer | Peer, ms | Peer's time / ours | Our peak, bytes per parameter "
    "| Peer's peak |\n|---|--:|---|--:|--:|--:|--:|"
)


def _plain_iteration(mode: Mode, model: Any, tokens: torch.Tensor) -> _Iteration:
    params = list(model.parameters())
    optimizer: torch.optim.Optimizer
    if mode.options is None:
        optimizer = torch.optim.AdamW(params, lr=1e-5, fused=True)
    else:
        optimizer = mode.kind(params, lr=1e-5, max_grad_norm=1.0, **mode.options)
    uses_bf16 = mode.device == "cpu" and (mode.autocast or mode.dtype == torch.bfloat16)

    def iterate() -> float:
        with bf16_products.at_their_best() if uses_bf16 else contextlib.nullcontext():
            start = time.perf_counter()
            with torch.autocast(mode.device, torch.bfloat16, enabled=mode.autocast):
                loss = model(input_ids=tokens[None], labels=tokens[None]).loss
            loss.backward()
            if mode.options is None:
                torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            torch.get_device_module(mode.device).synchronize()
            return time.perf_counter() - start

    return iterate


def _trainer_iteration(mode: Mode, model: Any, tokens: torch.Tensor) -> _Iteration:
    """Each is a `train()` of one step. The Trainer keeps its optimizer from one to the next."""
    import transformers

    class Timed(transformers.Trainer):
        def training_step(self, *arguments: Any, **keywords: Any) -> Any:
            loss = super().training_step(*arguments, **keywords)
            self.end_of_backward = time.perf_counter()
            return loss

    class Clock(transformers.TrainerCallback):
        def on_optimizer_step(self, *_: Any, **__: Any) -> None:
            self.seconds: float = time.perf_counter() - trainer.end_of_backward

    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        optim="adamw_torch_fused",
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        max_steps=1,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    rows, clock = [{"input_ids": tokens, "labels": tokens}], Clock()
    trainer = Timed(model, arguments, train_dataset=rows, callbacks=[clock])
    trainer.remove_callback(transformers.PrinterCallback)
    if mode.options is not None:
        trainers.attach(trainer, **mode.options)

    def iterate() -> float:
        trainer.train()
        return clock.seconds

    return iterate


def _training(mode: Mode) -> tuple[_Iteration, int]:
    """An iteration on a new model, and that model's number of weights."""
    import transformers

    config = transformers.LlamaConfig(**_SIZES[mode.device], use_cache=False)
    torch.manual_seed(0)
    torch.set_default_dtype(mode.dtype)
    with torch.device(mode.device):
        model = transformers.LlamaForCausalLM(config)
        tokens = torch.randint(config.vocab_size, (_TOKENS[mode.device],))
    torch.set_default_dtype(torch.float32)
    iterate = (_trainer_iteration if mode.trainer else _plain_iteration)(mode, model, tokens)
    return iterate, sum(p.numel() for p in model.parameters())


def _peak(mode: Mode) -> float:
    """In bytes per parameter, above what the imports take."""
    from transformers import LlamaForCausalLM  # noqa: F401

    before = memory.resident()
    iterate, count = _training(mode)
    for _ in range(_ITERATIONS_FOR_PEAK):
        iterate()
    return (memory.peak() - before) / count


def _peak_on_gpu(mode: Mode) -> float:
    """In bytes per parameter, of what PyTorch has allocated."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    iterate, count = _training(mode)
    for _ in range(_WARM_UP_ROUNDS):
        iterate()
    return (torch.cuda.max_memory_allocated() - before) / count


def _take_turns(case: Case, seconds: float) -> Comparison:
    iterations = [_training(mode)[0] for mode in case]
    for iterate in iterations * _WARM_UP_ROUNDS:
        iterate()
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < deadline:
        rounds.append([iterate() for iterate in iterations])
    return comparison_of(*zip(*rounds, strict=True))


def _in_new_process(work: Callable[..., _Result], *arguments: object) -> _Result:
    """So that no row inherits the heap of another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def run_case(case: Case, seconds: float, *, torch_only: bool) -> Iterator[str]:
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        print(f"{case.title} is left out: it needs transformers and accelerate", file=sys.stderr)
        return
    if case.ours.device == "cuda":
        result, (ours, peer) = _take_turns(case, seconds), map(_peak_on_gpu, case)
    else:
        result = _in_new_process(_take_turns, case, seconds)
        ours, peer = (_in_new_process(_peak, mode) for mode in case)
    yield (
        f"| {case.title} | {result.ours:.0f} | {case.peer.name} | {result.other:.0f} | {result} "
        f"| {ours:.1f} | {peer:.1f} |"
    )
