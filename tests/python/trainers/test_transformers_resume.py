"""Checkpoints of an attached Trainer of Transformers, in one process and on two ranks."""

import os

import accelerate
import pytest
import safetensors.torch
import torch
import transformers

import finetune
from attached import TOKENS, masters
from helpers import assert_same, snapshot
from ranks import on_ranks
from stepwell import optim
from stepwell.trainers import attach
from tiny_llama import (
    ROWS,
    assert_attaching_changes_nothing,
    llama,
    outcome,
    trainer_of,
    with_lora,
    word_tokenizer,
)

pytestmark = pytest.mark.usefixtures("no_collections")


@pytest.mark.parametrize("only_model", [False, True])
def test_masters_and_averages_follow_the_best_model(tmp_path, only_model):
    class Keeper(transformers.TrainerCallback):
        def on_save(self, args, state, *_, model, optimizer, **__):
            own = optimizer.master_state_dict(model), optimizer.ema_state_dict(model)
            rounded = {key: value.float() for key, value in model.state_dict().items()}
            saved[state.global_step] = (rounded, rounded) if only_model else own

    saved, given = {}, {"callbacks": [Keeper], "eval_dataset": ROWS}
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps"}
    model = llama(torch.bfloat16)
    trainer = trainer_of(tmp_path, model, given, eval_steps=4, save_only_model=only_model, **best)
    (tmp_path / "checkpoint-4").mkdir()
    (tmp_path / "checkpoint-4" / "optimizer.pt").write_text("from another run")
    if only_model:
        attach(trainer, publish="master")
        with pytest.raises(ValueError, match="set save_only_model=False"):
            trainer.train()
    attach(trainer, ema_decay=0.5)
    trainer.train()
    assert trainer.state.best_global_step == 4
    found = trainer.optimizer.master_state_dict(model), trainer.optimizer.ema_state_dict(model)
    assert_same([dict(each) for each in found], [dict(each) for each in saved[4]])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (llama, {}),
        (lambda: llama(torch.bfloat16), {}),
        (lambda: llama(torch.bfloat16), {"in_backward": True}),
        (lambda: llama(torch.float16), {"loss_scale": optim.DynamicLossScale(2**20, 2)}),
        (lambda: llama(torch.bfloat16), {"state_dtype": "int8", "master_weights": False}),
        (lambda: with_lora(llama(torch.bfloat16)), {"optimizer": optim.Lion}),
        (lambda: with_lora(llama(torch.bfloat16)), None),
    ],
)
def test_it_resumes_exactly(tmp_path, model, options):
    def run(folder, checkpoint=None):
        net = model()
        given = {} if options is not None else {"optimizers": (optim.AdamW(net.parameters()), None)}
        trainer = trainer_of(tmp_path / folder, net, given, gradient_accumulation_steps=2)
        attach(trainer, **options or {})
        return outcome(trainer, checkpoint), snapshot(trainer.optimizer)

    straight = run("straight")
    assert_same(run("resumed", tmp_path / "straight" / "checkpoint-4"), straight)


@pytest.mark.parametrize("attaches", [(False, True), (True, False)])
def test_a_run_may_switch_to_stepwell_and_back(tmp_path, attaches):
    first, second = trainer_of(tmp_path / "first"), trainer_of(tmp_path / "second")
    attach(first if attaches[0] else second)
    expected = outcome(first)
    torch.testing.assert_close(outcome(second, tmp_path / "first" / "checkpoint-4"), expected)


def two_ranks(rank, world, folder):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_PORT="0"
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    changes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer, _ = assert_attaching_changes_nothing(lambda: trainer_of(folder, **changes))
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    resumed = trainer_of(folder / "resumed", **changes)
    attach(resumed)
    assert_same(outcome(resumed, folder / "checkpoint-4")[0], trainer.model.state_dict())
    return trainer.model.state_dict(), replica_whose_first_rank_reads_the_norm_early(rank)


def replica_whose_first_rank_reads_the_norm_early(rank):
    accelerator, model = accelerate.Accelerator(cpu=True), llama(torch.bfloat16)
    attach(accelerator, loss_scale=4.0)
    model, optimizer = accelerator.prepare(model, optim.SGD(model.parameters(), lr=1))
    accelerator.backward(model(TOKENS[rank::2], labels=TOKENS[rank::2]).loss)
    norm = accelerator.clip_grad_norm_(model.parameters(), 0.1)
    early = norm.item() if rank == 0 else None
    with pytest.raises(RuntimeError, match="on several ranks, gradients cannot be used"):
        next(model.parameters()).grad.data.add_(1)
    optimizer.step()
    assert early is None or early == pytest.approx(optimizer.grad_norm.item(), rel=0.01)
    return masters(optimizer, model)


def test_two_ranks_and_resuming_their_checkpoint_in_one_process(tmp_path):
    first, second = on_ranks(2, two_ranks, tmp_path)
    assert_same(first, second)
    alone = trainer_of(
        tmp_path / "alone", per_device_train_batch_size=4, gradient_accumulation_steps=2
    )
    attach(alone)
    torch.testing.assert_close(outcome(alone, tmp_path / "checkpoint-4")[0], first[0])


def test_adapters_that_a_resume_has_replaced_get_a_warning_without_attach(tmp_path):
    def run(checkpoint=None):
        model = with_lora(llama(torch.bfloat16))
        given = {"optimizers": (optim.AdamW(model.parameters()), None)}
        outcome(trainer_of(tmp_path, model, given), checkpoint)

    run()
    with pytest.warns(RuntimeWarning, match="parameters were replaced"):
        run(tmp_path / "checkpoint-4")


@pytest.mark.parametrize("lora", ["", "--lora 2"])
def test_the_example_resumes_exactly_and_publishes_fp32(tmp_path, monkeypatch, capsys, lora):
    monkeypatch.chdir(tmp_path)
    word_tokenizer().save_pretrained("model")
    llama().save_pretrained("model")
    (tmp_path / "text").write_text("to be or " * 500)

    def run(options):
        command = f"finetune text --model model --steps 8 {lora} {options}"
        monkeypatch.setattr("sys.argv", command.split())
        finetune.main()
        *_, step, loss = capsys.readouterr().out.split()
        return step, float(loss)

    step, loss = run("--output straight")
    early_step, early_loss = run("--stop-at 3")
    assert (early_step, step) == ("3:", "8:")
    assert loss < early_loss
    assert run("") == (step, loss)
    with pytest.raises(SystemExit, match="has finished"):
        run("")
    (file,) = (tmp_path / "finetuned" / "final").glob("*.safetensors")
    for weight in safetensors.torch.load_file(file).values():
        assert weight.dtype == torch.float32
        assert not weight.equal(weight.bfloat16().float())
