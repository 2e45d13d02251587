"""The parameter server and geo mode over a network that reorders, repeats and loses messages.

The shards, the ledger and the callers are the real ones. Only Ray is replaced, by a stand-in that
runs in this process, so that every failure happens exactly where a test puts it.
"""

import contextlib
import functools
import importlib.util
import itertools
import pickle
import random
import signal
import sys
import types

import numpy as np
import pytest
import torch

from helpers import contents
from stepwell import Table, init, nn, optim, rules

ZEROS = {"init": init.Constant(0)}


class RefusedError(Exception):
    """Ray's wrapper for what an actor's method raised."""


class Network:
    """Holds each message until its result is wanted, then delivers all that are on their way."""

    def __init__(self):
        self.actors, self.names, self.waiting = [], {}, []
        self.arguments = []  # Of each actor's constructor.
        self.down = False
        self.reply_loss = 0.0  # The chance of losing a reply, given disorder.
        self.on_wait = None
        self.disorder = None  # A random.Random, to shuffle and repeat messages.

    def start(self, cls, name, *arguments):
        self.actors.append(cls(*arguments))
        self.arguments.append(arguments)
        self.names[name] = Actor(self.actors.index(self.actors[-1]))
        return self.names[name]

    def send(self, actor, method, *arguments):
        if self.down:
            raise ConnectionError("the network is down")
        future = types.SimpleNamespace(call=(actor, method, pickle.dumps(arguments)), outcome=None)
        self.waiting.append(future)
        return future

    def deliver(self, future):
        actor, method, arguments = future.call
        try:
            result = getattr(self.actors[actor], method)(*pickle.loads(arguments))
            future.outcome = pickle.dumps(result)
        except Exception as error:
            future.outcome = RefusedError(repr(error))

    def get(self, future, timeout=None):
        if timeout and self.on_wait:
            self.on_wait(future)
        batch = list(self.waiting)
        if self.disorder:
            batch += self.disorder.sample(batch, len(batch) // 2)
            self.disorder.shuffle(batch)
        self.waiting = []
        for each in batch:
            self.deliver(each)
        if self.down or (self.disorder and self.disorder.random() < self.reply_loss):
            raise ConnectionError("the reply was lost")
        if isinstance(future.outcome, Exception):
            raise future.outcome
        return pickle.loads(future.outcome)


class Actor:
    network = None

    def __init__(self, index):
        self.index = index

    def __getattr__(self, method):
        if method.startswith("__"):
            raise AttributeError(method)
        handle = types.SimpleNamespace(
            remote=functools.partial(self.network.send, self.index, method)
        )
        handle.options = lambda **_: handle
        return handle


def stand_in_for_ray(network):
    def actor_class(cls, name=None):
        return types.SimpleNamespace(
            remote=functools.partial(network.start, cls, name),
            options=lambda name: actor_class(cls, name),
        )

    space = types.SimpleNamespace
    return space(
        is_initialized=lambda: True,
        remote=lambda **_: actor_class,
        get=network.get,
        get_actor=network.names.get,
        get_runtime_context=lambda: space(get_node_id=str, was_current_actor_reconstructed=False),
        util=space(scheduling_strategies=space(NodeAffinitySchedulingStrategy=lambda *_, **__: 0)),
        exceptions=space(
            RayTaskError=RefusedError,
            RayError=RefusedError,
            RayActorError=ConnectionError,
            GetTimeoutError=TimeoutError,
        ),
    )


@pytest.fixture
def network(monkeypatch):
    """Also has `ParameterServer` and `GeoTable`. Real Ray must not be imported before local_ray."""
    network = Actor.network = Network()
    monkeypatch.setitem(sys.modules, "ray", stand_in_for_ray(network))
    for short in ("_actors", "_channel", "_client", "_server", "_geo"):
        spec = importlib.util.find_spec(f"stepwell.distributed.{short}")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        for name in {"ParameterServer", "GeoTable"} & vars(module).keys():
            setattr(network, name, getattr(module, name))
    return network


def until_it_works(call):
    while True:
        with contextlib.suppress(ConnectionError):
            return call()


@pytest.mark.parametrize("reply_loss", [0, 0.2])
def test_reordered_and_repeated_messages_run_once_and_in_order(network, reply_loss):
    """Adam's result depends on the order of the pushes."""
    options = {"rule": rules.Adam(lr=0.1), "min_count": 1 if reply_loss else 3}
    server, table = network.ParameterServer(2, shards=3, **options), Table(2, **options)
    network.disorder, network.reply_loss = random.Random(0), reply_loss
    generator = np.random.default_rng(0)
    for _ in range(60):
        keys = generator.integers(40, size=5)
        np.testing.assert_array_equal(
            until_it_works(functools.partial(server.pull, keys)), table.pull(keys)
        )
        for grads in generator.normal(size=(generator.integers(7), 5, 2)):
            until_it_works(functools.partial(server.push, keys, grads))
            table.push(keys, grads)
        found = until_it_works(functools.partial(server.lookup, range(40)))
        np.testing.assert_array_equal(found, table.lookup(range(40)))
        if not reply_loss:
            assert server.erase(keys[:2]) == table.erase(keys[:2])


def footprint(shard):
    """The bytes that a shard holds beside its rows."""
    log = shard._log._entries.nbytes if shard._log else 0
    return log + len(
        pickle.dumps({k: v for k, v in vars(shard).items() if k not in {"_rows", "_log"}})
    )


def test_a_shards_memory_stays_flat_as_callers_and_geo_workers_come_and_go(network, monkeypatch):
    server = network.ParameterServer(1, shards=1, rule=rules.Sum())
    shard, sizes = network.actors[-1], []
    monkeypatch.setattr(type(shard._callers), "LIMIT", 8)
    steady = network.GeoTable(server, rule=rules.SGD(), workers=2, every=1)
    for first in range(0, 60_000, 1000):
        keys, caller = np.arange(first, first + 1000), pickle.loads(pickle.dumps(server))
        caller.erase(keys - 1000)
        worker = network.GeoTable(caller, rule=rules.SGD(), workers=2, every=1)
        worker.push(keys, worker.pull(keys))
        assert len(caller.keys()) == 1000
        sizes.append(footprint(shard))
    assert max(sizes[30:]) <= max(sizes[:30]) + 100
    steady.sync()
    np.testing.assert_array_equal(steady.lookup(keys), server.lookup(keys))
    assert not steady.lookup(keys - 1000).any()


@contextlib.contextmanager
def interrupted(at_line):
    """Raises KeyboardInterrupt at that line of the caller. Yields a list that says if it did."""
    lines, fired = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("_geo.py", "_client.py", "_channel.py")):
            return None
        if event == "line" and not fired and next(lines) == at_line:
            fired.append(True)
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield fired
    finally:
        sys.settrace(previous)


