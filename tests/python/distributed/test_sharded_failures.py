"""What goes wrong on one rank of a sharded table, and what resharding must keep."""

import contextlib
import itertools
import json
import re
import resource
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed as dist

from helpers import SignallingPath, contents
from ranks import on_ranks
from stepwell import Table, _native, init, nn, optim, rules
from stepwell.distributed import ShardedTable, shard


def sharded(dim=2, **options):
    module = nn.Embedding(dim, seed=0, **options)
    shard(module)
    return module


def keys_by_rank(world):
    module = sharded()
    module(torch.arange(300))
    dist.all_gather_object(each := [None] * world, module.table.local_keys())
    return each


@contextlib.contextmanager
def refused(table, kind, words):
    before = contents(Table._wrap(table._native))
    with pytest.raises(kind, match=words):
        yield
    assert contents(Table._wrap(table._native)) == before


def check_bad_calls(rank, world):
    last, owned = rank == world - 1, keys_by_rank(world)
    module = sharded(max_rows=10 * world)
    table = module.table
    module(torch.tensor([owned[0][0], owned[-1][0]]))
    too_many = np.concatenate([owned[0][:3], owned[-1][:11]])

    # Rank 0 asks nothing of the shard that is full, and rank 1 nothing at all.
    ids = too_many if last else owned[0][: 0 if rank else 5]
    with refused(table, ValueError, "needs 11 rows at once"):
        module(torch.from_numpy(ids))
    with refused(table, ValueError, "needs 11 rows at once"):
        table.assign(too_many, np.ones((14, 2)))
    with refused(table, ValueError, "rows must have shape"):
        table.assign([1, 2], np.ones((2, 3 if last else 2)))
    with refused(table, ValueError, "the same keys"):
        table.assign(np.arange(8) + rank, np.ones((8, 2)))
    with refused(table, TypeError, "ids must be a tensor of integers"):
        module(torch.ones(2) if last else torch.arange(2))
    shard(bags := nn.EmbeddingBag(2))
    with refused(bags.table, ValueError, "offsets must start at 0"):
        bags(torch.arange(9), torch.tensor([5 if last else 0]))
    for method in (table.lookup, table.erase):
        with refused(table, TypeError, "keys must be integers"):
            method([0.5] if last else too_many)
    with refused(table, ValueError, "the same age"):
        table.evict(-1 if last else 0)
    with refused(table, ValueError, "min_count must be from 1"):
        table.configure(max_rows=world, min_count=0 if last else 2)
    with refused(table, ValueError, "the same settings"):
        table.configure(max_rows=world + rank)
    table.reset_state(rules.Adam(rowwise=True))
    assert contents(Table._wrap(table._native))["row_exp_avg_sq"] == [0] * len(table.local_keys())
    with refused(table, ValueError, "the same rule"):
        table.reset_state(rules.SGD(lr=rank))
    with refused(table, ValueError, "lr must not be negative"):
        table.reset_state(rules.SGD(lr=-1 if last else 1))
    table.reset_state()
    module.zero_grad()
    module(torch.tensor([owned[0][0]])).sum().backward()
    optim.AdamW(module.parameters(), rowwise=True).step()
    assert table.rule == rules.AdamW(rowwise=True)
    with refused(table, RuntimeError, "in the same order"):
        table.stats() if last else table.lookup([1])
    with refused(table, RuntimeError, "in the same order"):
        optim.AdamW(module.parameters(), rowwise=True).step() if last else module(torch.arange(2))
    with refused(table, AttributeError, "call configure"):
        table.max_rows = 100
    with refused(table, AttributeError, "optimizer's param_groups"):
        table.lr = 1

    table.configure(max_rows=None)
    assert module(torch.arange(40_000 if last else 0)).all()  # More than the others expect.
    table.configure(max_rows=5 * world)
    assert len(table.local_keys()) == 5
    assert table.erase(table.local_keys()[:2]) == 2 * world


def check_running_out_of_memory(rank, world):
    module = sharded(4096)
    used = 1024 * int(re.findall(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    if rank == 1:  # Enough for the messages, but not for a block of rows.
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, -1))
    with pytest.raises(MemoryError, match="out of memory"):
        module(torch.arange(20))
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    assert module.table.stats()["rows"] == 0


