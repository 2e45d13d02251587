"""One optimizer out of several, whose groups keep their rules."""

import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from typing_extensions import Unpack

from stepwell import _torch_private
from stepwell.optim import _options
from stepwell.optim._base import Optimizer
from stepwell.optim._contents import Rule
from stepwell.optim._options import Group, StepOptions

_STEP_DEFAULTS = {name: _options.DEFAULTS[name] for name in StepOptions.__annotations__}


class _CombinedOptions(StepOptions, total=False):
    foreach: bool | None


class _MemberState(MutableMapping[Tensor, Any]):
    """A member's `state`: the entries of the whole that belong to its own parameters."""

    def __init__(self, groups: list[Group], whole: dict[Tensor, Any]) -> None:
        self._groups, self._whole = groups, whole

    def __getitem__(self, param: Tensor) -> Any:
        return self._whole[param]

    def __setitem__(self, param: Tensor, value: Any) -> None:
        self._whole[param] = value

    def __delitem__(self, param: Tensor) -> None:
        del self._whole[param]

    def __contains__(self, param: object) -> bool:
        return any(param is own for own in self)

    def __iter__(self) -> Iterator[Tensor]:
        return (p for group in self._groups for p in group["params"] if p in self._whole)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, param: Tensor, default: Any = None, /) -> Any:
        return self._whole.get(param, default)


class _MemberGroups(list[Group]):
    """A member's `param_groups`. They are all that `GradScaler.unscale_` asks of an optimizer."""

    def __iter__(self) -> Iterator[Group]:
        if sys._getframe(1).f_globals.get("__name__", "").endswith("grad_scaler"):
            raise RuntimeError(
                "this optimizer is a member of a Combined, whose step would unscale its gradients "
                "a second time; give GradScaler the Combined"
            )
        return super().__iter__()


def _check_member(member: object) -> None:
    if not isinstance(member, Optimizer) or isinstance(member, Combined):
        kind = f"{type(member).__module__}.{type(member).__name__}"
        raise TypeError(
            f"Combined: a member must be a stepwell.optim optimizer of one rule, got {kind}"
        )
    name = type(member).__name__
    if member._parts.whole:
        raise ValueError(f"Combined: this {name} is a member of another Combined")
    if inspect.unwrap(type(member).step) is not inspect.unwrap(Optimizer.step):
        raise TypeError(f"Combined: {name} has a step() of its own, which would never run")
    own = {"process_group": member._parts.peers.process_group, "in_backward": member._in_backward}
    for option, default in _STEP_DEFAULTS.items():
        if any((own | group).get(option, default) != default for group in member.param_groups):
            raise ValueError(
                f"Combined: {option} spans all members; give it to Combined, not to {name}"
            )


