"""`checkpoint.load(skip=...)`: a checkpoint loads into a model that has changed."""

import copy

import pytest
import torch
from torch.testing import assert_close

from helpers import contents
from stepwell import nn, optim
from stepwell.checkpoint import load, save


class Model(torch.nn.Module):
    def __init__(self, features, heads, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.features, self.single = nn.EmbeddingBagCollection(features), nn.Embedding(4)
        self.body = torch.nn.Linear(4, 4)
        self.heads = torch.nn.ModuleDict({n: torch.nn.Linear(4, size) for n, size in heads.items()})

    def train_by(self, optimizer, steps):
        for _ in range(steps):
            ids = torch.randint(9, (5, len(self.features.tables)))
            hidden = self.body(self.single(ids[:, 0])) * self.features(ids).sum(1, keepdim=True)
            optimizer.zero_grad()
            optimizer.scale(sum(head(hidden).sum() for head in self.heads.values())).backward()
            optimizer.step()


def in_one_group(model):
    return optim.AdamW(model.parameters(), loss_scale=optim.DynamicLossScale())


def heads_first(model):
    rest = [p for name, p in model.named_parameters() if not name.startswith("heads")]
    groups = [{"params": model.heads.parameters(), "lr": 0.5}, {"params": rest}]
    return optim.AdamW(groups, loss_scale=optim.DynamicLossScale())


@pytest.mark.parametrize("make_old", [in_one_group, heads_first])
@pytest.mark.parametrize("make_new", [in_one_group, heads_first])
def test_what_is_skipped_stays_and_all_else_resumes(make_old, make_new, tmp_path):
    old = Model({"user": 2, "age": 2, "gone": 1}, {"click": 1, "like": 1}, 0)
    new = Model({"country": 3, "user": 2, "age": 5}, {"click": 7, "buy": 2}, 1)
    old_optimizer, optimizer = make_old(old), make_new(new)
    old.train_by(old_optimizer, 3)
    new.train_by(optimizer, 1)
    old_optimizer.param_groups[-1]["lr"] = 0.125
    save(tmp_path, old, old_optimizer)
    with pytest.raises(ValueError, match="skip="):
        load(tmp_path, new, optimizer)
    before, state_before = copy.deepcopy((new, optimizer.state))
    load(tmp_path, new, optimizer, skip=["heads.*", "features.[cag]*"])

    for part, source, state in [
        ("heads", before, state_before),
        ("body", old, old_optimizer.state),
    ]:
        pairs = zip(
            getattr(new, part).parameters(), getattr(source, part).parameters(), strict=True
        )
        for found, expected in pairs:
            assert_close(
                (found, optimizer.state[found]), (expected, state[expected]), rtol=0, atol=0
            )
    for name, source in {"country": before, "age": before, "user": old}.items():
        assert contents(new.features.tables[name]) == contents(source.features.tables[name])
    assert contents(new.single.table) == contents(old.single.table)
    assert [group["lr"] for group in optimizer.param_groups][::-1] == [0.125, 0.5][
        : len(optimizer.param_groups)
    ]
    assert {group["finite_streak"] for group in optimizer.param_groups} == {3}

    new.train_by(optimizer, 1)
    save(tmp_path, new, optimizer, delta=True)
    load(tmp_path, before, make_new(before))
    for name, table in new.features.tables.items():
        assert contents(before.features.tables[name]) == contents(table)


@pytest.mark.parametrize("pattern", ["single", "single.*", "s*e"])
def test_a_modules_name_stands_for_its_table(pattern, tmp_path):
    old, new = Model({"a": 1}, {"b": 1}, 0), Model({"a": 1}, {"b": 1}, 1)
    old.train_by(in_one_group(old), 1)
    save(tmp_path, old, None)
    load(tmp_path, new, None, skip=[pattern])
    assert (len(new.single.table), len(new.features.tables["a"])) == (
        0,
        len(old.features.tables["a"]),
    )


def test_bad_patterns_are_refused_and_change_nothing(tmp_path):
    old, new = (Model({"a": 1}, {"b": 4}, seed) for seed in (0, 1))
    for model in (old, new):
        model.heads.b.weight = model.body.weight
    save(tmp_path, old, None)
    before = new.body.bias.detach().clone()
    for skip, message in [(["head"], "matches nothing"), ("body", "a list"), (["heads"], "ties")]:
        with pytest.raises((ValueError, TypeError), match=message):
            load(tmp_path, new, None, skip=skip)
    assert torch.equal(new.body.bias, before)


def test_tables_resume_under_another_rule_beside_the_same_dense_state(tmp_path):
    def combined(model, rule):
        tables = [model.features.handle, model.single.handle]
        dense = [*model.body.parameters(), *model.heads.parameters()]
        return optim.Combined([rule(tables), optim.Adam(dense)], loss_scale=2.0)

    old, new = Model({"a": 1}, {"b": 1}, 0), Model({"a": 1}, {"b": 1}, 1)
    old.train_by(old_optimizer := combined(old, optim.Adam), 2)
    save(tmp_path, old, old_optimizer)
    load(tmp_path, new, optimizer := combined(new, optim.Adagrad), skip=["*.handle"])
    assert contents(new.single.table) == contents(old.single.table)
    for table in (new.single.table, new.features.tables["a"]):
        table.reset_state()
    new.train_by(optimizer, 1)
    assert optimizer.state[new.body.bias]["step"] == 3
