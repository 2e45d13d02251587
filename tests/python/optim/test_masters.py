"""A whole model's fp32 weights, in and out of an optimizer that trains it in 16 bits."""

import copy
import warnings

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import stepwell
from helpers import assert_same, give_gradients, snapshot, through_a_file, train
from ranks import on_ranks
from stepwell import optim

NARROW = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 7), torch.nn.Linear(7, 5))
    model[1].weight = model[0].weight
    model.append(torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last))
    model[2].bias.requires_grad_(False)
    model.register_buffer("count", torch.tensor(3))
    model.register_buffer("halves", torch.arange(3) / 2)
    return model


def narrow_twin(dtype=torch.bfloat16, **options):
    twin = tied_model().to(dtype)
    return twin, optim.AdamW(twin.parameters(), **options)


@NARROW
def test_from_fp32_through_16_bits_and_back_loses_nothing(dtype):
    wide = tied_model()
    wide[1].bias.data[:2] = torch.tensor([1 + 2**-8, -1e-30])  # A tie, and one that fp16 lacks.
    narrow, optimizer = narrow_twin(dtype)
    optimizer.load_master_state_dict(narrow, wide.state_dict())
    assert_same(optimizer.master_state_dict(narrow), wide.state_dict())
    assert "exp_avg" not in optimizer.state[narrow[2].bias]  # A frozen weight needs no moments.

    reference = optim.AdamW(wide.parameters())
    for step in range(4):
        give_gradients(*([p for p in m.parameters() if p.requires_grad] for m in (narrow, wide)))
        optimizer.step()
        reference.step()
        if step == 1:
            saved = through_a_file((narrow.state_dict(), optimizer.state_dict()))
            narrow, optimizer = narrow_twin(dtype)
            narrow.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
            assert "exp_avg" not in optimizer.state[narrow[2].bias]
    published = optimizer.master_state_dict(narrow)
    assert_same(published, wide.state_dict())
    assert published["0.weight"] is published["1.weight"]


def test_a_load_in_mid_run_keeps_the_moments():
    narrow, optimizer = narrow_twin(state_dtype="int8")
    give_gradients(list(narrow.parameters()))
    optimizer.step()
    before, weights = snapshot(optimizer), tied_model().state_dict()
    optimizer.load_master_state_dict(narrow, weights)
    assert_same(optimizer.master_state_dict(narrow), weights)
    for old, new in zip(before, snapshot(optimizer), strict=True):
        assert_same(*({k: v for k, v in s.items() if k[0] in "es"} for s in (old, new)))


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module.", "module._orig_mod."])
@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile, torch.nn.DataParallel])
def test_wrappers_on_either_side_and_a_file_without_the_tied_copy(prefix, wrap):
    weights = tied_model().state_dict()
    narrow, optimizer = narrow_twin()
    model = wrap(narrow)
    given = {prefix + key: value for key, value in weights.items() if key != "1.weight"}
    optimizer.load_master_state_dict(model, given)
    found = optimizer.master_state_dict(model)
    assert list(found) == list(model.state_dict())
    assert_same(list(found.values()), list(weights.values()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.bias": None}, r"lack '2\.bias'"),
        ({"other": torch.ones(1)}, "the model lacks 'other'"),
        ({"2.bias": torch.ones(4)}, r"'2\.bias' must have shape \[3\], got \[4\]"),
        ({"1.weight": torch.ones(5, 7)}, "are tied, but their values differ"),
        ({"1.bias": torch.full((5,), 1e5)}, r"too large for torch\.float16"),
        ({"1.bias": torch.empty(5, device="meta")}, "is a meta tensor"),
    ],
)
def test_bad_weights_change_nothing(change, message):
    narrow, optimizer = narrow_twin(torch.float16)
    before = snapshot(optimizer)
    weights = {k: v for k, v in (tied_model().state_dict() | change).items() if v is not None}
    with pytest.raises(ValueError, match=message):
        optimizer.load_master_state_dict(narrow, weights)
    assert_same(snapshot(optimizer), before)


def test_a_path_in_place_of_the_weights_is_refused():
    narrow, optimizer = narrow_twin(torch.float16)
    with pytest.raises(TypeError, match="must be a state dict, got str"):
        optimizer.load_master_state_dict(narrow, "weights.pt")


