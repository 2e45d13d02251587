"""Training goes on from what release 9cad8ff wrote for an optimizer, as it did in that release.

pinned/README.md says how the files were made. They depend on `CASES`, `make_model` and `train`, so
change those only as far as the API forces. Gradients are exact, and the same on every rank.
"""

import shutil
import tempfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from helpers import ROOT
from ranks import on_ranks
from stepwell import distributed, nn, optim
from stepwell.checkpoint import LoadPlanner

PINNED = ROOT / "tests/python/pinned/9cad8ff"
LATER_STEPS = (4, 5)
CLIP = {"max_grad_norm": 1.0}
# After the overflow in step 1, the scale grows again in the second of the later steps.
SCALED = CLIP | {"loss_scale": optim.DynamicLossScale(init_scale=8, growth_interval=4)}


def adamw(**options):
    return lambda model, lr: optim.AdamW(model.parameters(), lr, **options)


def schedule_free(model, lr):
    return optim.AdamWScheduleFree(model.parameters(), lr, warmup_steps=5)


def muon(model, lr):
    return optim.Muon.for_model(model, lr, **CLIP)


def combined(model, lr):
    rows = optim.Adagrad(model[2:].parameters(), lr, rowwise=True)
    return optim.Combined([optim.AdamW(model[:2].parameters(), lr), rows], **CLIP)


# The weights' dtype, and what builds the optimizer. Those named "tables" have some in the model.
CASES = {
    "fp32": (torch.float32, adamw()),
    "bf16": (torch.bfloat16, adamw()),
    "bf16-ema-scaled": (torch.bfloat16, adamw(ema_decay=0.9, **SCALED)),
    "fp16-scaled": (torch.float16, adamw(**SCALED)),
    "int8": (torch.float32, adamw(state_dtype=torch.int8)),
    "bf16-int8-ema": (torch.bfloat16, adamw(state_dtype=torch.int8, ema_decay=0.9)),
    "in-backward": (torch.float32, adamw(in_backward=True, **CLIP)),
    "schedule-free-train": (torch.bfloat16, schedule_free),
    "schedule-free-eval": (torch.bfloat16, schedule_free),
    "muon": (torch.float32, muon),
    "tables-combined": (torch.float32, combined),
    "tables": (torch.float32, adamw(**CLIP)),
}
SAVED_ALONE = [case for case in CASES if case not in ("bf16", "bf16-int8-ema", "tables")]


def linear_loss(tensor, step):
    """Its gradient is a pattern of eighths, which every dtype holds."""
    pattern = (torch.arange(tensor.numel()) * (2 * step + 3) + step) % 17 - 8
    return (tensor.float().flatten() * pattern / 8).sum() * (1 + step % 3)


def loss_of(model, step):
    outputs = [model[0].weight, model[0].bias, model[1].weight]
    ids = torch.tensor([[5, -1], [step, 2**40], [5, 7]])
    outputs += [module(ids) for module in list(model)[2:]]
    return sum(linear_loss(output, step) for output in outputs)


class Model(torch.nn.Sequential):
    """DDP and FSDP need a forward pass. The pickles hold a plain Sequential."""

    forward = loss_of


def make_model(case, kind=Model):
    """Its first layer has uneven shards and several 8-bit blocks."""
    layers = [torch.nn.Linear(30, 7), torch.nn.Linear(7, 2, bias=False)]
    if case.startswith("tables"):
        features = {"user": nn.Feature(2, seed=2), "item": nn.Feature(3, seed=3)}
        layers += [nn.Embedding(3, seed=1), nn.EmbeddingBagCollection(features)]
    return kind(*layers).to(CASES[case][0])


def make_optimizer(case, model):
    """With another rate than the saved one."""
    return CASES[case][1](model, 0.5)


def train(model, optimizer, steps):
    own = getattr(optimizer, "optim", optimizer)  # Within ZeRO.
    if isinstance(own, optim.AdamWScheduleFree):
        own.train()
    for step in steps:
        loss = loss_of(model, step) if type(model) is torch.nn.Sequential else model(step)
        own.scale(loss).backward()
        optimizer.step()
        optimizer.zero_grad()


