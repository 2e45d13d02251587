"""`ema_decay`, against the average of the master weights, taken in fp64."""

import copy
import math

import pytest
import torch
from torch.distributed.checkpoint import load, save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import Linear, Parameter, Sequential

import stepwell
from helpers import (
    RULES,
    assert_same,
    copies,
    give_gradients,
    parameters,
    snapshot,
    through_a_file,
    train,
)
from ranks import on_ranks
from stepwell import optim

MODES = [
    (torch.float32, {}),
    (torch.float64, {}),
    (torch.bfloat16, {}),
    (torch.float16, {}),
    (torch.bfloat16, {"master_weights": False, "state_dtype": "int8"}),
]


@pytest.mark.parametrize(("dtype", "options"), MODES)
@pytest.mark.parametrize(
    ("name", "settings"), [*RULES, ("Lion", {}), ("Muon", {}), ("AdamWScheduleFree", {})]
)
def test_it_averages_the_master_and_changes_nothing_else(name, settings, dtype, options):
    params = parameters((3, 1), (40, 70), (9, 8), dtype=dtype)
    params[2] = Parameter(params[2].detach().T)
    twins = copies(params)
    optimizer = getattr(optim, name)(params, ema_decay=0.75, **settings, **options)
    plain = getattr(optim, name)(twins, **settings, **options)
    if name == "AdamWScheduleFree":
        optimizer.train(), plain.train()
    expected = [p.detach().double().clone() for p in params]
    for step in range(4):
        train(optimizer, 1, first=step)
        train(plain, 1, first=step)
        for average, p in zip(expected, twins, strict=True):
            average.lerp_(plain.master_weight(p).double(), 0.25)
    found = snapshot(optimizer)
    averages = [state.pop("ema").double() for state in found]
    torch.testing.assert_close(averages, expected, rtol=0, atol=1e-6)
    assert_same(found, snapshot(plain))


def test_it_is_still_in_a_skipped_step_and_resumes_exactly():
    params = parameters((100,), dtype=torch.bfloat16)
    optimizer = optim.AdamW(params, ema_decay=0.9, skip_nonfinite=True)
    train(optimizer, 2)
    before = snapshot(optimizer)
    give_gradients(params, scale=math.inf)
    optimizer.step()
    assert_same(snapshot(optimizer), before)
    resumed = optim.AdamW(copies(params))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, 2)
    train(resumed, 2)
    assert_same(snapshot(resumed), snapshot(optimizer))


def test_it_starts_from_all_the_bits_of_the_weight_whenever_it_is_turned_on():
    model = Linear(8, 8)
    weights = copy.deepcopy(model.state_dict())
    optimizer = optim.AdamW(model.bfloat16().parameters(), ema_decay=1.0)
    optimizer.load_master_state_dict(model, weights)
    assert_same(optimizer.ema_state_dict(model), weights)
    train(optimizer, 2)
    assert_same(optimizer.ema_state_dict(model), weights)

    plain = optim.AdamW(model.parameters())
    train(plain, 2)
    optimizer.load_state_dict(plain.state_dict())
    weights = optimizer.master_state_dict(model)
    train(optimizer, 2)
    assert_same(optimizer.ema_state_dict(model), weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_averaged_swaps_the_average_in_and_the_weights_back(dtype):
    model = Linear(8, 8, dtype=dtype)
    groups = [{"params": [model.weight], "ema_decay": 0.9}, {"params": [model.bias]}]
    optimizer = optim.AdamW(groups, lr=0.1)
    train(optimizer, 3)
    before, average = snapshot(optimizer), optimizer.ema_state_dict(model)
    assert_same(average["bias"], optimizer.master_weight(model.bias))
    assert not torch.equal(average["weight"].to(dtype), model.weight)
    for refused in (optimizer.step, lambda: optimizer.master_state_dict(model)):
        with pytest.raises(RuntimeError, match="within averaged"), optimizer.averaged():  # noqa: PT012
            with optimizer.averaged():
                assert_same(model.weight.data, average["weight"].to(dtype))
            refused()
        assert_same(snapshot(optimizer), before)
    optimizer.step()


def test_a_copy_of_an_optimizer_that_has_only_served_as_a_template_starts_its_average():
    model = Linear(3, 1, bias=False)
    optimizer = optim.SGD(model.parameters(), lr=1, ema_decay=0.5)
    get_state_dict(model, optimizer)
    twin_model, twin = copy.deepcopy((model, optimizer))
    twin_model.weight.grad = torch.ones(1, 3)
    twin.step()
    torch.testing.assert_close(twin.ema_state_dict(twin_model)["weight"], model.weight - 0.5)


def test_the_average_cannot_become_the_weights_of_a_resumed_run(tmp_path):
    model = Linear(8, 8, dtype=torch.bfloat16)
    groups = [{"params": [model.weight], "ema_decay": 0.9}, {"params": [model.bias]}]
    optimizer = optim.AdamW(groups, lr=0.1)
    stepwell.checkpoint.save(tmp_path, model, optimizer, extra="first")
    train(optimizer, 3)
    before, average = snapshot(optimizer), optimizer.ema_state_dict(model)
    with optimizer.averaged():
        for refused in (
            optimizer.state_dict,
            lambda: copy.deepcopy((model, optimizer)),
            lambda: optimizer.master_weight(model.weight),
            lambda: stepwell.checkpoint.save(tmp_path, model, optimizer),
            lambda: stepwell.checkpoint.load(tmp_path, model, optimizer),
        ):
            with pytest.raises((RuntimeError, ValueError), match="within averaged"):
                refused()
        assert_same(optimizer.ema_state_dict(model), average)
    assert_same(snapshot(optimizer), before)
    assert stepwell.checkpoint.load(tmp_path, model, optimizer) == "first"


def test_ctrl_c_on_the_way_out_of_averaged_loses_nothing(monkeypatch):
    optimizer = optim.AdamW(parameters((4,)), ema_decay=0.9)
    train(optimizer, 2)
    before = snapshot(optimizer)

    def interrupt(job):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), optimizer.averaged():
        monkeypatch.setattr(optim._averages, "uninterrupted", interrupt)
    assert_same(snapshot(optimizer), before)


