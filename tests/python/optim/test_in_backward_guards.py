"""What `in_backward=True` refuses, and what is left after an error or after the optimizer."""

import copy
import gc
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from helpers import assert_same, snapshot
from ranks import on_ranks
from stepwell import optim
from stepwell.optim import _in_backward

INPUT = torch.ones(2, 4, requires_grad=True)


@pytest.fixture(autouse=True, params=[1, 2**18], ids=["at once", "batched"])
def _any_batch(request, monkeypatch):
    monkeypatch.setattr(_in_backward, "_BATCH_ELEMENTS", request.param)


def build(inside=True, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
    return model, optim.AdamW(model.named_parameters(), in_backward=inside, **options)


def after_one_ordinary_step():
    model, optimizer = build(inside=False)
    model(INPUT).sum().backward()
    optimizer.step()
    return snapshot(optimizer)


def test_a_second_backward_and_discarding_are_refused_and_change_nothing():
    model, optimizer = build()
    model(INPUT).sum().backward()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"zero_grad\(\): .* already updated.*no_step"):
            optimizer.zero_grad()
        with pytest.raises(RuntimeError, match="no_step"):
            model(INPUT).sum().backward()
    optimizer.step()
    assert_same(snapshot(optimizer), after_one_ordinary_step())


def test_a_retained_graph_is_refused_before_any_update():
    model, optimizer = build()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"retain_graph=True.*no_step"):
        model(INPUT).sum().backward(retain_graph=True)
    assert_same(snapshot(optimizer), before)


