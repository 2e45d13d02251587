"""A handle's gradient stands for that of the rows, and whatever would miss the rows raises."""

import copy
import io
import math
import multiprocessing.reduction
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector
from torch.optim import swa_utils

from helpers import contents, run_python
from stepwell import init, nn, optim

VOCABULARY = torch.arange(20)


def twins():
    """A model with a table, and one with PyTorch's dense embedding, from the same weights."""
    torch.manual_seed(0)
    ours = torch.nn.Sequential(nn.EmbeddingBag(4, mode="sum"), torch.nn.Linear(4, 1))
    theirs = torch.nn.Sequential(torch.nn.EmbeddingBag(20, 4, mode="sum"), copy.deepcopy(ours[1]))
    ours[0].table.assign(VOCABULARY, theirs[0].weight)
    return (ours, optim.SGD(ours.parameters(), lr=0.1)), (
        theirs,
        torch.optim.SGD(theirs.parameters(), lr=0.1),
    )


def assert_same_weights(ours, theirs):
    rows = torch.from_numpy(ours[0].table.lookup(VOCABULARY))
    torch.testing.assert_close(rows, theirs[0].weight.detach())
    torch.testing.assert_close(ours[1].weight, theirs[1].weight)


def loss_of(model, seed, samples=8):
    ids = torch.randint(20, (samples, 3), generator=torch.Generator().manual_seed(seed))
    return model(ids).square().mean()


def for_each(change):
    return lambda params: [change(p) for p in params] and None


TOOLS = {
    "clip": lambda params: clip_grad_norm_(params, 0.5),
    "clip, foreach": lambda params: clip_grad_norm_(params, 0.5, foreach=True),
    "total norm": lambda params: torch.nn.utils.get_total_norm([p.grad for p in params]),
    "logger": lambda params: [p.grad.data.norm(2).item() for p in params],
    "on the host": lambda params: [torch.norm(p.grad.detach().cpu().float()) for p in params],
    "squares": lambda params: [(p.grad.pow(2).sum(), (p.grad * p.grad).sum()) for p in params],
    "copies": lambda params: [copy.deepcopy(p.grad).clone().mul_(2).norm() for p in params],
    "conversions": lambda params: [p.grad.double().mul_(2).norm().float() for p in params],
    "copy=True": for_each(lambda p: p.grad.to("cpu", copy=True).zero_()),
    "finite": lambda params: [
        (p.grad.isfinite().all(), (p.grad / 0).isfinite().all()) for p in params
    ],
    "type_as": lambda params: torch.ones(1).double().type_as(params[0]),
    "fill_": for_each(lambda p: p.grad.fill_(0)),
    "div_": for_each(lambda p: p.grad.div_(4)),
    "/=": for_each(lambda p: setattr(p, "grad", p.grad.__itruediv__(4))),
    "a new gradient": for_each(lambda p: setattr(p, "grad", torch.tensor(0.5) * p.grad / 3)),
    "new data": for_each(lambda p: setattr(p.grad, "data", 3 * p.grad.data)),
    "zero_": for_each(lambda p: p.grad.zero_()),
    "zeros": for_each(lambda p: setattr(p, "grad", torch.zeros_like(p))),
    "foreach zero": lambda params: torch._foreach_zero_([p.grad for p in params]) and None,
}


@pytest.mark.parametrize("samples", [8, 3000], ids=["copied", "borrowed"])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_between_two_backward_passes_acts_as_on_a_dense_embedding(tool, samples):
    pair, results = twins(), []
    for model, optimizer in pair:
        loss_of(model, 0, samples).backward()
        loss_of(model, 1, samples).backward()
        results.append(TOOLS[tool](list(model.parameters())))
        loss_of(model, 2, samples).backward()
        optimizer.step()
    torch.testing.assert_close(*results)
    assert_same_weights(pair[0][0], pair[1][0])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_skips_exactly_the_step_whose_rows_overflow(unscale, fused):
    (ours, _), theirs = twins()
    scales = []
    for model, optimizer in ((ours, optim.SGD(ours.parameters(), lr=0.1, fused=fused)), theirs):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            if step == 1:
                model[0](VOCABULARY[None]).backward(torch.full((1, 4), math.inf))
            if unscale:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
    assert scales == [2**16, 2**15, 2**15] * 2
    assert_same_weights(ours, theirs[0])


