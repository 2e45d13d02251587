"""Transformers: its Trainer builds our optimizer in place of PyTorch's.

It clips, scales and steps through its Accelerator, so _accelerate.py does the rest.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from stepwell import optim
from stepwell.optim import _muon, _options
from stepwell.optim._base import Optimizer
from stepwell.optim._control import Control
from stepwell.trainers import _accelerate, _joining, _names, _publishing
from stepwell.trainers._mixins import Mixin, mix_in

_STEP_HOOK = "on_pre_optimizer_step"


def _own(arguments: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Those that also apply to an optimizer which the user or a subclass has built."""
    own = {name: value for name, value in options.items() if name in _options.DEFAULTS}
    # The trainer accumulates by itself, and hides that from its accelerator.
    return own | ({"in_backward": False} if arguments.gradient_accumulation_steps > 1 else {})


def _are_default_groups(trainer: Any, groups: list[Any]) -> bool:
    """Whether the model's parameters are divided as `Trainer` itself divides them."""
    decayed = set(transformers.Trainer.get_decay_parameter_names(trainer, trainer.model))
    named = [(name, p) for name, p in trainer.model.named_parameters() if p.requires_grad]
    usual = {id(p): trainer.args.weight_decay * (name in decayed) for name, p in named}
    if any(group.keys() != {"params", "weight_decay"} for group in groups):
        return False
    return usual == {id(p): group["weight_decay"] for group in groups for p in group["params"]}


def _muon_builder(trainer: Any) -> type:
    """Stands for the class. Muon picks its own groups, or divides those of a subclass."""

    class Muon(torch.optim.Optimizer):
        def __new__(cls, params: Iterable[Any], **settings: Any) -> Any:
            given = list(params)
            groups = given if given and isinstance(given[0], dict) else [{"params": given}]
            groups = [group | {"params": list(group["params"])} for group in groups]
            own = None if _are_default_groups(trainer, groups) else groups
            settings.setdefault("weight_decay", trainer.args.weight_decay)
            return _muon.split(optim.Muon, trainer.model, own, **settings)

    return Muon


def _check(trainer: Any, options: dict[str, Any]) -> None:
    arguments = trainer.args
    if "weight_decay" in options:
        raise TypeError("attach: set weight_decay in TrainingArguments, which makes the groups")
    limit = options.get("max_grad_norm", arguments.max_grad_norm) or torch.inf
    if 0 < arguments.max_grad_norm < limit:
        raise ValueError(
            f"attach: the trainer clips at {arguments.max_grad_norm}, so max_grad_norm={limit} "
            "would have no effect; set it in TrainingArguments"
        )
    if transformers.utils.is_sagemaker_mp_enabled():
        _joining.refuse_back_end("SageMaker's model parallelism")
    if trainer.optimizer is not None:
        _joining.ours_among([trainer.optimizer], "; call attach before the trainer builds its own")
        _joining.check_options(options)
        return
    if trainer.optimizer_cls_and_kwargs is None:
        _names.check(arguments.optim)
    chosen = options.get("optimizer", optim.AdamW)
    if isinstance(chosen, torch.optim.Optimizer) or chosen is optim.Combined:
        raise TypeError(
            "attach: optimizer must be the class of one rule; pass an optimizer that you build "
            "as Trainer(optimizers=(optimizer, None))"
        )
    if chosen is optim.Muon and trainer.optimizer_cls_and_kwargs is not None:
        raise TypeError("attach: pass Muon's settings to attach, not in optimizer_cls_and_kwargs")
    if not (isinstance(chosen, type) and issubclass(chosen, Optimizer)):
        raise TypeError(f"attach: optimizer must be a class of stepwell.optim, got {chosen!r}")


def _parameters_of(model: torch.nn.Module) -> dict[str, tuple[torch.nn.Parameter, torch.dtype]]:
    return {name: (p, p.dtype) for name, p in model.named_parameters()}


