"""Trains one transformer three times on the same batches, and compares loss, time and memory.

PyTorch's fused AdamW comes first, and then Stepwell's: with its defaults, and in its smallest mode.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

import stepwell
from language_model import Transformer, batches, read_corpus
from stepwell.optim import AdamW

MODES = ("PyTorch fused", "Stepwell", "Stepwell, smallest")
# Two sequences at a time, so that weights and state take most of the memory, as in fine-tuning.
WIDTH, DEPTH, BATCH = 512, 8, 2
LR, MAX_GRAD_NORM = 3e-4, 1.0
# On other processors PyTorch multiplies in bf16 too slowly for a demo, so the weights stay fp32.
HAS_BF16 = "bf16" in Path("/proc/cpuinfo").read_text()


def megabytes(field: str) -> float:
    """VmRSS is this process's resident memory, and VmHWM its peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 976.6


def optimizer_for(mode: str, model: Transformer) -> torch.optim.Optimizer:
    if mode == "PyTorch fused":
        return torch.optim.AdamW(model.parameters(), LR, fused=True)
    if mode == "Stepwell":
        return AdamW(model.parameters(), LR, max_grad_norm=MAX_GRAD_NORM)
    return AdamW(
        model.parameters(),
        LR,
        max_grad_norm=MAX_GRAD_NORM,
        state_dtype="int8",
        master_weights=False,
        in_backward=True,
    )


def train(mode: str, text: Path | None, steps: int) -> dict[str, str]:
    """Returns the mode's column of the table."""
    corpus = read_corpus(text)
    is_smallest = mode == MODES[-1]
    optimizer_for(mode, Transformer(1, 4, 1))  # What this imports is not the model's memory.
    idle = megabytes("VmRSS")
    torch.manual_seed(0)
    model = Transformer(corpus.vocabulary, WIDTH, DEPTH)
    model.to(torch.bfloat16 if is_smallest and HAS_BF16 else torch.float32)
    optimizer = optimizer_for(mode, model)

    losses, step_times, iteration_times = [], [], []
    for batch in tqdm(batches(corpus.train, steps, 0, BATCH), f"{mode:<18}", steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        after_backward = time.perf_counter()
        if mode == "PyTorch fused":
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        step_times.append(1e3 * (time.perf_counter() - after_backward))
        iteration_times.append(1e3 * (time.perf_counter() - start))
        losses.append(loss.item())
    peak = megabytes("VmHWM") - idle

    shown = sorted({(steps - 1) * part // 3 for part in range(4)})
    return {f"loss at step {i + 1}": f"{losses[i]:.3f}" for i in shown} | {
        "held-out loss": f"{model.held_out_loss(corpus, 2):.3f}",
        "clip and step, ms": "in backward"
        if is_smallest
        else f"{statistics.median(step_times):.1f}",
        "whole iteration, ms": f"{statistics.median(iteration_times):.0f}",
        "peak memory, MB": f"{peak:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    with torch.device("meta"):
        shapes = Transformer(read_corpus(arguments.text).vocabulary, WIDTH, DEPTH)
    count, info = sum(p.numel() for p in shapes.parameters()), stepwell.info()
    print(f"{count:,} parameters, {info['instruction_set']} on {info['threads']} threads")

    columns = []
    for mode in MODES:  # Each in a process of its own, which has its own peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            columns.append(process.submit(train, mode, arguments.text, arguments.steps).result())

    print(f"\n{'':<20}" + "".join(f"{mode:>20}" for mode in MODES))
    for label in columns[0]:
        print(f"{label:<20}" + "".join(f"{column[label]:>20}" for column in columns))
    weights = "bf16 weights" if HAS_BF16 else "fp32 weights (this CPU is slow in bf16)"
    print(f"\nThe smallest mode has {weights}, 8-bit moments, and steps inside backward.")
    print(
        "Where the weights are bf16, that is also what speeds up the forward and backward passes."
    )
    print("Peak memory leaves out what Python and PyTorch take without a model.")


if __name__ == "__main__":
    main()
