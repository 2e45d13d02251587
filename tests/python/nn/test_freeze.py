"""`nn.freeze`, against the table modules themselves: eager, exported, and in ONNX Runtime."""

import contextlib
import copy
import pickle
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from helpers import assert_same
from stepwell import Snapshot, init, nn

# Neighbours that a comparison in floating point would confuse, and the ends of the range.
KNOWN = torch.tensor([0, -1, 3, 2**62, 2**62 + 1, -(2**63), 2**63 - 1, *range(100, 130, 2)])
UNKNOWN = torch.tensor([1, -2, 101, 2**62 + 2, -(2**63) + 1, 2**63 - 2])
NORMAL = init.Normal(0, 1)


def some_ids(*shape):
    pool = torch.cat([KNOWN, UNKNOWN, torch.full((5,), 3)])
    return pool[torch.randint(len(pool), shape)]


def some_bags(count, longest=4):
    lengths = torch.randint(longest + 1, (count,))
    return some_ids(int(lengths.sum())), lengths, torch.randn(int(lengths.sum()))


def filled(module):
    for table in module.tables.values() if hasattr(module, "tables") else [module.table]:
        table.pull(KNOWN)
    return module.eval()


def collection():
    features = {
        "user.id": nn.Feature(3, init=NORMAL),
        "item": nn.Feature(5, init=NORMAL, padding_idx=3),
        "history": nn.Feature(table="item", mode="mean"),
    }
    return filled(nn.EmbeddingBagCollection(features))


def jagged(names, values, lengths, weights=None):
    return SimpleNamespace(
        keys=lambda: names,
        values=lambda: values,
        lengths=lambda: lengths,
        weights_or_none=lambda: weights,
    )


def collection_inputs(batch):
    """Each form of input that a collection takes."""
    names = ["history", "user.id", "item"]
    yield some_ids(batch, 3)
    yield some_ids(batch, 3, 2)
    yield {"user.id": some_ids(batch), "item": some_ids(batch, 0), "history": some_ids(batch, 4)}
    yield {name: some_bags(batch)[:2] for name in names}
    yield {name: some_bags(batch) for name in names}
    for shape in ([batch], [batch, 2]):
        yield {name: (some_ids(*shape), None, torch.randn(shape)) for name in names}
    yield jagged(names, *some_bags(3 * batch)[:2])
    yield jagged(names, *some_bags(3 * batch))


@pytest.mark.parametrize("rows", [0, 1, 15, 16, 17, 255, 256, 4097])
@pytest.mark.parametrize("largest", [[], [2**63 - 1]])
def test_every_id_is_found_at_each_size_of_the_search_tree(rows, largest):
    module = nn.Embedding(2, init=NORMAL).eval()
    keys = torch.randint(-(2**63) + 1, 2**63 - 2, (rows,))
    module.table.pull([*keys.tolist(), *largest])
    ids = torch.cat([keys - 1, keys, keys + 1, KNOWN])
    plain = nn.freeze(module)
    for search in (plain, make_fx(plain)(-ids)):  # The native one, and that of the operators.
        assert_same(search(ids), module(ids))


