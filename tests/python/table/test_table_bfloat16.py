"""Tables whose weights and moments are stored as bfloat16."""

import copy
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal

from helpers import RULES, contents, run_with_instruction_set, through_a_file
from ranks import on_ranks
from stepwell import Snapshot, Table, checkpoint, distributed, init, nn, optim, rules

KEYS = np.arange(-20, 20)


def nearest(values):
    return torch.as_tensor(values).bfloat16().float().numpy()


def train(table, steps, first=0, duplicates="sum"):
    for step in range(first, first + steps):
        generator = np.random.default_rng(step)
        keys = generator.choice(KEYS, 30)
        table.pull(keys)
        table.push(keys, generator.normal(size=(30, table.dim)), duplicates=duplicates)
    return table


def trained(dtype="bfloat16"):
    return train(Table(5, rule=rules.Adam(lr=0.1), min_count=2, dtype=dtype), 3)


@pytest.mark.parametrize("dim", [1, 7, 16, 33, 64])
def test_new_and_assigned_rows_are_the_nearest_and_bags_sum_them_in_float32(dim):
    table = Table(dim, dtype="bfloat16")
    assert_array_equal(table.pull(KEYS), nearest(Table(dim).pull(KEYS)))
    rows = torch.randn(len(KEYS), dim)
    table.assign(KEYS, rows)
    assert_array_equal(table.lookup(KEYS), nearest(rows))
    bags = nn.EmbeddingBag(dim, mode="sum")
    bags.table = table
    pooled = bags(torch.from_numpy(KEYS).view(-1, 4)).detach()
    assert_allclose(pooled, nearest(rows).reshape(-1, 4, dim).sum(1), atol=1e-6)


def test_a_finite_weight_stays_finite():
    largest = float(np.finfo("f").max)
    table = Table(64, dtype="bfloat16")
    table.assign([1, 2], np.full((2, 64), [[largest], [-largest]]))
    assert (abs(table.lookup([1, 2])) == torch.finfo(torch.bfloat16).max).all()


@pytest.mark.parametrize(("name", "options"), RULES)
@pytest.mark.parametrize("dim", [3, 32])
def test_a_step_is_pytorchs_rounded_to_a_neighbour(name, options, dim):
    table = Table(
        dim, rule=getattr(rules, name)(**options), init=init.Normal(std=1), dtype="bfloat16"
    )
    weights = torch.nn.Parameter(torch.from_numpy(table.pull(KEYS)))
    optimizer = getattr(torch.optim, name)([weights], **options)
    for steps in (1, 2, 3):
        weights.grad = torch.randn_like(weights)
        table.push(KEYS, weights.grad)
        optimizer.step()
        error = abs(table.lookup(KEYS) - weights.detach().numpy())
        assert (error <= steps * (2**-7 * abs(weights.detach().numpy()) + 2e-3)).all()


