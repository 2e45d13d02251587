"""stepwell.checkpoint in one process: saves that stop, and checkpoints that must be refused."""

import copy
import errno
import itertools
import json
import os
import random
import re
import resource
import shutil
import signal
import zlib

import pytest
import torch

from checkpointed import (
    Model,
    die,
    fail_at,
    fresh,
    make_optimizer,
    manifest_of,
    state_of,
    train,
    trained,
    unneeded_files,
)
from stepwell import _table_commands, nn, optim
from stepwell.checkpoint import load, save


def in_a_child(work):
    """The exit code of a forked process that runs `work`."""
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def two_saves_and_a_step(folder):
    """Returns the model, its optimizer, and their states by each checkpoint's `extra`."""
    model, optimizer = trained()
    for extra in ("oldest", "old"):
        save(folder, model, optimizer, extra=extra)
    states = {"old": state_of(model, optimizer)}
    train(model, optimizer, [2])
    return model, optimizer, states | {"new": state_of(model, optimizer)}


def loaded(folder, states):
    """The checkpoint's `extra`. All of the state must be that checkpoint's."""
    extra = load(folder, *(other := fresh()))
    assert state_of(*other) == states[extra]
    return extra


@pytest.mark.parametrize(("delta", "keep"), [(False, 1), (True, 2)])
def test_a_save_killed_at_any_stage_leaves_the_old_checkpoint_or_the_new(delta, keep, tmp_path):
    model, optimizer, states = two_saves_and_a_step(tmp_path / "start")
    found = []
    for stage in itertools.count():
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(stage))

        def work(folder=folder, stage=stage):
            save(folder, model, optimizer, delta, "new", keep, progress=fail_at(stage, die))

        if (code := in_a_child(work)) == 0:
            break
        assert code == -signal.SIGKILL
        found.append(loaded(folder, states))
        save(folder, torch.nn.Identity(), None)
        assert not unneeded_files(folder)
    assert [extra for extra, _ in itertools.groupby(found)] == ["old", "new"]
    assert found.count("old") > 4


def test_a_killed_first_save_is_no_checkpoint(tmp_path):
    model, optimizer = trained()
    in_a_child(lambda: save(tmp_path, model, optimizer, progress=fail_at(2, die)))
    assert list(tmp_path.glob("*/tensors-*"))
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match="there is no checkpoint"):
            load(path, model, optimizer)


def disk_is_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_save_that_raises_has_not_committed_and_the_next_delta_is_right(tmp_path):
    (model, optimizer), states = trained(), {}
    model.rows(torch.arange(300))
    for stage in range(5):
        save(tmp_path, model, optimizer, True, "old")
        states["old"] = state_of(model, optimizer)
        assert loaded(tmp_path, states) == "old"
        train(model, optimizer, [stage])
        with pytest.MonkeyPatch.context() as patch:
            progress = fail_at(stage, disk_is_full, patch.setattr)
            with pytest.raises(OSError, match="No space"):
                save(tmp_path, model, optimizer, True, "new", progress=progress)
        assert (loaded(tmp_path, states), unneeded_files(tmp_path)) == ("old", set())


@pytest.mark.parametrize(("limit", "name"), [(500, "tensors-"), (20_000, "part-")])
def test_a_file_that_cannot_grow_is_named(limit, name, tmp_path):
    model, optimizer, states = two_saves_and_a_step(tmp_path)
    model.rows(torch.arange(1000))

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(OSError, match=name):
            save(tmp_path, model, optimizer)

    assert in_a_child(work) == 0
    assert (loaded(tmp_path, states), unneeded_files(tmp_path)) == ("old", set())


def test_ctrl_c_stops_a_save_or_a_load_and_a_handler_may_save(tmp_path):
    model, optimizer, states = two_saves_and_a_step(tmp_path)
    for call in (save, load):
        with pytest.raises(KeyboardInterrupt):
            call(tmp_path, model, optimizer, progress=lambda _: signal.raise_signal(signal.SIGINT))
        assert (loaded(tmp_path, states), state_of(model, optimizer)) == ("old", states["new"])

    signals = [signal.SIGUSR1]
    before = signal.signal(signal.SIGUSR1, lambda *_: save(tmp_path, model, None, extra="handler"))
    try:
        progress = lambda _: signals and signal.raise_signal(signals.pop())  # noqa: E731
        save(tmp_path, model, optimizer, extra="new", progress=progress)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert loaded(tmp_path, states) == "new"
    assert load(tmp_path / "checkpoint-000003.json", model, None) == "handler"


