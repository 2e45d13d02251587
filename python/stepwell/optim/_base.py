"""What all our optimizers share: PyTorch's contract, around one native call per step."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell import _native
from stepwell._process_groups import is_running
from stepwell.optim import (
    _backward_guards,
    _checkpoint,
    _grad_scaler,
    _graphs,
    _masters,
    _matrices,
    _options,
    _pytorch_tools,
    _ranks,
    _stored_masters,
    _swaps,
    _warnings,
)
from stepwell.optim._bookkeeping import Bookkeeping
from stepwell.optim._call import Call
from stepwell.optim._in_backward import BackwardHooks
from stepwell.optim._options import Group, Options, require
from stepwell.optim._status import CARRIED, Status

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Loss = TypeVar("_Loss")


def _rule_names(owners: list[Optimizer], groups: list[Group]) -> list[str]:
    return [owner._rule_name(group) for owner, group in zip(owners, groups, strict=True)]


class Optimizer(torch.optim.Optimizer):
    """A subclass gives a constructor, `_rule_name`, and the keys that identify its checkpoints."""

    # A saved group is of this class if it has the first key, and none of the others.
    _identifying_key: ClassVar[str]
    _foreign_keys: ClassVar[tuple[str, ...]] = ()

    # The options that the constructor was given, as opposed to those left at their defaults.
    _given_options: frozenset[str] = frozenset()
    # Gives the Combined that this optimizer is a member of.
    _combined: Callable[[], Optimizer | None] | None = None
    _in_backward = False

    def __init__(self, params: ParamsT, defaults: Group, **options: Unpack[Options]) -> None:
        lr = defaults["lr"]
        if isinstance(lr, Tensor) and lr.numel() != 1:
            raise ValueError("Tensor lr must be 1-element")
        require(lr >= 0, "learning rate", lr)
        decay = defaults.get("weight_decay", 0)
        require(decay >= 0, "weight_decay value", decay)
        if defaults["fused"] and defaults.get("foreach"):
            raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
        super().__init__(params, defaults | self._take_options(dict(options), _options.DEFAULTS))
        self._check_and_start()

    def _check_and_start(self) -> None:
        self._stepper = _native.Stepper(_options.STATE_DTYPES)
        self._check(self.param_groups)
        self._start()

    def _take_options(self, given: Group, known: Group) -> Group:
        """Returns the options that belong in the groups, with their defaults filled in."""
        if unknown := [name for name in given if name not in known]:
            raise TypeError(
                f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}"
            )
        self._given_options = frozenset(given)
        options = known | given
        self._process_group = options.pop("process_group")
        self._in_backward = _options.flag("in_backward", options.pop("in_backward"))
        _options.normalize(options)
        return options

    def _set_options(self, options: Group) -> None:
        """Changes options in all groups, as if the constructor had been given them."""
        changes = {name: value for name, value in options.items() if name in _options.IN_GROUPS}
        _options.normalize(changes)
        self._check([group | changes for group in self.param_groups])
        self._in_backward = _options.flag(
            "in_backward", options.get("in_backward", self._in_backward)
        )
        for holder in (self.defaults, *self.param_groups):
            holder.update(changes)
        self._process_group = options.get("process_group", self._process_group)
        self._given_options |= options.keys()
        self._set_hooks()

    def _set_hooks(self) -> None:
        books = self._books
        if self._in_backward:
            self._fetch_status()
            self._status.move_to_host(self.param_groups)  # The host decides for each tensor.
            books.backward_hooks = books.backward_hooks or BackwardHooks(self)
            books.backward_hooks.open_step = None
            books.backward_hooks.follow(self.param_groups)
        elif books.backward_hooks:
            books.backward_hooks.stop()
            books.backward_hooks = None

    def _start(self) -> None:
        """Runs whenever the groups are new: after construction, copying and loading."""
        self._books: Bookkeeping = getattr(self, "_books", None) or Bookkeeping()
        if not hasattr(self, "_stepper"):  # It holds what a GPU has reported.
            self._stepper = _native.Stepper(_options.STATE_DTYPES)
        self._status: Status = getattr(self, "_status", Status()).restarted(self.param_groups)
        self._books.skips_warned_of = self._status.skipped_streak
        self._leftover_masters = _stored_masters.LeftoverMasters()
        _pytorch_tools.watch()
        self._set_hooks()

    # What subclasses define.

    def _rule_name(self, group: Group) -> str:
        """The name in `stepwell.rules` of the rule that updates this group."""
        raise NotImplementedError

    def _owners(self) -> list[Optimizer]:
        """For each group, the optimizer whose class defines it."""
        return [self] * len(self.param_groups)

    def _check_before_step(self, index: int, group: Group) -> None:
        """May refuse a group for what it holds."""

    def _check_new_group(self, group: Group) -> None:
        """May refuse or complete a group that has just been added."""

    def _complete_loaded_group(self, group: Group) -> None:
        """May override what a checkpoint has set."""

    def _check(self, groups: list[Group]) -> None:
        self._stepper.check(groups, _rule_names(self._owners(), groups))

    def _call(self, operation: str, groups: list[Group]) -> Call:
        rules = _rule_names(self._owners(), groups)
        return Call(operation, self._stepper, groups, rules, self.state)

    def _state_spec(self, index: int, group: Group, param: Tensor) -> _native.StateSpec:
        rule = self._owners()[index]._rule_name(group)
        return self._stepper.state_spec(group, rule, _options.native_dtype(param.dtype))

    def _refuse_if_member(self, what: str) -> None:
        if self._combined is not None:
            raise RuntimeError(f"this optimizer is a member of a Combined; use {what} on that")

    def _refuse_if_averaged(self, what: str) -> None:
        if self._books.is_averaged:
            raise RuntimeError(f"{what} cannot run within averaged(), which swaps the weights")

    # The step.

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this at each of its steps."""
        return self._in_backward or _grad_scaler.leaves_unscaling_to(self)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Updates the parameters that have a gradient.

        If it raises an Exception, no weight or state has changed. If Ctrl-C interrupts it, the
        step has been taken either whole or not at all.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self) -> None:
        self._refuse_if_member("step()")
        books = self._books
        with books.lock:
            groups, status, hooks = self.param_groups, self._status, books.backward_hooks
            if not groups:
                return
            books.stepping_thread = threading.current_thread()
            call = self._call("step", groups)
            if books.loss_scale_is_unclaimed and not hooks:
                _warnings.drop_unclaimed_loss_scale(groups, books)
            scaler = call.grad_scaler = _grad_scaler.facts(self)
            if hooks and scaler:
                _backward_guards.refuse_grad_scaler()
            if hooks and hooks.open_step:  # The weights may have been swapped since backward.
                self._check_before_update()
            begun = hooks.step_to_close(self) if hooks else None
            limit, books.trainer_limit = begun.limit if begun else books.trainer_limit, None
            if self._process_group or is_running():
                measures = bool(limit or (scaler and scaler.has_unchecked_tables))
                call.ranks = _ranks.join(groups, self._process_group, books.fsdp_groups, measures)
            if hooks:
                call.pending_writes += hooks.closing_writes(groups)
            try:
                if not begun:
                    self._check_and_warn_before_step()
                native = begun.native if begun else None
                call.matrix_worker = _matrices.worker_for(self, call.rules)
                arguments = groups, call.rules, self.state, status, call, limit, native
                any_gradient = call.run(lambda: self._stepper.step(*arguments))
            except Exception:
                if call.ranks:
                    call.ranks.report_failure(groups)
                raise
            books.was_captured |= _graphs.is_capturing()
            if call.pending_writes:
                self._leftover_masters.state_has_changed()
            if hooks:
                hooks.follow(groups)
        for team in call.teams:
            team._after_step()
        if scaler:
            _grad_scaler.report_overflow_of_rows(self, scaler, status.skipped)
        if not (any_gradient or (begun and begun.arrived)):
            _warnings.warn_if_replaced(groups, books)
        _warnings.warn_of_long_skips(groups, books, status, call.name)

    def _check_before_update(self) -> None:
        self._refuse_if_averaged("step()")
        for index, owner in enumerate(self._owners()):
            owner._check_before_step(index, self.param_groups[index])

    def _check_and_warn_before_step(self) -> None:
        self._check_before_update()
        _warnings.warn_if_unscaled(self.param_groups, self._books)
        self._leftover_masters.move_into_weights(self.state)

    def no_step(self) -> AbstractContextManager[None]:
        """Within it, `backward()` only accumulates gradients, also with `in_backward=True`."""
        self._refuse_if_member("no_step()")
        hooks = self._books.backward_hooks
        return hooks.paused() if hooks else nullcontext()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if hooks := self._books.backward_hooks:
            hooks.discard_gradients()
            hooks.follow(self.param_groups)
        super().zero_grad(set_to_none)

    # The loss scale and the reports. torch.compile must not see their numbers, as it would compile
    # again for each new value.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the current loss scale, for `backward()`."""
        self._refuse_if_member("scale()")
        groups, books = self.param_groups, self._books
        with books.lock:
            books.has_scaled, books.loss_scale_is_unclaimed = True, False
            if groups[0]["loss_scale"] is None:
                return loss
            self._status.follow(groups)
            return self._status.scale(
                loss.to(torch.promote_types(loss.dtype, torch.float32)), groups
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _report(self, name: str, dtype: torch.dtype) -> Tensor:
        self._refuse_if_member(name)
        self._stepper.raise_gpu_fault()
        return self._status.report(name, dtype)

    @property
    def grad_norm(self) -> Tensor:
        """The last step's gradient norm, unscaled and before clipping; NaN if it was not taken."""
        return self._report("grad_norm", torch.float64)  # type: ignore[no-any-return]

    @property
    def skipped(self) -> Tensor:
        """Whether the last step was skipped."""
        return self._report("skipped", torch.bool)  # type: ignore[no-any-return]

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps have been skipped in all."""
        return self._report("skipped_steps", torch.int64)  # type: ignore[no-any-return]

    # Groups and masters.

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            first = self.param_groups[0] if self.param_groups else {}
            for name in (*_options.SHARED_BY_GROUPS, *CARRIED):
                if name in first:
                    param_group.setdefault(name, first[name])
            _options.normalize(param_group)
            if param_group.get("in_backward", self._in_backward) != self._in_backward:
                raise ValueError("in_backward applies to all groups; give it to the constructor")
        super().add_param_group(param_group)
        try:
            self._check_new_group(param_group)
        except ValueError:
            self.param_groups.pop()
            raise
        whole = (self._combined and self._combined()) or self
        if whole is not self:
            whole._group_was_added(self)
        if hasattr(whole, "_books") and (hooks := whole._books.backward_hooks):
            hooks.follow(whole.param_groups)

    def _group_was_added(self, member: Optimizer) -> None:
        """Only a Combined has members."""

    def master_weight(self, p: Tensor) -> Tensor:
        """A new tensor with the fp32 value of a 16-bit weight. Other weights are just copied."""
        self._refuse_if_averaged("master_weight()")
        with self._books.lock:
            return _stored_masters.master_weight(self, p)

    def master_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """`model.state_dict()`, with the fp32 value of each 16-bit weight."""
        self._refuse_if_member("master_state_dict()")
        self._refuse_if_averaged("master_state_dict()")
        with self._books.lock:
            return _masters.weights_of("master_state_dict", self, model, self._master_or_itself)

    def _master_or_itself(self, p: Tensor) -> Tensor:
        return _stored_masters.master_weight(self, p) if p.element_size() == 2 else p.detach()

    def load_master_state_dict(
        self, model: torch.nn.Module, weights: Mapping[str, Any], strict: bool = True
    ) -> None:
        """As `model.load_state_dict`, but the masters keep the bits that 16-bit weights lack."""
        self._refuse_if_member("load_master_state_dict()")
        self._refuse_if_averaged("load_master_state_dict()")
        with self._books.lock:
            _masters.load(self, model, weights, strict)

    # The moving average.

    def ema_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """`model.state_dict()` in fp32, with a copy of each weight's average in its place."""

        def value_of(p: Tensor) -> Tensor:
            average = _swaps.average_of(self, p)
            return self._master_or_itself(p) if average is None else average.clone()

        _swaps.require_all_averages(self, "ema_state_dict()")
        with self._books.lock:
            return _masters.weights_of("ema_state_dict", self, model, value_of)

    def averaged(self) -> AbstractContextManager[None]:
        """Within it the weights are their averages. They come back bit for bit."""
        return _swaps.averaged(self)

    # Saving, copying and loading.

    def _fetch_status(self) -> None:
        """Waits for a GPU that holds the status, and raises what that GPU has found wrong."""
        if self._status.on_device is not None:
            self._status.follow(self.param_groups)
            self._stepper.fetch_status(self._status)

    def _put_numbers_into(self, state_dict: dict[str, Any]) -> None:
        """The groups may hold views of a status on a GPU, which a saved copy must not."""
        self._fetch_status()
        self._status.put_numbers_into(state_dict.get("param_groups", []))

    def _snapshot(self) -> dict[str, Any]:
        """An argument for `__setstate__` that undoes a later `load_state_dict`."""
        state, groups = self.state, self.param_groups
        if self._books.was_captured:  # The load will write to these tensors.
            state = defaultdict(dict, {p: _checkpoint.copied(own) for p, own in state.items()})
            groups = [
                g | _checkpoint.copied({k: g[k] for k in g.keys() - {"params"}}) for g in groups
            ]
        elif self._status.on_device is not None:
            groups = [dict(group) for group in groups]
        self._put_numbers_into(snapshot := {"state": state, "param_groups": groups})
        return snapshot

    def __getstate__(self) -> dict[str, Any]:
        with self._books.lock:
            self._refuse_if_averaged("copying or pickling an optimizer")
            self._fetch_status()
        own = ("_process_group", "_given_options", "_in_backward")
        state = super().__getstate__() | {name: getattr(self, name) for name in own}
        state["_combined"] = self._combined and self._combined()
        return state | {"loss_scale_is_unclaimed": self._books.loss_scale_is_unclaimed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch's loader ends with this too. It swaps groups and state in one go."""
        state = dict(state)
        unclaimed = state.pop("loss_scale_is_unclaimed", False)
        if (whole := state.pop("_combined", None)) is not None and self._combined is None:
            self._combined = weakref.ref(whole)  # Until the whole links its members.
        if hasattr(self, "_books") and "state" in state:
            state["state"].update(self._books.loaded_state)
            if self._books.was_captured:
                _graphs.load_in_place(self, state, spared=CARRIED)
        super().__setstate__(state)
        self._start()
        self._books.loss_scale_is_unclaimed |= unclaimed

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, it holds the optimizer's own tensors, which the next step changes.

        Called from another thread than the one that steps, it holds copies from between two steps.
        """
        self._refuse_if_member("state_dict()")
        with self._books.lock:
            self._refuse_if_averaged("state_dict()")
            return _checkpoint.save(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies state from this optimizer or torch.optim's, converted to our `state_dtype`."""
        self._refuse_if_member("load_state_dict()")
        self._refuse_if_averaged("load_state_dict()")
        with self._books.lock:
            self._fetch_status()
            _checkpoint.load(self, state_dict)