def test_clipping_outside_gives_what_max_grad_norm_gives():
    (outside, optimizer), _ = twins()
    (inside, _), _ = twins()
    clipping = optim.SGD(inside.parameters(), lr=0.1, max_grad_norm=0.5)
    for model in (outside, inside):
        loss_of(model, 0).backward()
    norm = clip_grad_norm_(outside.parameters(), 0.5)
    optimizer.step()
    clipping.step()
    assert norm.item() == pytest.approx(clipping.grad_norm.item())
    assert outside[0].table.lookup(VOCABULARY) == pytest.approx(inside[0].table.lookup(VOCABULARY))


def test_many_passes_are_summed_by_id_and_give_the_same_step():
    def trained(batches):
        features = {"a": nn.Feature(3, seed=0, min_count=3), "b": nn.Feature(2, seed=1)}
        module = nn.EmbeddingBagCollection(features)
        for table in module.tables.values():
            table.assign(range(7), torch.zeros(7, table.dim))
        for ids in batches:
            (module(ids) * ids[:, :1]).sum().backward()
        assert len(module.handle.grad.records) <= 64
        optim.Adam(module.parameters()).step()
        return [
            (contents(table), table.stats()["dropped_gradients"])
            for table in module.tables.values()
        ]

    ids = torch.stack([torch.arange(300) % 7, torch.arange(300) % 5], 1)
    ids[::10, 0] = torch.arange(100, 130)  # These get no row.
    assert trained(ids.split(2)) == trained([ids])


def test_a_table_that_nobody_steps_keeps_no_gradients_of_evicted_ids():
    module = nn.Embedding(1)
    for ids in torch.arange(1000).split(4):
        module(ids).sum().backward()
        module.table.evict(unseen=2)
    assert sum(record.read()[1].size for record in module.handle.grad.records) <= 8 + 63 * 4


def pairs(model):
    return zip(copy.deepcopy(model).parameters(), model.parameters(), strict=True)


MISSES_THE_ROWS = {
    "normal_": lambda m: torch.nn.init.normal_(m.handle),
    "zeros_": lambda m: torch.nn.init.zeros_(m.handle),
    "through data": lambda m: m.handle.data.uniform_(),
    "new data": lambda m: setattr(m.handle, "data", torch.ones(1)),
    "another's data": lambda m: setattr(m.handle, "data", copy.deepcopy(m).handle.data),
    "item assignment": lambda m: m.handle.detach().__setitem__(0, 1),
    "update by hand": lambda m: m.handle.data.sub_(0.1 * m.handle.grad),
    "copy": lambda m: [ours.data.copy_(theirs.data) for ours, theirs in pairs(m)],
    "snapshot": lambda m: m.handle.detach().clone(),
    "to NumPy": lambda m: m.handle.detach().cpu().numpy(),
    "comparison": lambda m: [torch.equal(*pair) for pair in pairs(m)],
    "average": lambda m: swa_utils.AveragedModel(m).update_parameters(m),
    "foreach": lambda m: torch._foreach_lerp_([torch.ones(1)], [m.handle.detach()], 0.5),
    "vector": lambda m: parameters_to_vector(m.parameters()),
    "penalty": lambda m: sum(p.square().sum() for p in m.parameters()),
    "out=": lambda m: torch.zeros(1, out=m.handle.detach()),
    "autograd.grad": lambda m: torch.autograd.grad(m(VOCABULARY).sum(), m.handle),
    "hook": lambda m: m.handle.register_hook(print),
    "clip by value": lambda m: clip_grad_value_(m.parameters(), 0.1),
    "clip by another norm": lambda m: clip_grad_norm_(m.parameters(), 0.1, norm_type=1),
    "average of states": lambda m: [v.mul_(0.5) for v in m.state_dict().values()],
    "copy of states": lambda m: [v.data.copy_(v.clone()) for v in m.state_dict().values()],
    "sum of states": lambda m: m.state_dict()["handle"] + torch.zeros(1),
    "_grad": lambda m: setattr(m.handle, "_grad", torch.ones(1)),
    "noise": lambda m: m.handle.grad.add_(torch.randn(1)),
    "another gradient": lambda m: setattr(m.handle, "grad", torch.ones(1)),
    "another gradient's data": lambda m: setattr(m.handle.grad, "data", torch.ones(1)),
    "largest gradient": lambda m: m.handle.grad.abs().max(),
    "gradient as a number": lambda m: float(m.handle.grad),
}