def test_any_damaged_file_is_named_and_nothing_changes(tmp_path):
    model, optimizer, _ = two_saves_and_a_step(tmp_path)
    save(tmp_path, model, optimizer, delta=True, extra=torch.ones(3))
    target, generator = trained(1), random.Random(0)
    before = state_of(*target)
    paths = [tmp_path / "checkpoint-files" / name for name in manifest_of(tmp_path)["files"]]
    for path in (tmp_path / "checkpoint.json", *paths):
        good = path.read_bytes()
        places = generator.sample([i for i, byte in enumerate(good) if byte not in b" \n"], 8)
        flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in places]
        for bad in (*flipped, good[: len(good) // 2], b"", good + b"x", None):
            path.unlink() if bad is None else path.write_bytes(bad)
            with pytest.raises(ValueError, match=re.escape(path.name)) as caught:
                load(tmp_path, *target)
            is_shared = path.name in manifest_of(tmp_path, "checkpoint-000002.json")["files"]
            assert bad in flipped or ("checkpoint-000002.json" in str(caught.value)) != is_shared
        path.write_bytes(good)
    assert state_of(*target) == before


def test_files_of_another_save_are_refused(tmp_path):
    model, optimizer, _ = two_saves_and_a_step(tmp_path)
    files, names = tmp_path / "checkpoint-files", manifest_of(tmp_path)["files"]
    save(tmp_path / "other", model, optimizer)
    for name in (name for name in names if not name.startswith("part-")):
        good, (kind, _, end) = (files / name).read_bytes(), name.split("-")
        shutil.copy(next(tmp_path.glob(f"other/*/{kind}-*-{end}")), files / name)
        for part in tmp_path.glob("other/*/part-*"):
            shutil.copy(part, files)
        with pytest.raises(ValueError, match=f"{name}: it is damaged"):
            load(tmp_path, model, optimizer)
        (files / name).write_bytes(good)


def changed(**attributes):
    model = Model(1)
    for name, value in attributes.items():
        setattr(model, name, value)
    return model, make_optimizer(model)


def with_optimizer(*classes):
    model = Model(1)
    groups = [group["params"] for group in make_optimizer(model).param_groups]
    return model, optim.Combined(each(p) for each, p in zip(classes, groups, strict=False))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: changed(head=torch.nn.Linear(41, 2)), r"'head.weight' is float32 \[1, 41\]"),
        (lambda: changed(head=torch.nn.Linear(41, 1).half()), "the model's float16"),
        (lambda: changed(head=torch.nn.Linear(41, 1, False)), "the model lacks 'head.bias'"),
        (lambda: changed(more=nn.Embedding(1)), "it has no rows for table 'more'"),
        (lambda: changed(rows=nn.Embedding(5)), "table 'rows' has dim 3, and the model's 5"),
        (lambda: with_optimizer(optim.Adagrad, optim.Lion), "group 1 is for AdamW, .* for Lion"),
        (lambda: with_optimizer(optim.Adagrad), "it has 2 groups, and this optimizer 1"),
    ],
)
def test_another_models_checkpoint_is_refused_and_nothing_changes(make, message, tmp_path):
    save(tmp_path, *trained())
    before = state_of(*(target := make()))
    with pytest.raises(ValueError, match=f"checkpoint.json is not a checkpoint of .*{message}"):
        load(tmp_path, *target)
    assert state_of(*target) == before


def test_an_optimizer_that_refuses_its_state_undoes_those_before_it(tmp_path):
    def make(seed, **options):
        model = Model(seed)
        rows, dense = (group["params"] for group in make_optimizer(model).param_groups)
        return model, [optim.Adam(dense, **options), optim.SGD(rows)]

    def refuse(*_):
        raise ValueError("not today")

    model, optimizers = make(0, max_grad_norm=1.0)
    train(model, optimizers[0], range(2))
    save(tmp_path, model, optimizers)
    other, (first, second) = make(1)
    train(other, first, range(1))
    second.register_load_state_dict_pre_hook(refuse)
    before = state_of(other, first)
    with pytest.raises(ValueError, match="the optimizer refuses its saved state: not today"):
        load(tmp_path, other, [first, second])
    assert state_of(other, first) == before


class Counting(torch.nn.Module):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def fail(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    "sabotage",
    [
        lambda model, _: model.register_load_state_dict_post_hook(fail),
        lambda model, _: model.head.register_load_state_dict_pre_hook(fail),
        lambda model, _: model.add_module(
            "last", type("Last", (Counting,), {"set_extra_state": fail})()
        ),
        lambda model, _: model.last.register_buffer("ones", torch.ones(1).expand(3)),
        lambda _, optimizer: optimizer.register_load_state_dict_post_hook(fail),
    ],
)
def test_a_load_that_fails_half_way_changes_nothing(sabotage, tmp_path):
    model, optimizer = trained()
    model.hidden.counting, model.last = Counting(), Counting()
    model.last.register_buffer("ones", ones := torch.ones(3))
    save(tmp_path, model, optimizer)
    train(model, optimizer, [2])
    model.hidden.counting.count = 5
    sabotage(model, optimizer)
    model.last.register_buffer("ones", getattr(model.last, "ones", ones))
    before = state_of(model, optimizer)
    with pytest.raises((ZeroDivisionError, RuntimeError, ValueError)) as caught:
        load(tmp_path, model, optimizer)
    assert "is not a checkpoint of" not in str(caught.value)
    assert (state_of(model, optimizer), model.hidden.counting.count) == (before, 5)