def _undo_widening(model: torch.nn.Module, before: dict[str, Any]) -> None:
    """PEFT's loader turns 16-bit adapters into fp32 ones, perhaps as new Parameters.

    That would change the run, and leave an optimizer that exists already with the old ones.
    """
    for name, loaded in list(model.named_parameters()):
        param, dtype = before.get(name, (loaded, loaded.dtype))
        if loaded.dtype == torch.float32 and dtype in (torch.bfloat16, torch.float16):
            param.data = loaded.data.to(dtype)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, param)


class _Callback(transformers.TrainerCallback):
    """Runs before all others, so that they find the weights to publish."""

    def __init__(self) -> None:
        self._before: dict[str, Any] = {}  # The parameters before the best model is loaded.

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        for own in _joining.controls_of([given["optimizer"]]):
            own.hold()  # A callback's backward pass must update no weight.

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        _joining.switch([given["optimizer"]], train=False)
        self._before = _parameters_of(given["model"]) if args.load_best_model_at_end else {}

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """The trainer loads only the best weights. Their masters and averages must follow."""
        own, best = Control.of(given["optimizer"]), state.best_model_checkpoint
        if own and best and args.load_best_model_at_end and own.has_state_about_weights():
            _undo_widening(given["model"], self._before)
            if not args.save_only_model and (path := Path(best, "optimizer.pt")).exists():
                own.optimizer.load_state_dict(torch.load(path, "cpu", mmap=True, weights_only=True))
            else:
                own.restart_from_weights()


