"""Adafactor in both dialects, against `torch.optim.Adafactor` and `transformers.Adafactor`."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard
from torch.nn import Conv1d, Flatten, Linear, Parameter, Sequential

import stepwell
from helpers import through_a_file
from ranks import on_ranks
from stepwell import optim, trainers

FIXED = {"lr": 0.01, "relative_step": False, "scale_parameter": False}
CASES = [
    (optim.Adafactor, {}),
    (optim.Adafactor, {"lr": 0.9, "weight_decay": 0.1, "d": 1.2, "maximize": True}),
    (optim.Adafactor, {"eps": (0.7, 2.0), "beta2_decay": -0.3}),
    (trainers.Adafactor, {}),
    (trainers.Adafactor, FIXED),
    (trainers.Adafactor, {"warmup_init": True, "eps": (0.5, 1e3), "clip_threshold": 0.5}),
    (trainers.Adafactor, {"beta1": 0.9, "weight_decay": 0.3, "decay_rate": -0.5}),
]
DIALECTS = [CASES[1], CASES[-1]]
SHAPES = [
    (),
    (5,),
    (40_000,),
    (1, 1),
    (7, 33),
    (300, 130),
    (70, 128),
    (2, 1100),
    (3, 130, 5),
    (12_000, 3, 3),
]


def original(kind):
    if kind is optim.Adafactor:
        return torch.optim.Adafactor
    return pytest.importorskip("transformers.optimization").Adafactor


def weights(dtype=torch.float32):
    """Each is exact in 16 bits. The last two are not row-major."""
    torch.manual_seed(0)
    values = [torch.randn(shape) for shape in SHAPES]
    values += [torch.randn(70, 9).T, torch.randn(4, 3, 3, 6).permute(0, 3, 1, 2)]
    return [Parameter((v.mul(16).round() / 16).to(dtype)) for v in values]


def train(params, optimizer, steps=range(3), factor=1.0, before_step=lambda: None):
    for step in steps:
        torch.manual_seed(step + 1)
        for p in params:
            grad = torch.randn(p.shape).mul(8 * (step + 1)).round().clamp(-255, 255) / 16
            if p.dim() > 1 and p.shape[-2] > 2:
                grad[..., 1, :] = 0
            p.grad = torch.empty_like(p).copy_(grad * factor)
        before_step()
        optimizer.step()


def assert_close(ours, theirs, tolerance=2e-5):
    for p, q in zip(ours, theirs, strict=True):
        whole = p.full_tensor() if hasattr(p, "placements") else p
        torch.testing.assert_close(whole, q, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_weights_and_state_are_the_originals(kind, settings, dtype, tolerance):
    ours, theirs = weights(dtype), weights(dtype)
    train(ours, optimizer := kind(ours, **settings))
    train(theirs, oracle := original(kind)(theirs, **settings))
    assert_close(ours, theirs, tolerance)
    assert optimizer.state_dict()["param_groups"] == oracle.state_dict()["param_groups"]
    for p, q in zip(ours, theirs, strict=True):
        expected = {key: value for key, value in oracle.state[q].items() if key != "RMS"}
        assert optimizer.state[p].keys() == expected.keys()
        assert optimizer.state[p]["step"] == expected.pop("step")
        assert_close([optimizer.state[p][key] for key in expected], expected.values(), tolerance)


@pytest.mark.parametrize("smallest", [0.0, 1e-3, 1e-9, 1e-17])
@pytest.mark.parametrize("shape", [(130, 128), (3, 9000)])
@pytest.mark.parametrize("kind", [optim.Adafactor, trainers.Adafactor])
def test_updates_are_clipped_by_their_true_size_when_lines_have_tiny_gradients(
    kind, shape, smallest
):
    """The size comes from sums by column, unless `eps` bounds some element's update."""
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours = [Parameter(start.clone()), Parameter(start.T.contiguous().T)]
    theirs = Parameter(start.double())
    settings = {"eps": (2**-23, 1e-3)} if kind is optim.Adafactor else {}
    optimizers = kind(ours, **settings), original(kind)([theirs], **settings)
    for step in range(3):
        grad = torch.randn(shape) * 4**step  # As it grows, each update is clipped.
        grad[::2] *= smallest
        grad[:, ::3] *= 1e-3 if smallest else 0
        for p in (*ours, theirs):
            p.grad = torch.empty_like(p).copy_(grad)
        for optimizer in optimizers:
            optimizer.step()
    assert ours[0].equal(ours[1])
    assert_close(ours[:1], [theirs.float()], 2e-6)


