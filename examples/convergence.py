"""Trains one small transformer in several ways, and compares their held-out losses."""

import argparse
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm import tqdm

from language_model import Corpus, Transformer, batches, read_corpus
from stepwell import optim

SEEDS = range(3)
EVALUATIONS = 10  # How often each run measures its held-out loss.
LR = 2e-3
# To compare rules, each gets its best rate among 0.005, 0.01, 0.02 and 0.04, with a fourth seed.
BEST_LR = 0.02  # For both AdamW and Muon.
SCHEDULE_FREE: dict[str, Any] = {"lr": 0.04, "warmup_steps": 100}

Optimizers = list[Any]


class Mode(NamedTuple):
    name: str
    build: Callable[[Module, int], Optimizers]  # Takes the model and a seed.
    dtype: torch.dtype = torch.float32
    has_spikes: bool = False  # Whether every 50th loss is multiplied by 1,000.
    is_reference: bool = False  # The modes up to the next reference are compared with this one.


def pytorch_adamw(model: Module, _: int) -> Optimizers:
    return [torch.optim.AdamW(model.parameters(), LR)]


def our_adamw(**options: Any) -> Callable[[Module, int], Optimizers]:
    options = {"lr": LR, "max_grad_norm": 1.0} | options
    return lambda model, seed: [optim.AdamW(model.parameters(), seed=seed, **options)]


def our_muon(model: Module, _: int) -> Optimizers:
    return [optim.Muon.for_model(model, BEST_LR, max_grad_norm=1.0)]


def pytorch_muon(model: Module, _: int) -> Optimizers:
    """With the groups that `for_model` picks."""
    hidden, *rest = (
        {key: group[key] for key in ("params", "weight_decay")}
        for group in optim.Muon.for_model(model).param_groups
    )
    muon = torch.optim.Muon([hidden], BEST_LR, adjust_lr_fn="match_rms_adamw")
    return [muon, torch.optim.AdamW(rest, BEST_LR)]


def our_schedule_free(model: Module, _: int) -> Optimizers:
    return [optim.AdamWScheduleFree(model.parameters(), **SCHEDULE_FREE, max_grad_norm=1.0)]


def package_schedule_free(model: Module, _: int) -> Optimizers:
    import schedulefree

    return [schedulefree.AdamWScheduleFree(model.parameters(), **SCHEDULE_FREE)]


BF16 = torch.bfloat16
STUDIES = {
    "precision": [
        Mode("PyTorch, fp32", pytorch_adamw, is_reference=True),
        Mode("PyTorch, plain bf16", pytorch_adamw, BF16),
        Mode("fp32", our_adamw()),
        Mode("bf16, master", our_adamw(), BF16),
        Mode(
            "fp16, master, loss scale", our_adamw(loss_scale=optim.DynamicLossScale()), torch.half
        ),
        Mode("bf16, no master", our_adamw(master_weights=False), BF16),
        Mode("and bf16 moments", our_adamw(master_weights=False, state_dtype=BF16), BF16),
        Mode("and 8-bit moments", our_adamw(master_weights=False, state_dtype="int8"), BF16),
    ],
    "clipping": [
        Mode("Global norm", our_adamw(), is_reference=True),
        Mode("Running norm", our_adamw(in_backward=True)),
        Mode("Spikes, global norm", our_adamw(), has_spikes=True, is_reference=True),
        Mode("Spikes, running norm", our_adamw(in_backward=True), has_spikes=True),
        Mode("Spikes, no clipping", our_adamw(max_grad_norm=None), has_spikes=True),
    ],
    "rules": [
        Mode("AdamW", our_adamw(lr=BEST_LR), is_reference=True),
        Mode("PyTorch's Muon", pytorch_muon, is_reference=True),
        Mode("Muon", our_muon),
        Mode("The schedulefree package", package_schedule_free, is_reference=True),
        Mode("Schedule-free", our_schedule_free),
    ],
}


