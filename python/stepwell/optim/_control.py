"""What a trainer or a checkpoint may do to an optimizer, beyond its public methods."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from stepwell.optim import _averages, _checkpoint, _masters, _model_weights, _options
from stepwell.optim._base import Optimizer
from stepwell.optim._driver import ClipRequest, Driver
from stepwell.optim._keys import AVERAGE, OF_MASTERS
from stepwell.optim._options import Group


def unwrap(optimizer: Any) -> Any:
    """The optimizer within any trainer's wrappers, which keep it as `optimizer`."""
    while hasattr(inner := getattr(optimizer, "optimizer", None), "param_groups"):
        optimizer = inner
    return optimizer


class Control:
    """It has no state of its own, so any number may exist for one optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    @classmethod
    def of(cls, wrapped: Any) -> Control | None:
        """None unless it is, or wraps, one of ours."""
        return cls(inner) if isinstance(inner := unwrap(wrapped), Optimizer) else None

    @property
    def params(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    @property
    def rule_names(self) -> list[str]:
        return [rule.name for rule in self.optimizer._rules()]

    @property
    def in_backward(self) -> bool:
        return self.optimizer._in_backward

    def option(self, name: str) -> Any:
        """One of those that span all groups."""
        return self.optimizer.param_groups[0].get(name, _options.DEFAULTS[name])

    def configure(self, options: Group) -> None:
        """Changes our options in all groups, as if the constructor had been given them."""
        optimizer, peers = self.optimizer, self.optimizer._parts.peers
        changes = {name: value for name, value in options.items() if name in _options.IN_GROUPS}
        _options.normalize(changes)
        in_backward = _options.flag("in_backward", options.get("in_backward", self.in_backward))
        trial = optimizer._contents("attach")
        trial.groups = [group | changes for group in trial.groups]
        trial.check_settings()
        if in_backward != self.in_backward:
            optimizer._driver.check_is_between_steps("attach()")
            optimizer._driver.stop()
            optimizer._choose_driver(in_backward)
            optimizer._driver.restart(optimizer.param_groups)
        if changes:
            optimizer._parts.fetch_status(optimizer.param_groups)
            optimizer._parts.status.put_numbers_into(optimizer.param_groups)
            for holder in (optimizer.defaults, *optimizer.param_groups):
                holder.update(changes)
                _options.drop_those_that_are_off(holder)
            optimizer._parts.restart(optimizer.param_groups)
        peers.process_group = options.get("process_group", peers.process_group)
        optimizer._given_options |= options.keys()

    def adopt_loaded_tensors(self, adopts: bool = True) -> bool:
        """Has loads keep the tensors they are given, as PyTorch's do. Returns the old value."""
        parts = self.optimizer._parts
        old, parts.adopts_loaded_tensors = parts.adopts_loaded_tensors, adopts
        return old

    def check_for_partitions(self) -> None:
        """Raises now what DeepSpeed's first step would."""
        self.optimizer._check_for_partitions()

    # Steps.

    @property
    def driver(self) -> Driver:
        return self.optimizer._driver

    def before_backward(self, models: Iterable[Any]) -> None:
        """The trainer may have wrapped its models, and replaced their parameters."""
        for model in models:
            self.optimizer._parts.peers.learn_from(model)
        self.driver.follow(self.optimizer.param_groups)

    def hold(self) -> None:
        """From now on, a backward pass updates no weight unless it runs within `released`."""
        self.driver.is_held = True

    @contextlib.contextmanager
    def released(self, limit: float | None) -> Iterator[None]:
        """A step inside backward must know the trainer's limit before the trainer would clip."""
        self.driver.request, self.driver.is_held = ClipRequest(limit or math.inf), False
        try:
            yield
        finally:
            self.hold()

    def check_is_whole(self, what: str) -> None:
        """Raises if the weights are those of half a step."""
        if not self.optimizer._parts.guard.is_averaged:
            with self.optimizer._parts.guard.lock:
                self.optimizer._whole_contents(what)

    # Schedule-free's modes, which other rules ignore.

    @property
    def schedule_free_groups(self) -> list[int]:
        return [i for i, name in enumerate(self.rule_names) if name == _averages.SCHEDULE_FREE]

    def switch(self, *, train: bool) -> None:
        if self.schedule_free_groups:
            self.optimizer._switch(train)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode for a while. The weights come back bit for bit, so a graph stays valid."""
        self.check_is_whole("evaluating or saving")
        modes = [self.optimizer.param_groups[i]["train_mode"] for i in self.schedule_free_groups]
        if not (modes and all(modes)):
            yield
            return
        self.optimizer._switch(False, for_autograd=False)
        try:
            yield
        finally:
            self.optimizer._switch(True, for_autograd=False)

    # Checkpoints.

    @property
    def has_moving_average(self) -> bool:
        return _averages.has_moving_average(self.optimizer.param_groups)

    def in_fp32(self, *, averaged: bool) -> dict[Tensor, Tensor]:
        """By dense parameter, its master or its moving average."""
        contents = self.optimizer._contents("publish")
        values = _averages.in_fp32(contents, None, averaged)
        return {p: values[id(p)] for p in contents.params() if id(p) in values}

    def has_state_about_weights(self) -> bool:
        """Whether it has masters or averages, which other weights would not fit."""
        keys = {*OF_MASTERS, AVERAGE}
        states = self.optimizer.state.values()
        return bool(self.schedule_free_groups) or any(not keys.isdisjoint(s) for s in states)

    def restart_from_weights(self) -> None:
        """For weights that were loaded without their state: no low bits, and new averages."""
        with self.optimizer._parts.guard.lock:
            contents = self.optimizer._whole_contents("load")
            for member in contents.members():
                if state := contents.state.get(member.param):
                    _masters.store(contents, member, member.param.detach())
                    _model_weights.restart_averages(state, member.param.detach())

    def check_settings(self) -> None:
        """Raises for a setting that a step or a load would refuse."""
        self.optimizer._contents("save").check_settings()

    def restorer(self) -> Callable[[], None]:
        """A function that undoes a later `load_state_dict`."""
        optimizer, parts = self.optimizer, self.optimizer._parts
        state, groups = optimizer.state, optimizer.param_groups
        if parts.is_captured:  # The load will write to these tensors.
            state = defaultdict(dict, {p: _checkpoint.copied(own) for p, own in state.items()})
        if torch.cuda.is_initialized():
            groups = [dict(group) for group in groups]
            _checkpoint.copy_gpu_settings(groups)
        before = {"state": state, "param_groups": groups}
        parts.put_numbers_into(before, optimizer.param_groups)
        try:
            self.check_is_whole("load")
            was_torn = False
        except RuntimeError:
            was_torn = True

        def restore() -> None:
            optimizer.__setstate__(before)
            parts.stepper.is_torn = was_torn

        return restore