class Combined(Optimizer):
    """Steps several optimizers as one, with one norm, one skip, one loss scale and one checkpoint.

        norm = sqrt(sum of grad * grad over the parameters of all members)
        each member then updates its parameters with grad * min(1, max_grad_norm / (norm + 1e-6))

    Its `param_groups` are the members' own groups, in order, so a scheduler may be given either the
    whole or a member. The members serve for nothing else but `add_param_group`.

    >>> import stepwell, torch
    >>> from stepwell.optim import SGD, Adagrad
    >>> table = stepwell.nn.Embedding(1, init=stepwell.init.Constant(0))
    >>> dense = torch.nn.Parameter(torch.zeros(1))
    >>> optimizer = Combined(
    ...     [Adagrad(table.parameters(), lr=0.5, rowwise=True), SGD([dense], lr=1)], max_grad_norm=1
    ... )
    >>> (3 * table(torch.tensor([7])) + 4 * dense).sum().backward()
    >>> optimizer.step()
    >>> optimizer.grad_norm.item(), table.table.lookup(7).tolist(), dense.data
    (5.0, [-0.5], tensor([-0.8000]))
    """

    def __init__(
        self, optimizers: Iterable[Optimizer], **options: Unpack[_CombinedOptions]
    ) -> None:
        options.pop("foreach", None)  # A hint for PyTorch's implementations.
        self._members = members = list(optimizers)
        if not members:
            raise ValueError("Combined: there must be at least one optimizer")
        for member in members:
            _check_member(member)
        if misplaced := sorted(options.keys() & (_options.DEFAULTS.keys() - _STEP_DEFAULTS)):
            raise TypeError(f"Combined: {misplaced[0]} is an option of each member")
        shared = self._take_options(dict(options), _STEP_DEFAULTS)
        _options.drop_those_that_are_off(shared)
        replicas = (member._parts.peers.replicas for member in members)
        self._parts.peers.replicas = next(filter(None, replicas), None)

        # Schedulers look here for the settings that every group has, such as `betas`.
        common = set.intersection(*(set(member.defaults) for member in members))
        defaults = {name: value for name, value in members[0].defaults.items() if name in common}
        defaults |= shared | {"fused": any(member.defaults.get("fused") for member in members)}
        # PyTorch's constructor wants a group; the members' own then take its place.
        torch.optim.Optimizer.__init__(self, [{"params": []}], defaults)
        self._gather_groups()

        # The members stay as they were until all has been accepted.
        trial = self._contents("Combined")
        trial.groups = [group | shared for group in self.param_groups]
        trial.check_settings()
        for group in self.param_groups:
            group.update(shared)
        for member in members:
            self.state.update(member.state)
        self._restart()
        self._link_members()

    def _gather_groups(self) -> None:
        groups = [group for member in self._members for group in member.param_groups]
        params = [id(p) for group in groups for p in set(group["params"])]
        if len(set(params)) < len(params):
            raise ValueError("Combined: some parameters belong to more than one member")
        self.param_groups = groups
        for group in groups:
            self._parts.partitions.note(group)
        self._group_counts = [len(member.param_groups) for member in self._members]
        if self._members[0]._parts.whole:
            self._driver.follow(groups)

    def _link_members(self) -> None:
        """Gives the members this optimizer's groups and state, which loading replaces."""
        start = 0
        for member, count in zip(self._members, self._group_counts, strict=True):
            if not hasattr(member, "_parts"):  # Unpickling has not come to it yet.
                member._take_options({}, {})
            member.param_groups = _MemberGroups(self.param_groups[start : start + count])
            member.state = _MemberState(member.param_groups, self.state)  # type: ignore[assignment]
            member._parts.whole = weakref.ref(self)
            _torch_private.mark_as_stepped(member)
            start += count

    def _rules(self) -> list[Rule]:
        pairs = zip(self._members, self._group_counts, strict=True)
        rules = [member._rule for member, count in pairs for _ in range(count)]
        if len(rules) != len(self.param_groups):
            raise ValueError(
                "Combined: add groups through a member's add_param_group(), and remove none"
            )
        return rules

    def add_param_group(self, param_group: Group) -> None:
        """Refuses, as the group would have no rule. Call a member's `add_param_group`."""
        if hasattr(self, "_group_counts"):
            raise TypeError(
                "Combined: call add_param_group() on the member whose rule the group needs"
            )
        self.param_groups.append(param_group)  # From PyTorch's constructor.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self) -> None:
        if self._parts.partitions.are_in(self.param_groups):
            self._check_for_partitions()
        own_groups = [group for member in self._members for group in member.param_groups]
        if [*map(id, own_groups)] != [*map(id, self.param_groups)]:
            raise RuntimeError(
                "Combined: a group has been replaced or removed; change groups in place, and add "
                "them through a member's add_param_group()"
            )
        for member in self._members:
            if not isinstance(member.state, _MemberState):
                raise RuntimeError("Combined: a member's state has been replaced; edit it in place")
            member.state._whole = self.state  # Anything may have replaced it.
            if _torch_private.has_hooks(member):
                raise RuntimeError("Combined: a member's hooks would never run; register them here")
        super()._update()

    def train(self) -> None:
        """As `AdamWScheduleFree.train`, for such members. The others have no modes."""
        self._switch(train=True)

    def eval(self) -> None:
        """As `AdamWScheduleFree.eval`, for such members."""
        self._switch(train=False)

    def __getstate__(self) -> dict[str, Any]:
        own = {"_members": self._members, "_group_counts": self._group_counts}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        try:
            super().__setstate__(state)
        finally:  # Also after Ctrl-C, which may come when the groups are already the new ones.
            self._link_members()

    def __copy__(self) -> NoReturn:
        raise TypeError("Combined: a shallow copy would take over the members; use copy.deepcopy")
