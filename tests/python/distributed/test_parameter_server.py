"""The parameter server and geo mode, on real Ray actors, against plain tables."""

import copy
import os
import pickle
import signal

import numpy as np
import pytest
import torch

import stepwell
from helpers import contents, fragments
from local_ray import local_ray
from stepwell import Snapshot, Table, init, nn, optim, rules

ZEROS = {"init": init.Constant(0)}
KEYS = np.array([0, -1, -(2**63), *range(1, 38)])


@pytest.fixture(scope="module")
def ray():
    with local_ray(2):
        import ray

        yield ray


@pytest.fixture
def serve(ray):
    return stepwell.distributed.ParameterServer


def kill(ray, server, shard):
    actor = server._channel.actors[shard]
    os.kill(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)


def test_random_calls_equal_a_plain_table(serve, tmp_path):
    options = {
        "rule": rules.Adam(lr=0.1, rowwise=True),
        "min_count": 3,
        "admit_probability": 0.7,
        "seed": 4,
    }
    server, table = serve(3, shards=3, **options), Table(3, **options)
    generator = np.random.default_rng(0)
    for step in range(40):
        keys = generator.choice(KEYS, (generator.integers(8), 2))
        grads = generator.normal(size=(*keys.shape, 3))
        results = []
        for each in (server, table):
            results.append([each.pull(keys).tolist(), each.lookup(KEYS).tolist()])
            if step % 10 == 0:
                results[-1] += [each.contains(keys).tolist(), each.counts(KEYS).tolist()]
            each.push(keys, grads, duplicates=("sum", "mean", "sequential")[step % 3])
            if step % 9 == 8:
                each.assign(keys, grads)
                each.lr /= 2
                each.configure(min_count=step % 4 + 1, admit_probability=0.9)
                results[-1] += [each.erase(keys[:1]), each.evict(1), each.keys().tolist()]
        assert results[0] == results[1]
        if step % 13 == 0:
            server.save(tmp_path, delta=step > 0)
            server.export(tmp_path, delta=True)
            np.testing.assert_array_equal(Snapshot(tmp_path).lookup(KEYS), table.lookup(KEYS))
    found, expected = contents(Table.load(tmp_path)), contents(table)
    # Duplicates that were summed before they were sent are dropped as one.
    assert 0 < found["stats"].pop("dropped_gradients") <= expected["stats"].pop("dropped_gradients")
    assert found == expected

    loaded = serve.load(tmp_path, shards=2)
    assert (loaded.rule, len(loaded)) == (table.rule, len(table))
    np.testing.assert_array_equal(loaded.lookup(KEYS), table.lookup(KEYS))
    with pytest.raises(ValueError, match="grads must be finite"):
        loaded.push(KEYS[:2], [[0, 0, 0], [0, np.nan, 0]])
    for limits, words in (({"min_count": 0}, "min_count must"), ({"max_rows": 1}, "of 2 shards")):
        with pytest.raises(ValueError, match=words):
            loaded.configure(**limits)
    loaded.configure(max_rows=4)
    assert len(loaded) <= 4
    with pytest.raises(OSError, match="No such file"):
        serve.load(tmp_path / "absent", shards=1)


def test_a_module_trains_on_it_with_the_optimizers_schedule_and_clipping(serve):
    modules = [nn.EmbeddingBag(4, seed=1, min_count=2) for _ in range(2)]
    modules[0].table = serve(4, shards=2, seed=1, min_count=2)
    for module in modules:
        optimizer = optim.AdamW(module.parameters(), lr=0.1, eps=0.01, max_grad_norm=0.5)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for ids in torch.from_numpy(KEYS % 11).view(5, 2, 4):
            optimizer.zero_grad()
            (module(ids) - 1).square().sum().backward()
            optimizer.step()
            schedule.step()
    np.testing.assert_array_equal(*(module.table.lookup(range(11)) for module in modules))
    for module in modules:  # A schedule that ends at zero can miss it by a rounding error.
        optimizer = optim.AdamW(module.parameters())
        optimizer.param_groups[0]["lr"] = -2e-18
        optimizer.step()
    assert modules[0].table.lr == modules[1].table.lr == -2e-18
    modules[0](ids).sum().backward()
    with pytest.raises(ValueError, match="cannot be trained by SGD"):
        optim.SGD(modules[0].parameters()).step()
    with pytest.raises(TypeError, match="a ParameterServer has no reset_state"):
        modules[0].table.reset_state()


