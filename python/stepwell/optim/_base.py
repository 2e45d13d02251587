"""What all our optimizers share: PyTorch's contract, over the parts that do the work."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepwell import _native, _torch_private
from stepwell.optim import _averages, _checkpoint, _masters, _model_weights, _options, _tables
from stepwell.optim._contents import Contents, Rule
from stepwell.optim._driver import Driver
from stepwell.optim._graphs import load_in_place
from stepwell.optim._in_backward import BackwardDriver
from stepwell.optim._options import Group, Options, require
from stepwell.optim._partitions import with_own_seed
from stepwell.optim._parts import Parts
from stepwell.optim._ranks import Peers
from stepwell.optim._status import CARRIED
from stepwell.optim._templates import Templates, is_needed_at_once
from stepwell.optim._zero import watch_for_wrapper, wrapper_around

_Loss = TypeVar("_Loss")

# Our classes also derive from their namesakes, for isinstance() alone. So they call this directly.
_Torch = torch.optim.Optimizer


class Optimizer(_Torch):
    """Groups, each with a rule. A subclass gives a constructor and `_rule`.

    Lightning calls these methods on a wrapper, so they change the parts in place.
    """

    _rule: ClassVar[Rule]
    _presets: ClassVar[Group] = {}  # Options whose defaults the class changes.

    def __init__(self, params: ParamsT, defaults: Group, **options: Unpack[Options]) -> None:
        lr = defaults["lr"]
        if isinstance(lr, Tensor) and lr.numel() != 1:
            raise ValueError("Tensor lr must be 1-element")
        require(defaults.get("relative_step") or lr >= 0, "learning rate", lr)
        for name in _options.NOT_NEGATIVE:
            require(defaults.get(name, 0) >= 0, f"{name} value", defaults.get(name))
        if defaults.get("fused") and defaults.get("foreach"):
            raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
        defaults = defaults | self._take_options(self._presets | dict(options), _options.DEFAULTS)
        _options.drop_those_that_are_off(defaults)
        _Torch.__init__(self, params, defaults)
        self._contents("__init__").check_settings()
        self._restart()

    def _take_options(self, given: Group, known: Group) -> Group:
        """Builds the parts, and returns the options that belong in the groups."""
        if unknown := [name for name in given if name not in known]:
            raise TypeError(
                f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}"
            )
        self._given_options = frozenset(given)
        self._parts = Parts(Peers(given.pop("process_group", None)))
        self._choose_driver(given.pop("in_backward", False))
        watch_for_wrapper()
        _options.normalize(given)
        return given

    def _choose_driver(self, in_backward: bool) -> None:
        if _options.flag("in_backward", in_backward):
            self._driver: Driver = BackwardDriver(self._parts, self._contents)
        else:
            self._driver = Driver(self._parts)

    @property
    def _in_backward(self) -> bool:
        return isinstance(self._driver, BackwardDriver)

    def _restart(self) -> None:
        _tables.claim(self, self.param_groups)
        self._parts.restart(self.param_groups)
        self._driver.restart(self.param_groups)

    def _rules(self) -> list[Rule]:
        """One for each group."""
        return [self._rule] * len(self.param_groups)

    def _refuse_if_member(self, what: str) -> None:
        if self._parts.whole:
            raise RuntimeError(f"this optimizer is a member of a Combined; use {what} on that")

    def _contents(self, what: str) -> Contents:
        self._refuse_if_member(f"{what}()")
        groups = self.param_groups
        if self._parts.partitions.are_in(groups):
            self._check_for_partitions()
            groups = with_own_seed(groups, self.state) if what == "step" else groups
        return Contents(what, groups, self._rules(), self.state, self._parts.stepper)

    def _check_for_partitions(self) -> None:
        rule = self._rule.name if hasattr(self, "_rule") else type(self).__name__
        self._parts.partitions.check(rule, self.param_groups, self._in_backward)

    def _whole_contents(self, what: str) -> Contents:
        """For whatever reads or writes the weights or the state of a whole step. Hold the lock."""
        self._check_is_whole(what)
        return self._contents(what)

    def _check_is_whole(self, what: str) -> None:
        self._parts.guard.check(f"{what}()")
        self._driver.check_is_between_steps(f"{what}()")

    # The step.

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler should hand over its scale, and not unscale `.grad` itself.

        As in PyTorch, dense weights have that only with `fused=True`: it breaks Lightning's
        clipping and Accelerate's notice of skips.
        """
        if scaler := _torch_private.asking_grad_scaler():
            self._driver.check_scaler(self.param_groups, _torch_private.device_of_scale(scaler))
        return bool(self.defaults.get("fused"))

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...
    @_torch_private.with_step_hooks
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Updates the parameters that have a gradient.

        If it raises or Ctrl-C interrupts it, the step has been taken either whole or not at all.
        Only Muon's products can fail in between, and the optimizer then refuses to go on.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self) -> None:
        had_grad = torch.is_grad_enabled()
        try:
            with self._parts.guard.lock:
                if self.param_groups:
                    self._driver.step(self._contents("step"), _tables.grad_scaler_facts(self))
        except BaseException:
            torch.set_grad_enabled(had_grad)  # Ctrl-C may strike as a no_grad() begins or ends.
            raise

    def no_step(self) -> contextlib.AbstractContextManager[None]:
        """Within it, `backward()` only accumulates gradients, also with `in_backward=True`."""
        self._refuse_if_member("no_step()")
        return self._driver.paused()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._driver.check_is_between_steps("zero_grad()")
        self._driver.follow(self.param_groups)
        if not set_to_none or _torch_private.is_profiling() or torch.compiler.is_compiling():
            _Torch.zero_grad(self, set_to_none)
            return
        for group in self.param_groups:  # Without the cost of a profiler's scope.
            for param in group["params"]:
                param.grad = None

    def add_param_group(self, param_group: Group) -> None:
        first = self.param_groups[0] if self.param_groups else {}
        if isinstance(param_group, dict):
            for name in first.keys() & {*_options.SHARED_BY_GROUPS, *CARRIED}:
                param_group.setdefault(name, first[name])
            _options.normalize(param_group)
            if param_group.get("in_backward", self._in_backward) != self._in_backward:
                raise ValueError("in_backward applies to all groups; give it to the constructor")
        _Torch.add_param_group(self, param_group)
        try:
            _options.drop_those_that_are_off(param_group)
            self._rule.check_new(param_group, self.param_groups[0])
            if whole := self._parts.whole and self._parts.whole():
                whole._gather_groups()
        except ValueError:
            self.param_groups.pop()
            raise
        _tables.claim(self, self.param_groups[-1:])
        self._parts.partitions.note(param_group)
        self._driver.follow(self.param_groups)

    # The loss scale and the reports. torch.compile must not see their numbers, as it would compile
    # again for each new value.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the current loss scale. Each `backward()` must start from its result."""
        self._refuse_if_member("scale()")
        groups, parts = self.param_groups, self._parts
        with parts.guard.lock:
            if groups[0].get("loss_scale") is None:
                return loss
            parts.status.follow(groups)
            wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
            return parts.loss_scaling.watch(parts.status.scale(wide, groups))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _report(self, name: str, dtype: torch.dtype) -> Tensor:
        self._refuse_if_member(name)
        self._parts.stepper.raise_gpu_fault()
        return self._parts.status.report(name, dtype)

    @property
    def grad_norm(self) -> Tensor:
        """The last step's gradient norm, unscaled and before clipping; NaN if it was not taken.

        Any thread may read it. No finite gradient overflows it, but the factor that clips is in
        fp32, and loses precision once the norm is 1e38 times `max_grad_norm`.
        """
        return self._report("grad_norm", torch.float64)  # type: ignore[no-any-return]

    @property
    def skipped(self) -> Tensor:
        """Whether the last step was skipped."""
        return self._report("skipped", torch.bool)  # type: ignore[no-any-return]

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps have been skipped in all."""
        return self._report("skipped_steps", torch.int64)  # type: ignore[no-any-return]

    # Masters and averages.

    def master_weight(self, p: Tensor) -> Tensor:
        """A new tensor with the fp32 value of a 16-bit weight. Other weights are just copied."""
        owner = (self._parts.whole and self._parts.whole()) or self
        with owner._parts.guard.lock:
            contents = owner._whole_contents("master_weight")
            if (member := _native.member_for(contents, p)) is None:
                raise ValueError("master_weight: the tensor is not a parameter of this optimizer")
            return _masters.checked_value_of(contents, member)

    def master_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """`model.state_dict()`, with the fp32 value of each 16-bit weight."""
        with self._parts.guard.lock:
            contents = self._whole_contents("master_state_dict")
            return _model_weights.weights_of(contents, model, averaged=False)

    def load_master_state_dict(
        self, model: torch.nn.Module, weights: Mapping[str, Any], strict: bool = True
    ) -> None:
        """As `model.load_state_dict`, but the masters keep the bits that 16-bit weights lack.

        Keys match with or without the prefixes of DDP and `torch.compile`. Under `fully_shard`,
        pass DTensors, or whole tensors on every rank. The moments stay as they are. Averages
        restart, unless `load_state_dict` has loaded them since the last step.
        """
        with self._parts.guard.lock:
            contents, keeper = self._whole_contents("load_master_state_dict"), self._parts.masters
            keeper.state_has_changed()
            self._parts.peers.rule_out_wrapper()
            _model_weights.load(contents, model, weights, strict, keeper.is_resuming)

    def ema_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """`model.state_dict()` in fp32, with a copy of each weight's average in its place."""
        with self._parts.guard.lock:
            contents = self._contents_with_average("ema_state_dict")
            if wrapper_around(contents, self._parts):
                raise RuntimeError(
                    "ema_state_dict: under ZeroRedundancyOptimizer a rank has only some of the "
                    "averages; save model.state_dict() within averaged(), on all ranks"
                )
            return _model_weights.weights_of(contents, model, averaged=True)

    def _contents_with_average(self, what: str) -> Contents:
        if self._parts.guard.is_averaged:
            return self._contents(what)
        contents = self._whole_contents(what)
        if not _averages.has_moving_average(contents.groups):
            raise RuntimeError(f"{what}: this optimizer keeps no average; give it ema_decay")
        return contents

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within it the weights are their averages. They come back bit for bit."""
        with self._parts.guard.lock:
            contents, parts = self._contents_with_average("averaged"), self._parts
        yield from (None,) if parts.guard.is_averaged else _averages.averaged(contents, parts)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _switch(self, train: bool, *, for_autograd: bool = True) -> None:
        """Puts the schedule-free groups, if there are any, into train or eval mode."""
        with self._parts.guard.lock:
            contents = self._contents("train" if train else "eval")
            if due := _averages.groups_to_switch(contents, train):
                self._check_is_whole(contents.operation)
                _averages.switch(contents, self._parts, due, train, for_autograd)

    # Saving, copying and loading.

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, it holds the optimizer's own tensors, which the next step changes.

        Called from another thread than the one that steps, it holds copies from between two steps.
        """
        with self._parts.guard.lock:
            if is_needed_at_once(contents := self._whole_contents("state_dict")):
                self._parts.make_state(contents)
            return _checkpoint.portable(contents, self._parts, _Torch.state_dict(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies state from this optimizer or torch.optim's, converted to our `state_dtype`.

        The checkpoint's settings win, as in PyTorch, except `state_dtype`, `master_weights`,
        `fused`, `foreach`, those of our options that it has off, and a `max_grad_norm` or
        `loss_scale` that you turned off. Under `attach` it keeps the given tensors, with no copy.
        """
        parts = self._parts
        with parts.guard.lock:
            contents = self._contents("load_state_dict")
            parts.guard.check("load_state_dict()", replaces_state=True)
            if parts.stepper.busy:
                raise RuntimeError("load_state_dict() cannot run within step()")
            parts.fetch_status(self.param_groups)

            def convert(_: object, checkpoint: dict[str, Any]) -> dict[str, Any]:
                return _checkpoint.converted(contents, parts, checkpoint, self._given_options)

            with self.register_load_state_dict_pre_hook(convert):  # After the user's hooks.
                _Torch.load_state_dict(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        parts = self._parts
        with parts.guard.lock:
            parts.guard.check("copying or pickling an optimizer")
            self._driver.check_is_between_steps("copying or pickling an optimizer")
            parts.fetch_status(self.param_groups)
        return _Torch.__getstate__(self) | {
            "param_groups": self.param_groups[:],
            "_process_group": parts.peers.process_group,
            "_given_options": self._given_options,
            "_in_backward": self._in_backward,
            "_loss_scaling": {k: v for k, v in vars(parts.loss_scaling).items() if k[0] != "_"},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch's loader ends with this too. It swaps groups and state in one go."""
        state = dict(state)
        if "_process_group" in state or not hasattr(self, "_parts"):
            self._unpickle(state)
        elif "state" in state and "param_groups" in state:
            load_in_place(self, state, CARRIED, self._parts.is_captured)
        parts = self._parts
        defaults = dict(state.get("defaults") or self.defaults)
        _Torch.__setstate__(self, state)
        if "differentiable" not in defaults:  # PyTorch has added it.
            del self.defaults["differentiable"]
        parts.stepper.is_torn, parts.masters.is_resuming = False, True
        parts.peers.rule_out_wrapper()
        parts.templates = Templates()
        self._restart()

    def _unpickle(self, state: dict[str, Any]) -> None:
        """Takes from `state` what PyTorch does not know, also as earlier releases wrote it."""
        whole = self._parts.whole if hasattr(self, "_parts") else None
        names = ("process_group", "in_backward")
        self._take_options({name: state.pop(f"_{name}", None) for name in names}, _options.DEFAULTS)
        self._parts.whole = whole
        self._parts.masters.state_has_changed(has_placeholders=True)  # The original may have had.
        vars(self._parts.loss_scaling).update(state.pop("_loss_scaling", {}))
        self._parts.loss_scaling.is_inherited |= state.pop("loss_scale_is_unclaimed", False)
        if state.pop("_combined", None) is not None:  # That gives a member its state.
            state["state"] = getattr(self, "state", {})
        for holder in (state["defaults"], *state["param_groups"]):
            _options.drop_those_that_are_off(holder)
        for group in state["param_groups"]:
            self._parts.partitions.note(group)
