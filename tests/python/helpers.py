import copy
import io
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.nn import Parameter

ROOT = Path(__file__).parents[2]

# One configuration of each rule, by the name that it has in both libraries.
RULES = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01}),
    ("Adam", {"lr": 0.01, "amsgrad": True, "weight_decay": 0.01}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.1}),
    ("Adagrad", {"lr": 0.05, "lr_decay": 0.01, "initial_accumulator_value": 0.1}),
    ("RMSprop", {"lr": 0.01, "momentum": 0.5, "centered": True, "weight_decay": 0.01}),
]

LOCK_FILE = ".stepwell.lock"  # Every folder that has been saved to has one.


def parameters(*shapes, dtype=torch.float32):
    return [Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]


def copies(params, dtype=None):
    return [Parameter(p.detach().to(dtype or p.dtype, copy=True)) for p in params]


def give_gradients(params, *twins, scale=1.0):
    """The same random gradients for each list, in each list's own dtypes."""
    for first, *others in zip(params, *twins, strict=True):
        first.grad = scale * torch.randn_like(first)
        for other in others:
            other.grad = first.grad.to(other.dtype, copy=True)


def train(optimizer, steps, first=0):
    """Gradients depend on the step's number alone."""
    for step in range(first, first + steps):
        generator = torch.Generator().manual_seed(step)
        for group in optimizer.param_groups:
            for p in group["params"]:
                p.grad = torch.randn(p.shape, generator=generator).to(p.dtype)
        if optimizer.param_groups[0].get("loss_scale"):
            optimizer.scale(torch.ones(()))  # They count as scaled.
        optimizer.step()


def snapshot(optimizer):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    return [
        {"weight": p.detach().clone()}
        | {k: v.clone() for k, v in optimizer.state.get(p, {}).items()}
        for p in params
    ]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def skip_in_quick_run():
    """Whatever starts a process calls this, so that `make test-quick` needs no list of tests."""
    if os.environ.get("STEPWELL_QUICK_TESTS"):
        pytest.skip("it starts processes, which `make test-quick` leaves out")


def run_python(*arguments, python=sys.executable, cwd=None, check=True, **environment):
    skip_in_quick_run()
    result = subprocess.run(
        [python, *map(str, arguments)],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert (result.returncode == 0) == check, result.stdout + result.stderr
    return result.stdout if check else result.stderr


def contents(table):
    """A table's settings, counters and keys, with all that it holds for each."""
    with tempfile.TemporaryDirectory() as folder:
        copy.deepcopy(table).save(folder)
        tensors = safetensors.torch.load_file(Path(folder, "part-000001.safetensors"))
        arrays = {
            n: (t.float() if t.is_floating_point() else t).numpy() for n, t in tensors.items()
        }
    del arrays["erased_keys"]
    found = {"settings": repr(table), "stats": table.stats() | {"bytes": None}}
    for name, array in arrays.items():
        keys = arrays["pending_keys" if name.startswith("pending") else "keys"]
        found[name] = array[keys.argsort()].tolist()
    return found


class SignallingPath:
    """Raises a signal when it is first read, by which time a save or a load has begun."""

    def __init__(self, path, number):
        self.path, self.numbers = path, [number]

    def __fspath__(self):
        if self.numbers:
            signal.raise_signal(self.numbers.pop())
        return str(self.path)


def fragments(page, language="py"):
    """The blocks of a docs page that need a test to give them their context."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_with_instruction_set(script, name, threads):
    """Skips the test if the CPU lacks it, as the library would then use a lesser one."""
    flags = {"avx2": " avx2", "avx512": " avx512bw"}
    if flags.get(name, "") not in Path("/proc/cpuinfo").read_text():
        pytest.skip(f"this CPU lacks {name}")
    script += "\nimport stepwell; print(*map(stepwell.info().get, ['instruction_set', 'threads']))"
    *output, last = run_python(
        "-c", script, STEPWELL_ISA=name, OMP_NUM_THREADS=threads
    ).splitlines()
    assert last == f"{name} {threads}"
    return output