def test_an_average_goes_on_moving_while_its_weight_is_frozen():
    optimizer = optim.SGD(params := parameters((4,), (4,)), lr=0.1, ema_decay=0.5)
    train(optimizer, 1)
    expected = optimizer.state[params[0]]["ema"].clone()
    params[0].requires_grad_(False).grad = None
    for _ in range(3):
        optimizer.step()
        expected.lerp_(params[0], 0.5)
    torch.testing.assert_close(optimizer.state[params[0]]["ema"], expected)


@pytest.mark.parametrize("old", [1e30, torch.inf, torch.nan])
def test_a_decay_of_zero_restarts_the_average_from_any_state(old):
    optimizer = optim.SGD(params := parameters((70,)), lr=0.1, ema_decay=0.5)
    train(optimizer, 1)
    optimizer.state[params[0]]["ema"][::2] = old
    optimizer.param_groups[0]["ema_decay"] = 0.0
    train(optimizer, 1)
    assert_same(optimizer.state[params[0]]["ema"], params[0].detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_weights_restart_both_averages_but_a_resume_keeps_them(dtype):
    def build():
        model = torch.nn.Linear(5, 3).to(dtype)
        return model, optim.AdamWScheduleFree(model.parameters(), ema_decay=0.9)

    (model, optimizer), (twin, resumed) = build(), build()
    optimizer.train()
    train(optimizer, 3)
    resumed.load_state_dict(optimizer.state_dict())
    resumed.load_master_state_dict(twin, optimizer.master_state_dict(model))
    assert_same(snapshot(resumed), snapshot(optimizer))

    other = torch.nn.Linear(5, 3).state_dict()
    optimizer.load_master_state_dict(model, other)
    assert_same(optimizer.ema_state_dict(model), other)
    optimizer.eval()
    assert_same(optimizer.master_state_dict(model), other)


def test_autocast_sees_the_swap():
    model, x = Linear(4, 4), torch.ones(1, 4)
    optimizer = optim.SGD(model.parameters(), lr=1, ema_decay=0.9)
    train(optimizer, 1)
    with torch.autocast("cpu"):
        live = model(x)
        with optimizer.averaged():
            assert not torch.equal(model(x), live)
        assert_same(model(x), live)


def test_what_has_no_average_is_refused():
    table = stepwell.nn.Embedding(2)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="keeps no average"):
        optim.AdamW(table.parameters(), ema_decay=0.9).step()
    for options in ({"ema_decay": 1.5}, {"ema_decay": 0.9, "lazy": True}):
        with pytest.raises(ValueError, match="ema_decay"):
            optim.AdamW(parameters((1,)), **options)
    with pytest.raises(RuntimeError, match="give it ema_decay"):
        optim.AdamW(parameters((1,))).ema_state_dict(Linear(1, 1))


def new_job(kind, sharded):
    torch.manual_seed(0)
    model = Sequential(Linear(4, 5), Linear(5, 3))
    model = fully_shard(model) if sharded else model
    return model, kind(model.parameters(), lr=0.1, ema_decay=0.5)


def go_on(model, optimizer, wrapper=None):
    """Two steps, with outputs from each kind of weights that the optimizer can show."""
    x, outputs = torch.ones(2, 4), []
    for _ in range(2):
        getattr(optimizer, "train", int)()
        (wrapper or optimizer).zero_grad()
        model(x).square().sum().backward()
        (wrapper or optimizer).step()
        with torch.no_grad():
            outputs.append(model(x))
            with optimizer.averaged():
                outputs.append(model(x))
            getattr(optimizer, "eval", int)()
            outputs.append(model(x))
    return outputs


