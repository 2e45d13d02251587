"""Each trainer's own checkpoint, as a route of checkpoint_matrix.py.

A function here trains a run until step 4. It either saves after step 3 or resumes from there.
On several ranks the trainer itself adds DDP. The trainers take seconds to import, and most ranks of
the matrix need none, so each is imported where it is used.
"""

import os
import tempfile

import torch
import torch.distributed as dist

import stepwell.trainers
from layouts import batch_of, loss_of

_ROWS = [{"inputs": batch_of(0)}] * 12  # All the same, so the number of ranks does not matter.


def _attach(run, trainer):
    if run.is_ours:
        stepwell.trainers.attach(trainer)
    return trainer


def _accelerate(run, folder, resumes):
    import accelerate

    accelerator = _attach(run, accelerate.Accelerator(cpu=True))
    model, optimizer = accelerator.prepare(run.model, run.optimizer)
    for step in [3] if resumes else range(4):
        if step == 3:
            (accelerator.load_state if resumes else accelerator.save_state)(folder)
        accelerator.backward(loss_of(model, batch_of(0)))
        optimizer.step()
        optimizer.zero_grad()


def _lightning(run, folder, resumes):
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(self.net, batch["inputs"])

        def configure_optimizers(self):
            return run.optimizer

    model = Model()
    model.net = run.model
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "saved", every_n_train_steps=3)
    ranks = {"devices": dist.get_world_size(), "strategy": "ddp"} if dist.is_initialized() else {}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=4, callbacks=saving, **ranks, **quiet)
    loader = torch.utils.data.DataLoader(_ROWS)
    _attach(run, trainer).fit(model, loader, ckpt_path=folder / "saved.ckpt" if resumes else None)


def _transformers(run, folder, resumes):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs["inputs"])

    settings = {"max_steps": 4, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"per_device_train_batch_size": 1, "remove_unused_columns": False}
    settings |= {"ddp_find_unused_parameters": False}
    settings |= {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_steps": 3}
    with tempfile.TemporaryDirectory() as unused:
        arguments = transformers.TrainingArguments(
            unused if resumes else folder, save_strategy="no" if resumes else "steps", **settings
        )
        given = {"train_dataset": _ROWS, "optimizers": (run.optimizer, None)}
        trainer = _attach(run, Trainer(run.model, arguments, **given))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3") if resumes else None)


TRAINERS = {"accelerate": _accelerate, "lightning": _lightning, "transformers": _transformers}


def fit(run, route, folder, resumes):
    """The run's settings and state before step 4, and its state afterwards."""
    if dist.is_initialized():
        rank, world = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    seen = []
    run.model.register_forward_pre_hook(lambda *_: seen.append((run.settings(), run.whole_state())))
    TRAINERS[route](run, folder, resumes)
    assert len(seen) == (1 if resumes else 4)
    return *seen[-1], run.whole_state()
