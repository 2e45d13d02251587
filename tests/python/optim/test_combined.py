"""Several rules in one optimizer, against PyTorch's optimizers and clip_grad_norm_."""

import copy
import pickle

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

import stepwell
from helpers import assert_same, copies, give_gradients, parameters, snapshot, through_a_file, train
from stepwell import optim

IDS = torch.tensor([0, 2, 2, 5])


def combined(params, **options):
    members = optim.RMSprop(params[:1]), optim.AdamW([{"params": [p]} for p in params[1:]], lr=0.1)
    return optim.Combined(members, **options), members


def test_one_norm_and_one_skip_with_a_scheduler_on_the_whole_or_on_a_member():
    ours = parameters((5,), (7,), (3,))
    theirs = copies(ours)
    optimizer, members = combined(ours, max_grad_norm=0.5)
    apart = torch.optim.RMSprop(theirs[:1]), torch.optim.AdamW(theirs[1:], lr=0.1)
    schedulers = [lr_scheduler.ExponentialLR(each, 0.9) for each in (optimizer, *apart)]
    schedulers += [lr_scheduler.StepLR(each, 2, 0.5) for each in (members[1], apart[1])]
    for _ in range(6):
        give_gradients(ours, theirs)
        optimizer.step()
        assert_close(optimizer.grad_norm.float(), torch.nn.utils.clip_grad_norm_(theirs, 0.5))
        for each in (*apart, *schedulers):
            each.step()
    assert_close(ours, theirs)

    before = snapshot(optimizer)
    ours[0].grad[0] = torch.nan
    optimizer.step()
    assert optimizer.skipped
    assert_same(snapshot(optimizer), before)


def test_the_groups_are_the_members_own_in_order_also_after_adding_and_loading():
    optimizer, members = combined(parameters((5,), (7,)), seed=3)
    members[0].add_param_group({"params": parameters((2,)), "momentum": 0.5})
    train(optimizer, 1)
    for _ in range(2):
        expected = [group for member in members for group in member.param_groups]
        assert list(map(id, optimizer.param_groups)) == list(map(id, expected))
        assert "momentum_buffer" in optimizer.state[expected[1]["params"][0]]
        assert [group["seed"] for group in expected] == [3, 3, 3]
        optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "pickle"])
def test_resume_is_exact(how):
    options = {"max_grad_norm": 1.0, "loss_scale": optim.DynamicLossScale(2, 2)}
    params = parameters((50,), (70,), dtype=torch.bfloat16)
    straight, _ = combined(params, **options)
    train(straight, 3)
    if how == "state_dict":
        resumed, _ = combined(copies(params), **options)
        resumed.load_state_dict(through_a_file(straight.state_dict()))
    else:
        resumed = (
            copy.deepcopy(straight) if how == "deepcopy" else pickle.loads(pickle.dumps(straight))
        )
    for optimizer in (straight, resumed):
        assert optimizer.scale(torch.ones(())) == 4
        train(optimizer, 3, first=3)
    assert_same(snapshot(resumed), snapshot(straight))


def test_members_bring_their_state_along():
    params = parameters((5,))
    alone, member = optim.Adam(copies(params)), optim.Adam(params)
    train(member, 2)
    train(optimizer := optim.Combined([member]), 2, first=2)
    train(alone, 4)
    assert_same(snapshot(optimizer), snapshot(alone))


