"""A tiny Llama under Transformers' Trainer, for the tests of `attach`."""

import peft
import tokenizers
import torch
import transformers

from attached import TOKENS
from stepwell import optim
from stepwell.trainers import attach

ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=16, **sizes, num_hidden_layers=1, tie_word_embeddings=True
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"])
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def word_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"to": 0, "be": 1, "or": 2}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="or")


def settings(folder, kind=transformers.TrainingArguments, **changes):
    usual = {"max_steps": 8, "save_steps": 4, "logging_steps": 1, "learning_rate": 0.01}
    usual |= {"weight_decay": 0.1, "max_grad_norm": 0.3, "adam_beta1": 0.8, "adam_epsilon": 1e-5}
    return kind(str(folder), use_cpu=True, disable_tqdm=True, report_to=[], **usual | changes)


def trainer_of(folder, model=None, keywords=None, **changes):
    keywords = keywords or {}
    model = None if "model_init" in keywords else model or llama()
    return transformers.Trainer(model, settings(folder, **changes), train_dataset=ROWS, **keywords)


def outcome(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    names = ("loss", "grad_norm", "learning_rate")
    logs = [[log[name] for name in names] for log in trainer.state.log_history if "loss" in log]
    return trainer.model.state_dict(), torch.tensor(logs)


def assert_attaching_changes_nothing(make, **options):
    expected = outcome(make())
    trainer = make()
    attach(trainer, **options)
    found = outcome(trainer)
    assert isinstance(trainer.optimizer.optimizer, optim._base.Optimizer)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    return trainer, found[1]