def test_an_optimizer_that_keys_its_state_by_name_is_refused(tmp_path):
    """As TorchRec's KeyedOptimizer does."""

    class Keyed(torch.optim.SGD):
        def state_dict(self):
            return {"state": {"weight": {}}}

    model = torch.nn.Linear(1, 1)
    save(tmp_path, model, torch.optim.SGD(model.parameters()))
    for call in (save, load):
        with pytest.raises(
            TypeError, match=r"state_dict\(\) of Keyed.*the optimizer that it wraps"
        ):
            call(tmp_path, model, Keyed(model.parameters()))


def test_a_manifest_past_the_limit_is_neither_written_nor_read(tmp_path):
    model, doubling = torch.nn.Linear(1, 1), [0.5]
    for _ in range(60):
        doubling = [doubling, doubling]
    save(tmp_path, model, None)
    with pytest.raises(ValueError, match="extra takes the manifest past its limit of 268435456"):
        save(tmp_path, model, None, extra=doubling)
    os.truncate(tmp_path / "checkpoint.json", 2**28 + 1)
    with pytest.raises(ValueError, match=r"too large for a manifest.*the limit is 268435456"):
        load(tmp_path, model, None)


def write_manifest(folder, manifest):
    """With a checksum that fits, so that the reader goes on to its content."""
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    checksum = zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
    (folder / "checkpoint.json").write_text(json.dumps(body | {"checksum": f"{checksum:08x}"}))


def test_folders_of_other_programs_and_releases_are_left_alone(tmp_path):
    model, optimizer = trained()
    model.rows.table.save(tmp_path / "table")
    with pytest.raises(ValueError, match=r"use Table\.load"):
        load(tmp_path / "table", model, optimizer)
    (tmp_path / "checkpoint.json").write_text('{"epoch": 3}')
    save(tmp_path / "newer", model, optimizer)
    write_manifest(tmp_path / "newer", manifest_of(tmp_path / "newer") | {"version": 2})
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for folder, message in ((tmp_path, "not the manifest"), (tmp_path / "newer", "2 is newer")):
        for call in (save, load):
            with pytest.raises(ValueError, match=message):
                call(folder, model, optimizer)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_table_loads_without_its_modules_own_entries_as_cpp_saves_it(tmp_path):
    model, _ = trained()
    save(tmp_path, model, None)
    manifest = manifest_of(tmp_path)
    for name in ("rows.handle", "rows._extra_state", "bags.handle", "bags._extra_state"):
        del manifest["states"][0]["model"][name], manifest["tensors"][f"model/{name}"]
    write_manifest(tmp_path, manifest)
    load(tmp_path, other := Model(1), None)
    assert state_of(other) == state_of(model)


def test_pieces_that_overlap_and_leave_a_gap_are_refused(tmp_path):
    save(tmp_path, model := torch.nn.Linear(1, 2), None)
    manifest = manifest_of(tmp_path)
    (tensor,) = manifest["tensors"]["model/bias"]
    first = tensor["pieces"][0] | {"shape": [1], "bytes": 4}
    tensor["pieces"] = [first, first]
    write_manifest(tmp_path, manifest)
    with pytest.raises(ValueError, match="pieces of 'model/bias' do not make up the tensor"):
        load(tmp_path, model, None)


def places_in(value):
    """Each container within a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value) * isinstance(value, list))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def test_a_manifest_with_any_content_loads_or_is_refused_with_no_change(tmp_path, capsys):
    """For a long run, set STEPWELL_FUZZ_RUNS."""
    model, optimizer = trained()
    save(tmp_path, model, optimizer, extra=[(1.0, b"a", {2}), torch.eye(2).to_sparse()])
    good, generator, refused = manifest_of(tmp_path), random.Random(0), 0
    odd = [None, True, -1, 0, 1, 2**62, 2**70, 0.5, "", "../x", "int8", [], {}, [[]], {"set": [[]]}]
    before, runs = state_of(model, optimizer), int(os.environ.get("STEPWELL_FUZZ_RUNS", 100))
    for _ in range(runs):
        places = list(places_in(manifest := copy.deepcopy(good)))
        (container, key), (donor, donor_key) = generator.sample(places, 2)
        container[key] = copy.deepcopy(generator.choice([*odd, *[donor[donor_key]] * 8]))
        if generator.random() < 0.2:
            del container[key]
        write_manifest(tmp_path, manifest)
        try:
            load(tmp_path, model, optimizer)
        except ValueError as error:
            refused += 1
            assert str(tmp_path) in str(error)  # noqa: PT017
            assert state_of(model, optimizer) == before
        else:
            before = state_of(model, optimizer)
        try:
            _table_commands.inspect(tmp_path)
        except ValueError as error:
            assert str(tmp_path) in str(error)  # noqa: PT017
    assert runs / 2 < refused < runs


def test_a_setting_that_no_load_would_take_is_not_saved(tmp_path):
    model, optimizer = trained()
    optimizer.param_groups[1]["lr"] = float("nan")
    with pytest.raises(ValueError, match="lr"):
        save(tmp_path, model, optimizer)
