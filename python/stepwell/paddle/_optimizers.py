"""The four optimizers. Their names are those of Paddle's classes, which some of its code tests."""

import inspect
from typing import Any

import paddle

from stepwell.paddle._state import HALVES, Needs
from stepwell.paddle._step import MergedStep


class SGD(MergedStep, paddle.optimizer.SGD):
    """`paddle.optimizer.SGD`, with its arguments. See `Adam` for ours."""

    _rule = "SGD"

    def _settings(self) -> dict[str, Any]:
        return {"momentum": 0, "dampening": 0, "nesterov": False}

    def _needs(self, param: Any, has_master: bool) -> Needs:
        return Needs((), (), has_master, None)

    def _is_lazy(self, decay: float) -> bool:
        return decay == 0  # Rows without a gradient would stay as they are anyway.


class Momentum(MergedStep, paddle.optimizer.Momentum):
    """`paddle.optimizer.Momentum`, with its arguments. See `Adam` for ours."""

    _rule = "SGD"

    def _settings(self) -> dict[str, Any]:
        return {"momentum": self._momentum, "dampening": 0, "nesterov": self._use_nesterov}

    def _needs(self, param: Any, has_master: bool) -> Needs:
        like_paddle = param.dtype if param.dtype == paddle.bfloat16 and not has_master else None
        return Needs(("velocity",), (), has_master, self._state_dtype or like_paddle)

    def _decay(self, param: Any) -> float:
        has_its_own = getattr(param, "regularizer", None) is not None
        return 0.0 if has_its_own else float(self._regularization_coeff)


class _AdamStep(MergedStep):
    _use_lowprecision_moment = False

    def _settings(self) -> dict[str, Any]:
        numbers = {"beta1": self._beta1, "beta2": self._beta2, "eps": self._epsilon}
        flags = {"amsgrad": self._amsgrad, "rowwise": False}
        return {name: float(value) for name, value in numbers.items()} | flags

    def _needs(self, param: Any, has_master: bool) -> Needs:
        moments = ("moment1", "moment2", "moment2_max")[: 3 if self._amsgrad else 2]
        # Never float16, in which the squares of small gradients are zero.
        is_low = self._use_lowprecision_moment and param.dtype in HALVES and not has_master
        dtype = self._state_dtype or (paddle.bfloat16 if is_low else None)
        return Needs(moments, (float(self._beta1), float(self._beta2)), has_master, dtype)

    def _is_lazy(self, decay: float) -> bool:
        return bool(self._lazy_mode)


class Adam(_AdamStep, paddle.optimizer.Adam):
    """`paddle.optimizer.Adam`, with its arguments and these keywords.

    Args:
        state_dtype: "bfloat16" or "int8" keeps the moments in a half or a quarter of the memory.
        master_weights: Another name for `multi_precision`. With it, 16-bit weights have a float32
            master. Without it, they are rounded stochastically.
        seed: For stochastic rounding.
    """

    _rule = "Adam"


class AdamW(_AdamStep, paddle.optimizer.AdamW):
    """`paddle.optimizer.AdamW`, with its arguments. See `Adam` for ours."""

    _rule = "AdamW"
    _has_l2 = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Paddle's constructor refuses lr_ratio on a CPU, so it must not see it.
        names = list(inspect.signature(paddle.optimizer.AdamW).parameters)
        position = names.index("lr_ratio")
        lr_ratio = args[position] if len(args) > position else kwargs.pop("lr_ratio", None)
        if lr_ratio is not None and not callable(lr_ratio):
            raise TypeError(f"lr_ratio must be a function of a parameter, got {lr_ratio!r}")
        super().__init__(*(None if i == position else x for i, x in enumerate(args)), **kwargs)
        self._lr_ratio = lr_ratio

    def _decay(self, param: Any) -> float:
        applies = self._apply_decay_param_fun
        return float(self._weight_decay) if applies is None or applies(param.name) else 0.0
