"""A step is whole or absent, whatever a signal handler or another thread does meanwhile."""

import contextlib
import sys
import threading

import pytest
import torch

import stepwell
from helpers import give_gradients, parameters, train
from stepwell import optim

IDS = torch.tensor([3, 4])


@contextlib.contextmanager
def at_instruction(number, action):
    """Runs `action` where Python would run a signal's handler: before the given instruction."""
    seen = [0]

    def trace(frame, event, _):
        frame.f_trace_opcodes = "stepwell" in frame.f_code.co_filename
        if event in ("opcode", "call"):
            seen[0] += 1
            if seen[0] == number:
                sys.settrace(None)
                action()
        return trace

    sys.settrace(trace)
    try:
        yield seen
    finally:
        sys.settrace(None)


class Training:
    def __init__(self, steps):
        torch.manual_seed(0)
        self.table = stepwell.nn.Embedding(2)
        self.params = parameters((3,), dtype=torch.bfloat16)
        scale = optim.DynamicLossScale(2.0, 1)
        self.optimizer = optim.AdamW([*self.params, self.table.handle], lr=0.1, loss_scale=scale)
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
        self.backward()

    def backward(self):
        self.optimizer.zero_grad()
        self.optimizer.scale(self.table(IDS).sum() + self.params[0].sum()).backward()

    def view(self):
        saved = self.optimizer.state_dict()
        return repr(
            [
                [p.tolist() for p in self.params],
                [p._version for p in self.params],
                self.table.table.lookup(IDS).tolist(),
                saved,
                self.optimizer.grad_norm,
            ]
        )


def interrupt():
    raise KeyboardInterrupt


def interesting_instructions(steps):
    """Those around the native call one by one, and a sample of the thousands before it."""
    run, states = Training(steps), []
    with at_instruction(0, None) as seen:
        run.optimizer.step()
    (count,) = seen
    states = [*range(1, count - 200, 97), *range(max(count - 200, 1), count + 1, 3)]
    return states, [Training(steps).view(), run.view()]


@pytest.mark.parametrize("steps", [0, 1], ids=["first step", "later step"])
def test_ctrl_c_at_any_instruction_leaves_a_whole_step_or_none(steps):
    numbers, allowed = interesting_instructions(steps)
    found = set()
    for number in numbers:
        run = Training(steps)
        with contextlib.suppress(KeyboardInterrupt), at_instruction(number, interrupt):
            run.optimizer.step()
        assert torch.is_grad_enabled()
        found.add(run.view())
    assert found == set(allowed)


def test_a_handler_that_saves_sees_a_whole_step_or_none_and_the_step_goes_on():
    numbers, allowed = interesting_instructions(0)
    found = set()
    for number in numbers:
        run = Training(0)
        with at_instruction(number, lambda run=run: found.add(run.view())):
            run.optimizer.step()
        assert run.view() == allowed[1]
    assert found == set(allowed)


def test_another_thread_reads_whole_steps_and_none_is_lost():
    params = parameters(*[(20_000,)] * 20)
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer = optim.Adagrad(params, max_grad_norm=1e9)
    optimizer.step()
    done, seen = threading.Event(), []

    def read():
        while not done.is_set():
            norm, skipped = optimizer.grad_norm, optimizer.skipped_steps
            state = optimizer.state_dict()["state"].values()
            numbers = torch.cat([tensor.flatten() for each in state for tensor in each.values()])
            seen.append((round(norm.item() ** 2), skipped.item(), len(numbers.unique())))

    reader = threading.Thread(target=read)
    reader.start()
    steps = 1
    while steps < 100 or (len(seen) < 5 and reader.is_alive()):
        optimizer.step()
        steps += 1
    done.set()
    reader.join()
    assert set(seen) == {(400_000, 0, 1)}  # Each sum and each count equals the number of steps.
    assert optimizer.state[params[-1]]["step"] == steps


def test_the_stepping_thread_gets_the_live_state_as_from_pytorch():
    optimizer = optim.Adam(params := parameters((3,)))
    give_gradients(params)
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["exp_avg"] is optimizer.state[params[0]]["exp_avg"]


def test_reading_reports_in_a_compiled_step_compiles_nothing_new():
    graphs = []
    optimizer = optim.SGD(
        params := parameters((3,)), max_grad_norm=1.0, loss_scale=optim.DynamicLossScale(2.0, 1)
    )

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step(x):
        optimizer.zero_grad()
        optimizer.scale((params[0] * x).sum()).backward()
        optimizer.step()
        return optimizer.grad_norm + optimizer.skipped_steps

    counts = []
    for size in range(1, 7):
        assert step(torch.tensor([size, 0.0, 0.0])) == size
        counts.append(len(graphs))
    assert counts[1] == counts[-1]


def test_ctrl_c_at_any_instruction_of_a_load_leaves_the_old_state_or_the_new():
    def build(lr, steps):
        optimizer = optim.Combined([optim.Adam(parameters((2,)), lr=lr)])
        train(optimizer, steps)
        return optimizer

    saved, found = build(0.5, 2).state_dict(), set()
    optimizer = build(0.25, 1)
    with at_instruction(0, None) as seen:
        optimizer.load_state_dict(saved)
    for number in range(seen[0], seen[0] - 2000, -23):
        optimizer = build(0.25, 1)
        with contextlib.suppress(KeyboardInterrupt), at_instruction(number, interrupt):
            optimizer.load_state_dict(saved)
        (state,) = optimizer.state.values()
        found.add((optimizer.param_groups[0]["lr"], state["step"].item()))
    assert found == {(0.25, 1), (0.5, 2)}