@pytest.mark.parametrize("tool", MISSES_THE_ROWS)
def test_what_would_miss_the_rows_raises_and_leaves_their_gradient(tool):
    module = nn.Embedding(1, init=init.Constant(0))
    module(VOCABULARY).sum().backward()
    with pytest.raises(RuntimeError, match="cannot reach"):
        MISSES_THE_ROWS[tool](module)
    optim.SGD(module.parameters(), lr=1).step()
    assert (module.table.lookup(VOCABULARY) == -1).all()


def test_a_handle_can_be_described_and_its_state_is_plain():
    module = nn.Embedding(1)
    module(VOCABULARY).sum().backward()
    for tensor in (module.handle, module.handle.data, module.handle.grad):
        assert (tensor.numel(), tensor.shape, tensor.is_contiguous()) == (1, (1,), True)
        assert "table" in f"{tensor}"
    torch.save(module.state_dict(), file := io.BytesIO())
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert len(module.table) == 20


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_state_can_be_stored_in_every_way(tmp_path):
    module = nn.Embedding(1)
    module(VOCABULARY)
    safetensors.torch.save_file(module.state_dict(), tmp_path / "file")
    dcp.async_save(module.state_dict(), checkpoint_id=tmp_path / "folder").result()
    dcp.load(distributed := module.state_dict(), checkpoint_id=tmp_path / "folder")
    copies = copy.deepcopy(module.state_dict()), safetensors.torch.load_file(tmp_path / "file")
    for state in (*copies, distributed):
        (fresh := nn.Embedding(1)).load_state_dict(state)
        assert contents(fresh.table) == contents(module.table)


def test_a_state_without_its_rows_is_refused_even_if_not_strict():
    module = nn.Embedding(1)
    with pytest.raises(RuntimeError, match="_extra_state, which holds the rows"):
        module.load_state_dict(dict(module.named_parameters()), strict=False)
    with pytest.raises(RuntimeError, match=r"table\.assign"):
        module.load_state_dict(torch.nn.Embedding(1, 1).state_dict(), strict=False)
    with pytest.raises(AttributeError, match=r"table\.lookup"):
        _ = module.weight


def test_a_load_between_backward_and_the_step_keeps_the_gradient():
    pair = twins()
    for model, optimizer in pair:
        saved = copy.deepcopy(model.state_dict())
        loss_of(model, 0).backward()
        optimizer.step()
        clip_grad_norm_(model.parameters(), 0.5)
        model.load_state_dict(saved)
        optimizer.step()
    assert_same_weights(pair[0][0], pair[1][0])


@pytest.mark.filterwarnings("ignore:Using backward")
def test_the_norm_can_be_read_but_not_differentiated():
    module = nn.Embedding(1, init=init.Constant(1))
    module(torch.tensor(7)).square().backward(create_graph=True)
    assert module.handle.grad.norm().item() == 2
    with pytest.raises(RuntimeError, match="create_graph"):
        (module.handle.grad.norm() + module(torch.tensor(7))).backward()


def test_a_compiled_loop_clips_the_rows():
    pair = twins()
    for model, optimizer in pair:

        @torch.compile(backend="eager")
        def step(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            model(VOCABULARY[None]).sum().backward()
            clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        step()
        step()
    assert_same_weights(pair[0][0], pair[1][0])


def test_a_model_that_was_sent_to_another_process_is_read_but_not_trained():
    shared = nn.Embedding(1).share_memory()
    pickle.loads(pickle.dumps(shared))(VOCABULARY).sum().backward()
    loss = pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(shared))(VOCABULARY).sum()
    with pytest.raises(RuntimeError, match="its own copy of the table's rows"):
        loss.backward()


def test_a_forked_process_trains_only_a_model_that_it_does_not_share():
    script = """
import os, torch, stepwell
own, shared = stepwell.nn.Embedding(1), stepwell.nn.Embedding(1).share_memory()
if os.fork():
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
own(torch.tensor(1)).sum().backward()
shared(torch.tensor(1)).sum().backward()
"""
    error = run_python("-c", script, check=False)
    assert "line 7" in error
    assert "its own copy of the table's rows" in error
