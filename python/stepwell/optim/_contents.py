"""An optimizer is groups, each with a rule, and state. Its parts get them in this form."""

import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell.optim import _state, _tables
from stepwell.optim._graphs import refuse_capture
from stepwell.optim._options import Group, native_dtype


@dataclasses.dataclass(frozen=True)
class Rule:
    """What Python knows of an update rule. Its arithmetic and its state are declared in C++."""

    name: str  # Of the optimizer's class.
    # A saved group is for this rule if it has the first key, and none of the others.
    mark: str
    foreign_marks: tuple[str, ...] = ()

    def native_name(self, group: Group) -> str:
        """The name in `stepwell.rules`."""
        return self.name

    def check_new(self, group: Group, first: Group) -> None:
        """May refuse or complete a group that is being added."""

    def check_step(self, index: int, group: Group) -> None:
        """May refuse a group for what it holds."""
        if group.get("rowwise") and not any(map(_tables.is_handle, group["params"])):
            raise ValueError(f"step: rowwise=True applies to tables, and group {index} has none")

    def complete_loaded(self, group: Group) -> None:
        """May override what a checkpoint has set."""


class Member(NamedTuple):
    id: int  # It counts through all groups, as in `state_dict()`.
    group: int
    param: Tensor


class Contents:
    """It serves one operation, as anything may replace the groups or the state between two."""

    member = Member  # For bindings/torch/weights.cpp.

    def __init__(
        self,
        operation: str,
        groups: list[Group],
        rules: list[Rule],
        state: MutableMapping[Any, Any],
        stepper: _native.Stepper,
    ) -> None:
        self.operation, self.stepper = operation, stepper
        self.groups, self.rules, self.state = groups, rules, state
        self.names = [rule.native_name(group) for rule, group in zip(rules, groups, strict=True)]
        self._specs: dict[tuple[int, torch.dtype, int], _native.StateForm] = {}

    def params(self) -> list[Tensor]:
        return [p for group in self.groups for p in group["params"]]

    def members(self) -> Iterator[Member]:
        pairs = ((index, p) for index, group in enumerate(self.groups) for p in group["params"])
        return (Member(id_, index, p) for id_, (index, p) in enumerate(pairs))

    def name(self, id_: int) -> str:
        index = id_
        for group in self.groups:
            if index < len(group["params"]):
                if names := group.get("param_names"):
                    return f"parameter {id_} ({names[index]!r})"
                break
            index -= len(group["params"])
        return f"parameter {id_}"

    def check_settings(self) -> None:
        self.stepper.check(self.groups, self.names)

    def has_average(self, member: Member) -> bool:
        return self.groups[member.group].get("ema_decay") is not None

    def spec(self, member: Member) -> _native.StateForm:
        index, dtype, dimensions = key = member.group, member.param.dtype, member.param.dim()
        if (form := self._specs.get(key)) is None:
            group, name = self.groups[index], self.names[index]
            spec = self.stepper.state_spec(group, name, native_dtype(dtype), dimensions)
            form = self._specs[key] = _native.StateForm(spec)
        return form

    def conformed(
        self, member: Member, given: _state.State, adopted: _state.State | None = None
    ) -> _state.State:
        """`given` in the form that the group asks for.

        Tensors are copied, except the parameter's own, and those of `adopted` that have that form.
        """
        param, group = member.param, self.groups[member.group]
        if _tables.is_handle(param):
            return dict(given) or _tables.state_of_handle()
        try:
            refuse_capture(param)
            if group.get("capturable") and not param.is_cuda:
                raise ValueError("capturable=True needs parameters on a GPU")
            if _torch_private.is_flattened_by_fsdp(param) and (
                param.element_size() == 2 or group.get("state_dtype") not in (None, torch.float32)
            ):
                raise ValueError(
                    "FullyShardedDataParallel can save only fp32 weights with fp32 state; use "
                    "fully_shard, or keep the weights in fp32 and pass it mixed_precision"
                )
            own = self.state.get(param, {}) | (adopted or {}) if given else {}
            spec = self.spec(member)
            state = spec.filled(param, given, own)
            return _state.conform(given, param, spec, own) if state is None else state
        except ValueError as error:
            raise ValueError(f"{self.operation}: {self.name(member.id)}: {error}") from None
