"""PyTorch's checkpoint tools in the cases that checkpoint_matrix.py lacks: other rules, several
optimizers, frozen and tied weights, and checkpoints that are incomplete."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from helpers import RULES, assert_same, fragments, snapshot, through_a_file, train
from layouts import Run, make_model
from ranks import on_ranks
from stepwell import optim
from stepwell.checkpoint import LoadPlanner
from stepwell.trainers import attach

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.filterwarnings("error::UserWarning:stepwell"),
]
EACH_FORM = pytest.mark.parametrize(
    "options", [{}, {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}], ids=str
)


def built(kind=optim.AdamW, dtype=torch.float32, steps=0, **options):
    model = make_model(dtype)
    optimizer = kind(model.parameters(), **options)
    train(optimizer, steps)
    optimizer.zero_grad()
    return model, optimizer


def state_of(model, optimizers, **options):
    return {"it": get_optimizer_state_dict(model, optimizers, options=StateDictOptions(**options))}


def load(folder, model, optimizers, partial=False, planner=LoadPlanner, **options):
    state = state_of(model, optimizers, **options)
    dcp.load(state, checkpoint_id=folder, planner=planner(allow_partial_load=partial))
    set_optimizer_state_dict(model, optimizers, state["it"], options=StateDictOptions(**options))


@EACH_FORM
@pytest.mark.parametrize(("name", "settings"), RULES)
def test_each_rule_goes_on_from_pytorchs_checkpoint(tmp_path, name, settings, options):
    model, theirs = built(getattr(torch.optim, name), steps=2, **settings)
    if not theirs.state:
        options = {}  # PyTorch's other forms need some state.
    dcp.save(state_of(model, theirs, **options), checkpoint_id=tmp_path)
    twin, ours = built(getattr(optim, name), **settings | {"lr": 1.0}, max_grad_norm=1e9)
    load(tmp_path, twin, ours, **options)
    twin.load_state_dict(model.state_dict())
    for optimizer in (ours, theirs):
        train(optimizer, 2, first=2)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    assert ours.param_groups[0]["max_grad_norm"] == 1e9


@EACH_FORM
def test_a_combined_beside_pytorchs_optimizer_with_a_tied_weight(tmp_path, options):
    def build(state_dtype):
        model = torch.nn.Sequential(*(torch.nn.Linear(9, 9) for _ in range(3))).bfloat16()
        model[1].weight = model[0].weight
        members = [optim.AdamW(model[0].parameters(), state_dtype=state_dtype)]
        members.append(optim.Lion([model[1].bias], state_dtype=state_dtype))
        return model, [optim.Combined(members), torch.optim.Adam(model[2].parameters())]

    (model, saved), (twin, loaded), (_, plainly) = build("int8"), build(None), build(None)
    for optimizer, plain in zip(saved, plainly, strict=True):
        train(optimizer, 2)
        plain.load_state_dict(through_a_file(optimizer.state_dict()))
    dcp.save(state_of(model, saved, **options), checkpoint_id=tmp_path)
    load(tmp_path, twin, loaded, **options)
    for optimizer, plain in zip(loaded, plainly, strict=True):
        for found, expected in zip(optimizer.state.values(), plain.state.values(), strict=True):
            assert_same(found, {key: expected[key] for key in {*found, "exp_avg"}})


def test_a_frozen_weight_keeps_its_master_and_gets_no_moments(tmp_path):
    """`set_state_dict` drops the state of frozen weights, and `load_state_dict` does not."""
    (model, saved), (twin, loaded) = (built(dtype=torch.bfloat16) for _ in "ab")
    for each in (model, twin):
        each[0].weight.requires_grad_(False)
    weights = {key: torch.randn(value.shape) for key, value in model.state_dict().items()}
    saved.load_master_state_dict(model, weights)
    dcp.save(state_of(model, saved), checkpoint_id=tmp_path)
    dcp.load(state := state_of(twin, loaded), checkpoint_id=tmp_path, planner=LoadPlanner())
    loaded.load_state_dict(state["it"])
    twin.load_state_dict(model.state_dict())
    assert_same(loaded.master_state_dict(twin), weights)
    assert list(loaded.state[twin[0].weight]) == ["master_remainder", "master_checksum"]


@EACH_FORM
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_an_average_comes_back_or_starts_at_the_loaded_weights(tmp_path, kind, options):
    for decay in (0.9, None):
        model, saved = built(kind, steps=2, ema_decay=decay)
        dcp.save(state_of(model, saved, **options), checkpoint_id=tmp_path / str(decay))
        twin, loaded = built(kind, ema_decay=0.9)
        load(tmp_path / str(decay), twin, loaded, **options)
        twin.load_state_dict(model.state_dict())
        expected = saved.ema_state_dict(model) if decay else model.state_dict()
        assert_same(loaded.ema_state_dict(twin), expected)


@EACH_FORM
def test_muon_takes_pytorchs_momentum(tmp_path, options):
    model = torch.nn.Linear(4, 3, bias=False)
    theirs, ours = torch.optim.Muon(model.parameters()), optim.Muon(model.parameters())
    train(theirs, 2)
    theirs.zero_grad()
    dcp.save(state_of(model, theirs, **options), checkpoint_id=tmp_path)
    load(tmp_path, model, ours, **options)
    assert_same(*(each.state[model.weight]["momentum_buffer"] for each in (ours, theirs)))


@pytest.mark.parametrize("planner", [LoadPlanner, dcp.DefaultLoadPlanner])
@pytest.mark.parametrize("lacks_all", [False, True])
def test_state_that_a_checkpoint_lacks_is_never_silently_zero(tmp_path, planner, lacks_all):
    state = state_of(*built(steps=2))
    entries = state["it"]["state"]
    entries.pop("2.bias") if lacks_all else entries["2.bias"].pop("exp_avg")
    dcp.save(state, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"state\.2\.bias"):
        load(tmp_path, *built(), planner=planner)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("saved_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("kind", [optim.AdamW, functools.partial(optim.SGD, momentum=0.9)])
def test_moments_arrive_in_place_or_the_load_raises(tmp_path, kind, saved_dtype, state_dtype):
    model, saved = built(kind, steps=2, state_dtype=saved_dtype)
    dcp.save(state_of(model, saved), checkpoint_id=tmp_path)
    (twin, loaded), (_, plain) = (built(kind, state_dtype=state_dtype) for _ in "ab")
    if saved_dtype != state_dtype:
        with pytest.raises(dcp.CheckpointException):
            dcp.load(state_of(twin, loaded), checkpoint_id=tmp_path)
    planner = LoadPlanner() if saved_dtype != state_dtype else None
    dcp.load(state_of(twin, loaded), checkpoint_id=tmp_path, planner=planner)
    plain.load_state_dict(saved.state_dict())
    for found, expected in zip(loaded.state.values(), plain.state.values(), strict=True):
        for key in expected.keys() - {"step"}:  # The library rounds to nearest, and we at random.
            rtol = 2**-7 * (saved_dtype is None and state_dtype == "bfloat16")
            torch.testing.assert_close(found[key], expected[key], rtol=rtol, atol=0)


def test_a_new_optimizer_that_is_itself_the_template_needs_the_planner(tmp_path):
    dcp.save({"it": built(steps=2)[1]}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="LoadPlanner"):
        dcp.load({"it": built()[1]}, checkpoint_id=tmp_path)
    dcp.save({"it": built(lr=0.25)[1]}, checkpoint_id=tmp_path)  # It has no state to lose.
    dcp.load({"it": (new := built()[1])}, checkpoint_id=tmp_path, planner=LoadPlanner())
    assert (new.param_groups[0]["lr"], len(new.state)) == (0.25, 0)


def test_a_master_that_pytorch_has_cast_is_dropped(tmp_path):
    model, ours = built(dtype=torch.bfloat16, steps=2)
    state = state_of(model, ours)
    entry = state["it"]["state"]["0.bias"]
    entry["master_remainder"] = entry["master_remainder"].bfloat16()
    dcp.save(state, checkpoint_id=tmp_path)
    twin, loaded = built(dtype=torch.bfloat16)
    load(tmp_path, twin, loaded)
    assert_same(loaded.master_weight(twin[0].bias), twin[0].bias.float())


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(("name", "settings"), RULES)
def test_getting_the_state_takes_no_step(name, settings, steps):
    """PyTorch steps an optimizer without state, as a new one is, and plain SGD always."""
    outcomes = []
    for gets_state in (False, True):
        model, optimizer = built(
            getattr(optim, name), **settings, loss_scale=optim.DynamicLossScale(8, 2)
        )
        train(optimizer, steps)
        optimizer.zero_grad()
        if gets_state:
            state_of(model, optimizer)
        train(optimizer, 2, first=steps)
        outcomes.append((snapshot(optimizer), optimizer.state_dict()["param_groups"]))
    assert_same(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1] == outcomes[1][1]


def converted(folder):
    dcp_to_torch_save(folder, folder / "whole.pt")
    return torch.load(folder / "whole.pt")


@EACH_FORM
@pytest.mark.parametrize("kind", [functools.partial(optim.SGD, momentum=0.9), optim.AdamW])
def test_a_checkpoint_converted_to_one_file(tmp_path, kind, options):
    (model, saved), (twin, loaded) = built(kind, steps=2, lr=0.25), built(kind)
    dcp.save(state_of(model, saved, **options), checkpoint_id=tmp_path)
    state = converted(tmp_path)["it"]
    set_optimizer_state_dict(twin, loaded, state, options=StateDictOptions(**options))
    twin.load_state_dict(model.state_dict())
    assert_same(snapshot(loaded), snapshot(saved))
    assert loaded.param_groups[0]["lr"] == 0.25


def test_numbers_that_came_back_as_strings_and_counts_that_are_no_tensors(tmp_path):
    _, saved = built(steps=2)
    state = through_a_file(saved.state_dict())
    for entry in state["state"].values():
        entry["step"] = 2
    dcp.save({"it": state}, checkpoint_id=tmp_path)
    (_, from_file), (_, new), (_, in_mid_run) = built(), built(), built(steps=3)
    from_file.load_state_dict(converted(tmp_path)["it"])
    for each in (new, in_mid_run):
        dcp.load({"it": each}, checkpoint_id=tmp_path, planner=LoadPlanner())
    for each in (from_file, new, in_mid_run):
        assert_same(each.state_dict()["state"], saved.state_dict()["state"])


def test_names_do_not_silently_miss_numbers(tmp_path):
    dcp.save(state_of(*built(steps=2)), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"by name.*use get_state_dict"):
        dcp.load({"it": built()[1]}, checkpoint_id=tmp_path, planner=LoadPlanner())


def move(folder, route, saver, loader):
    """From one model and optimizer to another. A "bare" state dict is all that is saved."""
    options = {"flatten_optimizer_state_dict": "flat" in route}

    def whole(model, optimizer):
        state = {"it": optimizer} if route == "itself" else state_of(model, optimizer, **options)
        return state["it"] if "bare" in route else state

    dcp.save(whole(*saver), checkpoint_id=folder)
    dcp.load(state := whole(*loader), checkpoint_id=folder, planner=LoadPlanner())
    if route != "itself":
        state = state if "bare" in route else state["it"]
        set_optimizer_state_dict(*loader, state, options=StateDictOptions(**options))
    loader[0].load_state_dict(saver[0].state_dict())


EACH_ROUTE = pytest.mark.parametrize("route", ["itself", "nested", "flat", "bare flat"])


@EACH_ROUTE
@pytest.mark.parametrize(("saved_steps", "own_steps"), [(2, 0), (0, 2)])
def test_clipping_inside_backward_resumes_exactly(tmp_path, route, saved_steps, own_steps):
    def run(model, optimizer, steps):
        for _ in range(steps):
            sum(p.sin().sum() for p in model.parameters()).backward()
            optimizer.step()
        return model, optimizer

    saver, loader = (
        run(*built(in_backward=True, max_grad_norm=0.1), steps)
        for steps in (saved_steps, own_steps)
    )
    state_of(*saver)
    move(tmp_path, route, saver, loader)
    assert_same(*(snapshot(run(*each, 1)[1]) for each in (loader, saver)))


def test_clipping_inside_backward_resumes_from_a_full_state_dict():
    (model, saved), (twin, loaded) = (built(in_backward=True, max_grad_norm=0.1) for _ in "ab")
    sum(p.sin().sum() for p in model.parameters()).backward()
    saved.step()
    state = through_a_file(state_of(model, saved, full_state_dict=True))["it"]
    set_optimizer_state_dict(twin, loaded, state, options=StateDictOptions(full_state_dict=True))
    assert (
        loaded.param_groups[0]["grad_squares"] == saved.param_groups[0]["grad_squares"] != [0] * 4
    )


@pytest.mark.parametrize("route", ["itself", "nested"])
@pytest.mark.parametrize("settings", [{"ema_decay": 0.9}, {"momentum": 0.9}], ids=str)
def test_an_optimizer_without_state_gains_the_checkpoints(tmp_path, route, settings):
    saver, loader = built(optim.SGD, steps=2, **settings), built(optim.SGD)
    move(tmp_path, route, saver, loader)
    assert_same(snapshot(loader[1]), snapshot(saver[1]))


def test_a_flattened_template_that_cannot_take_a_moment_is_refused(tmp_path):
    with pytest.raises(dcp.CheckpointException, match="settings that it was saved with"):
        move(tmp_path, "flat", built(optim.SGD, steps=2, momentum=0.9), built(optim.SGD))


@pytest.mark.parametrize("route", ["itself", "nested"])
def test_resuming_after_masters_were_given_to_only_some_weights(tmp_path, route):
    def build():
        model, optimizer = built()
        model[0].bfloat16()
        optimizer.load_master_state_dict(model, make_model(torch.float32).state_dict())
        return model, optimizer

    saver, loader = build(), build()
    train(saver[1], 2)
    move(tmp_path, route, saver, loader)
    assert_same(*(each[1].state_dict()["state"] for each in (loader, saver)))


def test_muon_for_a_model_takes_over_from_two_of_pytorchs_optimizers(tmp_path):
    model, twin = make_model(torch.float32), make_model(torch.float32)
    hidden, *others = model.parameters()
    theirs = [torch.optim.Muon([hidden]), torch.optim.AdamW(others)]
    for each in theirs:
        train(each, 2)
    ours = optim.Muon.for_model(twin)
    move(tmp_path, "flat", (model, theirs), (twin, ours))
    expected = theirs[0].state | theirs[1].state
    for param, own in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same({key: ours.state[own][key] for key in expected[param]}, expected[param])


def test_pytorchs_optimizer_takes_our_full_state_dict():
    (model, ours), (twin, theirs) = built(steps=2), built(torch.optim.AdamW)
    state = through_a_file(state_of(model, ours, full_state_dict=True))["it"]
    set_optimizer_state_dict(twin, theirs, state, options=StateDictOptions(full_state_dict=True))
    assert_same(theirs.state_dict()["state"], ours.state_dict()["state"])


def test_the_docs_code_runs(tmp_path):
    trained, saved = built(dtype=torch.bfloat16, steps=2)
    weights, state = get_state_dict(trained, saved)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    model, optimizer = built(dtype=torch.bfloat16)
    names = {"get_state_dict": get_state_dict, "set_state_dict": set_state_dict, "torch": torch}
    names |= {"model": model, "optimizer": optimizer, "path": tmp_path}
    exec(fragments("distributed.md")[1], names)
    assert_same(snapshot(optimizer), snapshot(saved))


def what_fsdp1_cannot_save():
    for mode in ("bf16", "fp32"):
        with pytest.raises(ValueError, match="only fp32 weights with fp32 state"):
            Run(mode, "fsdp1", state_dtype="int8" if mode == "fp32" else None).train([0])


def what_fsdp1_cannot_swap():
    run = Run("fp32", "fsdp1", optim.AdamWScheduleFree, ema_decay=0.5)
    run.optimizer.train()
    run.train([0])
    for swap in (run.optimizer.eval, run.optimizer.averaged().__enter__):
        with pytest.raises(TypeError, match="its own copy of the old weights"):
            swap()


def sharded_copies_that_were_filled_and_not_loaded(folder):
    saved, loaded = Run("bf16-int8", "fsdp2").train([0]), Run("bf16-int8", "fsdp2")
    dcp.save(state_of(saved.model, saved.optimizer), checkpoint_id=folder / "copies")
    saved.train([1])
    dcp.load(state_of(loaded.model, loaded.optimizer), checkpoint_id=folder / "copies")
    with pytest.raises(RuntimeError, match="pass it to set_state_dict"):
        loaded.train([1])


def schedule_free_in_eval_mode(folder, layout):
    saved, loaded = (Run("bf16-int8", layout, optim.AdamWScheduleFree) for _ in "ab")
    saved.optimizer.train()
    saved.train(range(2)).optimizer.eval()
    dcp.save(state_of(saved.model, saved.optimizer), checkpoint_id=folder / layout)
    load(folder / layout, loaded.model, loaded.optimizer)
    loaded.set_weights(saved.whole_state()["weight"])
    for run in (saved, loaded):
        run.optimizer.train()
    assert_same(*(run.train([2]).whole_state() for run in (loaded, saved)))


def zero_in_mid_run():
    run = Run("bf16-int8", "zero", max_grad_norm=0.5).train(range(2))
    attach(run.optimizer)
    plain = Run("bf16", "alone", lr=0.25).train(range(3))
    before, bad = snapshot(run.inner), through_a_file(plain.optimizer.state_dict())
    for entry in bad["state"].values():
        del entry["exp_avg"]
    with pytest.raises(ValueError, match="exp_avg must be in the state too"):
        run.optimizer.load_state_dict(bad)
    assert_same(snapshot(run.inner), before)

    good = plain.optimizer.state_dict()  # dcp_to_torch_save turns its numbers into strings.
    run.optimizer.load_state_dict(good | {"state": {str(k): v for k, v in good["state"].items()}})
    run.set_weights(plain.whole_state()["weight"])
    found, expected = (each.whole_state()["exp_avg"] for each in (run, plain))
    torch.testing.assert_close(found, expected, rtol=2**-3, atol=0)
    wanted = {"lr": 0.25, "max_grad_norm": 0.5, "state_dtype": torch.int8}
    assert {key: run.train([3]).inner.param_groups[0][key] for key in wanted} == wanted


def on_two_ranks(rank, world, folder):
    schedule_free_in_eval_mode(folder, "fsdp2")
    what_fsdp1_cannot_save()
    what_fsdp1_cannot_swap()
    sharded_copies_that_were_filled_and_not_loaded(folder)
    zero_in_mid_run()
    return True


def test_other_rules_on_ranks_and_zero_in_mid_run(tmp_path):
    assert all(on_ranks(2, on_two_ranks, tmp_path))
