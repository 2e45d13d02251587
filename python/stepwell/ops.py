"""PaddlePaddle's merged operators, in place on NumPy, PyTorch, Paddle or other DLPack arrays.

A call checks everything before it writes, so one that raises has changed nothing. `lr`, `l2`,
`coeff`, `lr_ratio` and `with_decay` take one value, or one for each tensor. `max_grad_norm` first
multiplies all gradients by limit / max(norm, limit), as `paddle.nn.ClipGradByGlobalNorm` does.
"""

from collections.abc import Iterable
from typing import Any

from stepwell import _native
from stepwell._arguments import RowSparse, call_operator

__all__ = ["RowSparse", "merged_adam", "merged_adamw", "merged_momentum"]

_Arrays = Iterable[Any]


def merged_momentum(
    params: _Arrays,
    grads: _Arrays,
    velocities: _Arrays,
    lr: Any,
    *,
    mu: float,
    rescale_grad: float = 1.0,
    nesterov: bool = False,
    l2: Any = 0.0,
    master_params: _Arrays | None = None,
    skip_update: Any = None,
    max_grad_norm: float | None = None,
) -> None:
    """One step of SGD with momentum.

        g = grad * rescale_grad + l2 * p
        u = mu * u + g
        p = p - lr * u              Nesterov: p - lr * (g + mu * u)

    >>> import numpy as np
    >>> p, u = np.ones(2), np.zeros(2)
    >>> merged_momentum([p], [np.array([1.0, -2.0])], [u], 0.25, mu=0.9)
    >>> p
    array([0.75, 1.5 ])
    """
    call_operator(_native.merged_momentum, locals())


def merged_adam(
    params: _Arrays,
    grads: _Arrays,
    lr: Any,
    moments1: _Arrays,
    moments2: _Arrays,
    beta1_pows: Any,
    beta2_pows: Any,
    *,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    epsilon: Any = 1e-8,
    master_params: _Arrays | None = None,
    use_global_beta_pow: bool = False,
    skip_update: Any = None,
    lazy_mode: bool = False,
    moments2_max: _Arrays | None = None,
    max_grad_norm: float | None = None,
) -> None:
    """One step of Adam. The powers P1 and P2 are one-element arrays that start at the betas.

        m  = beta1 * m + (1 - beta1) * g
        v  = beta2 * v + (1 - beta2) * g * g
        s  = sqrt(1 - P2)
        p  = p - (lr * s / (1 - P1)) * m / (sqrt(v) + epsilon * s)
        P1 = P1 * beta1;  P2 = P2 * beta2       unless use_global_beta_pow

    With `moments2_max` it is AMSGrad: these keep the largest v so far, which replaces v for p.

    >>> import numpy as np
    >>> p, m, v = np.ones(2), np.zeros(2), np.zeros(2)
    >>> pow1, pow2 = np.array([0.9]), np.array([0.999])
    >>> merged_adam([p], [np.array([3.0, -2.0])], 0.1, [m], [v], [pow1], [pow2])
    >>> p, pow1
    (array([0.9, 1.1]), array([0.81]))
    """
    call_operator(_native.merged_adam, locals())


def merged_adamw(
    params: _Arrays,
    grads: _Arrays,
    lr: Any,
    moments1: _Arrays,
    moments2: _Arrays,
    beta1_pows: Any,
    beta2_pows: Any,
    *,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    epsilon: Any = 1e-8,
    master_params: _Arrays | None = None,
    use_global_beta_pow: bool = False,
    skip_update: Any = None,
    lazy_mode: bool = False,
    moments2_max: _Arrays | None = None,
    max_grad_norm: float | None = None,
    coeff: Any = 0.01,
    lr_ratio: Any = 1.0,
    with_decay: Any = True,
) -> None:
    """One step of AdamW, which is `merged_adam` after these two lines.

    lr = lr * lr_ratio
    p  = p * (1 - lr * coeff)               where with_decay
    """
    call_operator(_native.merged_adamw, locals())
