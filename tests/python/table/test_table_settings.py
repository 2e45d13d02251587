"""Changing a table's settings, and what is refused."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from helpers import contents
from stepwell import Table, init, nn, optim, rules


def test_configure_changes_only_what_is_passed_and_deltas_carry_it(tmp_path):
    table = Table(1, max_rows=4, min_count=3, init=init.Constant(1))
    table.pull([1, 1, 1, 2])
    table.save(tmp_path)
    table.configure(min_count=2)
    assert table.pull([2, 3]).ravel().tolist() == [1, 0]
    table.configure(max_rows=None, admit_probability=0)
    table.configure()
    assert table.pull([1, 3]).ravel().tolist() == [1, 0]
    table.save(tmp_path, delta=True)
    expected = Table(1, min_count=2, admit_probability=0, init=init.Constant(1))
    assert repr(Table.load(tmp_path)) == repr(table) == repr(expected)


def test_a_lower_limit_evicts_the_oldest_and_then_the_least_counted_at_once(tmp_path):
    table = Table(1, min_count=2)
    table.pull(np.repeat(np.arange(100, 150), 99))
    table.evict(10)
    table.pull(np.repeat(np.arange(100), np.arange(100) + 2))
    table.pull(np.arange(1000, 1200))
    table.save(tmp_path)
    table.configure(max_rows=40)
    assert table.keys().tolist() == list(range(60, 100))
    assert (table.stats()["evicted"], table.stats()["pending"]) == (110, 80)
    table.save(tmp_path, delta=True)
    assert contents(Table.load(tmp_path)) == contents(table)


@pytest.mark.parametrize(
    "bad", [{"min_count": 0}, {"min_count": None}, {"admit_probability": None}, {"max_rows": 0}]
)
def test_a_refused_configure_changes_nothing(bad):
    table = Table(1)
    table.pull([1, 2, 3])
    before = contents(table)
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        table.configure(**{"max_rows": 1, "admit_probability": 0.5} | bad)
    assert contents(table) == before


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("max_rows", r"call configure\(max_rows=7\)"),
        ("min_count", "call configure"),
        ("admit_probability", "call configure"),
        ("seed", "fixed when the table is made"),
        ("init", "fixed when the table is made"),
        ("dim", "fixed when the table is made"),
        ("rule", "comes from its constructor"),
        ("weight_decay", "comes from its constructor"),
    ],
)
def test_assigning_a_setting_says_what_to_do_instead(name, advice):
    with pytest.raises(AttributeError, match=advice):
        setattr(Table(1), name, 7)


def test_a_table_takes_attributes_of_the_users_own():
    table = Table(1, seed=3)
    table.name, table.seed = "items", 3
    assert (table.name, table.seed) == ("items", 3)


def test_a_rate_that_a_schedule_ends_on_is_taken_and_a_plainly_negative_one_is_not():
    table = Table(1, rule=rules.SGD(lr=-2e-18))
    table.lr = -3e-18
    with pytest.raises(ValueError, match="lr must not be negative"):
        table.lr = -1e-6
    with pytest.raises(ValueError, match="lr must not be negative"):
        Table(1, rule=rules.Adam(lr=-0.1))
    assert table.lr == -3e-18


@pytest.mark.parametrize("settings", [{"lr": -0.5}, {"nesterov": True}])
def test_whatever_a_step_takes_a_table_takes_and_loads_again(settings):
    module, dense = nn.Embedding(1, init=init.Constant(0)), torch.zeros(1, requires_grad=True)
    optimizer = optim.SGD([*module.parameters(), dense], lr=1)
    optimizer.param_groups[0].update(settings)
    (module(torch.tensor([5])) + dense).sum().backward()
    optimizer.step()
    assert copy.deepcopy(module.table).lookup(5).item() == dense.item() != 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "rule", [None, rules.Adam(), rules.Adagrad(initial_accumulator_value=2), rules.Sum()], ids=repr
)
def test_reset_state_leaves_a_table_that_was_never_trained(tmp_path, rule, dtype):
    table, fresh = (Table(3, rule=r, min_count=2, dtype=dtype) for r in (rules.Adam(), rule))
    for each in (table, fresh):
        each.pull([*range(9), *range(6)])
        each.erase([0])
        each.evict(5)
    table.push(range(1, 6), np.ones((5, 3)))
    fresh.assign(range(1, 6), table.lookup(range(1, 6)))
    table.assign(range(1, 6), table.lookup(range(1, 6)))
    table.save(tmp_path)
    table.reset_state(rule)
    for each in (table, fresh):
        each.pull([20, 20, 21, 21])
    table.save(tmp_path, delta=True)
    assert contents(table) == contents(fresh) == contents(Table.load(tmp_path))
    assert table.stats()["bytes"] == fresh.stats()["bytes"]


def test_another_optimizer_may_follow_reset_state_even_within_a_step():
    module = nn.Embedding(1, init=init.Constant(0))
    module(torch.arange(2)).sum().backward()
    module.table.set_row_lr([1], 0.5)
    optim.Adam(module.parameters(), lr=1).step()
    module.zero_grad()
    module(torch.arange(2)).sum().backward()
    sgd = optim.SGD(module.parameters(), lr=2, momentum=0.9)
    with pytest.raises(ValueError, match=r"call the table's reset_state\(\)"):
        sgd.step()
    with pytest.raises(ValueError, match="lr must not be negative"):
        module.table.reset_state(rules.SGD(lr=-1))
    assert module.table.rule == rules.Adam(lr=1)
    module.table.reset_state()
    sgd.step()
    assert module.table.lookup([0, 1]).ravel() == pytest.approx([-3, -1.5])


def test_reset_state_on_another_thread_never_tears_a_step():
    module, ids = nn.Embedding(64), torch.arange(2000)
    optimizer = optim.Adam(module.parameters(), max_grad_norm=1)

    def train():
        for _ in range(30):
            module(ids).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    with ThreadPoolExecutor() as pool:
        training = pool.submit(train)
        while not training.done():
            try:
                module.table.reset_state()
            except RuntimeError as error:
                assert "in the middle of a step" in str(error)  # noqa: PT017
        training.result()
    module.table.reset_state()
    assert module.table.lookup(ids).mean() == pytest.approx(-0.03, abs=1e-3)
