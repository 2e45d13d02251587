"""A collection that is read in parts: `only`, `rows` and `lr_scale`, against plain PyTorch."""

import copy
import functools
import gc
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stepwell
from helpers import contents
from stepwell import nn, optim
from stepwell.nn import EmbeddingBagCollection, Feature
from towers import KEYS, SCALES, Towers, batches, train


class Plain(torch.nn.Module):
    """The oracle: a matrix for each table, with a row for each of KEYS, of which 0 is padding."""

    def __init__(self, features):
        super().__init__()
        rows = {name: torch.from_numpy(t.lookup(KEYS)) for name, t in features.tables.items()}
        self.matrices = torch.nn.ParameterDict(rows)
        self.matrices["country"].requires_grad_(False)

    def rows(self, name, ids, count=True):
        rows = self.matrices["item" if name == "history" else name][torch.searchsorted(KEYS, ids)]
        return rows * (ids != 0)[..., None] if name in ("item", "history") else rows

    def forward(self, batch, only):
        rows = [self.rows(name, batch[name]) for name in only]
        return torch.cat([each.sum(1) if each.ndim == 3 else each for each in rows], 1)


@pytest.mark.parametrize("size", [5, 3000])
@pytest.mark.parametrize("compiled", [False, True])
def test_every_reading_of_a_table_joins_one_clipped_update(size, compiled):
    model = Towers()
    plain = copy.deepcopy(model)
    plain.features = Plain(model.features)
    matrices = plain.features.matrices
    groups = [{"params": [matrices[name]], "lr": 0.1 * SCALES[name]} for name in ("user", "item")]
    theirs = torch.optim.Adagrad([*groups, {"params": plain.head.parameters()}], lr=0.1, eps=1e-3)
    norms = []
    for step in batches(size):
        theirs.zero_grad()
        for ids in step:
            plain(ids).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
        theirs.step()
    wrapped = torch.compile(model, backend="aot_eager") if compiled else model
    found_norms, rows = train(model, wrapped, size)
    assert_close(found_norms, torch.stack(norms), rtol=1e-4, atol=1e-5)
    assert_close(rows, {name: m.detach() for name, m in matrices.items()}, rtol=1e-4, atol=1e-4)


def test_a_frozen_table_admits_nothing_and_keeps_the_state_of_another_rule():
    features = EmbeddingBagCollection({"a": 2, "b": Feature(2, lr_scale=0)})
    features.tables["b"] = table = stepwell.Table(2, rule=stepwell.rules.Lion())
    table.push([1], table.pull([1]))
    before = contents(table), table.stats(), table.rule
    features = pickle.loads(pickle.dumps(features))
    optimizer = optim.AdamW(features.parameters(), max_grad_norm=1.0)
    gradient = torch.tensor([[3, 0, torch.nan, 1], [0, 4, 1, 1]])
    features(torch.tensor([[1, 1], [2, 2]])).backward(gradient)
    assert features.handle.grad.norm() == 5
    optimizer.step()
    table = features.tables["b"]
    assert optimizer.grad_norm == 5
    assert (contents(table), table.stats()["dropped_gradients"], table.rule) == (
        before[0],
        0,
        before[2],
    )


def test_negatives_train_the_rows_that_exist_and_keep_none_alive(tmp_path):
    features = EmbeddingBagCollection({"item": Feature(1, init=stepwell.init.Constant(0))})
    table, optimizer = features.tables["item"], optim.SGD(features.parameters(), lr=1)
    table.pull([1, 2])
    table.evict(unseen=1)
    table.save(tmp_path)
    loss = features.rows("item", torch.tensor([[1, 1], [2, 3]]), count=False).sum()
    (loss + features.rows("item", torch.tensor([2])).sum()).backward()
    optimizer.step()
    table.save(tmp_path, delta=True)
    assert stepwell.Table.load(tmp_path).lookup([1, 2, 3]).tolist() == [[-2], [-2], [0]]
    assert table.counts([1, 2, 3]).tolist() == [1, 2, 0]
    table.evict(unseen=1)
    assert table.keys().tolist() == [2]


def test_negatives_are_refused_under_activation_checkpointing():
    features = EmbeddingBagCollection({"item": 2})

    def loss(scale):
        return (features.rows("item", KEYS, count=False) * scale).square().sum()

    with pytest.raises(RuntimeError, match="count=False"):
        checkpoint(loss, torch.ones((), requires_grad=True), use_reentrant=False).backward()