def test_reentrant_checkpointing_is_right_or_refused():
    model, optimizer = build()
    middle = checkpoint(model[:2], INPUT, use_reentrant=True)
    checkpoint(model[2], middle, use_reentrant=True).sum().backward()
    optimizer.step()
    assert_same(snapshot(optimizer), after_one_ordinary_step())
    twice = checkpoint(model, checkpoint(model, INPUT, use_reentrant=True), use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        twice.sum().backward()


@pytest.mark.parametrize(
    "clip",
    [
        lambda params: clip_grad_norm_(params, 1),
        lambda params: torch.nn.utils.clip_grad_value_(parameters=params, clip_value=1),
        lambda params: torch.nn.utils.clip_grads_with_norm_(params, 1, torch.ones(())),
        lambda params: [p.grad.mul_(2) for p in params],
        lambda params: [p.grad.data.norm() for p in params],
    ],
)
def test_outside_clipping_is_refused_for_these_parameters_only(clip):
    (model, optimizer), (other, _) = build(), build(inside=False)
    (model(INPUT) + other(INPUT)).sum().backward()
    clip(other.parameters())
    with pytest.raises(RuntimeError, match="pass max_grad_norm"):
        clip(model.parameters())
    optimizer.step()


@pytest.mark.parametrize("fused", [False, True])
def test_gradscaler_is_refused_and_its_update_cannot_be_saved_or_trained_on(fused):
    (model, optimizer), scaler = build(fused=fused), torch.amp.GradScaler("cpu")
    scaler.scale(model(INPUT).sum()).backward()
    with pytest.raises(RuntimeError, match=r"GradScaler, pass loss_scale.*load them again"):
        scaler.step(optimizer)
    for go_on in (optimizer.state_dict, optimizer.zero_grad, model(INPUT).sum().backward):
        with pytest.raises(RuntimeError, match="in_backward=True has already"):
            go_on()


@pytest.mark.parametrize(
    ("words", "edit"),
    [
        ("lr was changed", lambda model, optimizer: optimizer.param_groups[0].update(lr=1.0)),
        ("dropped or replaced", lambda model, _: model.zero_grad()),
        ("dropped or replaced", lambda model, _: setattr(model[0].bias, "grad", torch.ones(4))),
    ],
)
def test_an_edit_after_backward_is_refused(words, edit):
    model, optimizer = build()
    model(INPUT).sum().backward()
    edit(model, optimizer)
    with pytest.raises(RuntimeError, match=words):
        optimizer.step()
    assert_same(snapshot(optimizer), after_one_ordinary_step())


def ways_to_go_on(model, optimizer):
    yield optimizer.state_dict
    yield optimizer.zero_grad
    yield partial(copy.deepcopy, optimizer)
    yield partial(optimizer.master_state_dict, model)
    yield model(INPUT).sum().backward


def test_nothing_is_saved_from_within_backward():
    model, optimizer = build()
    middle = model[:2](INPUT)
    middle.register_hook(lambda _: optimizer.state_dict())
    with pytest.raises(RuntimeError, match="already updated weights"):
        model[2](middle).sum().backward()


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("then", ["step", "load"])
def test_half_a_step_is_neither_saved_nor_trained_on_unawares(error, then):
    def fail(_):
        raise error

    model, optimizer = build(max_grad_norm=1e9)
    before, after = snapshot(optimizer), after_one_ordinary_step()
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    middle = model[:2](INPUT)
    middle.register_hook(fail)
    with pytest.raises(error):
        model[2](middle).sum().backward()
    updated = _in_backward._BATCH_ELEMENTS == 1  # Otherwise nothing has changed yet.
    for go_on in ways_to_go_on(model, optimizer) if updated else ():
        with pytest.raises(RuntimeError, match=r"backward\(\) has failed|already used"):
            go_on()
    if then == "load":
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        updated = False
    else:
        optimizer.step()
    assert all(p.grad is None for p in model.parameters())  # None leaks into the next batch.
    assert_same(snapshot(optimizer), before[:2] + (after if updated else before)[2:])
    model(INPUT).sum().backward()
    optimizer.step()
    assert [state["step"] for state in snapshot(optimizer)] == [1, 1, 1 + updated, 1 + updated]


def test_a_bad_setting_is_refused_before_any_update():
    model, optimizer = build()
    before, optimizer.param_groups[0]["lr"] = snapshot(optimizer), torch.nan
    with pytest.raises(ValueError, match="lr"):
        model(INPUT).sum().backward()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("combined", [False, True])
def test_deleting_the_optimizer_removes_its_hooks_without_the_garbage_collector(combined):
    model, optimizer = build(inside=not combined)
    optimizer = optim.Combined([optimizer], in_backward=True) if combined else optimizer
    model(INPUT).sum().backward()
    optimizer.step()
    before = copy.deepcopy(model.state_dict())
    gc.disable()
    try:
        del optimizer
        assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    finally:
        gc.enable()
    model(INPUT).sum().backward()
    assert_same(model.state_dict(), before)


def test_a_newer_optimizer_takes_the_parameters_over():
    model, old = build(lr=100.0)
    new = optim.AdamW(model.parameters(), in_backward=True)
    thread = threading.Thread(target=model(INPUT).sum().backward)
    thread.start()
    thread.join()
    new.step()
    assert_same(snapshot(new), after_one_ordinary_step())
    with pytest.raises(RuntimeError, match="has taken over"):
        old.step()


def test_the_option_spans_all_groups():
    model, optimizer = build()
    with pytest.raises(ValueError, match="give it to Combined"):
        optim.Combined([optimizer])
    with pytest.raises(ValueError, match="applies to all groups"):
        optim.SGD([{"params": model.parameters(), "in_backward": True}])
    alias = torch.nn.Parameter(model[0].bias.data)
    optimizer.add_param_group({"params": [("alias", alias)]})
    with pytest.raises(ValueError, match="share their memory"):
        model(INPUT).sum().backward()


def unreduced(rank, world):
    model, optimizer = build()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="has reduced them"):
        torch.nn.parallel.DistributedDataParallel(model)(INPUT).sum().backward()
    assert_same(snapshot(optimizer), before)

    model = build(inside=False)[0]
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, in_backward=True)
    with pytest.raises(RuntimeError, match="has reduced them"):
        model(INPUT).sum().backward()

    for original in (False, True):
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(build(False)[0], device_id=cpu, use_orig_params=original)
        optimizer = optim.AdamW(model.parameters(), in_backward=True)
        with pytest.raises(RuntimeError, match="with fully_shard"):
            optimizer.step(model(INPUT).sum().backward)

    own = [dist.new_group([each]) for each in range(world)][rank]
    model, optimizer = build(process_group=own, max_grad_norm=1e9)
    model(INPUT).sum().backward()
    optimizer.step()
    assert_same(snapshot(optimizer), after_one_ordinary_step())
    return True


@pytest.mark.parametrize("_any_batch", [1], indirect=True)  # The ranks have their own.
def test_gradients_that_are_not_yet_reduced_are_refused():
    assert all(on_ranks(2, unreduced))


def ddp_on_one_rank(rank, world):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = optim.AdamW(model.parameters(), in_backward=True)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="in place of DDP"):
        model(torch.ones(4)).sum().backward()
    assert_same(snapshot(optimizer), before)


def test_ddp_is_refused_on_one_rank_too():
    on_ranks(1, ddp_on_one_rank)
