import copy

import pytest
import torch
from torch.testing import assert_close

from helpers import RULES, assert_same, copies, parameters, snapshot, through_a_file, train
from stepwell import optim

STATE_DTYPES = [None, torch.bfloat16, torch.int8]


def mixed_parameters():
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    params = [p for dtype in dtypes for p in parameters((3, 5, 2, 4), (), dtype=dtype)]
    params[2].data = params[2].data.to(memory_format=torch.channels_last)
    return params


@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_resume_is_exact(name, options, state_dtype, master_weights):
    storage = {"state_dtype": state_dtype, "master_weights": master_weights}
    saved_options = {"seed": 9, "max_grad_norm": 5.0, "loss_scale": optim.DynamicLossScale(2, 3)}
    params = mixed_parameters()
    straight = getattr(optim, name)(params, **options, **storage, **saved_options)
    train(straight, 5)

    resumed = getattr(optim, name)(copies(params), **storage)
    resumed.load_state_dict(through_a_file(straight.state_dict()))
    for optimizer in (straight, resumed):
        assert optimizer.scale(torch.ones(())) == 4
        train(optimizer, 5, first=5)
    assert_same(snapshot(resumed), snapshot(straight))
    assert resumed.state_dict()["param_groups"] == straight.state_dict()["param_groups"]


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(("source", "target"), [(optim, torch.optim), (torch.optim, optim)])
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_checkpoints_pass_both_ways(name, options, source, target, fused):
    params = parameters((7, 11), (3,))
    hint = {} if (source, name) == (torch.optim, "RMSprop") else {"fused": fused}
    first = getattr(source, name)(params, **options, **hint)
    train(first, 4)
    twins = copies(params)
    second = getattr(target, name)(twins)
    second.load_state_dict(through_a_file(first.state_dict()))
    for optimizer in (first, second):
        train(optimizer, 4, first=4)
    assert_close(twins, params)


def test_pytorchs_bf16_state_is_widened_and_our_options_stay():
    params = parameters((50,), dtype=torch.bfloat16)
    theirs = torch.optim.AdamW(params)
    train(theirs, 3)
    ours = optim.AdamW(params, max_grad_norm=0.5)
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours.state[params[0]]["exp_avg_sq"], theirs.state[params[0]]["exp_avg_sq"].float())
    assert_same(ours.master_weight(params[0]), params[0].detach().float())
    assert ours.param_groups[0]["max_grad_norm"] == 0.5


@pytest.mark.parametrize("target", STATE_DTYPES)
@pytest.mark.parametrize("source", STATE_DTYPES)
def test_state_is_converted_between_dtypes(source, target):
    params = parameters((10, 31))
    exact, first = optim.Adam(copies(params)), optim.Adam(params, state_dtype=source)
    train(exact, 1)
    train(first, 1)
    second, back = optim.Adam(params, state_dtype=target), optim.Adam(params)
    second.load_state_dict(first.state_dict())
    back.load_state_dict(second.state_dict())

    suffixes = {None: [""], torch.bfloat16: ["_bf16"], torch.int8: ["_int8", "_scales"]}[target]
    keys = {moment + suffix for moment in ("exp_avg", "exp_avg_sq") for suffix in suffixes}
    assert set(second.state[params[0]]) == {"step"} | keys
    bits = min({None: 24, torch.bfloat16: 7, torch.int8: 3}[dtype] for dtype in (source, target))
    assert_close(back.state[params[0]], *exact.state.values(), rtol=1.01 * 2**-bits, atol=0)


def test_8_bit_state_loads_into_another_layout_and_into_fp64():
    params = parameters((8, 8, 3, 3))
    first = optim.Adam(params, state_dtype=torch.int8)
    train(first, 2)
    twin = torch.nn.Parameter(params[0].detach().to(memory_format=torch.channels_last))
    second = optim.Adam([twin], state_dtype=torch.int8)
    second.load_state_dict(first.state_dict())
    for optimizer in (first, second):
        train(optimizer, 2, first=2)
    assert_same(snapshot(second), snapshot(first))

    narrow, wide = optim.Adam(params), optim.Adam(copies(params, torch.float64))
    for optimizer in (narrow, wide):
        optimizer.load_state_dict(first.state_dict())
    assert_close(*wide.state.values(), *narrow.state.values(), rtol=0, atol=0, check_dtype=False)