def test_workers_share_it_with_a_bound_on_pushes_in_flight(ray, serve):
    def work(server):
        most = 0
        for _ in range(50):
            server.push(KEYS, np.ones((len(KEYS), 1)))
            most = max(most, len(server._channel._in_flight))
        server.flush()
        return most

    server = serve(1, shards=2, rule=rules.Sum(), max_in_flight=3, init=init.Constant(0))
    server.pull(KEYS)
    assert ray.get([ray.remote(work).remote(server) for _ in range(2)]) == [3, 3]
    assert (server.lookup(KEYS) == 100).all()
    with pytest.raises(TypeError, match="would share its live rows"):
        copy.deepcopy(server)


def test_a_restarted_shard_reloads_reports_and_applies_no_push_twice(ray, serve, tmp_path):
    server, ones = serve(1, shards=2, rule=rules.SGD(lr=1), **ZEROS), -np.ones((len(KEYS), 1))
    server.pull(KEYS)
    (first,) = server._by_shard(KEYS)[0]

    def repeat_a_push():
        message = "push", first, ones[: len(first)].astype(np.float32), "sum", 0, None
        ray.get(server._channel.actors[0].call.remote(("other", 7, 7), *message))

    repeat_a_push()
    repeat_a_push()
    server.save(tmp_path)
    for _ in range(3):
        server.push(KEYS, ones)
    server.lr = 10
    server.configure(min_count=2)
    kill(ray, server, 0)
    repeat_a_push()
    server.push(KEYS, ones)
    with pytest.warns(RuntimeWarning, match="shard 0 has restarted from .* 3 pushes"):
        rows = server.lookup(KEYS)
    np.testing.assert_array_equal(rows.ravel(), np.where(np.isin(KEYS, first), 11, 13))
    assert (server.stats()["restarts"], server.stats()["lost_pushes"]) == (1, 3)
    server.pull(range(100, 120))
    assert len(server) == len(KEYS)
    server.save(tmp_path, delta=True)
    np.testing.assert_array_equal(Table.load(tmp_path).lookup(KEYS), rows)

    Table(1).save(tmp_path)
    kill(ray, server, 1)
    with pytest.raises(RuntimeError, match="no longer the checkpoint that the server saved"):
        server.lookup(KEYS)


def test_a_shard_without_a_checkpoint_never_serves_an_empty_table(ray, serve):
    server = serve(1, shards=1)
    server.pull(KEYS)
    kill(ray, server, 0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="rows are lost: the server was never saved"):
            server.lookup(KEYS)


def test_a_shard_that_may_not_restart_stops_its_callers(ray, serve, tmp_path):
    server = serve(1, shards=1, actor_options={"max_restarts": 0})
    server.save(tmp_path)
    kill(ray, server, 0)
    with pytest.raises(ray.exceptions.RayActorError):
        server.lookup(KEYS)


def test_one_geo_worker_equals_plain_training(serve):
    server, rule = serve(2, shards=2, rule=rules.Sum(), seed=3), rules.Adam(lr=0.1)
    modules = [nn.Embedding(2, seed=3) for _ in range(2)]
    modules[0].table = geo = stepwell.distributed.GeoTable(server, rule=rule, workers=1, every=3)
    for module in modules:
        optimizer = optim.Adam(module.parameters(), lr=0.1)
        for ids in torch.from_numpy(KEYS % 13).view(10, 4):
            optimizer.zero_grad()
            (module(ids) - 1).square().sum().backward()
            optimizer.step()
    expected = modules[1].table.lookup(range(13))
    assert not np.allclose(server.lookup(range(13)), expected)  # The tenth step is not sent yet.
    geo.sync()
    for table in (geo, server):
        np.testing.assert_allclose(table.lookup(range(13)), expected, atol=1e-6)
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="belongs to one worker"):
            duplicate(geo)