class _TrainerMixin(Mixin):
    _stepwell_options: dict[str, Any]
    _stepwell_publish: str | None
    _stepwell_is_pushing = False
    _stepwell_has_chosen = False  # Whether the class and arguments of an optimizer came from here.
    _stepwell_before_resume: dict[str, Any] | None = None
    optimizer: Any
    optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None

    def get_optimizer_cls_and_kwargs(self, args: Any, *rest: Any, **keywords: Any) -> Any:
        plain, options = _names.without_other_libraries(args)
        original, settings = super().get_optimizer_cls_and_kwargs(plain, *rest, **keywords)
        self._stepwell_has_chosen = True
        chosen, settings = _names.replacement(original, settings, options | self._stepwell_options)
        return _muon_builder(self) if chosen is optim.Muon else chosen, settings

    def create_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        before, self._stepwell_before_resume = self._stepwell_before_resume, None
        if before:
            _undo_widening(self.model, before)
        given = self.optimizer_cls_and_kwargs
        if given is not None:
            self.optimizer_cls_and_kwargs = _names.replacement(*given, self._stepwell_options)
        try:
            result = super().create_optimizer(*arguments, **keywords)
        finally:
            self.optimizer_cls_and_kwargs = given
        (own,) = _joining.ours_among([self.optimizer])  # A subclass may have built another.
        has_average = own.has_moving_average or self._stepwell_options.get("ema_decay") is not None
        if self._stepwell_publish == "average" and not (has_average or own.schedule_free_groups):
            raise ValueError('attach: publish="average" needs ema_decay')
        if given is None and not self._stepwell_has_chosen:
            _joining.check_options(self._stepwell_options)
        # A search for hyperparameters may have made a new accelerator.
        _accelerate.attach(self.accelerator, _own(self.args, self._stepwell_options))
        return result

    def create_scheduler(self, num_training_steps: int, *arguments: Any, **keywords: Any) -> Any:
        """The default schedule would decay the rate, which schedule-free needs constant."""
        is_default = self.lr_scheduler is None and self.args.lr_scheduler_type == "linear"
        scheduler = super().create_scheduler(num_training_steps, *arguments, **keywords)
        own = Control.of(self.optimizer)
        if own and is_default and isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            warmup = self.args.get_warmup_steps(num_training_steps)
            for index in own.schedule_free_groups:
                scheduler.lr_lambdas[index] = functools.partial(_warming_up, warmup)
        return scheduler

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        if self.is_deepspeed_enabled:
            return super().training_step(*arguments, **keywords)
        (own,) = _joining.ours_among([self.optimizer])
        has_hook = _joining.overrides(_STEP_HOOK, self.callback_handler.callbacks)
        if has_hook:  # It is promised gradients that are unscaled and clipped.
            _joining.refuse_scaled_gradients(own, _STEP_HOOK)
        self.accelerator._stepwell_clips_at_once = has_hook
        own.switch(train=True)
        steps_inside = own.in_backward and self.accelerator.sync_gradients
        with _joining.within([own.released(max(self.args.max_grad_norm, 0))] * steps_inside):
            return super().training_step(*arguments, **keywords)

    def call_model_init(self, *arguments: Any, **keywords: Any) -> Any:
        model = super().call_model_init(*arguments, **keywords)
        if self._stepwell_before_resume is not None:
            self._stepwell_before_resume = _parameters_of(model)
        return model

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        loads = resume_from_checkpoint or self.args.load_best_model_at_end
        if loads and self._stepwell_publish and self.args.save_only_model:
            raise ValueError(
                "attach: with save_only_model, checkpoints hold only what is published, which a "
                "resume or load_best_model_at_end would not restore; set save_only_model=False"
            )
        before = _parameters_of(self.model) if resume_from_checkpoint else None
        self._stepwell_before_resume = before
        try:
            return super().train(resume_from_checkpoint, *arguments, **keywords)
        finally:
            _joining.after_training([self.optimizer])

    @contextlib.contextmanager
    def _stepwell_evaluating(self) -> Iterator[None]:
        own = Control.of(self.optimizer)
        averages = own and self._stepwell_publish == "average" and own.has_moving_average
        swaps = [own.optimizer.averaged()] if own and averages else []
        with _joining.evaluating([self.optimizer]), _joining.within(swaps):
            yield

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        with self._stepwell_evaluating():
            return super().evaluate(*arguments, **keywords)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        with self._stepwell_evaluating():
            return super().predict(*arguments, **keywords)

    def save_model(self, output_dir: Any = None, *arguments: Any, **keywords: Any) -> None:
        own, kind = Control.of(self.optimizer), self._stepwell_publish
        if keywords.get("_internal_call") and not self._stepwell_is_pushing:
            # It is a checkpoint, to train on from. The optimizer comes next, and in the same mode.
            _joining.switch([self.optimizer], train=False)
            kind = kind if self.args.save_only_model else None
        with _joining.evaluating([self.optimizer]):
            shown = [_publishing.showing(self.model, own, kind)] if own and kind else []
            with _joining.within(shown):
                super().save_model(output_dir, *arguments, **keywords)
        if shown and self.args.should_save:
            _publishing.declare_fp32(self.model, output_dir or self.args.output_dir)

    def push_to_hub(self, *arguments: Any, **keywords: Any) -> Any:
        self._stepwell_is_pushing = True
        try:
            return super().push_to_hub(*arguments, **keywords)
        finally:
            self._stepwell_is_pushing = False


def _warming_up(warmup_steps: int, step: int) -> float:
    return step / warmup_steps if step < warmup_steps else 1.0


def attach(trainer: Any, options: dict[str, Any]) -> None:
    if (publish := options.pop("publish", None)) not in _publishing.KINDS:
        raise ValueError(f'attach: publish must be "master" or "average", got {publish!r}')
    if publish and (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        raise ValueError("attach: publish needs whole weights, which FSDP and DeepSpeed lack")
    if options.get("optimizer") == optim.Muon.for_model:
        options = options | {"optimizer": optim.Muon}
    _check(trainer, options)
    _accelerate.attach(trainer.accelerator, _own(trainer.args, options))
    if not isinstance(trainer, _TrainerMixin):
        trainer.callback_handler.callbacks.insert(0, _Callback())
    mix_in(trainer, _TrainerMixin)
    trainer._stepwell_options, trainer._stepwell_publish = options, publish
