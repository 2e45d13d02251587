"""Dense optimizers under PyTorch's ways to spread a model, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from helpers import assert_same, through_a_file
from ranks import on_ranks
from stepwell import distributed, nn, optim
from stepwell.trainers import attach

ROWS = 12
CLIPPED = {"lr": 0.05, "max_grad_norm": 0.1}


def make_model(dtype=torch.float32):
    """Its last layer leaves some ranks an empty shard, and its first uneven ones."""
    torch.manual_seed(1)
    layers = torch.nn.Linear(30, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)
    return torch.nn.Sequential(*layers).to(dtype)


def batch(step, rank=0, world=1):
    return torch.randn(ROWS, 30, generator=torch.Generator().manual_seed(step)).chunk(world)[rank]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def spread(way, model, world, **options):
    if way == "ddp":
        return DistributedDataParallel(model), optim.AdamW(model.parameters(), **options)
    if way == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, **options)
        return DistributedDataParallel(model), optimizer
    shape = (2, world // 2) if way == "hybrid" else (world,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    offload = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if way == "offload" else {}
    fully_shard(model, mesh=mesh, **offload)
    return model, optim.AdamW(model.parameters(), **options)


def train(model, optimizer, steps, rank=0, world=1):
    """Step 2 has an infinite gradient in one element."""
    reports, inner = [], getattr(optimizer, "optim", optimizer)
    for step in steps:
        optimizer.zero_grad()
        inputs = batch(step, rank, world).to(next(model.parameters()).dtype)
        inner.scale((model(inputs) - 1).square().mean()).backward()
        grad = list(model.parameters())[-1].grad
        if step == 2:
            (grad.to_local() if isinstance(grad, DTensor) else grad).fill_(torch.inf)
        optimizer.step()
        reports.append((inner.grad_norm.item(), inner.skipped.item()))
    return reports


def run_spread(rank, world, way):
    options = CLIPPED | {"loss_scale": optim.DynamicLossScale(8.0, 2)}
    model, optimizer = spread(way, make_model(), world, **options)
    reports = train(model, optimizer, range(5), rank, world)
    return reports, [whole(p) for p in model.parameters()]


@pytest.mark.parametrize(
    ("way", "world"),
    [("ddp", 2), ("zero", 2), ("zero", 3), ("fsdp", 2), ("fsdp", 3), ("offload", 2), ("hybrid", 4)],
)
def test_ranks_equal_one_process_and_agree_on_the_norm_and_skips(way, world):
    model = make_model()
    optimizer, expected = torch.optim.AdamW(model.parameters(), lr=0.05), []
    for step in (0, 1, 3, 4):
        optimizer.zero_grad()
        (model(batch(step)) - 1).square().mean().backward()
        expected.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        optimizer.step()
    results = on_ranks(world, run_spread, way)
    for reports, weights in results:
        assert reports == results[0][0]
        assert [skipped for _, skipped in reports] == [False, False, True, False, False]
        assert [norm for norm, skipped in reports if not skipped] == pytest.approx(expected, 1e-5)
        torch.testing.assert_close(weights, list(model.parameters()), atol=1e-5, rtol=0)


def run_fsdp1(rank, world):
    """Each way to shard. Only one rank sees the infinity, unless nothing is sharded."""
    results = []
    halves = [
        [dist.new_group(ranks) for ranks in each] for each in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    ]
    alone = [dist.new_group([each]) for each in range(world)]
    hybrid = halves[0][rank // 2], halves[1][rank % 2]
    for options in (
        {},
        {"use_orig_params": True},
        {"sharding_strategy": ShardingStrategy.NO_SHARD},
        {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "process_group": hybrid},
    ):
        model = FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"), **options)
        with pytest.raises(ValueError, match=r"process_group=model\.process_group"):
            optim.AdamW(model.parameters(), **CLIPPED).step()
        is_whole = model.sharding_strategy == ShardingStrategy.NO_SHARD
        ranks = {"process_group": alone[rank] if is_whole else model.process_group}
        optimizer = optim.AdamW(
            model.parameters(), **CLIPPED, **ranks, loss_scale=optim.DynamicLossScale(8.0)
        )
        optimizer.scale((model(batch(0, rank, world)) - 1).square().mean()).backward()
        optimizer.step()
        norm = optimizer.grad_norm.item()
        if (
            rank % 2 == 1
            if "process_group" in options
            else rank == 1 or "sharding_strategy" in options
        ):
            next(p.grad for p in model.parameters() if p.grad is not None)[0] = torch.inf
        optimizer.scale(torch.ones(()))
        optimizer.step()
        results.append((norm, optimizer.skipped.item(), optimizer.param_groups[0]["dynamic_scale"]))
    return results


def test_fsdp1_clips_skips_and_scales_by_the_whole_model():
    model = make_model()
    (model(batch(0)) - 1).square().mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    assert on_ranks(4, run_fsdp1) == [[(pytest.approx(norm, 1e-5), True, 4)] * 4] * 4


def run_combined(rank, world, way):
    """A table under row-wise Adagrad, and a dense layer under AdamW."""
    torch.manual_seed(1)
    model = torch.nn.Sequential(table := nn.Embedding(6), torch.nn.Linear(6, 3))
    if way:
        handles = distributed.shard(model)
    if way == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (world,)), ignored_params=handles)
    wrapped = DistributedDataParallel(model) if way == "ddp" else model
    optimizer = optim.Combined(
        [optim.Adagrad(table.parameters(), rowwise=True), optim.AdamW(model[1].parameters())],
        max_grad_norm=0.1,
        loss_scale=optim.DynamicLossScale(8.0, 2),
    )
    reports = []
    for step in range(4):
        optimizer.zero_grad()
        ids = (torch.arange(ROWS) * (step + 1) % 7).chunk(world)[rank]
        optimizer.scale(
            (wrapped(ids) - 1).square().mean() * (torch.inf if step == 1 else 1)
        ).backward()
        optimizer.step()
        reports.append(optimizer.grad_norm.nan_to_num(0, 0))
        if way and step == 2:
            optimizer.load_state_dict(optimizer.state_dict())
    rows = torch.from_numpy(table.table.lookup(torch.arange(7)))
    return reports, rows, [whole(p) for p in model[1].parameters()], optimizer.scale(torch.ones(()))


def run_combined_both_ways(rank, world):
    return [run_combined(rank, world, way) for way in ("ddp", "fsdp")]


def test_combined_on_ranks_equals_one_process():
    expected = run_combined(0, 1, None)
    torch.testing.assert_close(
        on_ranks(2, run_combined_both_ways), [[expected] * 2] * 2, atol=1e-6, rtol=1e-5
    )


def run_refused_on_one_rank(rank, world):
    model = torch.nn.Sequential(table := nn.Embedding(2), torch.nn.Linear(2, 1))
    distributed.shard(model)
    optimizer = optim.SGD(model.parameters(), lr=1)
    model(torch.arange(8)).sum().backward()
    before = table.table.lookup(torch.arange(8)).tolist(), model[1].bias.item()
    optimizer.param_groups[0]["lr"] = torch.nan if rank == 1 else 1
    with pytest.raises(
        (ValueError, RuntimeError), match=["another rank has refused", "lr of"][rank]
    ):
        optimizer.step()
    assert (table.table.lookup(torch.arange(8)).tolist(), model[1].bias.item()) == before
    optimizer.param_groups[0]["lr"] = 1
    optimizer.step()
    return (table.table.lookup(torch.arange(8)) != before[0]).all()


def test_a_step_that_one_rank_refuses_is_taken_by_none_and_can_be_repeated():
    assert on_ranks(2, run_refused_on_one_rank) == [True, True]


def run_checkpointed(rank, world, folder, state_dtype, loads):
    """Returns the state at the checkpoint, and the weights two steps later."""
    options = CLIPPED | {"state_dtype": state_dtype, "loss_scale": optim.DynamicLossScale(8.0, 1)}
    model, optimizer = spread("fsdp", make_model(torch.bfloat16), world, **options)
    if not loads:
        train(model, optimizer, range(4), rank, world)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    (dcp.load if loads else dcp.save)(state, checkpoint_id=folder)
    if loads:
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    _, saved = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    found = {(i, k): v.clone() for i, each in saved["state"].items() for k, v in each.items()}
    found["scale"] = torch.tensor(saved["param_groups"][0]["dynamic_scale"])
    found["master"] = whole(optimizer.master_weight(next(model.parameters())))
    train(model, optimizer, range(4, 6), rank, world)
    return found, [whole(optimizer.master_weight(p)) for p in model.parameters()]


@pytest.mark.parametrize("state_dtype", [None, torch.int8])
def test_distributed_checkpoints_resume_exactly_and_reshard(state_dtype, tmp_path):
    saved, later = on_ranks(2, run_checkpointed, tmp_path, state_dtype, False)[0]
    assert saved["scale"] == 32
    assert_same(on_ranks(2, run_checkpointed, tmp_path, state_dtype, True)[0], (saved, later))
    for world in (1, 3):
        assert_same(on_ranks(world, run_checkpointed, tmp_path, state_dtype, True)[0][0], saved)


def run_zero_checkpointed(rank, world, saved):
    options = CLIPPED | {"loss_scale": optim.DynamicLossScale(8.0, 1), "state_dtype": torch.int8}
    model, optimizer = spread("zero", make_model(torch.bfloat16), world, **options)
    if saved:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    else:
        train(model, optimizer, range(4), rank, world)
        optimizer.consolidate_state_dict()
        saved = rank == 0 and through_a_file((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, range(4, 6), rank, world)
    return saved, list(model.parameters()), optimizer.param_groups[0]["dynamic_scale"]


def test_zero_resumes_exactly():
    saved, *later = on_ranks(2, run_zero_checkpointed, None)[0]
    assert_same(list(on_ranks(2, run_zero_checkpointed, saved)[0][1:]), later)


def run_zero_with_other_options(rank, world):
    checkpoint = optim.AdamW(make_model().parameters(), loss_scale=8.0).state_dict()
    wanted = {"loss_scale": None, "max_grad_norm": 0.5, "state_dtype": torch.int8}
    model, optimizer = spread("zero", make_model(), world, **wanted)
    attach(optimizer)
    optimizer.load_state_dict(through_a_file(checkpoint))
    train(model, optimizer, range(2), rank, world)
    return {name: optimizer.optim.param_groups[0].get(name) for name in wanted} == wanted


def test_zero_keeps_the_options_that_a_plain_load_keeps():
    assert on_ranks(2, run_zero_with_other_options) == [True, True]


def run_mixed_placements(rank, world):
    """Sharded, replicated with a partial gradient, and plain: 9 + 16 + 144 = 13 squared."""
    mesh = init_device_mesh("cpu", (world,))
    params = [
        torch.nn.Parameter(distribute_tensor(torch.zeros(size), mesh, [placement]))
        for size, placement in ((9, Shard(0)), (1, Replicate()))
    ] + [torch.nn.Parameter(torch.zeros(1))]
    params[0].grad = torch.ones_like(params[0])
    params[1].grad = DTensor.from_local(torch.tensor([1.0 + 2 * rank]), mesh, [Partial()])
    params[2].grad = torch.tensor([12.0])
    optimizer = optim.SGD(params, lr=1, skip_nonfinite=True)
    optimizer.step()
    return optimizer.grad_norm.item(), whole(params[1]).item()


def test_replicas_count_once_and_partial_gradients_are_summed():
    assert on_ranks(2, run_mixed_placements) == [(13, -4)] * 2


def run_unreduced(rank, world, way):
    model = torch.nn.Sequential(nn.Embedding(2), torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    handles, plain = distributed.shard(model), model[2].weight
    if way == "fsdp2":
        model[0].requires_grad_(False)
        fully_shard(model, mesh=init_device_mesh("cpu", (world,)), ignored_params={plain, *handles})
    optimizer, before = optim.SGD(model.parameters(), max_grad_norm=1.0), whole(plain)
    (model(torch.tensor([7])) * (1 + rank)).sum().backward()
    for _ in range(3):
        with pytest.raises(ValueError, match="differ from rank to rank"):
            optimizer.step()
    assert torch.equal(plain, before)
    for p in model[1:].parameters():
        if not isinstance(p, DTensor):
            dist.all_reduce(p.grad)
    optimizer.step()
    return plain.tolist()


@pytest.mark.parametrize("way", ["fsdp2", "tables"])
def test_plain_gradients_that_nothing_has_reduced_are_refused(way):
    first, second = on_ranks(2, run_unreduced, way)
    assert first == second


def run_disjoint(rank, world):
    p = torch.nn.Parameter(torch.zeros(1))
    p.grad = [torch.tensor([3.0]), torch.tensor([4.0]), None][rank]
    optimizer = optim.SGD([p], lr=1, max_grad_norm=1.0, process_group=dist.group.WORLD)
    optimizer.step()
    assert "process_group" not in through_a_file(optimizer.state_dict())["param_groups"][0]
    return optimizer.grad_norm.item(), round(p.item(), 4)


def test_a_process_group_joins_disjoint_parameters():
    assert on_ranks(3, run_disjoint) == [(5, -0.6), (5, -0.8), (5, 0)]


def run_refusals(rank, world):
    def step(module, optimizer):
        module(torch.tensor([rank])).sum().backward()
        optimizer.step()

    model = torch.nn.Sequential(nn.Embedding(2, local=True), torch.nn.Linear(2, 1))
    with pytest.raises(ValueError, match="dense replicas would drift apart"):
        step(model, optim.SGD(model.parameters(), max_grad_norm=1.0))
    with pytest.raises(ValueError, match="would step a table on one rank alone"):
        step(model, ZeroRedundancyOptimizer(model.parameters(), optim.SGD, lr=1))
    with pytest.raises(RuntimeError, match="each rank would train a table of its own"):
        step(unsharded := nn.Embedding(2).eval(), optim.SGD(unsharded.parameters()))
    with pytest.raises(RuntimeError, match="pass max_grad_norm"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    (scaler := torch.amp.GradScaler("cpu")).scale(torch.ones(()))
    with pytest.raises(RuntimeError, match="use the optimizer's loss_scale"):
        scaler.step(optim.SGD(model.parameters()))
    with pytest.raises(RuntimeError, match="ignored_params"):
        fully_shard(model, mesh=init_device_mesh("cpu", (world,)))


def test_what_would_drift_apart_is_refused():
    assert on_ranks(2, run_refusals) == [None, None]