def test_geo_workers_follow_the_formulas(serve):
    """The oracle has dense arrays, with a mask for what each worker has yet to fetch."""
    server, size = serve(1, shards=2, rule=rules.Sum(), seed=9), len(KEYS)
    make = stepwell.distributed.GeoTable
    workers = [make(server, rule=rules.SGD(lr=1), workers=3, every=2) for _ in range(3)]
    shared = Table(1, seed=9).pull(KEYS).ravel().astype(float)
    local, base = np.tile(shared, (2, 3, 1))
    changed, unfetched = np.zeros((2, 3, size), bool)
    generator, pushes = np.random.default_rng(0), [0] * 3
    for w in generator.integers(3, size=40):
        rows, grads = generator.choice(size, 5, replace=False), generator.normal(size=5)
        np.testing.assert_allclose(workers[w].pull(KEYS[rows]).ravel(), local[w, rows], atol=1e-5)
        workers[w].push(KEYS[rows], grads[:, None])
        local[w, rows] -= grads
        changed[w, rows], pushes[w] = True, pushes[w] + 1
        if pushes[w] % 2 == 0:
            difference = changed[w] * (local[w] - base[w]) / 3
            shared, base[w] = shared + difference, base[w] + difference
            unfetched |= changed[w]
            local[w] += unfetched[w] * (shared - base[w])
            base[w] = np.where(unfetched[w], shared, base[w])
            changed[w] = unfetched[w] = False
    np.testing.assert_allclose(server.pull(KEYS).ravel(), shared, atol=1e-5)
    server.erase(KEYS)
    for worker in workers:
        worker._round.updates.clear()
        worker.sync()
    assert len(server) == 0
    server.configure(min_count=2)
    workers[0].push(KEYS, workers[0].pull(KEYS))
    with pytest.raises(ValueError, match="must keep every key"):
        workers[0].sync()
    server.configure(min_count=1)
    workers[0].sync()
    assert len(server) == size
    with pytest.raises(ValueError, match="rule must be Sum"):
        make(serve(1, shards=1), rule=rules.SGD(), workers=1, every=1)


def test_the_docs_code_runs(ray):
    names = {"ray": ray, "stepwell": stepwell, "keys": [1], "grads": np.ones((1, 32))}
    names["embedding"] = nn.Embedding(32)
    served, geo = (code.replace("shards=4", "shards=1") for code in fragments("distributed.md")[2:])
    exec(served, names)
    ray.get(names["work"].remote(names["server"]))
    assert len(names["server"]) == 1
    exec(geo, names)
    assert names["embedding"](torch.tensor([5])).shape == (1, 32)


def test_a_collection_scales_or_freezes_each_servers_rate(serve):
    scales = {"slow": 0.25, "frozen": 0, "unread": 1}
    features = nn.EmbeddingBagCollection({n: nn.Feature(1, lr_scale=s) for n, s in scales.items()})
    for name in scales:
        features.tables[name] = serve(1, shards=1, **ZEROS)
        features.tables[name].assign([1], [[1.0]])
    optimizer, ids = optim.SGD(features.parameters(), lr=1), torch.tensor([1, 2])
    loss = features({"slow": ids, "frozen": ids}, only=["slow", "frozen"]).sum()
    (loss + features.rows("slow", ids * 2, count=False).sum()).backward()
    optimizer.step()
    found = [table.lookup([1, 2, 4]).ravel().tolist() for table in features.tables.values()]
    assert found == [[0.75, -0.5, 0], [1, 0, 0], [1, 0, 0]]
    assert [table.stats()["rows"] for table in features.tables.values()] == [2, 1, 1]