@pytest.mark.parametrize("duplicates", ["sum", "sequential"])
def test_small_updates_add_up(duplicates):
    """Each is a 128th of the gap between two values, so rounding to the nearest would lose all."""
    table = Table(50, rule=rules.Sum(), init=init.Constant(1), dtype="bfloat16")
    table.pull(KEYS)
    keys = KEYS if duplicates == "sum" else KEYS.repeat(100)
    for _ in range(2000 * len(KEYS) // len(keys)):
        table.push(keys, np.full((len(keys), 50), 2.0**-14), duplicates=duplicates)
    moved = (table.lookup(KEYS) - 1) * 2**7  # A binomial count of gaps, if draws are independent.
    assert moved.mean() == pytest.approx(2000 / 128, rel=0.03)
    for axis in (0, 1):
        assert moved.var(axis).mean() == pytest.approx(2000 / 128, rel=0.3)


def test_a_slow_moment_decays(tmp_path):
    table = Table(64, rule=rules.Adam(), dtype="bfloat16")
    table.pull(KEYS)
    for step in range(700):
        table.push(KEYS, np.full((len(KEYS), 64), float(step == 0)))
    table.save(tmp_path)
    moment = safetensors.torch.load_file(tmp_path / "part-000001.safetensors")["exp_avg_sq"]
    assert moment.dtype == torch.bfloat16
    assert moment.double().mean().item() == pytest.approx(1e-3 * 0.999**699, rel=0.02)


@pytest.mark.parametrize(("name", "threads"), [("baseline", "3"), ("avx2", "3"), ("avx512", "2")])
def test_the_bits_depend_on_neither_the_threads_nor_the_instruction_set(name, threads):
    script = """
import hashlib, numpy as np, stepwell
for dim, how in [(19, "sum"), (64, "sequential")]:
    generator = np.random.default_rng(0)
    table = stepwell.Table(dim, rule=stepwell.rules.Adam(amsgrad=True), dtype="bfloat16")
    for _ in range(3):
        keys = generator.integers(9000, size=20000)
        table.pull(keys)
        table.push(keys, generator.normal(size=(20000, dim)), duplicates=how)
    print(hashlib.sha256(table.lookup(table.keys())).hexdigest())
"""
    found = run_with_instruction_set(script, name, threads)
    assert found == run_with_instruction_set(script, "baseline", "1")


def test_training_resumes_exactly_from_a_copy_a_save_and_a_delta(tmp_path):
    table = trained()
    table.save(tmp_path)
    twins = [train(Table.load(tmp_path), 2, 3), train(copy.deepcopy(table), 2, 3)]
    train(table, 2, 3).save(tmp_path, delta=True)
    twins.append(Table.load(tmp_path))
    expected = contents(train(table, 2, 5))
    for twin in twins:
        assert contents(train(twin, 2, 5)) == expected


@pytest.mark.parametrize(("saved", "wanted"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_load_converts_and_the_next_delta_is_a_full_save(tmp_path, saved, wanted):
    table = trained(saved)
    table.save(tmp_path)
    version = json.loads((tmp_path / "manifest.json").read_text())["version"]
    assert version == (1 if saved == "float32" else 2)
    converted = Table.load(tmp_path, dtype=getattr(torch, wanted))
    assert (converted.dtype, Table.load(tmp_path).dtype) == (wanted, saved)
    expected = contents(table) | {"settings": repr(converted)}
    for name in ("weights", "exp_avg", "exp_avg_sq"):
        expected[name] = nearest(expected[name]).tolist()
    assert contents(converted) == expected
    converted.push(KEYS[:5], np.ones((5, 5)))
    converted.save(tmp_path, delta=True)
    assert contents(Table.load(tmp_path)) == contents(converted)


def test_paddles_text_keeps_every_value(tmp_path):
    table = trained()
    table.save_paddle(tmp_path)
    for dtype in ("float32", "bfloat16"):
        found = contents(Table.load_paddle(tmp_path, dtype=dtype))
        for name in ("weights", "exp_avg", "exp_avg_sq", "beta2_pow"):
            assert found[name] == contents(table)[name]


def test_erased_rows_of_one_element_are_reused_without_harm_to_their_neighbours():
    table = Table(1, dtype="bfloat16")
    rows = table.pull(KEYS)
    table.erase(KEYS[::2])
    assert_array_equal(table.pull(KEYS), rows)


def test_rows_take_half_the_bytes():
    def grown(dtype):
        table = Table(256, rule=rules.Adam(), dtype=dtype)
        table.pull(np.arange(10_000))
        return table.stats()["bytes"]

    assert grown("float32") - grown("bfloat16") == pytest.approx(10_000 * 256 * 3 * 2, rel=0.01)


def test_a_module_keeps_its_row_dtype_through_load_state_dict():
    def collection(*dtypes):
        features = {d: nn.Feature(4, row_dtype=d2) for d, d2 in zip("ab", dtypes, strict=True)}
        return nn.EmbeddingBagCollection(features)

    source, target = collection("float32", torch.bfloat16), collection("bfloat16", "float32")
    ids = torch.arange(8).view(4, 2)
    output = source(ids).detach()
    target.load_state_dict(through_a_file(source.state_dict()))
    assert [table.dtype for table in target.tables.values()] == ["bfloat16", "float32"]
    assert_array_equal(target.eval()(ids).detach(), nearest(output))


@pytest.mark.parametrize(("saved", "wanted"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_models_checkpoint_converts_rows_and_goes_on_with_deltas(tmp_path, saved, wanted):
    source, target, again = (nn.Embedding(5, row_dtype=each) for each in (saved, wanted, wanted))
    ids = torch.from_numpy(KEYS)
    output = source(ids).detach()
    checkpoint.save(tmp_path, source, None)
    checkpoint.load(tmp_path, target, None)
    assert target.table.dtype == wanted
    assert_array_equal(target.table.lookup(KEYS), nearest(output))
    target.table.assign([3], [[0.1] * 5])
    checkpoint.save(tmp_path, target, None, delta=True)
    checkpoint.load(tmp_path, again, None)
    assert contents(again.table) == contents(target.table)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_export_has_the_same_rows(tmp_path, dtype):
    table = trained()
    table.export(tmp_path, dtype)
    assert Snapshot(tmp_path).dtype == dtype
    assert_array_equal(Snapshot(tmp_path).lookup(KEYS), table.lookup(KEYS))


def train_sharded(rank, world):
    module = nn.Embedding(5, seed=1, row_dtype="bfloat16")
    if world > 1:
        distributed.shard(module)
    optimizer = optim.Adam(module.parameters(), lr=0.1)
    for _ in range(3):
        (module(torch.from_numpy(KEYS[rank::world])).square().sum() * world).backward()
        optimizer.step()
        optimizer.zero_grad()
    return module.table.dtype, module.table.lookup(KEYS).tolist()


def test_shards_round_as_one_table_does():
    assert on_ranks(2, train_sharded) == [train_sharded(0, 1)] * 2


def test_other_types_are_refused():
    with pytest.raises(ValueError, match="dtype must be 'float32' or 'bfloat16', got 'float16'"):
        Table(4, dtype="float16")
    with pytest.raises(ValueError, match="row_dtype must be"):
        nn.Embedding(4, row_dtype=np.int8)
    with pytest.raises(TypeError, match="pass row_dtype"):
        nn.Embedding(4, dtype=torch.bfloat16)
