"""Fine-tunes a pretrained language model in bf16 with Hugging Face's Trainer, in full or with LoRA.

Run it again with the same --output, and it resumes from its last checkpoint. When it has finished,
the folder `final` there has the model in fp32, or the adapters.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import stepwell

CONTEXT = 64


class StopAt(transformers.TrainerCallback):
    """Saves a checkpoint and stops at the given step, to show that training can resume."""

    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters of this rank")
    parser.add_argument("--output", type=Path, default=Path("finetuned"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="save and stop there")
    return parser.parse_args()


def read_rows(path: Path, tokenizer: Any) -> list[dict[str, torch.Tensor]]:
    text = path.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = [{"input_ids": row, "labels": row} for row in tokens.split(CONTEXT)[:-1]]
    if len(rows) < 20:
        raise SystemExit(f"{path} has {len(tokens)} tokens; training needs {21 * CONTEXT}")
    return rows


def last_checkpoint(output: Path, steps: int) -> str | None:
    """Refuses a run that has finished, to which Trainer would add one more step."""
    checkpoint: str | None = get_last_checkpoint(output) if output.is_dir() else None
    if checkpoint and int(checkpoint.rpartition("-")[2]) >= steps and (output / "final").is_dir():
        raise SystemExit(f"{output} has finished; raise --steps, or choose another --output")
    return checkpoint


def load_model(name: str, dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def main() -> None:
    arguments = parse_arguments()
    checkpoint = last_checkpoint(arguments.output, arguments.steps)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    rows = read_rows(arguments.text, tokenizer)
    held_out = min(len(rows) // 10, 32)

    transformers.set_seed(0)
    model = load_model(arguments.model, torch.bfloat16)
    if arguments.lora:
        import peft

        adapters = peft.LoraConfig("CAUSAL_LM", r=arguments.lora, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    settings = transformers.TrainingArguments(
        str(arguments.output),
        max_steps=arguments.steps,
        learning_rate=1e-3 if arguments.lora else 5e-5,
        per_device_train_batch_size=4,
        logging_steps=10,
        save_steps=50,
        save_total_limit=1,
        dataloader_pin_memory=torch.cuda.is_available(),
        report_to="none",
    )
    trainer = transformers.Trainer(
        model,
        settings,
        train_dataset=rows[held_out:],
        eval_dataset=rows[:held_out],
        callbacks=[StopAt(arguments.stop_at)],
    )
    stepwell.trainers.attach(trainer)

    if not (checkpoint or arguments.lora):  # Starts from all of the published bits.
        published = load_model(arguments.model, torch.float32).state_dict()
        trainer.create_optimizer().load_master_state_dict(model, published)
        del published
    trainer.train(resume_from_checkpoint=checkpoint)
    loss = trainer.evaluate()["eval_loss"]

    if trainer.state.global_step >= arguments.steps:
        if not arguments.lora:
            weights = trainer.optimizer.master_state_dict(model)
            model.float().load_state_dict(weights)
        trainer.save_model(arguments.output / "final")
        tokenizer.save_pretrained(arguments.output / "final")
    print(f"held-out loss after step {trainer.state.global_step}: {loss:.6f}")


if __name__ == "__main__":
    main()