@pytest.mark.parametrize("form", ["eval", "snapshot", "frozen", "exported"])
def test_towers_serve_alike_in_every_form(form, tmp_path):
    model = Towers()
    ids = torch.cat([batches(7)[0][0], torch.full((1, 8), 123456)])
    plain = copy.deepcopy(model)
    plain.features = Plain(model.features)
    expected, served = plain(ids[:-1]), copy.deepcopy(model).eval()
    for name, table in model.features.tables.items() if form == "snapshot" else ():
        table.export(tmp_path / name, dtype="float32")
        served.features.tables[name] = stepwell.Snapshot(tmp_path / name)
    if form in ("frozen", "exported"):
        served = pickle.loads(pickle.dumps(nn.freeze(model)))
    assert not served.features.rows("history", ids[-1]).any()
    if form == "exported":
        served = torch.export.export(served, (ids[:-1],)).module()
    assert_close(served(ids[:-1]), expected)


@pytest.mark.parametrize("prepare", [lambda module: module, nn.freeze])
def test_only_takes_its_features_from_any_input(prepare):
    features = EmbeddingBagCollection({"a": 1, "b": 2, "c": 3})
    ids = torch.arange(12).view(4, 3)
    parts = features.split(features(ids))
    features, only = prepare(features), ["c", "a"]
    for given in (ids, {"a": ids[:, 0], "c": ids[:, 2], "label": "not ids"}):
        found = features.split(features(given, only=only), only=only)
        assert list(found) == only
        assert_close(found, {name: parts[name] for name in only})
    for bad, message in [("ab", "a list"), ([], "a list"), (["a", "a"], "once"), (["z"], "'z'")]:
        with pytest.raises(ValueError, match=message):
            features(ids, only=bad)
    with pytest.raises(ValueError, match="use a dict"):
        features(ids[:, :2], only=only)
    with pytest.raises(ValueError, match="'c'"):
        features({"a": ids[:, 0]}, only=only)
    with pytest.raises(ValueError, match="no feature 'z'"):
        features.rows("z", ids)


@pytest.mark.parametrize("scale", [-1, np.nan, np.inf, "1", None])
def test_a_bad_lr_scale_is_refused(scale):
    with pytest.raises(ValueError, match="lr_scale"):
        Feature(2, lr_scale=scale)
    with pytest.raises(TypeError, match="give it to feature 'a'"):
        Feature(table="a", lr_scale=0.5)


def test_averaged_state_dicts_are_refused_and_converted_ones_load():
    models = [Towers(), Towers()]
    train(models[1], models[1], 5)
    a, b = ({key: value.clone() for key, value in m.state_dict().items()} for m in models)
    soup = {key: (a[key] + b[key]) / 2 if a[key].is_floating_point() else a[key] for key in a}
    with pytest.raises(RuntimeError, match="averaged state dicts"):
        models[1].load_state_dict(soup)
    for dtype in (torch.float16, torch.bfloat16):
        models[0].load_state_dict(
            {k: v.to(dtype) if v.is_floating_point() else v for k, v in b.items()}
        )
    assert contents(models[0].features.tables["item"]) == contents(
        models[1].features.tables["item"]
    )


def test_a_frozen_table_is_not_evicted():
    model = Towers()
    table = model.features.tables["country"]
    with pytest.raises(ValueError, match="lr_scale=0"):
        table.evict(unseen=0)
    del model
    gc.collect()
    assert table.evict(unseen=0) == len(KEYS)


def test_unknown_negatives_do_not_stop_a_step_in_eval():
    features = Towers().features.eval()
    before = features.tables["item"].lookup([97])
    features.rows("item", torch.tensor([97, 98]), count=False).sum().backward()
    optim.SGD(features.parameters(), lr=1).step()
    assert_close(features.tables["item"].lookup([97]), before - 1)


@pytest.mark.parametrize("order", ["bac", "acb"])
@pytest.mark.parametrize("route", ["state_dict", "snapshots", "checkpoint"])
def test_features_in_another_order_are_refused(order, route, tmp_path):
    given = {"a": 2, "b": 2, "c": Feature(table="a")}
    saved, other = (EmbeddingBagCollection({n: given[n] for n in own}) for own in ("abc", order))
    saved(torch.ones(1, 3, dtype=torch.int64))
    for name in "ab" if route == "snapshots" else ():
        saved.tables[name].export(tmp_path / name)
        saved.tables[name] = other.tables[name] = stepwell.Snapshot(tmp_path / name)
    load = functools.partial(other.load_state_dict, saved.state_dict())
    if route == "checkpoint":
        stepwell.checkpoint.save(tmp_path, saved, None)
        load = functools.partial(stepwell.checkpoint.load, tmp_path, other, None)
    with pytest.raises(ValueError, match="in the order"):
        load()
    assert len(other.tables["b"]) == (route == "snapshots")