def check_bad_gradients(rank, world):
    module = sharded(init=init.Constant(0), min_count=2)
    table, optimizer = module.table, optim.SGD(module.parameters(), lr=1)
    for passes, spoilt in itertools.product((1, 2), ("overwritten in place", "is not finite")):
        for _ in range(passes):
            ids = torch.tensor([*list(range(9)) * 1000, 100 + 10 * table.stats()["pending"] + rank])
            scale = torch.inf if rank == 1 and "finite" in spoilt else 1
            grad = torch.full((len(ids), table.dim), float(scale))  # Too large to be copied.
            module(ids).backward(grad)
        if rank == 1 and "overwritten" in spoilt:
            grad /= 2
        with refused(table, ValueError, spoilt):
            optimizer.step()
        optimizer.zero_grad()
    module(torch.arange(9)).sum().backward()
    optimizer.step()
    assert (table.lookup(range(9)) == -1).all()


def check_steps_of_different_tables(rank, world):
    modules = sharded(), sharded()
    for module in modules:
        module(torch.arange(5)).sum().backward()
    optimizers = [optim.SGD(module.parameters()) for module in modules]
    with refused(modules[0].table, RuntimeError, "in the same order"):
        optimizers[rank % 2].step()
    for optimizer in optimizers * 2:  # The second time there is nothing to send.
        optimizer.step()
        optimizer.zero_grad()


def check_accumulation_under_max_rows(rank, world):
    ids = torch.from_numpy(np.stack([own[:71] for own in keys_by_rank(world)], 1))
    module = sharded(1, init=init.Constant(0), max_rows=70 * world)
    optimizer = optim.SGD(module.parameters(), lr=1)
    with torch.no_grad():
        module(-torch.arange(1, 20 * world).repeat(2))
    for part in ids[:70]:
        module(part).sum().backward()
    with refused(module.table, ValueError, "needs 71 rows at once"):
        module(ids[70])
    optimizer.step()
    np.testing.assert_allclose(module.table.lookup(ids[:70]), -1)


def check_grad_scaler(rank, world):
    """Rank 1 overflows in the first step, and has no gradient in the second."""
    module, scaler = sharded(init=init.Constant(0)), torch.amp.GradScaler("cpu")
    optimizer = optim.SGD(module.parameters(), lr=world)
    for step in range(2):
        loss = scaler.scale(module(torch.arange(9)).sum())
        optimizer.zero_grad()
        if rank == 0 or (rank, step) == (1, 0):
            (loss * (torch.inf if rank else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), set(module.table.lookup(range(9)).ravel())) == (2**15, {-1})


def check_collectives_of_a_usual_step(rank, world):
    module = sharded()
    optimizer = optim.SGD(module.parameters())
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as messages,
        mock.patch.object(dist, "all_gather_object") as gathers,
    ):
        module(torch.arange(100 + rank)).sum().backward()
        optimizer.step()
    assert (messages.call_count, gathers.call_count) == (5, 0)


def check_signals(rank, world, folder):
    module = sharded()
    table = module.table
    module(torch.arange(10))
    table.save(folder)
    module(torch.arange(20))

    def interrupting():
        return SignallingPath(folder, signal.SIGINT) if rank == 1 else folder

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for job in (lambda path: table.save(path, delta=True), ShardedTable.load):
        with pytest.raises(KeyboardInterrupt if rank == 1 else RuntimeError):
            job(interrupting())
    assert len(Table.load(folder)) == 10

    signal.signal(signal.SIGINT, lambda *_: None)
    table.save(interrupting(), delta=True)
    assert len(Table.load(folder)) == 20

    signal.signal(signal.SIGTERM, lambda *_: table.save(folder / "rescue"))
    table.save(SignallingPath(folder, signal.SIGTERM))
    assert len(Table.load(folder / "rescue")) == 20

    def send_and_signal(*arguments, send=dist.all_to_all_single):
        send(*arguments)
        signal.raise_signal(signal.SIGTERM)

    signalling = mock.patch.object(dist, "all_to_all_single", send_and_signal)
    with signalling, refused(table, RuntimeError, "is busy"):
        module(torch.arange(30))
    assert table.stats()["rows"] == 20