def new_zero_job(kind):
    model, _ = new_job(kind, False)
    wrapper = ZeroRedundancyOptimizer(model.parameters(), kind, lr=0.1, ema_decay=0.5)
    return model, wrapper.optim, wrapper


def zero_job(kind):
    alone, shared, resumed = new_job(kind, False), new_zero_job(kind), new_zero_job(kind)
    assert_same(go_on(*shared), go_on(*alone))
    with pytest.raises(RuntimeError, match="only some of the averages"):
        shared[1].ema_state_dict(shared[0])
    shared[2].consolidate_state_dict(0)
    saved = [shared[2].state_dict() if torch.distributed.get_rank() == 0 else None]
    torch.distributed.broadcast_object_list(saved)
    resumed[0].load_state_dict(shared[0].state_dict())
    resumed[2].load_state_dict(through_a_file(saved[0]))
    with pytest.raises(RuntimeError, match=r"attach\(wrapper\)"), resumed[1].averaged():
        pass
    stepwell.trainers.attach(resumed[2])
    assert_same(go_on(*resumed), go_on(*alone))


def sharded_job(rank, world, folder):
    for kind in (optim.AdamW, optim.AdamWScheduleFree):
        zero_job(kind)
        alone, sharded, resumed = (new_job(kind, each) for each in (False, True, False))
        torch.testing.assert_close(go_on(*sharded), go_on(*alone))
        path = folder / kind.__name__
        save(dict(zip("mo", get_state_dict(*sharded), strict=True)), checkpoint_id=path)
        state = dict(zip("mo", get_state_dict(*resumed), strict=True))
        load(state, checkpoint_id=path)
        set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        expected = go_on(*alone)
        torch.testing.assert_close(go_on(*resumed), expected)

        stepwell.checkpoint.save(folder / f"own-{kind.__name__}", *sharded)
        again = new_job(kind, True)
        stepwell.checkpoint.load(folder / f"own-{kind.__name__}", *again)
        assert_same(go_on(*again), go_on(*sharded))


def test_the_average_and_schedule_frees_points_are_sharded_and_saved(tmp_path):
    on_ranks(2, sharded_job, tmp_path)


def test_a_cast_within_averaged_gets_the_training_weights_back():
    model = torch.nn.Linear(4, 3)
    optimizer = optim.SGD(model.parameters(), lr=0.1, ema_decay=0.9)
    train(optimizer, 2)
    expected = model.weight.detach().half()
    with optimizer.averaged():
        model.half()
    assert_same(model.weight.detach(), expected)
    train(optimizer, 1)


def test_going_on_from_the_16_bits_keeps_the_average():
    model = torch.nn.Linear(4, 3).bfloat16()
    optimizer = optim.SGD(model.parameters(), lr=0.1, ema_decay=0.9)
    train(optimizer, 2)
    expected = optimizer.ema_state_dict(model)
    model.bias.data.clamp_(min=0)
    optimizer.load_master_state_dict(model, model.state_dict())
    assert_same(optimizer.ema_state_dict(model), expected)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Muon", "AdamWScheduleFree", "Adafactor"])
def test_warmup_counts_the_steps_taken_and_resumes(name, in_backward):
    p, idle = (Parameter(torch.randn(4, 5, dtype=torch.float64)) for _ in "ab")
    expected, updates, saved = [p.detach().clone(), idle.detach().clone()], 0, None
    for step in range(8):
        options = {"ema_decay": 0.35, "ema_warmup": True} if saved is None else {}
        optimizer = getattr(optim, name)(
            [p, idle], lr=0.1, skip_nonfinite=True, in_backward=in_backward, **options
        )
        if saved:
            optimizer.load_state_dict(saved)
        if name == "AdamWScheduleFree":
            optimizer.train()
        loss = p.square().sum() + (idle.sum() if step == 0 else 0)
        (loss * (math.inf if step == 2 else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step != 2:
            updates += 1
            gain = 1 - min(0.35, (1 + updates) / (10 + updates))
            expected = [a.lerp(w.detach(), gain) for a, w in zip(expected, (p, idle), strict=True)]
        torch.testing.assert_close([optimizer.state[w]["ema"] for w in (p, idle)], expected)
        saved = through_a_file(optimizer.state_dict())
        p, idle = copies([p, idle])  # The next optimizer gets weights without this one's hooks.
    assert saved["param_groups"][0]["ema_updates"] == 7
    off = optim.AdamW([p], ema_decay=0.5, ema_warmup=False).state_dict()["param_groups"][0]
    assert not {"ema_warmup", "ema_updates"} & off.keys()
