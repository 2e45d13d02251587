"""Which checkpoints a folder keeps, and what a load says when the one it wants is not there."""

import itertools
import json
import os
import shutil

import pytest
import torch

from checkpointed import fresh, manifest_of, state_of, train, trained
from stepwell import Snapshot, Table, nn, optim
from stepwell.checkpoint import load, save


def damage(path):
    path.write_bytes(path.read_bytes()[:-4] + b"oops")


@pytest.mark.parametrize(
    "name", ["best", "best.JSON", "checkpoint.json.bak", "checkpoint-000100.json"]
)
def test_a_copy_of_a_manifest_is_kept_under_any_name(name, tmp_path):
    model, optimizer = trained()
    save(tmp_path, model, optimizer, extra="best")
    shutil.copy(tmp_path / "checkpoint.json", tmp_path / name)
    for _ in range(4):
        save(tmp_path, model, optimizer)
    assert load(tmp_path / name, *fresh()) == "best"
    assert len(list(tmp_path.glob("*/tensors-*"))) == 3


def sorted_and_indented(text):
    return json.dumps(json.loads(text), sort_keys=True, indent=2).encode()


@pytest.mark.parametrize("is_older_than_its_files", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("{", '{"note": "AUC 0.78",', 1).encode(),
        lambda text: f"// The best so far\n{text}".encode(),
        lambda text: text[: len(text) // 2].encode(),
        lambda text: text.replace('"version": 1', '"version": 2').encode(),
        lambda text: text.replace("stepwell-checkpoint", "mine").encode(),
        lambda text: text.replace("tensors-", "tensors-1", 1).encode(),
        lambda text: text.encode("utf-16"),
        sorted_and_indented,
    ],
)
def test_an_edited_copy_keeps_its_files_and_no_later_ones(edit, is_older_than_its_files, tmp_path):
    model = torch.nn.Sequential(nn.Embedding(2), torch.nn.Linear(2, 1))
    save(tmp_path, model, None, extra="best" * 10_000)
    text = (tmp_path / "checkpoint.json").read_text()
    (best := tmp_path / "best.json").write_bytes(edit(text))
    if is_older_than_its_files:  # As in a copy of the folder.
        os.utime(best, (0, 0))
    for _ in range(4):
        save(tmp_path, model, None, keep=1)
    best.write_text(text)
    assert load(best, model, None) == "best" * 10_000
    assert len(list(tmp_path.glob("*/tensors-*"))) == 2


def test_a_note_that_names_the_format_keeps_nothing(tmp_path):
    for step in range(5):
        save(tmp_path, torch.nn.Linear(1, 1), None)
        (tmp_path / "status.json").write_text(
            json.dumps({"format": "stepwell-checkpoint", "step": step})
        )
    assert len(list(tmp_path.glob("*/tensors-*"))) == 2


def test_a_hooks_missing_file_is_not_taken_for_a_new_run(tmp_path):
    save(tmp_path, model := torch.nn.Linear(1, 1), None)
    model.register_load_state_dict_post_hook(lambda *_: (tmp_path / "vocab.txt").read_text())
    with pytest.raises(RuntimeError, match=r"has a checkpoint, but.*vocab\.txt"):
        load(tmp_path, model, None)


def test_a_tables_calls_refuse_a_models_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("", torch.nn.Linear(1, 1), None)
    for read in (Table.load, Snapshot):
        with pytest.raises(ValueError, match="seems to hold a model's checkpoint"):
            read(tmp_path)
    for folder in ("checkpoint-files", "checkpoint-files/"):
        with pytest.raises(ValueError, match="choose another"):
            Table(1).save(folder)


def test_a_link_keeps_an_earlier_checkpoint(tmp_path):
    for number in range(1, 6):
        save(tmp_path, model := torch.nn.Linear(1, 1), None, extra=number)
        if number == 2:
            (tmp_path / "best.json").symlink_to("checkpoint-000001.json")
    assert load(tmp_path / "best.json", model, None) == 1


def bytes_read_by(work):
    def total():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    before = total()
    work()
    return total() - before


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel does not count reads")
def test_a_save_reads_only_the_start_of_kept_manifests_and_other_files(tmp_path):
    model, size = torch.nn.Linear(1, 1), 2_000_000
    for number in range(4):
        save(tmp_path, model, None, extra="x" * size * (number < 3), keep=4)
    (tmp_path / "predictions.json").write_text(json.dumps([0] * size))
    assert bytes_read_by(lambda: save(tmp_path, model, None, keep=4)) < size / 4


def test_a_missing_manifest_is_not_taken_for_a_new_run(tmp_path):
    save(tmp_path, *trained(), keep=1)
    with pytest.raises(ValueError, match=r"has the checkpoints \['checkpoint.json'\]"):
        load(tmp_path / "checkpoint-000001.json", *fresh())
    (tmp_path / "checkpoint.json").rename(tmp_path / "best.json")
    with pytest.raises(ValueError, match=r"checkpoint.json is missing.*load .*best.json"):
        load(tmp_path, *fresh())
    (tmp_path / "best.json").unlink()
    with pytest.raises(ValueError, match=r"checkpoint.json is missing.*remove the folder"):
        load(tmp_path, *fresh())


def test_going_back_keeps_the_checkpoint_that_was_good(tmp_path):
    model, optimizer = trained()
    for number in (1, 2, 3):
        save(tmp_path, model, optimizer, extra=number)
    damage(tmp_path / "checkpoint-files" / manifest_of(tmp_path)["headers"][0]["file"])
    load(tmp_path / "checkpoint-000002.json", model, optimizer)
    for number, earlier in ((4, 2), (5, 4)):
        save(tmp_path, model, optimizer, extra=number)
        assert [load(path, *fresh()) for path in tmp_path.glob("checkpoint-*.json")] == [earlier]


def test_no_checkpoint_is_recommended_that_needs_the_damaged_file(tmp_path):
    module = nn.Embedding(4)
    module(torch.arange(5000))
    save(tmp_path, module, None)
    (base,) = tmp_path.glob("*/part-*")
    save(tmp_path, module, None, delta=True)
    damage(base)
    with pytest.raises(ValueError, match="no earlier checkpoint here can replace it"):
        load(tmp_path, module, None)


@pytest.mark.parametrize("make", [lambda: nn.Embedding(2), lambda: torch.nn.Embedding(9, 2)])
def test_a_step_during_a_save_stops_it(make, tmp_path):
    def step(_):
        if next(reports) == 0:
            optimizer.step()

    module, reports = make(), itertools.count()
    optimizer = optim.SGD(module.parameters())
    save(tmp_path, module, optimizer, extra="before")
    module(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="trained meanwhile"):
        save(tmp_path, module, optimizer, progress=step)
    assert load(tmp_path, module, optimizer) == "before"


def test_a_snapshot_is_left_out(tmp_path):
    model, optimizer = trained()
    model.rows.table.export(tmp_path / "export")
    other, its_optimizer = fresh()
    model.rows.table = other.rows.table = served = Snapshot(tmp_path / "export")
    train(model, optimizer, [2])
    save(tmp_path / "run", model, optimizer)
    load(tmp_path / "run", other, its_optimizer)
    assert other.rows.table is served
    model.rows = other.rows = nn.Embedding(1)
    assert state_of(other, its_optimizer) == state_of(model, optimizer)
    for read in (Table.load, lambda path: load(path, model, None)):
        with pytest.raises(ValueError, match="seems to hold an export"):
            read(tmp_path / "export")
