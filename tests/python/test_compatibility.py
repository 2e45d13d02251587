"""What releases promise to keep: the public API, and files that earlier ones wrote.

The files in pinned/ are never written again. New names may be added to api.txt, and none removed.
"""

import ast
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import stepwell
from checkpointed import every_kind_of_value
from helpers import ROOT, contents, run_python
from stepwell import Snapshot, Table, checkpoint, nn, optim

PINNED = Path(__file__).with_name("pinned")
MODULES = (
    "",
    ".checkpoint",
    ".distributed",
    ".init",
    ".nn",
    ".ops",
    ".optim",
    ".paddle",
    ".rules",
    ".trainers",
)


def describe(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return f"{name}{inspect.Signature(bare)}"


def public_api():
    yield from (f"stepwell.optim option {k}={v}" for k, v in optim._options.DEFAULTS.items())
    for suffix in MODULES:
        module = __import__(f"stepwell{suffix}", fromlist=["__all__"])
        for short in module.__all__:
            name, member = f"{module.__name__}.{short}", getattr(module, short)
            yield describe(name, member) if callable(member) else name
            for base in getattr(member, "__mro__", ()):
                if not base.__module__.startswith("stepwell") or short.endswith("Planner"):
                    continue
                for key in vars(base):
                    if not key.startswith("_") or key == "__len__":
                        value = getattr(member, key)
                        yield (
                            describe(f"{name}.{key}", value) if callable(value) else f"{name}.{key}"
                        )


def test_the_public_api_is_the_pinned_one():
    """In a process of its own, as it imports Ray."""
    script = "import test_compatibility as t; print(*sorted(set(t.public_api())), sep='\\n')"
    found = run_python("-c", script, cwd=PINNED.parent)
    assert found.splitlines() == (PINNED / "api.txt").read_text().splitlines()


def signatures(path):
    """By name, the arguments that go by position, and the defaults of all. None stands for none."""
    found = {}
    for name, _, rest in (line.partition("(") for line in path.read_text().splitlines()):
        given = ast.parse(f"def f({rest or ')'}: ...").body[0].args
        positional = [each.arg for each in given.posonlyargs + given.args]
        names = positional + [each.arg for each in given.kwonlyargs]
        values = [None] * (len(positional) - len(given.defaults)) + given.defaults
        texts = (value and ast.unparse(value) for value in values + given.kw_defaults)
        found[name] = positional, dict(zip(names, texts, strict=True))
    return found


def test_every_call_of_the_released_api_still_works():
    """So that writing api.txt anew cannot hide a name or a default that has gone."""
    present = signatures(PINNED / "api.txt")
    for name, (positional, defaults) in signatures(PINNED / "9cad8ff" / "api.txt").items():
        if name == "stepwell.optim options":  # Each now has a line of its own.
            given = {key: value for key, value in defaults.items() if value}
            assert {f"stepwell.optim option {k}={v}" for k, v in given.items()} <= present.keys()
            continue
        now_positional, now = present[name]
        assert now_positional[: len(positional)] == positional, name
        assert all(now[key] == value or value is None for key, value in defaults.items()), name
        assert all(now[key] for key in now.keys() - defaults.keys()), name


def test_the_docs_name_all_that_is_public():
    """A rule's settings are those of its optimizer."""
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))))
    names = re.findall(
        r"^stepwell(?!\.rules\.\w+\.)[\w.]*\.([a-zA-Z]\w*)", (PINNED / "api.txt").read_text(), re.M
    )
    assert set(names) - words <= {"extra_repr", "forward", "get_extra_state", "set_extra_state"}


def module_table():
    module = nn.Embedding(2)
    module.load_state_dict(torch.load(PINNED / "module.pt"))
    return module.table


@pytest.mark.parametrize(
    "load", [lambda: Table.load(PINNED / "table"), module_table], ids=["folder", "state_dict"]
)
def test_a_table_opens_whole(load):
    """The folder has two shards and a delta."""
    expected = json.loads((PINNED / "table.json").read_text())
    found = contents(load())
    assert {name: found[name] for name in expected} == expected


def test_a_bfloat16_table_opens_whole():
    """The folder has a delta."""
    expected = json.loads((PINNED / "table-bfloat16.json").read_text())
    table = Table.load(PINNED / "table-bfloat16")
    found = contents(table)
    assert table.dtype == "bfloat16"
    assert {name: found[name] for name in expected} == expected


def test_keys_stay_on_the_shards_that_checkpoints_put_them_on():
    expected = json.loads((PINNED / "table.json").read_text())["keys"]
    native = stepwell._native
    shards = [native.load_shard(PINNED / "table", native.Shard(i, 2)).keys() for i in range(2)]
    assert sorted(np.concatenate(shards).view(np.uint64).tolist()) == expected
    for index, keys in enumerate(shards):
        assert native.split_keys(keys, 2)[1][index] == len(keys) > 0


def test_paddle_text_opens_whole():
    expected = json.loads((PINNED / "table.json").read_text())
    found = contents(Table.load_paddle(PINNED / "paddle"))
    for name in ("keys", "counts", "ages", "weights", "exp_avg", "exp_avg_sq", "pending_keys"):
        assert found[name] == expected[name]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
