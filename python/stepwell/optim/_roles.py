"""Tells a model's hidden matrices, which suit Muon, from its other parameters."""

from __future__ import annotations

import enum
import fnmatch
import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from stepwell._model_names import plain_name
from stepwell._tensors import LINK


class Role(enum.Enum):
    """A parameter with several names takes the last role that any of them gives it."""

    MATRIX = "Muon"
    EXPERTS = "Muon, for each expert"
    OUTER = "AdamW: an embedding, the output layer, or excluded"
    OTHER = "AdamW, without decay: no weight matrix"
    TABLE = "AdamW, without decay: a table"


Roles = dict[Role, list[tuple[str, Tensor]]]

_HEAD = re.compile(r"(^|[._])(head|classifier|score)$")
_WEIGHT = re.compile(r"weight|proj|kernel|lora|^w(\d|_|$)|_w$", re.IGNORECASE)


def _output_layers(model: Module) -> list[Module]:
    """What a Transformers model declares, or else what is named so, or else the last Linear."""
    declaring: list[Any] = [m for m in model.modules() if hasattr(m, "get_output_embeddings")]
    layers = [m.get_output_embeddings() for m in declaring]
    if declared := [layer for layer in layers if isinstance(layer, Module)]:
        return declared
    named = [module for name, module in model.named_modules() if _HEAD.search(name)]
    linear: list[Module] = [m for m in model.modules() if isinstance(m, torch.nn.Linear)]
    return named or linear[-1:]


def _role(name: str, param: Tensor, owner: Module, is_outer: bool) -> Role:
    leaf, kind = name.rpartition(".")[2], type(owner).__name__
    if hasattr(param, LINK):
        return Role.TABLE
    if sum(size > 1 for size in param.shape) < 2 or "bias" in leaf or "Norm" in kind:
        return Role.OTHER
    is_embedding = isinstance(owner, (torch.nn.Embedding, torch.nn.EmbeddingBag))
    if is_outer or is_embedding or "embed" in name.lower():
        return Role.OUTER
    if param.dim() == 3 and "Conv" not in kind:
        return Role.EXPERTS if re.search("expert|moe", name + kind, re.IGNORECASE) else Role.OTHER
    return Role.MATRIX if _WEIGHT.search(leaf) and not param.is_complex() else Role.OTHER


def of(model: Module, exclude: list[str]) -> Roles:
    """The trainable parameters, with their names. Those that match `exclude` count as outer."""
    if not isinstance(model, Module):
        raise TypeError(f"Muon.for_model: expected a torch.nn.Module, got {type(model).__name__}")
    members = [
        (plain_name(model, full), param, owner)
        for prefix, owner in model.named_modules(remove_duplicate=False)
        for full, param in owner.named_parameters(prefix, recurse=False)
    ]
    outer = {id(p) for layer in _output_layers(model) for p in layer.parameters()}
    for pattern in exclude:
        if not (matches := [p for name, p, _ in members if fnmatch.fnmatchcase(name, pattern)]):
            raise ValueError(f"Muon.for_model: no parameter's name matches {pattern!r}")
        outer.update(map(id, matches))
    chosen: dict[Tensor, tuple[str, Role]] = {}
    for name, param, owner in members:
        role = _role(name, param, owner, id(param) in outer)
        first_name, earlier = chosen.get(param, (name, role))
        chosen[param] = first_name, max(role, earlier, key=list(Role).index)
    return {
        role: [(name, p) for p, (name, own) in chosen.items() if own is role and p.requires_grad]
        for role in Role
    }


def describe(roles: Roles) -> str:
    lines = []
    for role, members in roles.items():
        lines += [role.value] if members else []
        lines += [f"  {name} {list(p.shape)}" for name, p in members]
    return "\n".join(lines)
