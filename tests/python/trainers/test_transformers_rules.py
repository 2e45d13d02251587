"""Muon and schedule-free AdamW under Transformers' Trainer."""

import pytest
import safetensors.torch
import torch
import transformers

from helpers import assert_same
from stepwell import optim
from stepwell.trainers import attach
from tiny_llama import ROWS, llama, outcome, settings, trainer_of

pytestmark = pytest.mark.usefixtures("no_collections")


def test_schedule_free_keeps_its_rate_and_may_be_saved_or_evaluated_at_any_time(tmp_path):
    class Meddler(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            if trainer.args.eval_steps:
                trainer.save_model(tmp_path / "now")
                trainer.predict(ROWS[:2])

    outcomes = []
    for meddles in (0, 1):
        given = {"callbacks": [Meddler]}
        trainer = trainer_of(tmp_path, None, given, warmup_steps=2, eval_steps=meddles)
        attach(trainer, optimizer=optim.AdamWScheduleFree)
        outcomes.append(outcome(trainer))
    assert_same(*outcomes)
    torch.testing.assert_close(outcomes[0][1][:, 2], torch.tensor([0, 0.005, *[0.01] * 6]))


def test_muon_keeps_the_groups_of_a_subclass(tmp_path):
    class Custom(transformers.Trainer):
        def create_optimizer(self):
            kind, chosen = self.get_optimizer_cls_and_kwargs(self.args)
            groups = [{"params": model.parameters(), "lr": 0.5}, {"params": [extra]}]
            self.optimizer = kind(groups, **chosen)
            return self.optimizer

    model, extra = llama(), torch.nn.Parameter(torch.ones(4))
    trainer = Custom(model, settings(tmp_path), train_dataset=ROWS)
    attach(trainer, optimizer=optim.Muon)
    groups = trainer.create_optimizer().param_groups
    found = {p: (g["lr"], "ns_steps" in g) for g in groups for p in g["params"]}
    expected = {p: (0.5, "proj" in name) for name, p in model.named_parameters()}
    assert found == expected | {extra: (0.01, False)}


def test_muon_picks_its_groups_and_resumes_exactly(tmp_path):
    model = llama()
    built = optim.Muon.for_model(model, 0.01, 0.1, betas=(0.8, 0.999), eps=1e-5, momentum=0.5)
    trainers = [trainer_of(tmp_path, model, {"optimizers": (built, None)})]
    attach(trainers[0])
    for chosen in (optim.Muon, optim.Muon.for_model):
        trainers.append(trainer_of(tmp_path))
        attach(trainers[-1], optimizer=chosen, momentum=0.5)
    expected = outcome(trainers[0])
    assert_same(outcome(trainers[1]), expected)
    assert_same(outcome(trainers[2], tmp_path / "checkpoint-4"), expected)
    hidden = built.param_groups[0]["param_names"]
    assert hidden == [name for name, _ in model.named_parameters() if "proj" in name]


def test_schedule_free_saves_and_ends_with_the_weights_for_evaluation(tmp_path):
    changes = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
    theirs, ours, resumed = (trainer_of(tmp_path, **changes) for _ in range(3))
    theirs.train()
    theirs.optimizer.eval()
    attach(ours)
    attach(resumed)
    weights, _ = outcome(ours)
    torch.testing.assert_close(weights, theirs.model.state_dict(), rtol=1e-4, atol=1e-5)
    saved = safetensors.torch.load_file(tmp_path / "checkpoint-8" / "model.safetensors")
    assert_same(saved, {name: weights[name] for name in saved})
    assert_same(outcome(resumed, tmp_path / "checkpoint-4")[0], weights)


def test_schedule_free_leaves_the_best_model_as_it_was_saved(tmp_path):
    changes = {"eval_strategy": "steps", "eval_steps": 4, "max_steps": 6}
    trainer = trainer_of(
        tmp_path, None, {"eval_dataset": ROWS[:8]}, load_best_model_at_end=True, **changes
    )
    attach(trainer, optimizer=optim.AdamWScheduleFree)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