def test_a_geo_sync_that_is_interrupted_anywhere_loses_and_repeats_nothing(network):
    server = network.ParameterServer(1, shards=2, rule=rules.Sum(), **ZEROS)
    ours, other = (
        network.GeoTable(server, rule=rules.SGD(lr=1), workers=2, every=100) for _ in range(2)
    )

    def add(worker, key):
        worker.pull([key])
        worker.push([key], [[-2]])

    for line in itertools.count():
        outgoing, incoming, later = keys = 3 * line + np.arange(3)
        add(ours, outgoing)
        add(other, incoming)
        other.sync()
        with interrupted(line) as fired:
            ours.sync()
        add(ours, later)
        ours.sync()
        assert server.lookup(keys).ravel().tolist() == [1, 1, 1], line
        assert ours.lookup(keys).ravel().tolist() == [2, 1, 2], line
        if not fired:
            break
    assert line > 50


def counting_model(network, geo):
    """Each step takes 1 from the dense weight and from row 7."""
    server = network.ParameterServer(1, shards=2, rule=rules.Sum() if geo else None, **ZEROS)
    module, dense = nn.Embedding(1), torch.zeros(1, requires_grad=True)
    module.table = (
        network.GeoTable(server, rule=rules.SGD(lr=1), workers=1, every=1) if geo else server
    )
    optimizer = optim.SGD([dense, module.handle], lr=1, skip_nonfinite=True)

    def backward(factor=1):
        optimizer.zero_grad()
        (factor * (module(torch.tensor([7])) + dense)).sum().backward()

    def finish():
        module.table.sync() if geo else server.flush()
        return dense.item(), module.table.lookup(7).item(), server.lookup(7).item()

    return backward, optimizer, finish