def test_a_trainable_weight_without_a_master_is_not_silently_rounded():
    narrow, weights = tied_model().bfloat16(), tied_model().state_dict()
    partial = optim.SGD(narrow[1].parameters())
    with pytest.raises(ValueError, match=r"'2\.weight' can be trained, but not by this"):
        partial.load_master_state_dict(narrow, weights)
    with pytest.raises(ValueError, match=r"'2\.weight' can be trained, but not by this"):
        partial.master_state_dict(narrow)
    narrow[2].requires_grad_(False)
    partial.load_master_state_dict(narrow, weights)
    assert_same(partial.master_state_dict(narrow)["1.bias"], weights["1.bias"])
    with pytest.raises(ValueError, match="has none of this optimizer's parameters"):
        partial.master_state_dict(copy.deepcopy(narrow))


def trained_in(dtype):
    model = torch.nn.Linear(40, 5).to(dtype)
    optimizer = optim.AdamW(model.parameters())
    train(optimizer, 3)
    return model, optimizer


@pytest.mark.parametrize("resumes", [False, True])
def test_low_bits_are_never_read_beside_another_weight(resumes):
    model, optimizer = trained_in(torch.bfloat16)
    earlier, earlier_state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    earlier_masters = optimizer.master_state_dict(model)
    train(optimizer, 2, first=3)
    if resumes:
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    latest, masters = copy.deepcopy(model.state_dict()), optimizer.master_state_dict(model)

    model.weight.data.copy_(earlier["weight"])
    with pytest.raises(RuntimeError, match="parameter 0 has been overwritten"):
        optimizer.master_state_dict(model)
    model.load_state_dict(latest)
    assert_same(optimizer.master_state_dict(model), masters)

    model.load_state_dict(earlier)
    optimizer.load_master_state_dict(model, model.state_dict())
    assert_same(optimizer.master_weight(model.weight), earlier["weight"].float())
    optimizer.load_state_dict(earlier_state)
    assert_same(optimizer.master_state_dict(model), earlier_masters)


@NARROW
@pytest.mark.parametrize("cast", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_a_cast_keeps_the_masters(dtype, cast):
    model, optimizer = trained_in(dtype)
    expected = optimizer.master_state_dict(model)
    optimizer.zero_grad()
    model.to(cast)
    for _ in range(2):
        found = optimizer.master_state_dict(model)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)
        optimizer.step()


def test_other_weights_after_a_cast_get_no_old_low_bits():
    (model, optimizer), (other, _) = trained_in(torch.bfloat16), trained_in(torch.bfloat16)
    model.float().load_state_dict(other.state_dict())
    assert_same(optimizer.master_weight(model.weight), other.weight.detach().float())


def test_masters_are_loaded_into_the_tensors_that_a_graph_may_hold():
    model, optimizer = trained_in(torch.bfloat16)
    held = dict(optimizer.state[model.weight])
    optimizer.load_master_state_dict(model, torch.nn.Linear(40, 5).state_dict())
    assert all(optimizer.state[model.weight][key] is tensor for key, tensor in held.items())


def many_weights(dtype):
    """Enough for several threads, with tails, an empty tensor, and two that are not row-major."""
    shapes = [(), (0, 3), (63,), (4097,), (300, 1001), (65, 64), (5,), (70_001,)]
    weights = [torch.randn(shape).to(dtype) for shape in shapes]
    weights += [torch.randn(90, 70).to(dtype).T, torch.randn(40, 300).to(dtype)[:, ::2]]
    model = torch.nn.ParameterList(weights)
    optimizer = optim.AdamW(model.parameters(), ema_decay=0.5)
    train(optimizer, 1)
    return model, optimizer


@pytest.fixture(params=[1, 3])
def threads(request):
    stepwell.set_num_threads(request.param)
    yield
    stepwell.set_num_threads(0)


@NARROW
@pytest.mark.usefixtures("threads")
def test_threads_share_many_weights_without_a_gap(dtype):
    model, optimizer = many_weights(dtype)
    values = {key: torch.randn(p.shape) for key, p in model.named_parameters()}
    optimizer.load_master_state_dict(model, values)
    assert_same(dict(optimizer.master_state_dict(model)), values)
    assert_same(dict(optimizer.ema_state_dict(model)), values)
    for key, p in model.named_parameters():
        torch.testing.assert_close(p.detach().float(), values[key], rtol=2**-8, atol=2**-25)
        assert_same(optimizer.master_weight(p), values[key])  # It checks the checksum on its own.


