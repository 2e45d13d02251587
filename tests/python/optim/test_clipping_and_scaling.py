import warnings

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

from helpers import RULES, assert_same, copies, give_gradients, parameters, snapshot, train
from stepwell import optim


@pytest.mark.parametrize("loss_scale", [None, 1024])
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_one_norm_over_all_groups_as_in_pytorch(name, options, loss_scale):
    ours = parameters((300,), (4, 5)) + parameters((9,), dtype=torch.complex64)
    theirs = copies(ours)
    optimizer = getattr(optim, name)(
        [{"params": [p]} for p in ours], **options, max_grad_norm=2.0, loss_scale=loss_scale
    )
    reference = getattr(torch.optim, name)(theirs, **options)
    for size in (1.0, 0.01, 5.0, 0.1):
        give_gradients(ours, theirs, scale=size)
        for p in ours:
            p.grad *= optimizer.scale(torch.ones(()))
        given = [p.grad.clone() for p in ours]
        optimizer.step()
        assert_close(optimizer.grad_norm.float(), clip_grad_norm_(theirs, 2.0))
        reference.step()
        assert_same([p.grad for p in ours], given)
    assert_close(ours, theirs)


def test_huge_finite_gradients_are_clipped_and_not_skipped():
    p = torch.nn.Parameter(torch.zeros(10000))
    p.grad = torch.full_like(p, 1e38)
    optimizer = optim.SGD([p], lr=1, max_grad_norm=100)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(1e40)
    assert_close(p.detach(), -torch.ones(10000))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize(
    "guard", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}, {"loss_scale": 2}]
)
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_a_skipped_step_leaves_no_trace(name, options, guard, bad):
    params = parameters((100,), (3,), dtype=torch.bfloat16)
    options = options | guard | {"state_dtype": torch.bfloat16}
    optimizer, undisturbed = (getattr(optim, name)(p, **options) for p in (params, copies(params)))
    for step in range(2):
        optimizer.scale(torch.ones(()))
        give_gradients(params)
        params[1].grad[2] = bad
        optimizer.step()
        assert optimizer.skipped
        assert not optimizer.grad_norm.isfinite()
        for each in (optimizer, undisturbed):
            train(each, 1, first=step)
    assert_same(snapshot(optimizer), snapshot(undisturbed))
    assert (optimizer.skipped.item(), optimizer.skipped_steps.item()) == (False, 2)


def test_without_the_guard_nan_spreads_as_in_pytorch():
    params = parameters((2,), (2,))
    give_gradients(params)
    params[0].grad[0] = torch.nan
    optim.SGD(params, max_grad_norm=1.0, skip_nonfinite=False).step()
    assert params[1].isnan().all()


def test_the_dynamic_scale_by_default():
    (p,) = parameters((1,))
    optimizer = optim.SGD([p], loss_scale=optim.DynamicLossScale())
    one = torch.ones((), dtype=torch.float16)
    assert optimizer.scale(one) == 65536
    p.grad = torch.tensor([torch.inf])
    optimizer.step()
    optimizer.scale(p.grad.zero_())
    for _ in range(1999):
        optimizer.step()
    assert optimizer.scale(one) == 32768
    optimizer.step()
    assert optimizer.scale(one) == 65536


@pytest.mark.parametrize("good_steps", [0, 2])
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("drops_the_result", [False, True])
def test_an_unscaled_loss_is_refused_before_any_write(good_steps, in_backward, drops_the_result):
    (p,) = parameters(1)
    optimizer = optim.SGD([p], loss_scale=8, in_backward=in_backward)
    for _ in range(good_steps):
        optimizer.scale(p.sum()).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    before, loss = snapshot(optimizer), p.sum()
    if drops_the_result:
        optimizer.scale(loss)
    with pytest.raises(RuntimeError, match=r"scale\(\) has not been called"):
        loss.backward(), optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_a_step_on_the_same_gradients_or_on_none_needs_no_new_scaled_loss():
    p = torch.nn.Parameter(torch.zeros(1))
    optimizer = optim.SGD([p], lr=1, loss_scale=8)
    optimizer.scale(p.sum()).backward()
    optimizer.step()
    optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    assert p.item() == -2


@pytest.mark.parametrize("by_scaler", [False, True])
def test_a_long_run_of_skips_names_the_first_tensor_at_fault(by_scaler):
    params = parameters(2, 2, 2)
    optimizer = optim.AdamW(zip("abc", params, strict=True), skip_nonfinite=not by_scaler)
    if by_scaler:
        optimizer.found_inf = torch.tensor(2.0)
    give_gradients(params)
    params[1].grad[0] = params[2].grad[0] = torch.nan
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(45):
            optimizer.step()
    assert [str(warning.message) for warning in caught] == [
        f"{n} steps in a row were skipped: the gradient of parameter 1 ('b') is not finite"
        for n in (20, 40)
    ]


def regression(dtype):
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    model.half().to(dtype)
    x = torch.randn(64, 8).half()
    y = x.float().sin().sum(1, keepdim=True)
    return model, lambda: (model(x.to(dtype)).float() - y).square().mean()


def test_fp16_with_scaling_and_clipping_tracks_fp32():
    (half, half_loss), (full, full_loss) = regression(torch.float16), regression(torch.float32)
    ours = optim.AdamW(half.parameters(), max_grad_norm=0.5, loss_scale=optim.DynamicLossScale())
    theirs = torch.optim.AdamW(full.parameters())
    for _ in range(100):
        ours.zero_grad()
        ours.scale(half_loss()).backward()
        ours.step()
        if not ours.skipped:
            theirs.zero_grad()
            full_loss().backward()
            clip_grad_norm_(full.parameters(), 0.5)
            theirs.step()
    assert 0 < ours.skipped_steps < 10
    assert_close(ours.master_weight(half[0].weight), full[0].weight, rtol=0, atol=1e-3)


@pytest.mark.parametrize("clipping", ["none", "ours", "after unscale_"])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_grad_scaler(name, options, fused, clipping):
    def run(library, clips_itself, **extra):
        model, loss = regression(torch.float32)
        optimizer = getattr(library, name)(model.parameters(), **options, **extra)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(loss()).backward()
            if step in (0, 3):
                model[0].bias.grad[0] = torch.inf
            if clipping != "none" and not clips_itself:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert getattr(optimizer, "_step_supports_amp_scaling", False) == bool(extra.get("fused"))
        return list(model.parameters()), scaler.get_scale()

    own = clipping == "ours"
    found = run(optim, own, fused=fused, max_grad_norm=0.5 if own else None)
    assert_close(found, run(torch.optim, False))


def test_two_loss_scales_at_once_are_refused():
    model, loss = regression(torch.float32)
    optimizer, scaler = (
        optim.SGD(model.parameters(), fused=True, loss_scale=2),
        torch.amp.GradScaler("cpu"),
    )
    scaler.scale(loss()).backward()
    with pytest.raises(ValueError, match="either loss_scale or a GradScaler"):
        scaler.step(optimizer)


def test_the_dynamic_scale_outlives_any_one_group():
    a, b = parameters(1, 1)
    optimizer = optim.SGD([a], loss_scale=optim.DynamicLossScale(8))
    optimizer.scale(a.sum() * torch.inf).backward()
    optimizer.step()
    optimizer.add_param_group({"params": [b]})
    del optimizer.param_groups[0]
    assert (optimizer.scale(torch.ones(())), optimizer.skipped_steps) == (4, 1)
