from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell._tensors import LINK
from stepwell.optim import _options, _roles
from stepwell.optim._adam import AdamW
from stepwell.optim._base import Optimizer
from stepwell.optim._combined import Combined
from stepwell.optim._options import Group, HintedOptions, StepOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Muon(Optimizer):
    """Muon, with the arguments of `torch.optim.Muon`. For a matrix of A rows and B columns:

        buffer = buffer + (1 - momentum) * (grad - buffer)
        X = grad + momentum * (buffer - grad) if nesterov else buffer
        X = X / max(|X|, eps)
        ns_steps times:  R = X X';  X = a X + (b R + c R R) X
        p = p * (1 - lr * weight_decay) - lr * ratio * X

    `ratio` is sqrt(max(1, A / B)), or for `adjust_lr_fn="match_rms_adamw"` 0.2 * sqrt(max(A, B)),
    or for `"spectral_unclamped"` sqrt(A / B).

    Unlike PyTorch's, it takes a convolution's weight, as a matrix of its first dimension by the
    rest. With `stacked=True`, a weight of three dimensions is one matrix for each expert.

    >>> import torch
    >>> p = torch.nn.Parameter(torch.zeros(2, 2))
    >>> p.grad = torch.tensor([[30.0, 0.0], [0.0, -1.0]])
    >>> Muon([p], lr=1).step()
    >>> p.data.round()
    tensor([[-1.,  0.],
            [ 0.,  1.]])
    """

    _identifying_key = "ns_steps"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        stacked: bool = False,
        maximize: bool = False,
        **options: Unpack[HintedOptions],
    ) -> None:
        options.pop("foreach", None)
        _options.require(momentum >= 0, "momentum value", momentum)
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "stacked": stacked,
            "maximize": maximize,
            "fused": None,
        }
        super().__init__(params, defaults, **options)  # type: ignore[misc]

    def _rule_name(self, group: Group) -> str:
        return "Muon"

    def _check_new_group(self, group: Group) -> None:
        for p in group["params"]:
            if p.dim() < 2:
                found = "a table" if hasattr(p, LINK) else f"a parameter of shape {list(p.shape)}"
                raise ValueError(
                    f"Muon only supports parameters of two or more dimensions, got {found}; "
                    "Muon.for_model(model) gives the others to AdamW"
                )

    def _check_before_step(self, index: int, group: Group) -> None:
        if any(p.is_complex() and p.grad is not None for p in group["params"]):
            raise RuntimeError("Muon does not support complex parameters")

    @classmethod
    def for_model(
        cls,
        model: torch.nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        exclude: str | Iterable[str] = (),
        verbose: bool = False,
        **options: Any,
    ) -> Combined:
        """Muon for the hidden matrices, and AdamW for embeddings, the output layer and the rest.

        `betas` and `eps` are AdamW's. `exclude` has shell patterns for more names that AdamW is to
        get, and `verbose` prints each choice. `options` are ours, or Muon's other arguments.
        """
        if "stacked" in options:
            raise TypeError(
                "Muon.for_model: it sets stacked by itself, for the experts alone; to choose them "
                "yourself, build the groups and a Combined"
            )
        roles = _roles.of(model, [exclude] if isinstance(exclude, str) else list(exclude))
        if verbose:
            print(_roles.describe(roles))
        spanning = {key: options.pop(key) for key in StepOptions.__annotations__ if key in options}
        both = {key: options[key] for key in (*_options.DEFAULTS, "maximize") if key in options}

        def groups(settings: dict[_roles.Role, Group]) -> list[Group]:
            return [{"params": roles[role]} | own for role, own in settings.items() if roles[role]]

        hidden = groups({_roles.Role.MATRIX: {}, _roles.Role.EXPERTS: {"stacked": True}})
        if not hidden:
            raise ValueError(
                "Muon.for_model: the model has no hidden matrix that can be trained; use AdamW, or "
                "give Muon the matrices yourself"
            )
        options.setdefault("adjust_lr_fn", "match_rms_adamw")
        members: list[Optimizer] = [cls(hidden, lr, weight_decay, **options)]
        rest = groups(
            {
                _roles.Role.OUTER: {},
                _roles.Role.OTHER: {"weight_decay": 0.0},
                _roles.Role.TABLE: {"weight_decay": 0.0, "state_dtype": None, "ema_decay": None},
            }
        )
        if rest:
            members.append(AdamW(rest, lr, betas, eps, weight_decay, **both))
        return Combined(members, **spanning)
