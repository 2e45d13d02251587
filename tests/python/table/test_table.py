import copy
import math
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from helpers import RULES, contents, run_python
from stepwell import Table, init, rules


@pytest.mark.parametrize("duplicates", ["sum", "mean", "sequential"])
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_each_row_trains_as_with_a_pytorch_optimizer_of_its_own(name, options, duplicates):
    generator = np.random.default_rng(0)
    table = Table(5, rule=getattr(rules, name)(**options), init=init.Normal(std=1))
    keys, factors = np.arange(6), [1, 1, 1, 0.5, 2, 0]
    rows = [torch.tensor(row, dtype=torch.float64, requires_grad=True) for row in table.pull(keys)]
    optimizers = [getattr(torch.optim, name)([row], **options) for row in rows]
    table.set_row_lr(keys[3:], factors[3:])
    for _ in range(20):
        table.lr *= 0.95
        batch, grads = generator.integers(6, size=5), generator.normal(size=(5, 5))
        table.push(batch, grads, duplicates=duplicates)
        for key in set(batch):
            own = torch.tensor(grads[batch == key])
            optimizers[key].param_groups[0]["lr"] = table.lr * factors[key]
            for grad in {"sum": [own.sum(0)], "mean": [own.mean(0)], "sequential": own}[duplicates]:
                rows[key].grad = grad
                optimizers[key].step()
    assert_allclose(table.lookup(keys), torch.stack(rows).detach(), atol=1e-5)


@pytest.mark.parametrize("dim", [1, 19, 65536])
def test_rowwise_adagrad(dim):
    generator = np.random.default_rng(0)
    table = Table(
        dim, rule=rules.Adagrad(0.1, eps=0.01, initial_accumulator_value=0.5, rowwise=True)
    )
    row, total = table.pull(3).astype(float), 0.5
    for _ in range(5):
        grad = generator.normal(size=dim)
        table.push(3, grad)
        total += (grad**2).mean()
        row -= 0.1 * grad / (math.sqrt(total) + 0.01)
    assert_allclose(table.lookup(3), row, atol=1e-6)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("rule", [rules.Adam, rules.AdamW])
@pytest.mark.parametrize("dim", [1, 19, 64])
def test_rowwise_adam(dim, rule, amsgrad):
    """A row comes several times in a call, and its gradients shrink so that amsgrad matters."""
    generator = np.random.default_rng(0)
    settings = rule(0.1, (0.8, 0.7), 0.01, 0.2, amsgrad, maximize=amsgrad, rowwise=True)
    table = Table(dim, rule=settings, init=init.Normal(std=1))
    p, m = table.pull(range(3)).astype(float), np.zeros((3, dim))
    v, peak, t = np.zeros((3, 3))
    table.set_row_lr([2], 0.5)
    for step in range(8):
        keys, grads = generator.integers(3, size=4), generator.normal(size=(4, dim)) / (1 + step)
        table.push(keys, grads, duplicates="sequential")
        for k, grad in zip(keys, -grads if amsgrad else grads, strict=True):
            lr, g = 0.05 if k == 2 else 0.1, grad + 0.2 * p[k] * (rule is rules.Adam)
            t[k], m[k], v[k] = t[k] + 1, 0.8 * m[k] + 0.2 * g, 0.7 * v[k] + 0.3 * np.mean(g * g)
            peak[k] = max(peak[k], v[k]) if amsgrad else v[k]
            p[k] *= 1 - lr * 0.2 * (rule is rules.AdamW)
            p[k] -= lr * m[k] / (1 - 0.8 ** t[k]) / (np.sqrt(peak[k] / (1 - 0.7 ** t[k])) + 0.01)
    found = contents(table)
    assert_allclose(found["weights"], p, atol=1e-5)
    assert_allclose(found["exp_avg"], m, atol=1e-5)
    assert_allclose(found["row_max_exp_avg_sq" if amsgrad else "row_exp_avg_sq"], peak, atol=1e-5)


def test_no_key_is_special_and_signedness_does_not_matter():
    table = Table(1)
    table.assign([0, -1, -2, 2**63, 1], [[1], [2], [3], [4], [5]])
    assert table.lookup(np.uint64([0, 2**64 - 1, 2**64 - 2, 2**63])).ravel().tolist() == [
        1,
        2,
        3,
        4,
    ]
    assert table.lookup(torch.tensor([[-2, 9], [1, 0]], dtype=torch.int32).T).tolist() == [
        [[3], [5]],
        [[0], [1]],
    ]
    assert table.keys().tolist() == [-(2**63), -2, -1, 0, 1]
    assert table.pull([]).shape == (0, 1)


