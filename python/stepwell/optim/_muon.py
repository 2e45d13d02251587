from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepwell.optim import _options, _roles, _tables
from stepwell.optim._adam import AdamW
from stepwell.optim._base import Optimizer
from stepwell.optim._combined import Combined
from stepwell.optim._contents import Rule
from stepwell.optim._options import Group, HintedOptions, StepOptions, if_set, settings_in
from stepwell.optim._roles import Role


class _Rule(Rule):
    def check_new(self, group: Group, first: Group) -> None:
        for p in group["params"]:
            if p.dim() < 2:
                found = "a table" if _tables.is_handle(p) else f"one of shape {list(p.shape)}"
                raise ValueError(
                    f"Muon only supports parameters of two or more dimensions, got {found}; "
                    "Muon.for_model(model) gives the others to AdamW"
                )

    def check_step(self, index: int, group: Group) -> None:
        if any(p.is_complex() and p.grad is not None for p in group["params"]):
            raise RuntimeError("Muon does not support complex parameters")


class Muon(Optimizer, torch.optim.Muon):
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

    The iteration runs in bf16 where the processor has bf16 products, and its error is then within
    twice PyTorch's, except by chance for a gradient whose singular values are all equal. Elsewhere,
    and for a side of 64 or less, it runs in fp32. fp64 weights get fp64.

    `replicas` are ranks with equal gradients, as under DDP. They share out the matrices, so all of
    them must call `step()`. By default each rank works alone.

    >>> import torch
    >>> p = torch.nn.Parameter(torch.zeros(2, 2))
    >>> p.grad = torch.tensor([[30.0, 0.0], [0.0, -1.0]])
    >>> Muon([p], lr=1).step()
    >>> p.data.round()
    tensor([[-1.,  0.],
            [ 0.,  1.]])
    """

    _rule = _Rule("Muon", mark="ns_steps")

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
        replicas: torch.distributed.ProcessGroup | None = None,
        **options: Unpack[HintedOptions],
    ) -> None:
        options.pop("foreach", None)
        defaults = settings_in(locals(), "maximize", "replicas") | if_set(maximize=maximize)
        super().__init__(params, defaults, **options)  # type: ignore[misc]
        self._parts.peers.replicas = replicas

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

        The output layers are what `get_output_embeddings()` returns, and any module called `head`,
        `*_head`, `classifier` or `score`. Without such a name, the last `Linear` counts, and a
        convolution defined after it; likewise within a module called `decoder`. The layers within
        the blocks of a `ModuleList` count as hidden. Frozen parameters are left out.

        `betas` and `eps` are AdamW's. `exclude` has shell patterns for more names that AdamW is to
        get, and `verbose` prints each choice. `options` are ours, or Muon's other arguments.
        The ranks of a model under DDP are the `replicas`, unless you pass others or None.
        """
        settings: Group = {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps}
        return split(cls, model, None, exclude=exclude, verbose=verbose, **settings, **options)


# The settings of some roles: for a model whose parameters come in no groups, and for any model.
_SETTINGS = {role: {"weight_decay": 0.0} for role in (Role.OTHER, Role.TABLE)}
_ALWAYS: dict[Role, Group] = {
    Role.EXPERTS: {"stacked": True},
    Role.TABLE: {"state_dtype": None, "ema_decay": None},
}


def _groups_by_role(roles: _roles.Roles, given: list[Group] | None) -> dict[Role, list[Group]]:
    """Cuts each group by role. A parameter that the model lacks goes to AdamW."""
    if given is None:
        return {r: [{"params": own} | _SETTINGS.get(r, {})] for r, own in roles.items() if own}
    known = {id(p): (role, name) for role, named in roles.items() for name, p in named}
    result: dict[Role, list[Group]] = {role: [] for role in Role}
    for index, group in enumerate(given):
        parts = collections.defaultdict(list)
        for position, each in enumerate(group["params"]):
            p = each[1] if isinstance(each, tuple) else each
            role, name = known.get(id(p), (Role.OTHER, f"group {index}, {position}"))
            parts[role].append((name, p))
        for role, named in parts.items():
            result[role].append(group | {"params": named})
    return result


def split(
    muon: type[Muon],
    model: torch.nn.Module,
    groups: list[Group] | None,
    *,
    lr: float | Tensor = 1e-3,
    weight_decay: float = 0.1,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    exclude: str | Iterable[str] = (),
    verbose: bool = False,
    **options: Any,
) -> Combined:
    """`Muon.for_model`. If there are `groups`, it trains those, and keeps their settings."""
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
    by_role = _groups_by_role(roles, groups)

    def groups_of(*wanted: Role) -> list[Group]:
        return [g | _ALWAYS.get(role, {}) for role in wanted for g in by_role.get(role, ())]

    if not (hidden := groups_of(Role.MATRIX, Role.EXPERTS)):
        raise ValueError(
            "Muon.for_model: the model has no hidden matrix that can be trained; use AdamW, or "
            "give Muon the matrices yourself"
        )
    for group in hidden:  # In a trainer's groups, these are AdamW's.
        group.pop("betas", None), group.pop("eps", None)
    options.setdefault("adjust_lr_fn", "match_rms_adamw")
    members: list[Optimizer] = [muon(hidden, lr, weight_decay, **options)]
    if rest := groups_of(Role.OUTER, Role.OTHER, Role.TABLE):
        members.append(AdamW(rest, lr, betas, eps, weight_decay, **both))
    whole = Combined(members, **spanning)
    if "replicas" not in options:
        whole._parts.peers.learn_from(model)
    return whole