def recommender(**options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(stepwell.nn.Embedding(4), torch.nn.Linear(4, 1))
    tables = optim.Adagrad(model[0].parameters(), lr=0.1, rowwise=True)
    return model, optim.Combined([tables, optim.AdamW(model[1].parameters(), lr=0.1)], **options)


def weights(model):
    return [torch.from_numpy(model[0].table.lookup(IDS)), *model[1].parameters()]


def test_rowwise_tables_and_adamw_follow_the_equations():
    model, optimizer = recommender(max_grad_norm=0.1)
    rows = torch.from_numpy(model[0].table.pull(torch.arange(6))).requires_grad_()
    head, sums = copy.deepcopy(model[1]), torch.zeros(6, 1)
    reference = torch.optim.AdamW(head.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        (model(IDS) - 1).square().sum().backward()
        optimizer.step()

        reference.zero_grad()
        rows.grad = None
        (head(rows[IDS]) - 1).square().sum().backward()
        torch.nn.utils.clip_grad_norm_([rows, *head.parameters()], 0.1)
        reference.step()
        sums += rows.grad.square().mean(1, keepdim=True)
        rows.data -= 0.1 * rows.grad / (sums.sqrt() + 1e-10)
    assert_close(weights(model), [rows[IDS], *head.parameters()])


class WithOwnStep(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("words", "misuse"),
    [
        ("at least one", lambda _: optim.Combined([])),
        ("got torch.optim.sgd.SGD", lambda ps: optim.Combined([torch.optim.SGD(ps)])),
        ("more than one member", lambda ps: optim.Combined([optim.SGD(ps), optim.Adam(ps)])),
        ("a step.. of its own", lambda ps: optim.Combined([WithOwnStep(ps)])),
        ("max_grad_norm spans", lambda ps: optim.Combined([optim.SGD(ps, max_grad_norm=1)])),
        ("seed spans", lambda ps: optim.Combined([optim.SGD([{"params": ps, "seed": 1}])])),
        ("lazy is an option of each", lambda ps: optim.Combined([optim.SGD(ps)], lazy=True)),
        ("must be positive", lambda ps: combined(ps, max_grad_norm=-1)),
        ("member of another", lambda ps: optim.Combined(combined(ps)[1])),
        (r"use step\(\) on that", lambda ps: combined(ps)[1][0].step()),
        (r"use state_dict\(\) on that", lambda ps: combined(ps)[1][0].state_dict()),
        ("on the member whose rule", lambda ps: combined(ps)[0].add_param_group({"params": []})),
        ("more than one", lambda ps: (_ := combined(ps))[1][0].add_param_group({"params": ps[1:]})),
        (
            "not a checkpoint of RMSprop",
            lambda ps: combined(ps)[0].load_state_dict(
                optim.AdamW([{"params": [p]} for p in ps]).state_dict()
            ),
        ),
    ],
)
def test_misuse_is_refused(words, misuse):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        misuse(parameters((2,), (2,)))


def test_a_member_has_only_its_own_state():
    optimizer, members = combined(params := parameters((2,), (2,)))
    train(optimizer, 1)
    assert [len(member.state) for member in members] == [1, 1]
    members[0].state.clear()
    train(optimizer, 1)
    assert [optimizer.state[p]["step"] for p in params] == [1, 2]


@pytest.mark.parametrize(
    ("words", "edit"),
    [
        ("hooks would never run", lambda member: member.register_step_post_hook(print)),
        ("hooks would never run", lambda member: member.register_state_dict_pre_hook(print)),
        ("state has been replaced", lambda member: setattr(member, "state", {})),
        ("replaced or removed", lambda member: member.param_groups.clear()),
    ],
)
def test_an_edit_to_a_member_that_would_have_no_effect_is_refused(words, edit):
    optimizer, members = combined(parameters((2,), (2,)))
    edit(members[0])
    with pytest.raises(RuntimeError, match=words):
        optimizer.step()


def test_a_table_refuses_a_rate_that_float32_cannot_hold():
    model, optimizer = recommender()
    optimizer.param_groups[0]["lr"] = 1e39
    model(IDS).sum().backward()
    with pytest.raises(ValueError, match="table of parameter 0 must be updated with factors"):
        optimizer.step()
    table = stepwell.Table(1, rule=stepwell.rules.SGD(lr=1e39))
    with pytest.raises(ValueError, match="factors that float32 cannot hold"):
        table.push([1], table.pull([1]))


def test_gradscaler_never_unscales_a_member_twice():
    optimizer, members = combined(params := parameters((2,), (2,)))
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(sum(p.sum() for p in params)).backward()
    with pytest.raises(RuntimeError, match="give GradScaler the Combined"):
        scaler.unscale_(members[0])
    scaler.unscale_(optimizer)
    assert [p.grad.tolist() for p in params] == [[1, 1], [1, 1]]