def test_loading_copies_and_runs_the_hooks():
    source = optim.Adam(parameters((4,)))
    train(source, 1)
    before = snapshot(source)
    target, seen = optim.Adam(parameters((4,))), []
    target.register_load_state_dict_pre_hook(lambda _, saved: seen.append(set(saved["state"][0])))
    target.register_load_state_dict_post_hook(lambda o: seen.append(set(*o.state.values())))
    target.load_state_dict(source.state_dict())
    train(target, 1)
    assert seen == [{"step", "exp_avg", "exp_avg_sq"}] * 2
    assert_same(snapshot(source), before)


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_a_remainder_that_pytorch_has_cast_is_dropped():
    params = parameters((50,), dtype=torch.bfloat16)
    ours, theirs = optim.AdamW(params), torch.optim.AdamW(params)
    train(ours, 2)
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours.master_weight(params[0]), params[0].detach().float())


BAD_CHECKPOINTS = {
    "parameter 1: exp_avg_int8 must have": lambda c: c["state"][1].update(
        exp_avg_int8=torch.ones(9)
    ),
    "must be int8 and come with exp_avg_scales": lambda c: c["state"][1].pop("exp_avg_scales"),
    "needs 1 contiguous float32 scales": lambda c: c["state"][1].update(
        exp_avg_scales=torch.ones(3)
    ),
    "step must be in the state too": lambda c: c["state"][1].pop("step"),
    "not a checkpoint of Adam": lambda c: c.update(torch.optim.SGD(parameters(1, 1)).state_dict()),
    "doesn't match the size": lambda c: c["param_groups"][0]["params"].pop(),
    "lr of group 0 must be finite": lambda c: c["param_groups"][0].update(lr=float("inf")),
}


@pytest.mark.parametrize("words", BAD_CHECKPOINTS)
def test_a_bad_checkpoint_changes_nothing(words):
    optimizer = optim.Adam(parameters((4,), (5,)), state_dtype=torch.int8)
    train(optimizer, 1)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    BAD_CHECKPOINTS[words](checkpoint)
    train(optimizer, 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=words):
        optimizer.load_state_dict(checkpoint)
    assert_same(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_pytorchs_sparse_momentum_buffer_loads_and_lazy_stays_on():
    embedding = torch.nn.Embedding(3, 1, sparse=True)
    embedding(torch.tensor([1, 1])).sum().backward()
    theirs = torch.optim.SGD(embedding.parameters(), momentum=0.9)
    theirs.step()
    ours = optim.SGD(embedding.parameters(), lazy=True)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[embedding.weight]["momentum_buffer"].tolist() == [[0], [2], [0]]
    ours.load_state_dict(optim.SGD(embedding.parameters()).state_dict())
    assert ours.param_groups[0]["lazy"]


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_loading_its_own_tensors_copies_none(state_dtype):
    optimizer = optim.Adam(mixed_parameters(), state_dtype=state_dtype)
    train(optimizer, 1)

    def addresses():
        states = optimizer.state.values()
        return [v.data_ptr() for state in states for k, v in sorted(state.items()) if k != "step"]

    before, saved = addresses(), optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert addresses() == before


@pytest.mark.parametrize(
    ("options", "calls_scale", "scale"),
    [({}, False, None), ({"loss_scale": None}, True, None), ({}, True, 8.0)],
    ids=["dropped with scale()", "turned off", "left to the checkpoint"],
)
@pytest.mark.filterwarnings("ignore:the checkpoint's loss_scale is turned off")
def test_a_checkpoint_turns_no_loss_scale_on_against_the_users_will(options, calls_scale, scale):
    p = torch.nn.Parameter(torch.zeros(1))
    optimizer = optim.SGD([p], **options)
    optimizer.load_state_dict(optim.SGD([p], lr=0.5, loss_scale=8.0).state_dict())
    (optimizer.scale(p.sum()) if calls_scale else p.sum()).backward()
    optimizer.step()
    assert p.item() == -0.5
    assert optimizer.param_groups[0].get("loss_scale") == scale


@pytest.mark.parametrize(("options", "limit"), [({"max_grad_norm": 0}, None), ({}, 2.0)])
def test_clipping_that_was_turned_off_stays_off(options, limit):
    optimizer = optim.SGD(params := parameters(1), **options)
    optimizer.load_state_dict(optim.SGD(params, max_grad_norm=2.0).state_dict())
    assert optimizer.param_groups[0].get("max_grad_norm") == limit


def test_lion_resumes_in_a_mode_that_needs_a_step_count():
    first = optim.Lion(params := parameters((70,)))
    train(first, 1)
    second = optim.Lion(params, state_dtype=torch.bfloat16)
    second.load_state_dict(first.state_dict())
    assert_close(
        second.state[params[0]]["exp_avg_bf16"].float(),
        *first.state[params[0]].values(),
        rtol=0.01,
        atol=0,
    )


def test_a_checkpoints_loss_scale_survives_copies_until_a_step_finds_it_unused():
    optimizer = optim.SGD(parameters(1))
    optimizer.load_state_dict(optim.SGD(parameters(1), loss_scale=8.0).state_dict())
    optimizer.load_state_dict(optimizer.state_dict())  # As Accelerate's prepare() does.
    twin = copy.deepcopy(optimizer)
    assert optimizer.scale(torch.ones(())) == 8
    twin.param_groups[0]["params"][0].sum().backward()
    with pytest.warns(UserWarning, match="loss_scale is turned off"):
        twin.step()
    assert twin.scale(torch.ones(())) == 1


def test_a_checkpoint_that_has_lost_its_momentum_is_not_taken_silently():
    optimizer = optim.SGD(parameters(70), momentum=0.9, state_dtype=torch.int8)
    train(optimizer, 1)
    saved = optimizer.state_dict()
    saved["state"][0] = {"step": saved["state"][0]["step"]}
    with pytest.raises(ValueError, match="has taken steps, but has no momentum_buffer"):
        optim.SGD(parameters(70)).load_state_dict(saved)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "Muon"])