@pytest.mark.parametrize("geo", [False, True])
def test_a_step_that_is_interrupted_anywhere_is_whole_or_absent(network, geo):
    backward, optimizer, finish = counting_model(network, geo)
    for line in itertools.count():
        backward()
        with interrupted(line) as fired:
            optimizer.step()
        if line % 2:  # What is pending must also survive a skipped step.
            backward(torch.inf)
            optimizer.step()
        dense, *rows = finish()
        assert rows == [dense, dense], line
        if not fired:
            break
    assert -line < dense < -5


@pytest.mark.parametrize("geo", [False, True])
def test_a_step_outlives_a_network_failure_and_the_next_one_is_refused(network, geo):
    backward, optimizer, finish = counting_model(network, geo)
    backward()
    network.down = True
    optimizer.step()
    with pytest.raises(ConnectionError):
        backward()
    network.down = False
    assert finish() == (-1, -1, -1)


@pytest.mark.parametrize("min_count", [1, 2])
def test_a_call_that_overflows_one_shard_changes_none(network, min_count):
    server = network.ParameterServer(1, shards=2, min_count=min_count)
    (first,), (second,) = server._by_shard(np.arange(100))
    keys, other_copy = np.append(first[:5], second[0]).repeat(2), pickle.loads(pickle.dumps(server))
    other_copy.configure(max_rows=8)
    for call in (server.pull, lambda keys: server.assign(keys, np.ones((12, 1)))):
        with pytest.raises(RefusedError, match="max_rows"):
            call(keys)
    assert (len(server), server.counts(keys).sum()) == (0, 0)
    other_copy.configure(max_rows=10)
    server.pull(keys)
    assert len(server) == 6


@pytest.mark.parametrize(("waiting_for", "saved_rows"), [("write", 1), ("confirm", 2)])
def test_ctrl_c_stops_a_save_until_it_has_committed(network, tmp_path, waiting_for, saved_rows):
    def press_ctrl_c(future):
        if pickle.loads(future.call[2])[1] == waiting_for:
            network.on_wait = None
            signal.raise_signal(signal.SIGINT)
            raise TimeoutError

    def save_and_go_on():
        server.save(tmp_path)
        for _ in range(2):  # A signal that came too late is handled here.
            pass

    server = network.ParameterServer(1, shards=2)
    server.pull([1])
    server.save(tmp_path)
    server.pull([2])
    network.on_wait = press_ctrl_c
    with pytest.raises(KeyboardInterrupt):
        save_and_go_on()
    assert len(Table.load(tmp_path)) == saved_rows
    server.pull([3])
    server.save(tmp_path, delta=True)
    assert Table.load(tmp_path).keys().tolist() == [1, 2, 3]


def test_a_save_that_loses_a_shard_says_so_and_can_be_repeated(network, tmp_path):
    def fail_while_writing(future):
        network.down = pickle.loads(future.call[2])[1] == "write"

    server = network.ParameterServer(1, shards=2)
    server.pull([1])
    server.save(tmp_path)
    server.pull([2])
    network.on_wait = fail_while_writing
    with pytest.raises(ConnectionError) as raised:
        server.save(tmp_path, delta=True)
    assert "was not saved" in raised.value.error_msg  # Ray's errors print this.
    assert len(Table.load(tmp_path)) == 1
    network.on_wait, network.down = None, False
    server.save(tmp_path, delta=True)
    assert len(Table.load(tmp_path)) == 2


def test_a_geo_push_that_raises_has_changed_nothing(network):
    server = network.ParameterServer(1, shards=1, rule=rules.Sum(), **ZEROS)
    geo = network.GeoTable(server, rule=rules.SGD(lr=1), workers=1, every=1)
    geo.pull([7])
    network.down = True
    geo.push([7], [[1]])
    before = contents(Table._wrap(geo._native))
    with pytest.raises(ConnectionError):
        geo.push([7], [[1]])
    with pytest.raises(ValueError, match="finite"):
        geo.push([7], [[np.nan]])
    assert contents(Table._wrap(geo._native)) == before
    network.down = False
    geo.push([7], [[1]])
    assert server.lookup(7) == geo.lookup(7) == -2


