"""Transformers: its Trainer builds our optimizer in place of PyTorch's.

It clips, scales and steps through its Accelerator, so _accelerate.py does the rest.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers

from stepwell import optim
from stepwell.optim import _options
from stepwell.optim._base import Optimizer
from stepwell.trainers import _accelerate, _joining
from stepwell.trainers._mixins import Mixin, mix_in

# The values of TrainingArguments.optim that name a class which we have too.
_REPLACEABLE = (
    "adamw_torch",
    "adamw_torch_fused",
    "sgd",
    "adagrad",
    "rmsprop",
    "schedule_free_adamw",
)


def _own(options: dict[str, Any]) -> dict[str, Any]:
    """Those that also apply to an optimizer which the user or a subclass has built."""
    return {name: value for name, value in options.items() if name in _options.DEFAULTS}


def _replacement(
    original: Any, arguments: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Our class and its arguments, for those that the trainer would have used."""
    options = dict(options)
    chosen = options.pop("optimizer", None)
    if isinstance(original, type) and issubclass(original, Optimizer):
        same: Any = original
    elif getattr(original, "__name__", "") == "AdamWScheduleFree":
        same = optim.AdamWScheduleFree
    else:
        name = getattr(original, "__name__", "")
        same = getattr(optim, name, None) if original is getattr(torch.optim, name, 0) else None
    if same is None:
        raise TypeError(f"attach: Stepwell has nothing to replace {original!r} with; leave it out")
    if chosen not in (None, same):
        # Adam's betas and epsilon mean the same only in a rule that has betas.
        accepted = inspect.signature(chosen).parameters
        foreign = {"fused"} | ({"betas", "eps"} - accepted.keys())
        foreign |= set() if "betas" in accepted else {"eps"}
        arguments = {name: value for name, value in arguments.items() if name not in foreign}
    return chosen or same, arguments | options


def _muon_for(model: Any, arguments: Any, options: dict[str, Any]) -> Optimizer:
    """It picks its own groups, in place of the trainer's two."""
    settings = {
        "lr": arguments.learning_rate,
        "weight_decay": arguments.weight_decay,
        "betas": (arguments.adam_beta1, arguments.adam_beta2),
        "eps": arguments.adam_epsilon,
    }
    settings |= {name: value for name, value in options.items() if name != "optimizer"}
    return optim.Muon.for_model(model, **settings)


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
    if trainer.optimizer_cls_and_kwargs is None and arguments.optim not in _REPLACEABLE:
        raise ValueError(
            f"attach: Stepwell has nothing to replace optim={arguments.optim.value!r} with; leave "
            'it out, and for 8-bit moments pass state_dtype="int8" to attach'
        )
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


class _TrainerMixin(Mixin):
    _stepwell_options: dict[str, Any]
    _stepwell_has_chosen = False  # Whether the class and arguments of an optimizer came from here.
    optimizer: Any
    optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None

    def get_optimizer_cls_and_kwargs(self, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        original, settings = super().get_optimizer_cls_and_kwargs(*arguments, **keywords)
        self._stepwell_has_chosen = True
        return _replacement(original, settings, self._stepwell_options)

    def create_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        if self.optimizer is None and self._stepwell_options.get("optimizer") is optim.Muon:
            self.optimizer = _muon_for(self.model, self.args, self._stepwell_options)
            self._stepwell_has_chosen = True
        given = self.optimizer_cls_and_kwargs
        if given is not None:
            self.optimizer_cls_and_kwargs = _replacement(*given, self._stepwell_options)
        try:
            result = super().create_optimizer(*arguments, **keywords)
        finally:
            self.optimizer_cls_and_kwargs = given
        (optimizer,) = _joining.ours_among([self.optimizer])  # A subclass may have built another.
        if given is None and not self._stepwell_has_chosen:
            _joining.check_options(self._stepwell_options)
        optimizer._books.waits_for_trainer = True
        # A search for hyperparameters may have made a new accelerator.
        _accelerate.attach(self.accelerator, _own(self._stepwell_options))
        return result

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        """A step inside backward must know the limit before the trainer would clip."""
        optimizer = _joining.unwrapped(self.optimizer)
        if optimizer is None or not (optimizer._in_backward and self.accelerator.sync_gradients):
            return super().training_step(*arguments, **keywords)
        _joining.clip_in_next_step(optimizer, max(self.args.max_grad_norm, 0) or torch.inf)
        with _joining.stepping_in_backward([optimizer]):
            return super().training_step(*arguments, **keywords)

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().train(*arguments, **keywords)
        finally:
            if optimizer := _joining.unwrapped(self.optimizer):
                _joining.forget_open_step(optimizer)
            _joining.set_mode([self.optimizer], train=False)

    # The trainer switches a schedule-free optimizer for each batch and each evaluation. But the
    # weights that it saves and loads must be those for evaluation too.

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        _joining.set_mode([self.optimizer], train=False)
        super().save_model(*arguments, **keywords)

    def _load_best_model(self) -> None:
        _joining.set_mode([self.optimizer], train=False)
        super()._load_best_model()

    def _load_from_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        """PEFT's loader turns 16-bit adapters into fp32 ones, perhaps as new Parameters.

        That would change the run, and leave an optimizer that exists already with the old ones. So
        those are put back. Trainer has no hook between this private method and the optimizer.
        """
        before = {name: (p, p.dtype) for name, p in self.model.named_parameters()}
        super()._load_from_checkpoint(*arguments, **keywords)
        for name, loaded in list(self.model.named_parameters()):
            param, dtype = before.get(name, (loaded, loaded.dtype))
            if loaded.dtype != dtype:
                param.data = loaded.data.to(dtype)
                owner, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, param)


def attach(trainer: Any, options: dict[str, Any]) -> None:
    if options.get("optimizer") == optim.Muon.for_model:
        options = options | {"optimizer": optim.Muon}
    _check(trainer, options)
    _accelerate.attach(trainer.accelerator, _own(options))
    mix_in(trainer, _TrainerMixin)
    trainer._stepwell_options = options