@pytest.mark.parametrize(("kind", "settings"), DIALECTS)
def test_clipping_loss_scale_skips_and_average(kind, settings):
    ours, theirs = weights(), weights()
    options = {"max_grad_norm": 2.0, "loss_scale": 1024.0, "ema_decay": 0.75}
    optimizer, oracle = kind(ours, **settings, **options), original(kind)(theirs, **settings)
    averages = [q.detach().clone() for q in theirs]
    for step in range(3):
        for factor in (torch.inf, 1):
            train(ours, optimizer, [step], factor=optimizer.scale(torch.tensor(factor)).item())
        train(theirs, oracle, [step], before_step=lambda: torch.nn.utils.clip_grad_norm_(theirs, 2))
        averages = [a.lerp(q.detach(), 0.25) for a, q in zip(averages, theirs, strict=True)]
    assert optimizer.skipped_steps == 3
    assert_close(ours, theirs)
    assert_close([optimizer.state[p]["ema"] for p in ours], averages)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("kind", "settings"), DIALECTS)
def test_masters_have_the_bits_of_fp32(kind, settings, dtype):
    narrow, wide = weights(dtype), weights()
    train(narrow, optimizer := kind(narrow, **settings))
    train(wide, kind(wide, **settings))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))  # It verifies the checksums.
    assert_close(map(optimizer.master_weight, narrow), wide, 0)


def test_stochastic_rounding_keeps_small_updates():
    p = Parameter(torch.ones(200, 300, dtype=torch.bfloat16))
    optimizer = trainers.Adafactor([p], **FIXED | {"lr": 1e-4}, master_weights=False)
    p.grad = torch.ones_like(p)
    for _ in range(20):
        optimizer.step()
    assert 1 - p.double().mean().item() == pytest.approx(20e-4, rel=0.02)
    assert optimizer.state[p].keys() == {"step", "exp_avg_sq_row", "exp_avg_sq_col"}


@pytest.mark.parametrize(("kind", "settings"), DIALECTS)
def test_checkpoints_pass_to_and_from_the_original(kind, settings):
    mixed, theirs = weights(), weights()
    train(theirs, original(kind)(theirs, **settings))
    saved = None
    for step, each in enumerate([original(kind), kind, original(kind)]):
        optimizer = each(mixed) if saved else each(mixed, **settings)
        if saved:
            optimizer.load_state_dict(saved)
        train(mixed, optimizer, [step])
        saved = through_a_file(optimizer.state_dict())
    assert_close(mixed, theirs)


def new_model():
    torch.manual_seed(0)
    layers = Conv1d(2, 3, 2), Flatten(), Linear(9, 7), Linear(7, 20), Linear(20, 5), Linear(5, 1)
    return Sequential(*layers).double()


def run(model, optimizer, steps=range(3), rows=slice(None)):
    for step in steps:
        batch = torch.randn(12, 2, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(batch[rows].double()).square().mean().backward()
        optimizer.step()


def through_dcp(folder, source, target):
    dcp.save(dict(zip("mo", get_state_dict(*source), strict=True)), checkpoint_id=folder)
    loaded = dict(zip("mo", get_state_dict(*target), strict=True))
    dcp.load(loaded, checkpoint_id=folder, planner=stepwell.checkpoint.LoadPlanner())
    set_state_dict(*target, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])


def through_ours(folder, source, target):
    stepwell.checkpoint.save(folder, *source)
    stepwell.checkpoint.load(folder, *target)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("carry", [through_dcp, through_ours])
