"""Tells a model's hidden matrices, which suit Muon, from its other parameters."""

import enum
import fnmatch
import re
from collections.abc import Container
from typing import Any

from torch import Tensor, nn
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
_DECODER = re.compile(r"(^|[._])decoder$")
_WEIGHT = re.compile(r"weight|proj|kernel|lora|^w(\d|_|$)|_w$", re.IGNORECASE)
_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\.original\d*$")
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)


def _names_in_blocks(model: Module) -> dict[Module, str]:
    """For each module within a block: its name, cut to begin at the list that holds the block.

    A block is a member of a ModuleList that has layers of its own, as a transformer's has. Those
    are hidden, even if they come last, or if the whole network is called `classifier`.
    """
    names: dict[Module, str] = {}
    for path, stack in model.named_modules():
        if isinstance(stack, nn.ModuleList) and not _HEAD.search(path):
            for block in stack.children():
                if list(block.children()) and not isinstance(block, nn.Sequential):
                    inside = block.named_modules(prefix=path.rpartition(".")[2])
                    names |= {module: name for name, module in inside}
    return names


def _widths(layer: Any) -> tuple[int, int]:
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return layer.in_channels, layer.out_channels


def _last_layers(model: Module, blocks: Container[Module]) -> list[Module]:
    """The last Linear, and a convolution after it, which may be the output or only defined late.

    One within a block is left out if its result has a width that the blocks' layers take.
    """
    layers = [m for m in model.modules() if isinstance(m, (nn.Linear, *_CONVOLUTIONS))]
    linear: list[Module] = [m for m in layers if isinstance(m, nn.Linear)]
    hidden_widths = {_widths(m)[0] for m in layers if m in blocks}
    last = (*linear[-1:], *layers[-1:])
    return [m for m in last if m not in blocks or _widths(m)[1] not in hidden_widths]


def _output_layers(model: Module, blocks: Container[Module]) -> list[Module]:
    """What a Transformers model declares, and what is named so or else comes last."""
    declaring: list[Any] = [m for m in model.modules() if hasattr(m, "get_output_embeddings")]
    declared = [m.get_output_embeddings() for m in declaring]
    named = (module for name, module in model.named_modules() if _HEAD.search(name))
    heads = [layer for head in named for layer in head.modules() if layer not in blocks]
    if not heads:  # An autoencoder may define other layers after its decoder.
        decoders = [m for name, m in model.named_modules() if _DECODER.search(name)]
        last = (layer for whole in (model, *decoders) for layer in _last_layers(whole, blocks))
        heads = [part for layer in last for part in layer.modules()]
    return heads + [part for m in declared if isinstance(m, Module) for part in m.modules()]


def _role(
    modules: dict[str, Module], full: str, param: Tensor, blocks: dict[Module, str], is_outer: bool
) -> Role:
    # weight_norm and its like move `layer.weight` to `layer.parametrizations.weight.original`.
    path, _, leaf = _PARAMETRIZED.sub(r"\1", full).rpartition(".")
    owner = modules[path]
    name, kind = f"{blocks.get(owner, path)}.{leaf}", type(owner).__name__
    if hasattr(param, LINK):
        return Role.TABLE
    if sum(size > 1 for size in param.shape) < 2 or "bias" in leaf or "Norm" in kind:
        return Role.OTHER
    is_embedding = isinstance(owner, (nn.Embedding, nn.EmbeddingBag))
    if is_outer or is_embedding or "embed" in name.lower():
        return Role.OUTER
    if param.dim() == 3 and "Conv" not in kind:
        return Role.EXPERTS if re.search("expert|moe", full + kind, re.IGNORECASE) else Role.OTHER
    return Role.MATRIX if _WEIGHT.search(leaf) and not param.is_complex() else Role.OTHER


def of(model: Module, exclude: list[str]) -> Roles:
    """The trainable parameters, with their names. Those that match `exclude` count as outer."""
    if not isinstance(model, Module):
        raise TypeError(f"Muon.for_model: expected a torch.nn.Module, got {type(model).__name__}")
    modules = dict(model.named_modules(remove_duplicate=False))
    members = [
        (plain_name(model, full), param, full)
        for prefix, owner in modules.items()
        for full, param in owner.named_parameters(prefix, recurse=False)
    ]
    if lazy := [name for name, p, _ in members if nn.parameter.is_lazy(p)]:
        raise ValueError(f"Muon.for_model: {lazy[0]!r} has no shape yet; run a forward pass first")
    blocks = _names_in_blocks(model)
    layers = _output_layers(model, blocks)
    outer = {id(p) for layer in layers for p in layer.parameters(recurse=False)}
    for pattern in exclude:
        if not (matches := [p for name, p, _ in members if fnmatch.fnmatchcase(name, pattern)]):
            raise ValueError(f"Muon.for_model: no parameter's name matches {pattern!r}")
        outer.update(map(id, matches))
    chosen: dict[Tensor, tuple[str, Role]] = {}
    for name, param, full in members:
        role = _role(modules, full, param, blocks, id(param) in outer)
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