class MatmulInFp32(TorchDispatchMode):
    """Multiplies 16-bit matrices in fp32 and rounds the result, as a GPU does.

    Most CPUs have no 16-bit arithmetic, and PyTorch's fallback is more than ten times slower.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return func(*(matrix.float() for matrix in args), **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def take_step(model: Module, optimizers: Optimizers, loss: torch.Tensor) -> None:
    """Our optimizers scale and clip by themselves."""
    if hasattr(optimizers[0], "scale"):
        optimizers[0].scale(loss).backward()
    else:
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def train(mode: Mode, corpus: Corpus, steps: int, seed: int) -> list[tuple[float, float]]:
    """Trains a new model. Returns its held-out loss and the seconds so far, at even intervals."""
    torch.manual_seed(seed)
    model = Transformer(corpus.vocabulary, width=64, depth=2).to(mode.dtype)
    optimizers = mode.build(model, seed)
    free = [each for each in optimizers if "train_mode" in each.defaults]  # They need no schedule.
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR
    schedules = [cosine(each, steps) for each in optimizers if each not in free]
    curve, seconds = [], 0.0
    for step, batch in enumerate(batches(corpus.train, steps, seed), 1):
        start = time.process_time()
        for optimizer in free:
            optimizer.train()
        spike = 1000 if mode.has_spikes and step % 50 == 25 else 1
        take_step(model, optimizers, spike * model(batch))
        for schedule in schedules:
            schedule.step()
        seconds += time.process_time() - start
        if step % (steps // EVALUATIONS) == 0:
            for optimizer in free:
                optimizer.eval()
            curve.append((model.held_out_loss(corpus, 50), seconds))
    return curve


def report(modes: list[Mode], curves: Any, steps: int, plot: Path) -> None:
    """`curves` is by mode, seed and evaluation, and has the loss and the seconds."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    at = np.arange(1, EVALUATIONS + 1) * steps // EVALUATIONS
    goal = curves[0, :, -1, 0].mean()
    print("| Mode | Held-out loss | Against its reference, by seed | CPU seconds ", end="")
    print("| Until the first row's loss |\n|---|--:|---|--:|--:|")
    reference = curves[0, ..., 0]
    for mode, curve in zip(modes, curves, strict=True):
        loss, (means, seconds) = curve[..., 0], curve.mean(0).T
        reference = loss if mode.is_reference else reference
        above = 100 * (loss / reference - 1)
        by_seed = "" if mode.is_reference else ", ".join(f"{x:+.2f}%" for x in above[:, -1])
        until = f"{np.interp(-goal, -means, seconds):.0f}" if means[-1] <= goal + 1e-9 else ""
        print(f"| {mode.name} | {means[-1]:.4f} | {by_seed} | {seconds[-1]:.0f} | {until} |")
        style = "--" if mode.is_reference else "-"
        left.plot(at, means, style, label=mode.name)
        right.plot(at, above.mean(0), style)
        right.fill_between(at, above.min(0), above.max(0), alpha=0.15)
    left.set(xlabel="step", ylabel="held-out loss, mean of three seeds")
    right.set(xlabel="step", ylabel="% above the reference,\nwith the range of the seeds")
    left.legend()
    figure.savefig(plot, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("plot", type=Path, help="the image to write")
    parser.add_argument("--study", choices=STUDIES, default="precision")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    if arguments.steps < EVALUATIONS or arguments.steps % EVALUATIONS:
        parser.error(f"--steps must be a multiple of {EVALUATIONS}")

    corpus, modes = read_corpus(arguments.text), STUDIES[arguments.study]
    curves = np.empty((len(modes), len(SEEDS), EVALUATIONS, 2))
    for (index, mode), seed in tqdm(list(product(enumerate(modes), SEEDS)), "runs"):
        with MatmulInFp32() if mode.dtype.itemsize == 2 else nullcontext():  # type: ignore[no-untyped-call]
            curves[index, seed] = train(mode, corpus, arguments.steps, seed)
    report(modes, curves, arguments.steps, arguments.plot)


if __name__ == "__main__":
    main()