def test_a_new_row_depends_on_the_seed_and_the_key_alone():
    keys = np.arange(3000)
    table, other = Table(7, seed=1), Table(7, seed=1)
    rows = table.pull(keys)
    assert_array_equal(other.pull(keys[::-1])[::-1], rows)
    assert table.erase([5, 5, -1]) == 1
    assert_array_equal(table.pull(5), rows[5])
    assert not np.isin(Table(7, seed=2).pull(keys)[:, 0], rows[:, 0]).mean() > 0.01


def normal_cdf(x):
    return torch.special.ndtr(torch.tensor(x, dtype=torch.float64)).numpy()


@pytest.mark.parametrize(
    ("initializer", "cdf"),
    [
        (init.Uniform(-1, 3), lambda x: (x + 1) / 4),
        (init.Normal(1, 2), lambda x: normal_cdf((x - 1) / 2)),
        (init.TruncatedNormal(0, 3), lambda x: 0.5 + (normal_cdf(x / 3) - 0.5) / math.erf(2**0.5)),
    ],
)
def test_initializers_have_their_distribution(initializer, cdf):
    uniform = cdf(Table(50, init=initializer).pull(np.arange(20_000)))
    ordered = np.sort(uniform, axis=None)
    assert 0 <= ordered[0] < ordered[-1] <= 1
    assert np.abs(ordered - np.linspace(0, 1, ordered.size)).max() < 2e-3  # Kolmogorov's test.
    for a, b in [(uniform[1:], uniform[:-1]), (uniform[:, 1:], uniform[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 5e-3


def test_admission_by_count():
    table = Table(1, rule=rules.SGD(1), init=init.Constant(5), min_count=3)
    assert table.pull([1, 2, 2]).ravel().tolist() == [0, 0, 0]
    table.lookup([1, 1, 1])
    assert table.pull([2, 1]).ravel().tolist() == [5, 0]
    table.push([1, 1, 2, 3], np.ones((4, 1)))
    assert table.pull([1, 2]).ravel().tolist() == [5, 4]
    assert table.stats()["dropped_gradients"] == 3


def test_admission_by_chance():
    table, keys = Table(1, admit_probability=0.3), np.arange(20_000)
    for pulls in (1, 2, 3):
        table.pull(keys)
        assert len(table) / len(keys) == pytest.approx(1 - 0.7**pulls, abs=0.015)


def test_eviction_by_age_forgets_counts_and_state():
    table = Table(1, rule=rules.SGD(1, momentum=0.5), init=init.Constant(0), min_count=2)
    table.pull([1, 1, 2, 2, 3])
    table.push([1], [[1]])
    assert table.evict(unseen=1) == 0
    table.pull([2])
    table.lookup([1])
    assert table.evict(unseen=1) == 1
    assert (table.keys().tolist(), table.stats()["pending"]) == ([2], 0)
    table.pull([1, 1, 3])
    table.push([1], [[1]])
    assert (table.lookup(1), len(table)) == (-1, 2)


def test_max_rows_takes_the_oldest_then_the_least_counted_and_spares_the_call():
    table = Table(1, max_rows=4)
    table.pull([1] * 9 + [2] * 2)
    table.evict(unseen=100)
    table.pull([3, 3, 3, 4, 4])
    survivors = []
    for key in (5, 6, 7):
        assert table.pull([key, key, key, key]).all()
        survivors.append(table.keys().tolist())
    assert survivors == [[1, 3, 4, 5], [3, 4, 5, 6], [3, 5, 6, 7]]
    assert table.stats()["evicted"] == 3


def test_max_rows_bounds_rows_counts_and_memory():
    table, generator = Table(4, max_rows=1000, min_count=2), np.random.default_rng(0)
    for _ in range(100):
        keys = generator.integers(2**60, size=3000)
        assert table.pull(np.concatenate([keys, keys[:300]]))[:300].all()
        assert table.stats()["rows"] <= 1000
        assert table.stats()["pending"] <= 2000
    assert table.stats()["bytes"] < 2**21


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def test_a_lazily_negated_tensor_is_read_with_its_sign():
    table = Table(1)
    table.assign([1], torch.tensor([[2j]]).conj().imag)
    assert table.lookup(1) == -2


ONE = np.ones((1, 2))
BAD_CALLS = {
    "keys must be integers, got float64": lambda t: t.pull([1.0]),
    "keys must be integers, got bool": lambda t: t.pull(np.array([True])),
    "keys must be integers, got <U1": lambda t: t.erase(["1"]),
    "keys is a tensor whose storage": lambda t: t.pull(freed(torch.arange(9)[8:])),
    "grads is a tensor whose storage": lambda t: t.push([1], freed(torch.ones(1, 2))),
    "factors is a tensor whose storage": lambda t: t.set_row_lr([1], freed(torch.ones(9)[8])),
    "keys must fit in 64 bits": lambda t: t.pull([2**64]),
    r"grads must have shape \(2, 2\), got \(1, 2\)": lambda t: t.push([1, 2], ONE),
    "grads must be finite, got nan in row 1, for key 2": lambda t: t.push(
        [1, 2], [[0, 0], [0, np.nan]]
    ),
    "grads of one key overflow": lambda t: t.push([1, 1], np.full((2, 2), 3e38)),
    "duplicates must be": lambda t: t.push([1], ONE, duplicates="max"),
    "rows must be finite": lambda t: t.assign([1], ONE * np.inf),
    "rows must be real numbers": lambda t: t.assign([1], ONE * 1j),
    "needs 4 rows at once, but max_rows is 3": lambda t: t.pull([1, 7, 8, 9]),
    r"keys\[1\] has no row: 9": lambda t: t.set_row_lr([1, 9], 2),
    r"factors\[0\] must be finite and not negative": lambda t: t.set_row_lr([1], -1),
    "unseen must not be negative": lambda t: t.evict(-1),
    "lr must be finite": lambda t: setattr(t, "lr", math.nan),
    "dim must be from 1 to 65536, got 65537": lambda _: Table(65537),
    "min_count must be from 1": lambda _: Table(1, min_count=0),
    "admit_probability must be in": lambda _: Table(1, admit_probability=2),
    "beta2 must be in": lambda _: Table(1, rule=rules.Adam(betas=(0.9, 1))),
    "low must not exceed high": lambda _: Table(1, init=init.Uniform(1, 0)),
    "rule must be made by a class of stepwell.rules": lambda _: Table(1, rule=rules.Adam),
    "the table has no rule yet": lambda _: Table(2).push([1], ONE),
    "Sum has no learning rate": lambda _: Table(2, rule=rules.Sum()).lr,
}


@pytest.mark.parametrize("words", BAD_CALLS)
def test_bad_input_is_named_and_changes_nothing(words):
    table = Table(2, rule=rules.Adam(), max_rows=3)
    table.pull([1, 2])
    before = contents(table)
    with pytest.raises((ValueError, TypeError), match=words):
        BAD_CALLS[words](table)
    assert contents(table) == before


def test_running_out_of_memory_leaves_the_table_whole():
    script = """
import re, resource, numpy as np, stepwell
table = stepwell.Table(256, rule=stepwell.rules.Adam(), seed=1)
batch = lambda i: np.arange(2000 * i, 2000 * (i + 1))
table.pull(batch(0))
used = 1024 * int(re.findall(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[0])
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, -1))
try:
    for i in range(1, 1000):
        table.pull(batch(i))
except MemoryError as error:
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    assert (table.keys() == np.arange(2000 * i)).all() and table.stats()["pending"] == 0
    assert (table.pull(batch(i)) == stepwell.Table(256, seed=1).pull(batch(i))).all()
    print(error)
"""
    assert "the table is as it was" in run_python("-c", script)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_is_whole_and_separate(duplicate):
    table = Table(3, rule=rules.AdamW(0.5, (0.5, 0.6)), init=init.Uniform(), min_count=2, seed=-1)
    table.push([1, 1, 2], table.pull([1, 1, 2]))
    twin = duplicate(table)
    assert (contents(twin), repr(twin)) == (contents(table), repr(table))
    assert twin.rule == rules.AdamW(0.5, (0.5, 0.6))
    twin.erase(1)
    assert len(table) == 1


@pytest.mark.parametrize("min_count", [1, 3])
def test_max_rows_lets_new_keys_displace_those_no_longer_seen(min_count):
    table = Table(2, max_rows=1000, min_count=min_count)
    for chunk in np.arange(2000).reshape(-1, 100):
        table.pull(np.tile(chunk, 2 if min_count > 1 else 50))
    for _ in range(20):
        for chunk in np.arange(5000, 5500).reshape(-1, 50):
            table.pull(chunk)
    assert np.isin(np.arange(5000, 5500), table.keys()).all()


def test_nesterov_needs_a_momentum():
    with pytest.raises(ValueError, match="nesterov needs a momentum"):
        Table(1, rule=rules.SGD(nesterov=True))