def values_of(case, model, optimizer):
    """What a user can read: weights, masters, averages, rows, the loss scale and the skips."""

    def dense(weights):
        chosen = {name: weights[name] for name in ("0.weight", "0.bias", "1.weight")}
        return {
            name: (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
            for name, value in chosen.items()
        }

    found = {"weights": dense(dict(model.named_parameters()))}
    if case.startswith("tables"):
        tables = [model[2].table, *model[3].tables.values()]
        keys = [-1, *range(8), 2**40]
        found["rows"] = [torch.from_numpy(table.lookup(keys)) for table in tables]
    else:
        found["masters"] = dense(optimizer.master_state_dict(model))
    if "ema" in case:
        found["averages"] = dense(optimizer.ema_state_dict(model))
    if "scaled" in case:
        found["scale"] = optimizer.scale(torch.ones(())).item()
        found["skipped"] = optimizer.skipped_steps
    return found


def outcome_of(case, model, optimizer, wrapped=None):
    saved = values_of(case, model, optimizer)
    train(model if wrapped is None else wrapped, optimizer, LATER_STEPS)
    if isinstance(optimizer, optim.AdamWScheduleFree):
        optimizer.eval()
    return {"saved": saved, "later": values_of(case, model, optimizer)}


def assert_as_expected(outcome, name):
    expected = torch.load(PINNED / f"{name}.expected.pt")
    assert_close(outcome["saved"], expected["saved"], rtol=0, atol=0)
    if "later" in outcome:
        assert_close(outcome["later"], expected["later"])


@pytest.mark.parametrize("case", SAVED_ALONE)
def test_state_dicts(case):
    saved = torch.load(PINNED / f"{case}.state_dict.pt")
    model = make_model(case, torch.nn.Sequential)
    optimizer = make_optimizer(case, model)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_as_expected(outcome_of(case, model, optimizer), case)


@pytest.mark.parametrize("case", SAVED_ALONE)
def test_a_pickled_model_and_optimizer(case):
    model, optimizer = torch.load(PINNED / f"{case}.pickle.pt", weights_only=False)
    assert_as_expected(outcome_of(case, model, optimizer), case)


needs_the_writers_pytorch = pytest.mark.skipif(
    torch.__version__ < "2.16",
    reason="PyTorch 2.16 wrote this .metadata, which 2.11 cannot unpickle",
)


def load_folder(name, model, optimizer):
    options = StateDictOptions(flatten_optimizer_state_dict=name.endswith("flattened"))
    weights, state = get_state_dict(model, optimizer, options=options)
    checkpoint = {"model": weights, "optimizer": state}
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(PINNED / f"{name}.tar.xz", folder)
        dcp.load(checkpoint, checkpoint_id=folder, planner=LoadPlanner())
    set_state_dict(
        model,
        optimizer,
        model_state_dict=checkpoint["model"],
        optim_state_dict=checkpoint["optimizer"],
        options=options,
    )


@needs_the_writers_pytorch
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "name",
    ["fp32.alone", "bf16-int8-ema.flattened", "bf16-int8-ema.fsdp2", "bf16.fsdp1", "tables.ddp"],
)
def test_a_distributed_checkpoint_in_one_process(name):
    case = name.partition(".")[0]
    optimizer = make_optimizer(case, model := make_model(case))
    load_folder(name, model, optimizer)
    outcome = outcome_of(case, model, optimizer)
    if name == "bf16-int8-ema.fsdp2":  # Whole tensors have other 8-bit blocks than their shards.
        later = torch.load(PINNED / f"{name}.expected.pt")["later"]
        assert_close(outcome.pop("later")["masters"], later["masters"], rtol=0, atol=1e-3)
    assert_as_expected(outcome, name)


def spread(name):
    """The model, and the same as the layout in `name` wraps it."""
    case, layout = name.split(".")
    model = make_model(case)
    if layout == "fsdp2":
        return model, fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    distributed.shard(model)
    return model, DistributedDataParallel(model)


def resume_on_a_rank(rank, world, name):
    case, (model, wrapped) = name.partition(".")[0], spread(name)
    optimizer = make_optimizer(case, model)
    load_folder(name, wrapped, optimizer)
    assert_as_expected(outcome_of(case, model, optimizer, wrapped), name)


@needs_the_writers_pytorch
@pytest.mark.parametrize("name", ["bf16-int8-ema.fsdp2", "tables.ddp"])
def test_a_distributed_checkpoint_on_two_ranks(name):
    on_ranks(2, resume_on_a_rank, name)


def test_zeros_consolidated_state_in_one_process():
    saved = torch.load(PINNED / "bf16-ema-scaled.zero.pt")
    case = "bf16-ema-scaled"
    optimizer = make_optimizer(case, model := make_model(case))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_as_expected(outcome_of(case, model, optimizer), "bf16-ema-scaled.zero")


def make_zero(model, lr):
    return ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, lr=lr, ema_decay=0.9, **SCALED)


def resume_zero(rank, world):
    saved = torch.load(PINNED / "bf16-ema-scaled.zero.pt")
    later = torch.load(PINNED / "bf16-ema-scaled.zero.expected.pt")["later"]
    optimizer = make_zero(model := make_model("bf16-ema-scaled"), 0.5)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(DistributedDataParallel(model), optimizer, LATER_STEPS)
    assert_close(dict(model.state_dict()), later["weights"])
    assert optimizer.optim.scale(torch.ones(())).item() == later["scale"]
    names = {p: name for name, p in model.named_parameters()}
    for p in optimizer.optim.param_groups[0]["params"]:
        assert_close(optimizer.optim.master_weight(p), later["masters"][names[p]])


def test_zeros_consolidated_state_on_two_ranks():
    on_ranks(2, resume_zero)
