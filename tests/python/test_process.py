"""Threads, forks, instruction sets, floating-point modes and very large tensors."""

import os
import threading

import numpy as np
import pytest
import torch

import stepwell
from helpers import (
    assert_same,
    copies,
    parameters,
    run_python,
    run_with_instruction_set,
    snapshot,
    train,
)
from stepwell import optim

STEP_WITHOUT_TORCH = """
import hashlib, os, sys
sys.modules["torch"] = None
import numpy as np, stepwell

def step():
    p, g, m = np.random.default_rng(0).normal(size=(3, 200_001)).astype("f")
    stepwell.ops.merged_adamw([p], [g], 0.1, [m], [m * m], [np.array(0.9)], [np.array(0.99)])
    return hashlib.sha256(p).hexdigest()
"""


@pytest.mark.parametrize(("name", "threads"), [("baseline", "3"), ("avx2", "3"), ("avx512", "2")])
def test_the_environment_picks_the_instruction_set_and_threads_but_not_the_bits(name, threads):
    script = STEP_WITHOUT_TORCH + "print(step())"
    found = run_with_instruction_set(script, name, threads)
    assert found == run_with_instruction_set(script, "baseline", "1")


def test_an_unknown_instruction_set_is_refused():
    error = run_python("-m", "stepwell", "info", STEPWELL_ISA="sse9", check=False)
    assert "STEPWELL_ISA must be baseline, avx2 or avx512, got 'sse9'" in error


def test_a_forked_child_can_step():
    script = """
import signal
expected = step()
if os.fork() == 0:
    signal.alarm(20)
    os._exit(step() != expected)
print(os.wait()[1])
"""
    assert run_python("-c", STEP_WITHOUT_TORCH + script, OMP_NUM_THREADS="2") == "0\n"


def test_the_thread_count_follows_pytorch_until_it_is_set():
    original = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert stepwell.info()["threads"] == 3
        stepwell.set_num_threads(5)
        assert stepwell.info()["threads"] == 5
        with pytest.raises(ValueError, match="got -1"):
            stepwell.set_num_threads(-1)
    finally:
        stepwell.set_num_threads(0)
        torch.set_num_threads(original)


def test_flush_denormal_changes_nothing_and_is_restored():
    p, grad = torch.nn.Parameter(torch.zeros(100)), torch.full((100,), 1e-40)
    p.grad = grad
    torch.set_flush_denormal(True)
    try:
        optim.SGD([p], lr=1).step()
        still_flushes = (grad * 1)[0].view(torch.int32) == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushes
    assert_same(p.detach(), -grad)


def test_optimizers_may_step_in_several_threads():
    params = parameters((50_000,), (10,))
    alone, *together = (optim.AdamW(copies(params), max_grad_norm=1.0) for _ in range(4))
    threads = [threading.Thread(target=train, args=(optimizer, 20)) for optimizer in together]
    for thread in threads:
        thread.start()
    train(alone, 20)
    for thread in threads:
        thread.join()
    for optimizer in together:
        assert_same(snapshot(optimizer), snapshot(alone))


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 * 2**30,
    reason="needs 12 GiB of memory",
)
def test_a_tensor_of_over_two_billion_elements():
    size, marks = 2**31 + 77, [0, 2**31 - 1, 2**31, -1]
    # NumPy's zeros take no memory until they are written.
    weight, grad = (
        torch.from_numpy(np.zeros(size, np.int16)).view(torch.bfloat16) for _ in range(2)
    )
    p = torch.nn.Parameter(weight)
    p.grad = grad
    grad[marks] = 3
    optimizer = optim.SGD([p], lr=1, master_weights=False, skip_nonfinite=True)
    optimizer.step()
    assert optimizer.grad_norm == 6
    assert p[marks].tolist() == [-3] * 4
    assert np.count_nonzero(weight.view(torch.int16).numpy()) == 4


def test_a_process_ends_normally_while_daemon_threads_are_in_our_calls(tmp_path):
    script = """
import threading, time
table, keys = stepwell.Table(8), np.arange(20_000)
table.pull(keys), table.export("export")
served = stepwell.Snapshot("export")

def repeat(call):
    while True:
        call()

for call in (
    step,
    lambda: table.pull(keys),
    lambda: served.lookup(keys),
    lambda: stepwell.Table(1).save("quick", progress=lambda share: None),
    lambda: stepwell.Table(1).save("slow", progress=lambda share: time.sleep(0.001)),
):
    threading.Thread(target=repeat, args=[call], daemon=True).start()
time.sleep(0.1)
"""
    for _ in range(3):
        run_python("-c", STEP_WITHOUT_TORCH + script, cwd=tmp_path)