def test_an_export_opens_whole(dtype):
    """Each has a delta that erases key 5 and changes key 7. That of int8 has two shards."""
    served = Snapshot(PINNED / "export" / dtype)
    rows = {-1: [0.5, -2, 0.25], 5: [0, 0, 0], 7: [-127, 1, 64]}
    rows |= {key: [key, 127, -key] for key in range(10, 50)}
    assert len(served) == len(rows) - 1
    assert served.contains([5, 7]).tolist() == [False, True]
    found = served.lookup(list(rows))
    np.testing.assert_allclose(found, list(rows.values()), atol=0.01 * (dtype == "int8"))


@pytest.mark.parametrize("case", torch.load(PINNED / "optimizers.pt"), ids=lambda c: c["label"])
def test_an_optimizer_goes_on_from_its_state(case):
    p = torch.nn.Parameter(case["weight"].clone())
    optimizer = getattr(optim, case["name"])([p], **case["options"])
    optimizer.load_state_dict(case["state"])
    for number, saved in case["state"]["state"].items():
        found = optimizer.state_dict()["state"][number]
        torch.testing.assert_close({key: found[key] for key in saved}, saved, rtol=0, atol=0)
    p.grad = case["grad"]
    optimizer.scale(torch.ones(()))
    optimizer.step()
    torch.testing.assert_close(optimizer.master_weight(p), case["next"])


def collection_model():
    """The module and optimizer of pinned/collection.pt."""
    features = {"user": nn.Feature(2, seed=1), "né/e": nn.Feature(3, seed=2, min_count=2)}
    module = nn.EmbeddingBagCollection(features | {"again": nn.Feature(table="user")})
    return module, optim.Adam(module.parameters(), lr=0.1)


def take_collection_step(module, optimizer):
    ids = torch.tensor([[5, -1, 5], [6, 7, -1], [5, -1, 8]])
    optimizer.zero_grad()
    module(ids).square().sum().backward()
    optimizer.step()
    return module(ids).detach()


def test_a_collection_goes_on_from_its_state():
    saved = torch.load(PINNED / "collection.pt")
    module, optimizer = collection_model()
    module.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(take_collection_step(module, optimizer), saved["next"])


def rmsprop_model():
    """The model and optimizer of pinned/combined.pt."""
    model = torch.nn.Sequential(nn.Embedding(3), torch.nn.Linear(3, 30)).bfloat16()
    settings = {"momentum": 0.5, "centered": True}
    rows = optim.RMSprop(model[0].parameters(), **settings)
    dense = optim.RMSprop(model[1].parameters(), **settings, state_dtype=torch.int8)
    return model, optim.Combined([rows, dense], max_grad_norm=1.0)


def take_step(model, optimizer):
    ids = torch.tensor([5, -1, 5])
    optimizer.zero_grad()
    (model[0](ids).sum() + model[1].weight.sum() - model[1].bias.sum()).backward()
    optimizer.step()
    return torch.from_numpy(model[0].table.lookup(ids)), optimizer.master_weight(model[1].weight)


def test_combined_and_rmsprop_go_on_from_their_state():
    saved = torch.load(PINNED / "combined.pt")
    model, optimizer = rmsprop_model()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(take_step(model, optimizer), saved["next"])


def ftrl_model():
    """The model and optimizer of pinned/ftrl.pt."""
    model = torch.nn.Sequential(nn.Embedding(3), torch.nn.Linear(3, 30))
    return model, optim.FTRL(model.parameters(), lr=0.3, beta=0.5, l1=0.25, l2=0.1)


def test_ftrl_goes_on_from_its_state():
    saved = torch.load(PINNED / "ftrl.pt")
    model, optimizer = ftrl_model()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(take_step(model, optimizer), saved["next"])


def averaging_model():
    """The model and optimizer of pinned/averaging.pt, which was saved in eval mode."""
    model = torch.nn.Linear(5, 4).bfloat16()
    members = [
        optim.Muon([model.weight], lr=0.1, ema_decay=0.5),
        optim.AdamWScheduleFree([model.bias], lr=0.1, warmup_steps=9),
    ]
    return model, optim.Combined(members, max_grad_norm=1.0, in_backward=True)


def take_averaging_step(model, optimizer):
    optimizer.train()
    (model.weight[:, :4].float().square().sum() + model.bias.float().exp().sum()).backward()
    optimizer.step()
    optimizer.eval()
    return dict(optimizer.master_state_dict(model)), dict(optimizer.ema_state_dict(model))


def test_muon_schedule_free_the_average_and_the_running_norm_go_on_from_their_state():
    saved = torch.load(PINNED / "averaging.pt")
    model, optimizer = averaging_model()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    found = take_averaging_step(model, optimizer)
    torch.testing.assert_close(found, saved["next"], rtol=0, atol=1e-4)


def test_a_model_goes_on_from_its_checkpoint():
    """Two ranks with FSDP2 and a sharded table saved it, in full and then as a delta."""
    model, optimizer = rmsprop_model()
    extra = checkpoint.load(PINNED / "checkpoint", model, optimizer)
    assert repr(extra["values"]) == repr(every_kind_of_value())
    assert model[0].table.keys().tolist() == [-1, 1, 2, 3, 4, 5]
    torch.testing.assert_close(take_step(model, optimizer), extra["next"])