@pytest.mark.parametrize("index", [0, 3, 4, 7, 8, 9])
@pytest.mark.usefixtures("threads")
def test_one_bad_element_among_many_weights_is_found(index):
    model, optimizer = many_weights(torch.bfloat16)
    last, values = (-1,) * model[index].dim(), optimizer.master_state_dict(model)
    before = snapshot(optimizer)
    values[str(index)][last] = -3.4e38
    with pytest.raises(ValueError, match=f"'{index}' has a value that is too large"):
        optimizer.load_master_state_dict(model, values)
    assert_same(snapshot(optimizer), before)
    model[index].data[last] += 8
    with pytest.raises(RuntimeError, match=f"parameter {index} has been overwritten"):
        optimizer.master_state_dict(model)


def test_a_master_may_be_loaded_from_itself():
    model, optimizer = trained_in(torch.float16)
    own = {key: optimizer.state[p]["master_weight"].add_(1) for key, p in model.named_parameters()}
    expected = copy.deepcopy(own)
    optimizer.load_master_state_dict(model, own)
    assert_same(dict(optimizer.master_state_dict(model)), expected)


def test_a_load_of_masters_reaches_autograd_and_the_hooks():
    model, optimizer = trained_in(torch.bfloat16)
    loss = model(torch.ones(40, dtype=torch.bfloat16, requires_grad=True)).sum()
    optimizer.load_master_state_dict(model, torch.nn.Linear(40, 5).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    seen = []
    model.register_load_state_dict_post_hook(lambda m, _: seen.append(m.bias.tolist()))
    optimizer.load_master_state_dict(model, {"weight": torch.ones(5, 40), "bias": torch.ones(5)})
    assert seen == [[1.0] * 5]


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_state_of_the_same_form_is_loaded_as_an_exact_copy(state_dtype):
    def build():
        model = many_weights(torch.bfloat16)[0]
        return optim.AdamW(model.parameters(), state_dtype=state_dtype, ema_decay=0.5)

    source, target = build(), build()
    train(source, 2)
    saved = source.state_dict()
    for state in saved["state"].values():
        state["ema"].requires_grad_()
    target.load_state_dict(saved)
    loaded, expected = target.state_dict()["state"], copy.deepcopy(saved["state"])
    assert not any(t.requires_grad for state in loaded.values() for t in state.values())
    train(source, 1)
    assert_same(loaded, expected)


def test_a_table_passes_through_beside_combined_rules():
    def build():
        model = torch.nn.Sequential(stepwell.nn.Embedding(4), torch.nn.Linear(4, 1)).bfloat16()
        members = [optim.Adagrad(model[0].parameters()), optim.AdamW(model[1].parameters())]
        return model, optim.Combined(members)

    (model, optimizer), (fresh, its_optimizer) = build(), build()
    model(torch.tensor([3, 9])).sum().backward()
    optimizer.step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        its_optimizer.load_master_state_dict(fresh, optimizer.master_state_dict(model))
    assert_same(fresh[0].table.lookup([3, 9]), model[0].table.lookup([3, 9]))
    assert_same(
        *(o.master_weight(m[1].weight) for o, m in ((optimizer, model), (its_optimizer, fresh)))
    )


def sharded(rank, world):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))

    weights, mesh = build().state_dict(), init_device_mesh("cpu", (world,))
    model, other = (fully_shard(build().bfloat16(), mesh=mesh) for _ in "ab")
    optimizer, its_optimizer = optim.AdamW(model.parameters()), optim.AdamW(other.parameters())
    model(torch.ones(3, dtype=torch.bfloat16))  # This leaves the root's parameters gathered.
    optimizer.load_master_state_dict(model, weights)
    its_optimizer.load_master_state_dict(other, optimizer.master_state_dict(model))
    found = its_optimizer.master_state_dict(other)
    assert_same({key: value.full_tensor() for key, value in found.items()}, weights)

    flat = FullyShardedDataParallel(build().bfloat16(), device_id=torch.device("cpu"))
    with pytest.raises(TypeError, match="use fully_shard"):
        optim.AdamW(flat.parameters()).master_state_dict(flat)
    return True


def test_dtensors_with_uneven_and_empty_shards():
    assert all(on_ranks(2, sharded))


def test_steps_that_keep_finding_no_gradient_get_a_warning():
    optimizer = optim.AdamW(torch.nn.Linear(3, 2).parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            optimizer.step()
    with pytest.warns(RuntimeWarning, match="parameters were replaced"):
        optimizer.step()
