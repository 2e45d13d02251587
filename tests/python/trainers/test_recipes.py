"""Transformers' names of optimizers, bitsandbytes' checkpoints, and what `publish` saves."""

import peft
import pytest
import torch
import transformers

from helpers import assert_same, copies, give_gradients, parameters, through_a_file, train
from stepwell import optim
from stepwell.trainers import Adafactor, attach
from tiny_llama import ROWS, llama, outcome, trainer_of, with_lora

pytestmark = pytest.mark.usefixtures("no_collections")


@pytest.mark.parametrize(
    "name",
    [
        *("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"),
        *("paged_adamw_32bit", "lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit"),
        *("rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit"),
    ],
)
def test_a_name_gives_its_rule_and_its_precision(tmp_path, name):
    trainer = trainer_of(tmp_path, llama(torch.bfloat16), optim=name, max_steps=1)
    attach(trainer)
    trainer.train()
    optimizer = trainer.optimizer.optimizer
    assert type(optimizer).__name__.lower() in name
    assert optimizer.defaults.get("betas", (0.8,))[0] == 0.8
    state = next(iter(optimizer.state.values()))
    held = {tensor.dtype for tensor in state.values() if tensor.dim() == 2}
    assert held == ({torch.int8} if "8bit" in name else {torch.float32, torch.int16})


def test_adafactor_trains_and_resumes_as_transformers_own_does(tmp_path):
    expected = outcome(trainer_of(tmp_path, optim="adafactor"))[0]
    for checkpoint in (tmp_path / "checkpoint-4", None):
        attach(trainer := trainer_of(tmp_path, optim="adafactor"))
        torch.testing.assert_close(outcome(trainer, checkpoint)[0], expected)
    assert type(trainer.optimizer.optimizer) is Adafactor
    assert trainer.optimizer.param_groups[0]["master_weights"] is False
    for name, kind in [("adafactor", optim.Adafactor), ("adamw_torch", Adafactor)]:
        attach(trainer := trainer_of(tmp_path, optim=name), optimizer=kind)
        assert trainer.create_optimizer().param_groups[0]["lr"] == trainer.args.learning_rate


def test_masters_may_be_asked_for_and_schedule_free_takes_its_arguments(tmp_path):
    trainer = trainer_of(tmp_path, optim="adamw_8bit")
    attach(trainer, master_weights=True)
    assert "master_weights" not in trainer.create_optimizer().param_groups[0]
    changes = {"optim": "schedule_free_adamw", "optim_args": "r=0.5", "warmup_steps": 3}
    attach(trainer := trainer_of(tmp_path, **changes))
    found = trainer.create_optimizer().param_groups[0]
    assert (found["r"], found["warmup_steps"], found["eps"]) == (0.5, 3, 1e-5)


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_the_8_bit_classes_are_the_smallest_mode(name):
    params = parameters((70,), dtype=torch.bfloat16)
    plain = getattr(optim, name)(twins := copies(params), state_dtype="int8", master_weights=False)
    for optimizer in (getattr(optim, f"{name}8bit")(params), plain):
        train(optimizer, 3)
    assert_same(params, twins)


def test_bitsandbytes_blocks_are_decoded_and_another_rule_is_refused():
    codes = torch.arange(300).remainder(3).to(torch.uint8)
    state = {
        "state1": codes,
        "qmap1": torch.tensor([-1, 0.5, 1]),
        "absmax1": torch.tensor([2, 8.0]),
    }
    group = {"params": [0], "lr": 0.5, "betas": (0.9, 0.95), "eps": 0.0, "weight_decay": 0.0}
    saved = {"state": {0: {"step": 3} | state}, "param_groups": [group]}
    optimizer = optim.Lion(params := parameters((300,)))
    optimizer.load_state_dict(saved)
    assert optimizer.state[params[0]]["exp_avg"][253:259].tolist() == [1, 2, -2, 4, 8, -8]
    with pytest.raises(ValueError, match="bitsandbytes is not one of AdamW"):
        optim.AdamW(params).load_state_dict(saved)
    saved["state"][0]["unorm_vec"] = torch.zeros(1)
    with pytest.raises(ValueError, match="bitsandbytes is not one of Lion"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("name", ["AdamW", "Lion", "RMSprop"])
def test_a_run_of_bitsandbytes_goes_on(name):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    params = parameters((8192,), (9,))  # It keeps a small tensor's state in fp32.
    theirs = getattr(bitsandbytes.optim, f"{name}8bit")(params, lr=0.01)
    train(theirs, 10)
    start, twins = copies(params), copies(params)
    ours = getattr(optim, name)(twins)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    give_gradients(params, twins)
    theirs.step()
    ours.step()
    for before, found, expected in zip(start, twins, params, strict=True):
        assert (found - expected).norm() < 0.05 * (expected - before).norm()


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["master", "average"])
def test_from_pretrained_gives_back_what_was_published(tmp_path, kind, lora):
    def run(checkpoint=None):
        model = llama(torch.bfloat16)
        trainer = trainer_of(tmp_path, with_lora(model) if lora else model, {"eval_dataset": ROWS})
        attach(trainer, publish=kind, ema_decay=0.5)
        return trainer, outcome(trainer, checkpoint)[0]

    trainer, weights = run()
    assert_same(run(tmp_path / "checkpoint-4")[1], weights)
    trainer.save_model(tmp_path / "out")
    if lora:
        loaded = peft.PeftModel.from_pretrained(llama(torch.bfloat16), tmp_path / "out")
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    read = getattr(
        trainer.optimizer, "ema_state_dict" if kind == "average" else "master_state_dict"
    )
    expected = {k: v for k, v in read(trainer.model).items() if "lora" in k or not lora}
    assert_same({key: loaded.state_dict()[key] for key in expected}, expected)

    loss = trainer.evaluate()["eval_loss"]
    with trainer.optimizer.averaged():
        plain = trainer_of(tmp_path, trainer.model, {"eval_dataset": ROWS})
        assert (plain.evaluate()["eval_loss"] == loss) == (kind == "average")
