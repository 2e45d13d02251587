"""Where an attached Trainer of Transformers clips, unscales and steps."""

import pytest
import torch
import transformers

from attached import TOKENS, GradientWatch, overflow_at
from helpers import assert_same
from stepwell import optim
from stepwell.trainers import attach
from tiny_llama import assert_attaching_changes_nothing, llama, outcome, trainer_of

pytestmark = pytest.mark.usefixtures("no_collections")


@pytest.mark.parametrize(("limit", "batches"), [(0, 1), (1000, 1), (0.3, 3)])
def test_inside_backward(tmp_path, limit, batches):
    """With accumulation it takes the ordinary step, which clips exactly."""
    changes = {"gradient_accumulation_steps": batches, "max_grad_norm": limit}
    assert_attaching_changes_nothing(lambda: trainer_of(tmp_path, **changes), in_backward=True)


def test_inside_backward_it_clips_at_the_trainers_limit(tmp_path):
    trainer = trainer_of(tmp_path, max_steps=1, optim="sgd", weight_decay=0, max_grad_norm=1e-3)
    attach(trainer, in_backward=True)
    trained = outcome(trainer)[0]
    moves = [(trained[name] - start).norm() for name, start in llama().state_dict().items()]
    assert 0 < max(moves) < 1.05e-5


def test_inside_backward_other_passes_and_ctrl_c_do_no_harm(tmp_path):
    class Meddler(transformers.TrainerCallback):
        interrupts = True

        def on_step_begin(self, *_, model, **__):
            model(TOKENS, labels=TOKENS).loss.backward()
            model.zero_grad()

        def on_pre_optimizer_step(self, args, state, *_, **__):
            if state.global_step == 2 and self.interrupts:
                self.interrupts = False
                raise KeyboardInterrupt

    def run(inside):
        keywords = {"callbacks": [Meddler()]}
        trainer = trainer_of(tmp_path, None, keywords, max_steps=3, save_steps=2, max_grad_norm=0)
        if inside:
            attach(trainer, in_backward=True)
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        if inside:
            with pytest.raises(RuntimeError, match="already updated weights"):
                trainer.save_model()
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        trainer.model(TOKENS, labels=TOKENS).loss.backward()
        return outcome(trainer_of(tmp_path, trainer.model, max_steps=2))

    torch.testing.assert_close(run(inside=True), run(inside=False), rtol=1e-4, atol=1e-5)


def test_inside_backward_is_refused_without_attach(tmp_path):
    model = llama()
    given = {"optimizers": (optim.AdamW(model.parameters(), in_backward=True), None)}
    with pytest.raises(RuntimeError, match=r"use stepwell\.trainers\.attach"):
        trainer_of(tmp_path, model, given).train()


def test_the_callback_before_the_step_sees_clipped_gradients(tmp_path):
    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))

    norms = []
    assert_attaching_changes_nothing(lambda: trainer_of(tmp_path, None, {"callbacks": [Watcher]}))
    torch.testing.assert_close(torch.stack(norms), torch.full((16,), 0.3))


def with_scaler(trainer):
    """Accelerate makes a GradScaler only for a GPU."""
    accelerator = trainer.accelerator
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    return trainer


def test_an_overflow_holds_the_schedule_as_under_gradscaler(tmp_path):
    def make(scaler=True):
        # Accelerate misses the skips of PyTorch's fused AdamW.
        trainer = trainer_of(tmp_path, optim="adamw_torch")
        overflow_at(trainer.model.model.norm.weight, 2, 3)
        return with_scaler(trainer) if scaler else trainer

    trainer, logs = assert_attaching_changes_nothing(make)
    assert logs[1, 2] == logs[2, 2] == logs[3, 2] > logs[4, 2]
    assert (trainer.accelerator.scaler.get_scale(), trainer.optimizer.skipped_steps) == (2**15, 2)
    for options in ({}, {"loss_scale": optim.DynamicLossScale()}):
        without_scaler = make(scaler=False)
        attach(without_scaler, **options)
        assert_same(outcome(without_scaler), (trainer.model.state_dict(), logs))


@pytest.mark.parametrize("changes", [{}, {"max_grad_norm": 0}])
@pytest.mark.parametrize("prepare", [lambda trainer: trainer, with_scaler])
def test_only_the_step_reads_the_gradients(tmp_path, changes, prepare):
    def operators(attaches):
        trainer = prepare(trainer_of(tmp_path, max_steps=2, **changes))
        if attaches:
            attach(trainer)
        with GradientWatch(trainer.model) as watch:
            trainer.train()
        return watch.operators

    assert operators(attaches=False)
    assert not operators(attaches=True)
