"""What the four optimizers share. It hands Paddle's tensors and settings to one native call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import paddle
from paddle.regularizer import L2Decay

from stepwell import _native
from stepwell._arguments import as_gradient
from stepwell._table_arguments import type_name
from stepwell.paddle._link import LINK
from stepwell.paddle._state import HALVES, MASTER_SUFFIX, Needs, State, by_parameter

Pairs = list[tuple[Any, Any]]  # Parameters with their gradients.

_STATE_DTYPES = {None: None, "bfloat16": paddle.bfloat16, "int8": paddle.int8}


def _refuse_static_graph(what: str) -> None:
    if not paddle.in_dynamic_mode():
        raise NotImplementedError(
            f"stepwell.paddle: {what} cannot be part of a static graph; use dynamic mode, where "
            "to_static may wrap the model but not the optimizer"
        )


def _with_gradients(params: Iterable[Any]) -> Pairs:
    pairs = []
    for param in params:
        grad = getattr(param, "main_grad", None)
        grad = param._grad_ivar() if grad is None else grad
        if grad is not None and not param.stop_gradient:
            pairs.append((param, grad))
    return pairs


class MergedStep(paddle.optimizer.Optimizer):
    """Comes before one of Paddle's classes, which keeps the settings, groups and scheduler."""

    _rule: ClassVar[str]
    _has_l2: ClassVar[bool] = True  # Whether the rule's weight_decay is an L2Decay.
    _lr_ratio: Any = None
    _rescale_grad = 1.0

    def __init__(
        self,
        *args: Any,
        state_dtype: Any = None,
        master_weights: bool | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        _refuse_static_graph("an optimizer")
        name = type_name(state_dtype)
        name = name and name.removeprefix("paddle.")
        if name not in _STATE_DTYPES:
            raise ValueError(f"state_dtype must be None, 'bfloat16' or 'int8', got {state_dtype!r}")
        super().__init__(*args, **kwargs)
        if master_weights is not None:
            self._multi_precision = master_weights
        self._state_dtype, self._seed = _STATE_DTYPES[name], seed % 2**64
        self._states: dict[str, State] = {}

    def _settings(self) -> dict[str, Any]:
        """The rule's settings for the current group, apart from its rate and its decay."""
        raise NotImplementedError

    def _needs(self, param: Any, has_master: bool) -> Needs:
        raise NotImplementedError

    def _decay(self, param: Any) -> float:
        """The rule's weight_decay for a parameter of the current group that has no regularizer."""
        return 0.0

    def _is_lazy(self, decay: float) -> bool:
        return False

    def _groups(self) -> Sequence[Mapping[str, Any]]:
        if self._param_groups and isinstance(self._param_groups[0], dict):
            return list(self._param_groups)
        return [{"params": self._param_groups}]

    def _enter(self, group: Mapping[str, Any]) -> Any:
        """Makes a group the current one, and returns its clip."""
        if "grad_clip" not in group:
            return self._grad_clip
        self._update_param_group(group)
        return group["grad_clip"]

    def step(self) -> None:
        """Updates all parameters that have a gradient, and the tables of `Embedding` layers."""
        _refuse_static_graph("step()")
        self._update([(group, _with_gradients(group["params"])) for group in self._groups()])

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> None:
        """Paddle's `minimize` and its wrappers of optimizers come here, and not to `step`."""
        _refuse_static_graph("minimize()")
        group = params_grads if isinstance(params_grads, dict) else {"params": params_grads}
        pairs = [(p, g) for p, g in group["params"] if g is not None and not p.stop_gradient]
        self._update([(group, pairs)])

    def apply_gradients(self, params_grads: Pairs) -> None:
        """A step with these gradients, in place of the parameters' own."""
        self._apply_optimize(None, None, params_grads)

    def _create_optimization_pass(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "stepwell.paddle cannot run Paddle's own update operators, which this wrapper asks for"
        )

    def _update(self, groups: list[tuple[Mapping[str, Any], Pairs]]) -> None:
        found_inf = self._get_auxiliary_var("found_inf")  # From GradScaler.
        if found_inf is not None:
            self._set_auxiliary_var("found_inf", bool(found_inf))
            if found_inf:
                return
        params: list[Any] = []
        rules: list[tuple[str, dict[str, Any], float, bool]] = []
        unclipped: list[Any] = []
        sets = [(0.0, unclipped)]  # Each is a limit on the norm, and the members that share it.
        lr = float(self.get_lr())
        for group, given in groups:
            limit, pairs = self._before_the_rule(self._enter(group), given)
            sets += [(limit, [])] if limit else []
            settings = self._settings()
            known: dict[tuple[float, float], int] = {}
            for param, grad in pairs:
                rate, decay = key = self._rate_and_decay(param, lr)
                if key not in known:
                    known[key] = len(rules)
                    own = settings | {"lr": rate, "weight_decay": decay, "maximize": False}
                    rules.append((self._rule, own, self._rescale_grad, self._is_lazy(decay)))
                if link := getattr(param, LINK, None):
                    grad, state = link.update(grad, is_scaled=found_inf is not None), None
                else:
                    grad, state = as_gradient(grad), self._state_of(param).for_step
                if grad is not None:
                    members = sets[-1][1] if limit and _needs_clip(param) else unclipped
                    members.append((len(params), known[key], param, grad, state))
                    params.append(param)
        _native.paddle_step(sets, rules, self._seed, lambda index: params[index].name)
        for param in params:
            param._bump_inplace_version()

    def _rate_and_decay(self, param: Any, lr: float) -> tuple[float, float]:
        lr *= float((getattr(param, "optimize_attr", None) or {}).get("learning_rate", 1))
        if self._lr_ratio:
            lr *= float(self._lr_ratio(param))
        regularizer = getattr(param, "regularizer", None) or self.regularization
        is_l2 = self._has_l2 and type(regularizer) is L2Decay
        return lr, float(regularizer._coeff if is_l2 else self._decay(param))

    def _before_the_rule(self, clip: Any, pairs: Pairs) -> tuple[float, Pairs]:
        """Lets Paddle run any clip and regularizers that the native step lacks.

        Returns the limit on the norm that is left for that step, or 0, and the new gradients.
        """
        common, in_rule = self.regularization, (type(None), L2Decay)[: 1 + self._has_l2]
        kinds = {p.name: type(getattr(p, "regularizer", None) or common) for p, _ in pairs}
        others = {name for name, kind in kinds.items() if kind not in in_rule}
        is_plain = type(clip) is paddle.nn.ClipGradByGlobalNorm and clip.clip_norm > 0
        if not others and (clip is None or (is_plain and not clip.should_comm_on_shard_dim)):
            return (0.0 if clip is None else clip.clip_norm), pairs
        for param, _ in pairs:
            if hasattr(param, LINK) and (param.name in others or (clip and _needs_clip(param))):
                raise NotImplementedError(
                    "stepwell.paddle.Embedding takes only ClipGradByGlobalNorm and the optimizer's "
                    "own kind of weight decay; give its handle a group and no regularizer that "
                    "asks for another"
                )
        with paddle.no_grad():
            regularize = self._create_regularization_of_grad  # It comes after the clip.
            return 0.0, [
                (p, regularize(p, g, self.regularization) if p.name in others else g)
                for p, g in (clip(pairs) if clip else pairs)
            ]

    def _state_of(self, param: Any) -> State:
        """It is converted if `amp.decorate` has changed the types since it was made or loaded."""
        state = self._states.get(param.name)
        size = param.element_size()  # Comparing Paddle's dtypes would take ten times as long.
        has_master = size == 2 and bool(self._multi_precision)
        if state is None or state.has_master != has_master or state.element_size != size:
            if param.is_dist():
                raise NotImplementedError(f"{param.name} is a distributed tensor of auto_parallel")
            old = state.tensors if state else {}
            state = self._states[param.name] = State(param, self._needs(param, has_master), old)
        return state

    @property
    def _prefix(self) -> str:
        return "" if self._name is None else f"{self._name}_"

    def state_dict(self) -> dict[str, Any]:
        """The state, under the keys that Paddle's class of the same name gives it."""
        self._accumulators.clear()
        self._master_weights = {}
        for name, state in self._states.items():
            owner = f"{name}{MASTER_SUFFIX}_0" if state.has_master else name
            for kind, tensor in state.tensors.items():
                if kind == "master":
                    tensor.name, self._master_weights[name] = owner, tensor
                else:
                    tensor.name = f"{owner}_{self._prefix}{kind}_0"
                    self._accumulators[self._prefix + kind][owner] = tensor
        return dict(super().state_dict())

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies our state or Paddle's, in any precision. If it raises, nothing has changed."""
        saved = by_parameter(state_dict, self._prefix)
        states, without = {}, []
        for group in self._groups():
            self._enter(group)
            for param in group["params"]:
                if old := saved.pop(param.name, None):
                    wants_master = "master" in old or self._multi_precision
                    has_master = param.dtype in HALVES and wants_master
                    states[param.name] = State(param, self._needs(param, has_master), old)
                elif not (param.stop_gradient or hasattr(param, LINK)):
                    without.append(param)
        unclaimed = [name for name, tensors in saved.items() if tensors or not states]
        if unclaimed and without and self._needs(without[0], False).moments:
            raise ValueError(
                f"the state dict has nothing for {without[0].name}, but has {unclaimed[0]}; "
                "Paddle names parameters in the order in which a process creates them, so build "
                "the model as before, or under paddle.utils.unique_name.guard()"
            )
        self._accumulators.clear()
        super().set_state_dict({k: v for k, v in state_dict.items() if k == "LR_Scheduler"})
        self._states = states

    load_state_dict = set_state_dict


def _needs_clip(param: Any) -> bool:
    return getattr(param, "need_clip", True) is not False
