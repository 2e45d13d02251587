"""`attach` on Transformers' Trainer, against the Trainer's own AdamW."""

import accelerate
import datasets
import pytest
import torch
import transformers
import trl

import stepwell
from attached import TOKENS, masters
from helpers import assert_same, fragments
from stepwell import optim
from stepwell.trainers import attach
from tiny_llama import (
    ROWS,
    assert_attaching_changes_nothing,
    llama,
    settings,
    trainer_of,
    with_lora,
    word_tokenizer,
)

pytestmark = pytest.mark.usefixtures("no_collections")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"max_grad_norm": 0},
        {"gradient_accumulation_steps": 3, "warmup_steps": 2, "optim": "adamw_torch"},
        {"optim": "sgd", "optim_args": "momentum=0.9"},
        {"keywords": {"model_init": lambda: llama()}},
        {"keywords": {"optimizer_cls_and_kwargs": (torch.optim.Adam, {"amsgrad": True})}},
    ],
)
def test_weights_and_logs_are_those_of_the_trainers_own_optimizer(tmp_path, changes):
    _, logs = assert_attaching_changes_nothing(lambda: trainer_of(tmp_path, **changes))
    assert logs[:, 1].min() > 0.3  # So every step clipped.


def test_lora(tmp_path):
    assert_attaching_changes_nothing(lambda: trainer_of(tmp_path, with_lora(llama())))


def test_trl(tmp_path):
    data = datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()})

    def make():
        arguments = settings(tmp_path, trl.SFTConfig, bf16=False)
        return trl.SFTTrainer(llama(), arguments, None, data, processing_class=word_tokenizer())

    assert_attaching_changes_nothing(make)


def test_the_arguments_are_read_when_training_starts(tmp_path):
    trainer = trainer_of(tmp_path, max_steps=1)
    attach(trainer, optimizer=optim.RMSprop, alpha=0.5)
    trainer.args.learning_rate = 0.125
    trainer.train()
    decayed, plain = trainer.optimizer.param_groups
    assert [decayed[name] for name in ("initial_lr", "alpha", "eps")] == [0.125, 0.5, 1e-8]
    assert (decayed["weight_decay"], plain["weight_decay"]) == (0.1, 0)


def test_what_would_be_ignored_is_refused(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match=r"expected a transformers\.Trainer"):
        attach(llama())
    with pytest.raises(TypeError, match="set weight_decay in TrainingArguments"):
        attach(trainer_of(tmp_path), weight_decay=0.1)
    with pytest.raises(ValueError, match=r"clips at 0\.3, so max_grad_norm=1"):
        attach(trainer_of(tmp_path), max_grad_norm=1)
    with pytest.raises(ValueError, match="nothing to replace optim='lomo'"):
        attach(trainer_of(tmp_path, optim="lomo"))
    with pytest.raises(TypeError, match=r"must be a class of stepwell\.optim"):
        attach(trainer_of(tmp_path), optimizer=torch.optim.AdamW)
    given = {"optimizers": (torch.optim.AdamW(llama().parameters()), None)}
    with pytest.raises(TypeError, match=r"got torch\.optim\.adamw\.AdamW"):
        attach(trainer_of(tmp_path, keywords=given))
    with pytest.raises(TypeError, match=r"as Trainer\(optimizers="):
        attach(trainer_of(tmp_path), optimizer=optim.AdamW(llama().parameters()))

    class Building(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = optim.AdamW(self.model.parameters())

    trainer = Building(llama(), settings(tmp_path))
    attach(trainer, optimizer=optim.Lion)
    with pytest.raises(TypeError, match="as you build the optimizer"):
        trainer.create_optimizer()
    trainer = trainer_of(tmp_path)
    monkeypatch.setattr(
        accelerate.Accelerator, "distributed_type", accelerate.DistributedType.MEGATRON_LM
    )
    with pytest.raises(ValueError, match="Megatron-LM is not supported"):
        attach(trainer)


def test_the_docs_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, start = llama(torch.bfloat16), llama().state_dict()
    names = {"stepwell": stepwell, "transformers": transformers, "torch": torch}
    names |= {"model": model, "data": ROWS[:8], "fp32_weights": start}
    for fragment in fragments("fine-tuning.md"):
        if "transformers" in fragment or "trainer.optimizer" in fragment:
            exec(fragment, names)
    assert names["trainer"].optimizer.grad_norm > 0
    assert_same(names["weights"], masters(names["trainer"].optimizer, model))
