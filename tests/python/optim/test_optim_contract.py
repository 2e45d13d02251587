"""What PyTorch and the tools around it do to an optimizer."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import state_dict as distributed_checkpoint
from torch.optim import lr_scheduler
from torch.testing import assert_close

import stepwell
from helpers import RULES, assert_same, copies, give_gradients, parameters, snapshot, train
from stepwell import optim


def test_closure_runs_first_with_gradients_enabled():
    weight = torch.nn.Parameter(torch.tensor(3.0))

    def closure():
        loss = weight**2
        loss.backward()
        return loss

    with torch.no_grad():
        assert optim.SGD([weight], lr=0.25).step(closure) == 9
    assert weight == 1.5


@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_tensors_may_be_replaced_at_any_time(name, options):
    def run(library):
        torch.manual_seed(1)
        optimizer = getattr(library, name)(parameters((70,), (3, 3)), **options)
        params = optimizer.param_groups[0]["params"]
        train(optimizer, 2)
        params[0].data = params[0].data * 2
        for state in optimizer.state.values():
            for key, value in state.items():
                state[key] = value.clone()
        train(optimizer, 2, first=2)
        for state in optimizer.state.values():
            for value in state.values():
                value.data = value.data.clone()
        new = copies(params)[0]
        optimizer.state[new] = optimizer.state.pop(params[0], {})
        params[0] = new
        train(optimizer, 2, first=4)
        return params

    assert_close(run(optim), run(torch.optim))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_state_follows_a_model_to_another_dtype(dtype):
    model = torch.nn.Linear(8, 8)
    optimizer = optim.Adam(model.parameters(), lr=0)
    train(optimizer, 2)
    before = optimizer.state[model.weight]["exp_avg"].clone()
    model.to(dtype)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert optimizer.state[model.weight]["step"] == 3
    assert_close(optimizer.state[model.weight]["exp_avg"].float(), 0.9 * before)


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9}), ("AdamW", {}), ("AdamW", {"lr": "tensor"})]
)
def test_a_scheduler_may_rewrite_lr_and_momentum(name, options):
    def run(library):
        torch.manual_seed(1)
        params = parameters((40,))
        own = {
            key: torch.tensor(0.1) if value == "tensor" else value for key, value in options.items()
        }
        optimizer = getattr(library, name)(params, **own)
        schedule = lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=20)
        for step in range(19):
            train(optimizer, 1, first=step)
            schedule.step()
        return params

    assert_close(run(optim), run(torch.optim))


@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_a_late_parameter_starts_from_its_own_first_step(name, options):
    ours = parameters((9,), (9,), (9,))
    theirs = copies(ours)
    optimizers = (
        getattr(optim, name)(ours, **options),
        getattr(torch.optim, name)(theirs, **options),
    )
    start = ours[0].clone()
    for step in range(6):
        first = 1 if step < 3 else 0
        give_gradients(ours[first:], theirs[first:])
        for optimizer in optimizers:
            optimizer.step()
        if step < 3:
            assert_same(ours[0], start)
            assert ours[0] not in optimizers[0].state
    assert_close(ours, theirs)


def test_groups_may_be_empty_added_later_and_differ():
    def run(library):
        torch.manual_seed(1)
        a, b, c = parameters((5,), (5,), (5,))
        optimizer = library.AdamW([{"params": []}, {"params": [a], "lr": 0.1}, {"params": b}])
        train(optimizer, 2)
        optimizer.add_param_group({"params": [c], "amsgrad": True, "weight_decay": 0.5})
        train(optimizer, 2, first=2)
        return a, b, c

    assert_close(run(optim), run(torch.optim))


@pytest.mark.parametrize(
    "step", [5, 5.0, torch.tensor(5), torch.tensor([5.0], dtype=torch.float64)]
)
def test_state_may_be_assigned_directly(step):
    (p,) = parameters((4,))
    optimizer = optim.Adam([p])
    optimizer.state[p] = {"step": step, "exp_avg": torch.ones(4), "exp_avg_sq": torch.ones(4)}
    p.grad = torch.zeros(4)
    optimizer.step()
    assert optimizer.state[p]["step"] == 6
    assert_close(optimizer.state[p]["exp_avg"], torch.full((4,), 0.9))


def test_steps_are_counted_past_what_float32_can():
    optimizer = optim.Adam(parameters((1,)))
    train(optimizer, 1)
    (state,) = optimizer.state.values()
    state["step"].fill_(2**24 - 1)
    train(optimizer, 3)
    assert next(iter(optimizer.state.values()))["step"].item() == 2**24 + 2


def test_autograd_sees_the_update():
    (p,) = parameters((3,))
    loss = (p * p).sum()
    loss.backward(retain_graph=True)
    optim.SGD([p]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_keeps_options_and_loss_scale(duplicate):
    options = {"max_grad_norm": 0.1, "state_dtype": torch.int8, "seed": 3, "fused": True}
    params = parameters((100,), dtype=torch.bfloat16)
    optimizer = optim.AdamW(params, loss_scale=optim.DynamicLossScale(4, 2), **options)
    train(optimizer, 3)
    twin = duplicate(optimizer)
    for each in (optimizer, twin):
        assert each.scale(torch.ones(())) == 8
        train(each, 3, first=3)
        assert each.scale(torch.ones(())) == 32
        assert each._step_supports_amp_scaling
    assert_same(snapshot(twin), snapshot(optimizer))


def test_step_hooks_run_once():
    optimizer, calls = optim.AdamW(parameters((1,))), []
    optim.Adam(parameters((1,)))  # PyTorch wraps the step of each class that it sees.
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.step()
    assert calls == ["before", "after"]


@pytest.mark.filterwarnings("ignore:.*single process")
def test_distributed_checkpoint_makes_state_and_fills_it():
    def build():
        torch.manual_seed(1)
        model = torch.nn.Linear(9, 9).bfloat16()
        return model, optim.AdamW(model.parameters(), max_grad_norm=1.0, state_dtype=torch.int8)

    (model, optimizer), (new_model, new_optimizer) = build(), build()
    train(optimizer, 3)
    saved = distributed_checkpoint.get_optimizer_state_dict(model, optimizer)
    distributed_checkpoint.set_optimizer_state_dict(new_model, new_optimizer, saved)
    new_model.load_state_dict(model.state_dict())
    assert_same(snapshot(new_optimizer), snapshot(optimizer))


def test_a_compiled_function_may_step():
    ours = parameters((10,))
    twin = copies(ours)
    optimizer, eager = optim.AdamW(ours), optim.AdamW(twin)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(3):
        give_gradients(ours, twin)
        step()
        eager.step()
    assert_same(ours, twin)


def test_adagrad_can_share_its_state():
    (p,) = parameters((3,))
    optimizer = optim.Adagrad([p], initial_accumulator_value=2)
    optimizer.share_memory()
    shared = optimizer.state[p]["sum"]
    p.grad = torch.ones(3)
    optimizer.step()
    assert shared.is_shared()
    assert shared.tolist() == [3, 3, 3]


def test_a_state_dict_that_the_user_holds_is_filled():
    (p,) = parameters(1)
    optimizer = optim.Adam([p], seed=np.int64(3))
    held = optimizer.state[p]
    train(optimizer, 1)
    assert held["step"] == 1


# FTRL and Adafactor refuse compact state.
@pytest.mark.parametrize(
    "name", sorted({*optim.__all__} - {"DynamicLossScale", "FTRL", "Adafactor"})
)
def test_each_class_takes_what_configuration_files_pass(name):
    params = parameters((7, 10))
    if name == "Combined":
        member = optim.Adam(params, state_dtype="torch.int8", max_grad_norm=0)
        optimizer = optim.Combined([member], max_grad_norm=0.0, foreach=True)
    else:
        optimizer = getattr(optim, name)(params, max_grad_norm=0, state_dtype="int8", foreach=True)
    assert optimizer.param_groups[0]["state_dtype"] == torch.int8
    if name == "AdamWScheduleFree":
        optimizer.train()
    train(optimizer, 1)
    optimizer.param_groups[0].update(max_grad_norm=0, state_dtype="bfloat16")
    train(optimizer, 1)
    assert optimizer.grad_norm.isnan()
    assert not any(key.endswith("int8") for key in optimizer.state[params[0]])


def test_master_weight_follows_a_parameter_to_another_group():
    a, b = parameters((3,), (3,), dtype=torch.bfloat16)
    optimizer = optim.SGD([{"params": [a]}, {"params": [b], "master_weights": False}])
    train(optimizer, 1)
    exact = optimizer.master_weight(a)
    assert not torch.equal(exact, a.float())
    optimizer.param_groups.reverse()
    assert_same(optimizer.master_weight(a), exact)
    optimizer.param_groups.pop()
    with pytest.raises(ValueError, match="not a parameter of this optimizer"):
        optimizer.master_weight(a)


def test_centered_rmsprop_keeps_its_means_in_full_precision():
    optimizer = optim.RMSprop(params := parameters((70,)), centered=True, state_dtype="int8")
    give_gradients(params)
    with pytest.raises(ValueError, match="state_dtype would have no effect"):
        optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.5
    optimizer.step()
    compact = {"momentum_buffer_int8", "momentum_buffer_scales"}
    assert set(optimizer.state[params[0]]) == {"step", "square_avg", "grad_avg"} | compact


def test_the_rules_of_tables_have_the_librarys_settings_and_defaults():
    native = dict(stepwell._native.default_rules())
    for refused in ("Muon", "AdamWScheduleFree", "Adafactor", "AdafactorTransformers"):
        del native[refused]
    assert sorted(native) == sorted(stepwell.rules.__all__)
    for name, settings in native.items():
        if "beta1" in settings:
            settings["betas"] = settings.pop("beta1"), settings.pop("beta2")
        assert vars(getattr(stepwell.rules, name)()) == settings