@pytest.mark.parametrize("geo", [False, True])
@pytest.mark.parametrize("own", ["ours", "PyTorch's", "table"])
def test_weights_that_the_other_workers_lack_are_refused(network, geo, own):
    server = network.ParameterServer(1, shards=1, rule=rules.Sum() if geo else None)

    def train(workers, local=False, frozen=False):
        """Returns the weight after three steps, between which the other workers push."""
        module, ids = nn.Embedding(1, local=local), torch.tensor([7])
        other = torch.nn.Embedding.from_pretrained(torch.zeros(8, 1), freeze=False)
        other = nn.Embedding(1, **ZEROS) if own == "table" else other
        module.table = pickle.loads(pickle.dumps(server))
        if geo:
            module.table = network.GeoTable(server, rule=rules.SGD(), workers=workers, every=9)
        kind = torch.optim.SGD if own == "PyTorch's" else optim.SGD
        optimizers = optim.SGD(module.parameters()), kind(other.parameters(), lr=1)
        other.requires_grad_(not frozen)
        for _ in range(3):
            (module(ids) + other(ids)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if workers > 1:
                server.push([7], [[1]])
                server.flush()
        return other(ids).item()

    with pytest.raises(RuntimeError, match="would drift apart"):
        train(2)
    assert train(1) == train(2, local=True) == -3
    assert train(2, frozen=True) == 0


def test_a_state_without_rows_is_refused_for_a_remote_table(network):
    module = nn.Embedding(1)
    module.table = network.ParameterServer(1, shards=1)
    state = {"handle": torch.zeros(1), "_extra_state": torch.empty(0, dtype=torch.uint8)}
    with pytest.raises(ValueError, match="this state has no rows"):
        module.load_state_dict(state)
    del state["_extra_state"]
    assert module.load_state_dict(state, strict=False).missing_keys == ["_extra_state"]


def restart(network, server, shard):
    index = server._channel.actors[shard].index
    network.actors[index] = type(network.actors[index])(*network.arguments[index])


@pytest.mark.filterwarnings("ignore:shard . has restarted")
@pytest.mark.parametrize("seed", range(4))
def test_geo_workers_send_again_what_a_restarted_shard_has_lost(network, tmp_path, seed):
    """The oracle is the same training on a server that never fails. All its sums are exact."""
    generator, rule = np.random.default_rng(seed), rules.SGD(lr=1)
    server, oracle = (
        network.ParameterServer(1, shards=2, rule=rules.Sum(), **ZEROS) for _ in range(2)
    )
    copies = [
        [network.GeoTable(each, rule=rule, workers=1, every=99) for each in (server, oracle)]
        for _ in range(3)
    ]

    def train():
        keys, grads = generator.integers(30, size=4), generator.integers(9, size=(4, 1))
        for copy in copies[generator.integers(3)]:
            copy.pull(keys)
            copy.push(keys, grads.astype(np.float32))
            with interrupted(generator.integers(400)):
                copy.sync()

    def train_during_the_save(future):
        if pickle.loads(future.call[2])[1] == "write":
            network.on_wait = None
            for _ in range(3):
                train()

    saver = pickle.loads(pickle.dumps(server))
    for step in range(150):
        train()
        if step % 40 == 5:
            network.on_wait = train_during_the_save
            saver.save(tmp_path)
        elif step > 5 and generator.random() < 0.1:
            restart(network, server, generator.integers(2))
    for copy in [*itertools.chain(*copies)] * 2:
        copy.sync()
    assert server.stats()["restarts"] > 5
    for table in (server, *(copy for copy, _ in copies)):
        np.testing.assert_array_equal(table.lookup(range(30)), oracle.lookup(range(30)))
    for copy, never_saved in copies:
        assert sum(len(keys) for keys, _ in copy._unsaved.values()) < 3 * 30
        assert not never_saved._unsaved


def test_rows_that_leave_the_server_leave_the_geo_copies(network):
    server = network.ParameterServer(1, shards=2, rule=rules.Sum(), **ZEROS)
    geo = network.GeoTable(server, rule=rules.SGD(lr=1), workers=1, every=1)
    geo.push(range(8), geo.pull(range(8)) - 1)
    server.erase([0, 1])
    geo.sync()
    assert geo.lookup(range(8)).ravel().tolist() == [0, 0, 1, 1, 1, 1, 1, 1]
    server.evict(unseen=1)
    geo.push([0, 2], -np.ones_like(geo.pull([0, 2])))
    server.evict(unseen=1)
    geo.sync()
    assert geo.lookup(range(8)).ravel().tolist() == [1, 0, 2, 0, 0, 0, 0, 0]
    assert geo.lookup(range(8)).tolist() == server.lookup(range(8)).tolist()