def run_checks(rank, world, folder):
    check_bad_calls(rank, world)
    check_running_out_of_memory(rank, world)
    check_bad_gradients(rank, world)
    check_steps_of_different_tables(rank, world)
    check_accumulation_under_max_rows(rank, world)
    check_grad_scaler(rank, world)
    check_collectives_of_a_usual_step(rank, world)
    check_signals(rank, world, folder)


def test_what_fails_on_one_rank_raises_on_all_and_changes_nothing(tmp_path):
    assert on_ranks(3, run_checks, tmp_path) == [None] * 3


def test_a_pull_in_two_halves_equals_a_plain_one():
    options = {"min_count": 2, "admit_probability": 0.8, "max_rows": 30_000}
    plain, shard_alone = Table(3, **options), Table(3, **options)
    generator = np.random.default_rng(0)
    for step in range(12):
        keys = generator.integers(60_000, size=20_000)
        request = _native.Request(_native.pass_for([keys], [(3, "", 1)]), 1)
        asked = _native.read_requests(request.words, [3])
        rows, out = np.empty(asked.output_size, np.float32), np.empty((20_000, 3), np.float32)
        pull = _native.prepare_answer([shard_alone._native], asked, rows)
        if step % 4 == 1:  # Other keys come or go in between, which moves the index's entries.
            for table in (plain, shard_alone):
                table.pull(-1 - np.arange(9000)) if step == 1 else table.erase(-1 - np.arange(9000))
        pull.apply()
        del pull, asked  # They would keep their rows from eviction.
        request.finish(rows, out)
        assert (out == plain.pull(keys)).all()
    assert plain.stats()["evicted"] > 0
    assert contents(shard_alone) == contents(plain)


def staleness(folder):
    """For each key of a full checkpoint, how many rounds of eviction ago it was last seen."""
    found = {}
    for part in json.loads((folder / "manifest.json").read_text())["parts"]:
        arrays = safetensors.numpy.load_file(folder / f"part-{part['number']:06}.safetensors")
        for kind in ("", "pending_"):
            behind = (part[f"{kind}round"] - arrays[f"{kind}rounds"].astype(int)) % 64
            found |= zip(arrays[f"{kind}keys"].tolist(), behind.tolist(), strict=True)
    return found


def run_resharding(rank, world, folder):
    """Trains on 3 ranks and then on 2, adding deltas to one folder."""
    pair = dist.new_group([0, 1])
    module = sharded(max_rows=600, min_count=2)
    module.table.save(folder / "chain")
    for group, first in ((dist.group.WORLD, 0), (pair, 10**6)):
        if group is pair and rank == 2:
            return
        module.table = table = ShardedTable.load(folder / "chain", process_group=group)
        if group is pair:
            table.save(folder / "loaded on 2")
            module.table = table = ShardedTable.load(folder / "chain", process_group=group)
        for step in range(5 if first else 40):
            ids = torch.arange(60) + 60 * step + first
            module(torch.cat([ids, ids[:20]]) if rank == 0 else ids[:0])
        table.save(folder / "chain", delta=True)
        table.save(folder / f"trained on {group.size()}")
    ShardedTable.load(folder / "chain", process_group=pair).save(folder / "resumed on 2")


def test_resharding_keeps_how_stale_each_key_is(tmp_path):
    on_ranks(3, run_resharding, tmp_path)
    for name in ("trained on 3", "trained on 2"):  # The test needs shards that are out of phase.
        parts = json.loads((tmp_path / name / "manifest.json").read_text())["parts"]
        assert len({(part["round"], part["pending_round"]) for part in parts}) > 1
    assert staleness(tmp_path / "loaded on 2") == staleness(tmp_path / "trained on 3")
    assert staleness(tmp_path / "resumed on 2") == staleness(tmp_path / "trained on 2")
    Table.load(tmp_path / "chain").save(tmp_path / "loaded on 1")
    assert staleness(tmp_path / "loaded on 1") == staleness(tmp_path / "trained on 2")
