"""DeepSpeed's ZeRO on CPU ranks, against torch.optim. `make test-recipes` installs DeepSpeed."""

import importlib.util
import os
import sys

import pytest
import torch
import torch.distributed as dist

import stepwell
from helpers import assert_same, fragments
from ranks import on_ranks
from stepwell import optim
from stepwell.trainers import attach

needs_deepspeed = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed"
)


def config_of(stage, offload):
    zero = {"stage": stage} | ({"offload_optimizer": {"device": "cpu"}} if offload else {})
    return {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 0.3,
        "zero_optimization": zero,
    }


def start(rank, world):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(LOCAL_SIZE="0", LOCAL_WORLD_SIZE=str(world), DS_ACCELERATOR="cpu")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def with_accelerate(library, config, folder=None, resumes=False, **options):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(True)
    if library is torch.optim:
        config = config | {"zero_force_ds_cpu_optimizer": False}
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    if library is optim:
        attach(accelerator, **options)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 4))
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.02}]
    built = library.AdamW(groups, lr=0.01, weight_decay=0.5)
    model, optimizer = accelerator.prepare(model, built)
    assert optimizer.optimizer.optimizer is built
    for step in range(2 * resumes, 4):
        if folder and step == 2:
            (accelerator.load_state if resumes else accelerator.save_state)(str(folder))
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
        accelerator.backward(model(torch.randn(8, 16, generator=generator)).square().mean())
    with torch.no_grad():
        return model(torch.eye(16))


def with_transformers(folder, config, attaches):
    import accelerate
    import transformers

    from tiny_llama import ROWS, llama

    accelerate.state.AcceleratorState._reset_state(True)
    config = config | {"zero_force_ds_cpu_optimizer": attaches}
    settings = {"max_steps": 3, "logging_steps": 1, "learning_rate": 0.01, "max_grad_norm": 0.3}
    settings |= {"ddp_backend": "gloo", "report_to": [], "optim": "adamw_torch"}
    arguments = transformers.TrainingArguments(folder, deepspeed=config, **settings)
    trainer = transformers.Trainer(llama(), arguments, train_dataset=ROWS)
    if attaches:
        attach(trainer)
    trainer.train()
    assert isinstance(trainer.optimizer.optimizer.optimizer, optim.AdamW) == attaches
    return [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history[:3]]


def every_stage(rank, world, folder):
    start(rank, world)
    threads = []  # A rank is a forked child, where the library itself keeps to one thread.
    stepwell._native.set_num_threads = threads.append
    for stage, offload in [(stage, offload) for stage in (1, 2, 3) for offload in (False, True)]:
        config, path = config_of(stage, offload), folder / f"{stage}-{offload}"
        expected = with_accelerate(torch.optim, config)
        torch.testing.assert_close(with_accelerate(optim, config), expected)
        small = with_accelerate(optim, config, path, state_dtype="int8")
        torch.testing.assert_close(small, expected, rtol=0, atol=0.02)
        assert_same(with_accelerate(optim, config, path, True, state_dtype="int8"), small)
    assert threads == [max(len(os.sched_getaffinity(0)) // world, 1)] * 9
    stepwell.set_num_threads(1)
    with_accelerate(optim, config)
    assert threads[9:] == [1]
    with pytest.raises(ValueError, match=r"DeepSpeed.*ema_decay"):
        with_accelerate(optim, config, ema_decay=0.5)
    for stage, offload in [(1, False), (2, True), (3, True)]:
        runs = [
            with_transformers(folder, config_of(stage, offload), each) for each in (True, False)
        ]
        torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)


@needs_deepspeed
@pytest.mark.parametrize("world", [1, 2])
def test_every_stage_trains_as_with_pytorchs_optimizer(tmp_path, world):
    on_ranks(world, every_stage, tmp_path, seconds=400)


def the_docs_code(rank, world):
    start(rank, world)
    names = {"stepwell": stepwell, "deepspeed": importlib.import_module("deepspeed")}
    names |= {"model": torch.nn.Linear(4, 4), "config": config_of(2, True)}
    exec(next(each for each in fragments("fine-tuning.md") if "deepspeed" in each), names)
    names["engine"].backward(names["engine"](torch.ones(8, 4)).sum())
    names["engine"].step()
    assert all("exp_avg_int8" in state for state in names["optimizer"].state.values())


@needs_deepspeed
def test_the_docs_code_runs():
    on_ranks(1, the_docs_code)


def with_adagrad(rank, world):
    start(rank, world)
    deepspeed = importlib.import_module("deepspeed")
    for stage in (1, 3):
        model = torch.nn.Linear(4, 4)
        config = config_of(stage, False) | {"zero_allow_untested_optimizer": True}
        with pytest.raises(ValueError, match="rules out Stepwell's Adagrad"):
            deepspeed.initialize(
                model=model, optimizer=optim.Adagrad(model.parameters()), config=config
            )


@needs_deepspeed
def test_adagrad_is_refused_before_it_is_replaced():
    on_ranks(1, with_adagrad)


def partitioned(optimizer, monkeypatch):
    """Does what DeepSpeed does to an optimizer's groups."""
    monkeypatch.setitem(sys.modules, "deepspeed", sys.modules.get("deepspeed", sys))
    for group in optimizer.param_groups:
        group["params"] = [torch.zeros(256, requires_grad=True)]
        group["params"][0].grad = torch.linspace(0.1, 1, 256)
    return optimizer


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("max_grad_norm", lambda m: optim.AdamW(m.parameters(), max_grad_norm=1)),
        ("ema_decay", lambda m: optim.AdamW(m.parameters(), ema_decay=0.9)),
        ("AdamWScheduleFree", lambda m: optim.AdamWScheduleFree(m.parameters())),
        ("Stepwell's Adagrad", lambda m: optim.Adagrad(m.parameters())),
        ("Muon", lambda m: optim.Muon([m.weight])),
        ("Combined", lambda m: optim.Combined([optim.SGD(m.parameters())])),
        ("a table", lambda m: optim.SGD(stepwell.nn.Embedding(2).parameters())),
    ],
)
def test_what_partitions_would_make_wrong_is_refused_by_name(monkeypatch, name, build):
    optimizer = partitioned(build(torch.nn.Linear(2, 2)), monkeypatch)
    with pytest.raises(ValueError, match=f"DeepSpeed .* rules out {name}"):
        optimizer.step()


def test_partitions_do_not_share_their_draws(monkeypatch):
    groups = [{"params": [p]} for p in torch.nn.Linear(2, 2).parameters()]
    optimizer = partitioned(optim.AdamW8bit(groups), monkeypatch)
    for group in groups:
        optimizer.param_groups = [group]
        optimizer.step()
    first, second = (state["exp_avg_int8"] for state in optimizer.state.values())
    assert not first.equal(second)
