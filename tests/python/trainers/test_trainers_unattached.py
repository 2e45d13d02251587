"""Hugging Face's Trainer and Lightning train, save and resume exactly without `attach` too."""

import copy

import lightning
import pytest
import torch
import transformers

from helpers import assert_same, snapshot
from stepwell import optim

MODES = pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, torch.int8)],
)
TOKENS = (torch.arange(64)[:, None] + torch.arange(8)) % 16


@MODES
@pytest.mark.usefixtures("no_collections")
def test_hugging_face_trainer(tmp_path, dtype, state_dtype):
    def run(folder, checkpoint=None):
        torch.manual_seed(0)
        sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config).to(dtype)
        optimizer = optim.AdamW(
            model.parameters(), lr=0.02, max_grad_norm=1.0, state_dtype=state_dtype
        )
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=16,
            save_steps=8,
            logging_steps=4,
            max_grad_norm=0,
            use_cpu=True,
            report_to=[],
        )
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, None)
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return snapshot(optimizer), [
            log["loss"] for log in trainer.state.log_history if "loss" in log
        ]

    straight, losses = run(str(tmp_path / "straight"))
    resumed, _ = run(str(tmp_path / "resumed"), str(tmp_path / "straight" / "checkpoint-8"))
    assert losses[-1] < 0.8 * losses[0]
    assert_same(resumed, straight)


class Bigram(lightning.LightningModule):
    def __init__(self, state_dtype):
        super().__init__()
        self.state_dtype = state_dtype
        self.logits = torch.nn.Embedding.from_pretrained(torch.zeros(16, 16), freeze=False)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.logits(batch[:, 0]).float(), batch[:, 1])

    def configure_optimizers(self):
        return optim.AdamW(
            self.parameters(), lr=0.1, max_grad_norm=1.0, state_dtype=self.state_dtype
        )


@MODES
def test_lightning(tmp_path, dtype, state_dtype):
    def run(epochs, checkpoint=None):
        model = Bigram(state_dtype)
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision="bf16-true" if dtype == torch.bfloat16 else "32-true",
            max_epochs=epochs,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, torch.utils.data.DataLoader(TOKENS, 16), ckpt_path=checkpoint)
        return trainer

    run(2).save_checkpoint(tmp_path / "half.ckpt")
    straight, resumed = run(4), run(4, tmp_path / "half.ckpt")
    assert straight.model.training_step(TOKENS) < 1
    assert_same(snapshot(resumed.optimizers[0]), snapshot(straight.optimizers[0]))


def test_a_compiled_convolutional_net_in_channels_last_follows_pytorch():
    images, labels = torch.randn(16, 3, 8, 8), torch.randint(4, (16,))
    layers = torch.nn.Conv2d(3, 6, 3), torch.nn.BatchNorm2d(6), torch.nn.ReLU()
    start = torch.nn.Sequential(*layers, torch.nn.Conv2d(6, 4, 6), torch.nn.Flatten())
    trained = []
    for library in (optim, torch.optim):
        model = copy.deepcopy(start).to(memory_format=torch.channels_last)
        optimizer = library.SGD(model.parameters(), momentum=0.9, weight_decay=0.01)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12)

        @torch.compile(backend="aot_eager")
        def step(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

        for _ in range(12):
            step()
            schedule.step()
        trained.append(model.state_dict())
    torch.testing.assert_close(*trained)