def test_the_default_mode_has_exactly_pytorchs_keys(name):
    ours, theirs = (getattr(library, name)(parameters((2, 2))) for library in (optim, torch.optim))
    for optimizer in (ours, theirs):
        train(optimizer, 1)
    ours.load_state_dict(ours.state_dict())
    found, expected = ours.state_dict(), theirs.state_dict()
    assert found["param_groups"][0].keys() == expected["param_groups"][0].keys()
    assert found["state"].get(0, {}).keys() == expected["state"].get(0, {}).keys()


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Muon"])
def test_pytorch_never_starts_compact_momentum_afresh(name, state_dtype):
    ours = getattr(optim, name)(params := parameters((1, 1)), momentum=0.9, state_dtype=state_dtype)
    theirs = getattr(torch.optim, name)(params, momentum=0.9)
    train(ours, 1)
    with pytest.raises((RuntimeError, KeyError, ValueError)):
        theirs.load_state_dict(ours.state_dict()) or theirs.step()


@pytest.mark.parametrize(
    ("setting", "state"),
    [({"correct_bias": False}, {}), ({"slow_rate": 0.5}, {"slow_avg": torch.ones(3)})],
)
def test_a_setting_that_we_do_not_implement_is_refused(setting, state):
    optimizer = optim.AdamW(parameters((3,)))
    train(optimizer, 1)
    saved = through_a_file(optimizer.state_dict())
    saved["param_groups"][0] |= {"name": "head", "initial_lr": 0.1, "inner_momentum": 0.0}
    optimizer.load_state_dict(saved)
    saved["param_groups"][0] |= setting
    saved["state"][0] |= state
    with pytest.raises(ValueError, match=f"{next(iter(setting))}=.* does not implement"):
        optimizer.load_state_dict(saved)


def test_an_infinite_moment_is_not_put_beside_8_bit_neighbours():
    optimizer = optim.Adam(params := parameters((70,)))
    train(optimizer, 1)
    optimizer.state[params[0]]["exp_avg_sq"][3] = torch.inf
    with pytest.raises(ValueError, match="exp_avg_sq has an element that is not finite"):
        optim.Adam(params, state_dtype="int8").load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("change", [{"amsgrad": True}, {"max_grad_norm": 0}])
def test_a_setting_that_was_changed_in_mid_run_resumes(change):
    optimizer = optim.Adam(params := parameters(3, 4), max_grad_norm=0.1)
    train(optimizer, 1)
    optimizer.param_groups[0].update(change)
    params[0].grad = None  # It has not taken a step with the new setting.
    optimizer.step()
    saved = optimizer.state_dict()
    for _ in range(2):
        resumed = optim.Adam(copies(params), max_grad_norm=0.1)
        resumed.load_state_dict(through_a_file(saved))
        saved = resumed.state_dict()
    for each in (optimizer, resumed):
        train(each, 2, first=2)
    assert_same(snapshot(resumed), snapshot(optimizer))