@pytest.mark.parametrize(("kind", "settings"), DIALECTS)
def test_a_run_resumes_exactly_also_inside_backward(kind, settings, carry, tmp_path):
    whole, first, second = new_model(), new_model(), new_model()
    run(whole, kind(whole.parameters(), **settings))
    run(first, optimizer := kind(first.parameters(), **settings), [0])
    resumed = kind(second.parameters(), **settings, in_backward=True)
    carry(tmp_path, (first, optimizer), (second, resumed))
    run(second, resumed, [1, 2])
    assert_close(second.parameters(), whole.parameters(), 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("carry", [through_dcp, through_ours])
@pytest.mark.parametrize(("kind", "settings"), DIALECTS)
def test_the_originals_folders_load(kind, settings, carry, tmp_path):
    first, second = new_model(), new_model()
    run(first, theirs := original(kind)(first.parameters(), **settings), [0])
    carry(tmp_path, (first, theirs), (second, ours := kind(second.parameters(), **settings)))
    run(first, theirs, [1])
    run(second, ours, [1])
    assert_close(second.parameters(), first.parameters(), 1e-12)


def under_fsdp2(rank, world, folder):
    line = init_device_mesh("cpu", (world,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    rows = slice(rank, None, world)

    def by_columns(p):
        return Shard(1) if p.shape[1:] == (20,) else None

    cases = [
        (DIALECTS[0], {"mesh": line}, {"max_grad_norm": 0.01}, through_dcp),
        (DIALECTS[1], {"mesh": line, "shard_placement_fn": by_columns}, {}, through_ours),
        (DIALECTS[1], {"mesh": grid}, {"in_backward": True}, through_dcp),
    ]
    for number, ((kind, settings), sharding, options, carry) in enumerate(cases):
        alone = new_model()
        run(alone, kind(alone.parameters(), **settings, **options | {"in_backward": False}))
        models = [fully_shard(new_model(), **sharding) for _ in "ab"]
        first, second = ((m, kind(m.parameters(), **settings, **options)) for m in models)
        run(*first, [0, 1], rows)
        carry(f"{folder}/{number}", first, second)
        run(*second, [2], rows)
        assert_close(second[0].parameters(), alone.parameters(), 1e-10)

    flat = FullyShardedDataParallel(Linear(4, 4), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="Adafactor needs the rows and columns"):
        optim.Adafactor(flat.parameters()).step()


def test_fsdp2_gives_the_result_of_the_whole_matrix(tmp_path):
    on_ranks(4, under_fsdp2, tmp_path)


def test_what_it_cannot_do_is_refused_before_any_change():
    p = Parameter(torch.ones(3, 2))
    with pytest.raises(ValueError, match="full precision"):
        optim.Adafactor([p], state_dtype="int8")
    with pytest.raises(ValueError, match="beta2_decay should be <= 0"):
        optim.Adafactor([p], beta2_decay=0.5)
    with pytest.raises(ValueError, match="not a checkpoint of Adafactor"):
        optim.Adafactor([p]).load_state_dict(trainers.Adafactor([p]).state_dict())
    optimizer = optim.Adafactor([p])
    p.grad = torch.ones(3, 2).to_sparse(1)
    with pytest.raises(ValueError, match="must be dense for Adafactor"):
        optimizer.step()
    assert p.eq(1).all()
    train([p], optimizer, [0])
    before, saved = p.detach().clone(), copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["row_var"] = optimizer.state[p]["row_var"] = torch.ones(2, 1)
    with pytest.raises(ValueError, match=r"row_var must have shape \[3, 1\]"):
        optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="must be 3 contiguous numbers"):
        optimizer.step()
    assert p.equal(before)


def test_it_is_an_instance_of_pytorchs_and_imports_no_transformers():
    assert isinstance(optim.Adafactor(weights()), torch.optim.Adafactor)
    code = "import sys, stepwell.trainers; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_transformers_schedule_reads_the_rate():
    schedule_of = pytest.importorskip("transformers.optimization").AdafactorSchedule
    p = Parameter(torch.full((4, 4), 3.0))
    schedule = schedule_of(optimizer := trainers.Adafactor([p], warmup_init=True))
    train([p], optimizer, range(2), before_step=schedule.get_last_lr)
    assert schedule.get_lr() == pytest.approx([3 * 2e-6], rel=1e-4)


def test_transformers_schedule_is_refused_inside_backward():
    schedule_of = pytest.importorskip("transformers.optimization").AdafactorSchedule
    p = Parameter(torch.ones(4, 4))
    optimizer = trainers.Adafactor([p], in_backward=True)
    schedule_of(optimizer)
    with pytest.raises(RuntimeError, match=r"AdafactorSchedule .* in_backward"):
        p.sum().backward()
    assert p.eq(1).all()


@pytest.mark.parametrize("shape", [(301, 777), (192, 1024), (3, 40001), (5, 130, 70)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_large_transposed_gradient_gives_the_same_bits(shape, dtype):
    weight, grad = torch.randn(2, *shape).to(dtype)
    params = [torch.nn.Parameter(weight.clone()) for _ in range(2)]
    for param, own in zip(params, (grad, grad.mT.contiguous().mT), strict=True):
        param.grad = own
        optim.Adafactor([param]).step()
    assert params[0].equal(params[1])
    assert not params[0].equal(weight)