def test_no_tool_records_the_rows_of_its_example():
    module = filled(nn.Embedding(2, init=NORMAL, padding_idx=3))
    plain, example, ids = nn.freeze(module), some_ids(4, 5), some_ids(4, 5)
    for recorded in (
        make_fx(plain, pre_dispatch=True)(example),
        torch.compile(plain, backend="eager", fullgraph=True),
        torch.vmap(plain),
    ):
        recorded(example)
        assert_same(recorded(ids), module(ids))
    assert plain.to("meta")(ids.to("meta")).shape == (4, 5, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_an_embedding_takes_any_shape_and_keeps_its_dtype(dtype):
    module = filled(nn.Embedding(4, init=NORMAL, padding_idx=3)).to(dtype)
    plain, ids = nn.freeze(module), some_ids(6, 5, 4)
    for each in (ids, ids[0, 0, 0], ids[:0], ids.mT, ids.int(), ids.view(torch.uint64)):
        assert_same(plain(each), module(each))
    assert plain.half()(ids).dtype == torch.float16


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("last", [False, True])
def test_bags_pool_alike(mode, padding, last):
    options = {"mode": mode, "padding_idx": padding, "include_last_offset": last}
    module = filled(nn.EmbeddingBag(4, init=NORMAL, **options))
    plain = nn.freeze(module)
    for count, longest in [(40, 4), (1, 9), (3, 0), (0, 0)]:
        ids, lengths, weights = some_bags(count, longest)
        offsets = torch.cat([torch.zeros(1), lengths.cumsum(0)]).int()[: count + last]
        calls = [(ids, offsets), (some_ids(count, longest),)]
        if mode == "sum":
            calls += [(ids, offsets, weights), (some_ids(5, 2), None, torch.randn(5, 2))]
        for call in calls:
            assert_close(plain(*call), module(*call))


@pytest.mark.parametrize("batch", [0, 1, 30])
def test_a_collection_takes_each_form_of_input(batch):
    module = collection()
    plain = pickle.loads(pickle.dumps(nn.freeze(module)))
    for given in collection_inputs(batch):
        assert_close(plain.split(plain(given)), module.split(module(given)))
    assert plain.dim == module.dim


IDS = torch.tensor([0, 3])


@pytest.mark.parametrize(
    ("history", "error", "message"),
    [
        (IDS.float(), TypeError, "ids of feature 'history' must be a tensor of integers"),
        ([0], TypeError, "'history' must be a tensor of ids"),
        ([0, 3], TypeError, "'history' must be a tensor of ids"),
        (IDS.view(2, 1, 1), ValueError, r"'history' must have shape \[batch\]"),
        ((IDS, torch.tensor([1, 0])), RuntimeError, "lengths of feature 'history'"),
        ((IDS, torch.tensor([3, -1])), RuntimeError, "lengths of feature 'history'"),
        ((IDS, torch.tensor([[1, 1]])), ValueError, "'history' must be 1-D"),
        ((IDS, None, torch.ones(1)), ValueError, "weights of feature 'history'"),
        (IDS[:1], ValueError, "'history' has 1 samples"),
    ],
)
def test_a_bad_feature_is_refused(history, error, message):
    with pytest.raises(error, match=message):
        nn.freeze(collection())({"user.id": IDS, "item": IDS, "history": history})


def test_other_bad_input_is_refused():
    features, bags = nn.freeze(collection()), nn.freeze(nn.EmbeddingBag(2))
    for given in ({"item": IDS}, some_ids(2, 2), jagged(["item"] * 2, IDS, torch.tensor([1, 1]))):
        with pytest.raises(ValueError, match="the features"):
            features(given)
    for offsets in ([1], [0, 3], [0, 2, 1], []):
        with pytest.raises(RuntimeError, match="offsets must start at 0"):
            bags(IDS, torch.tensor(offsets, dtype=torch.int64))
    with pytest.raises(ValueError, match="1-D, with 1-D offsets"):
        bags(IDS)
    with pytest.raises(ValueError, match="needs mode 'sum'"):
        bags(IDS, torch.tensor([0]), torch.ones(2))


def test_the_copy_keeps_sharing_and_hooks_and_leaves_the_model_alone():
    first, second = filled(nn.Embedding(2, init=NORMAL)), nn.Embedding(2)
    second.table = first.table
    first.register_forward_pre_hook(lambda _, args, kwargs: ((-args[0],), kwargs), with_kwargs=True)
    first.register_forward_hook(lambda _, args, out: 2 * out)
    model = torch.nn.ModuleList([first, first, second, torch.nn.Linear(2, 2)]).train()
    plain = nn.freeze(model)
    assert plain[0] is plain[1]
    assert plain[0].rows is plain[2].rows
    assert not any(p.requires_grad for p in plain.parameters())
    assert not plain.training
    assert model.training
    assert model[3].weight.requires_grad
    expected = first.eval()(KNOWN)
    first.table.erase(KNOWN)
    assert_same(plain[0](KNOWN), expected)


def test_a_snapshot_freezes_with_its_deltas(tmp_path):
    module = filled(nn.Embedding(4, init=NORMAL))
    module.table.export(tmp_path, "int8")
    module.table.erase(KNOWN[:2])
    module.table.pull(UNKNOWN[:2])
    module.table.export(tmp_path, delta=True)
    module.table = Snapshot(tmp_path)
    ids = torch.cat([KNOWN, UNKNOWN])
    assert_same(nn.freeze(module)(ids), module(ids))


def test_a_forward_that_the_copy_would_lack_is_refused():
    class Sized(nn.Embedding):
        def __init__(self):
            super().__init__(2)

    class Scaled(Sized):
        def forward(self, input):
            return 2 * super().forward(input)

    module = filled(Sized())
    assert_same(nn.freeze(module)(KNOWN), module(KNOWN))
    patched = copy.deepcopy(module)
    patched.forward = torch.neg
    for each in (Scaled(), patched):
        with pytest.raises(TypeError, match="cannot freeze ids: it has a forward of its own"):
            nn.freeze(torch.nn.ModuleDict({"ids": each}))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = collection(), torch.nn.Linear(15, 1)
        self.tags = filled(nn.EmbeddingBag(2, init=NORMAL))

    def forward(self, user, items, values, lengths, weights, offsets):
        inputs = {"user.id": user, "item": items, "history": (values, lengths, weights)}
        return self.head(torch.cat([self.features(inputs), self.tags(values, offsets)], 1))


def model_inputs(batch, longest=4):
    values, lengths, weights = some_bags(batch, longest)
    return (
        some_ids(batch),
        some_ids(batch, 2),
        values,
        lengths,
        weights,
        lengths.cumsum(0) - lengths,
    )


def test_it_exports_with_a_dynamic_batch_and_runs_in_onnx_runtime(tmp_path):
    model, batch, ids = Model().eval(), {0: Dim("batch")}, {0: Dim("ids")}
    program = torch.export.export(
        nn.freeze(model), model_inputs(8), dynamic_shapes=[batch, batch, ids, batch, ids, batch]
    )
    exported = program.module()
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(
        tmp_path / "model.onnx", providers=["CPUExecutionProvider"]
    )
    for inputs in (model_inputs(100), model_inputs(1), model_inputs(3, 0), model_inputs(0)):
        expected = model(*inputs).detach()
        assert_close(exported(*inputs), expected)
        feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=1e-5)
    *others, offsets = model_inputs(5)
    with pytest.raises(RuntimeError, match="offsets must start at 0"):
        exported(*others, offsets + 1)
    # ONNX has no assertions. These are the collection's lengths, and then the offsets.
    for place, bad in [(3, [3, -1, 2]), (3, [1, 1, 1]), (5, [0, 3, 1]), (5, [1, 2, 3])]:
        bags = torch.arange(4), torch.tensor([1, 1, 2]), torch.ones(4), torch.arange(3)
        inputs = [*model_inputs(3)[:2], *bags]
        inputs[place] = torch.tensor(bad)
        feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        with contextlib.suppress(InvalidArgument):  # An index is out of range.
            assert np.isnan(session.run(None, feed)[0]).all()
