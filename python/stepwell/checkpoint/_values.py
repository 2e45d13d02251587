"""Python values as JSON, with their tensors set aside. Decoding runs no code that a file names.

None, bools, ints, finite floats, strings and lists stand for themselves. All else is an object with
one key, its kind. A user's dict is one of these too, so no user's data can pass for a kind.
"""

import base64
import collections
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._tensors import is_dtensor
from stepwell.checkpoint._blocks import name_of_dtype
from stepwell.optim._checkpoint import Deferred

# A value as parsed JSON, which names its tensors and does not hold them.
Encoded = Any

_MAX_DEPTH = 100
_PLAIN = {type(None), bool, int, float, str}

_COLLECTIONS: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,  # MultiStepLR has one.
}
_KIND_OF = {python_type: kind for kind, python_type in (_COLLECTIONS | _MAPPINGS).items()}


DTYPES = {
    name_of_dtype(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.qint", "torch.quint"))
}


class Encoder:
    """Gives one rank's values as JSON text, and collects their tensors under labels.

    Its time and memory follow the length of the text, and it stops once that is past the limit.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Deferred] = {}
        self._labels: dict[int, tuple[object, str]] = {}  # By id(), to store tied weights once.
        self._bytes = 0
        self._parts: list[str] = []  # Of the text of the value in hand.
        self._path: list[object] = []  # The keys that lead to the item in hand.
        # By id() and depth: large containers, with their parts. A list may occur many times over.
        self._seen: dict[tuple[int, int], tuple[object, slice]] = {}

    def encode(self, value: Any, where: str) -> str:
        """Raises for a value that would not come back as it is, such as an object of a subclass."""
        self._parts, self._path, self._seen = [], [], {}
        self._add(value, where)
        return "".join(self._parts)

    def _count(self, text: str) -> str:
        self._bytes += len(text)
        if self._bytes > _native.MAX_MANIFEST_BYTES:
            raise ValueError(
                f"checkpoint.save: {self._path[0]} takes the manifest past its limit of "
                f"{_native.MAX_MANIFEST_BYTES} bytes; put large data into tensors or arrays"
            )
        return text

    def _put(self, text: str) -> None:
        self._parts.append(self._count(text))

    def _where(self) -> str:
        return "/".join(map(str, self._path))

    def _label(self, tensor: Tensor | Deferred) -> str:
        if id(tensor) not in self._labels:
            label = self._where().encode(errors="backslashreplace").decode()  # For safetensors.
            while label in self.tensors:
                label += f"'{len(self.tensors)}"
            if isinstance(tensor, Tensor):
                self.tensors[label] = Deferred(tensor, lambda: tensor, tensor.dtype)
            else:
                self.tensors[label] = tensor
            self._labels[id(tensor)] = tensor, self._count(label)
        return self._labels[id(tensor)][1]

    def _add(self, value: Any, key: object) -> None:
        self._path.append(key)
        depth, is_container = len(self._path), type(value) is list or type(value) in _KIND_OF
        if is_container and depth > _MAX_DEPTH:
            raise ValueError(
                f"checkpoint.save: {self._where()[:60]}... contains itself, or has over "
                f"{_MAX_DEPTH} levels"
            )
        first, before = len(self._parts), self._bytes
        if not is_container:
            self._add_other(value)
        elif seen := self._seen.get((id(value), depth)):
            self._put("".join(self._parts[seen[1]]))
        else:
            self._add_container(value)
            if self._bytes - before > 256:
                self._seen[id(value), depth] = value, slice(first, len(self._parts))
        self._path.pop()

    def _add_container(self, value: Any) -> None:
        kind = _KIND_OF.get(type(value))
        self._put(f'{{"{kind}":[' if kind else "[")
        if kind in _MAPPINGS:
            for index, (key, item) in enumerate(value.items()):
                self._put(",[" if index else "[")
                self._add(key, "key")
                self._put(",")
                self._add(item, key)
                self._put("]")
        elif _are_numbers(value):
            self._put(json.dumps(list(value))[1:-1])
        else:
            for index, item in enumerate(value):
                if index:
                    self._put(",")
                self._add(item, index)
        self._put("]}" if kind else "]")

    def _add_other(self, value: Any) -> None:
        if type(value) in _PLAIN and (type(value) is not float or math.isfinite(value)):
            self._put(json.dumps(value))
        else:
            kind, content = self._kind_and_content(value)
            self._put(f'{{"{kind}":')
            self._add(content, "parts")
            self._put("}")

    def _kind_and_content(self, value: Any) -> tuple[str, Any]:
        kind = type(value)
        if kind is float:
            return "float", repr(value)
        if kind is bytes:
            return "bytes", base64.b64encode(value).decode()
        if kind is complex:
            return "complex", [value.real, value.imag]
        if kind is torch.dtype and value in DTYPES.values():
            return "dtype", name_of_dtype(value)
        if kind is torch.device:
            return "device", str(value)
        if isinstance(value, Tensor) and not is_dtensor(value) and value.is_sparse:
            # With its duplicates, in their order: summing them would change later roundings.
            parts = _torch_private.sparse_parts(value.detach())
            return "sparse", [*parts, value.shape, value.is_coalesced()]
        if isinstance(value, Tensor | Deferred):
            return "tensor", self._label(value)
        if (kind is np.ndarray or isinstance(value, np.generic)) and _fits_a_tensor(value.dtype):
            tensor = torch.from_numpy(np.require(value, requirements=["C", "W"]))
            return "array" if kind is np.ndarray else "scalar", self._label(tensor)
        found = f"NumPy {value.dtype} data" if kind is np.ndarray else f"a {kind.__qualname__}"
        raise TypeError(
            f"checkpoint.save: {self._where()} is {found}, which cannot be stored without "
            "pickling; convert it to numbers, strings, lists, dicts or tensors"
        )


def _are_numbers(items: Iterable[Any]) -> bool:
    """Whether JSON has a number for each, so that one call can write them all."""
    types = set(map(type, items))
    return types <= {int} or (types == {float} and math.isfinite(sum(items)))


def _fits_a_tensor(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and dtype.name in DTYPES


def label_of(encoded: Encoded) -> str | None:
    """The label, if this is a dense tensor."""
    label = encoded.get("tensor") if isinstance(encoded, dict) else None
    return label if isinstance(label, str) else None


class MalformedError(ValueError):
    """The JSON is nothing that `Encoder` writes."""


def _sparse(indices: Tensor, values: Tensor, shape: torch.Size, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, check_invariants=True, is_coalesced=coalesced
    )


# Each makes a value from the decoded content of its object.
_MAKERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    **{kind: lambda pairs, make=make: make(dict(pairs)) for kind, make in _MAPPINGS.items()},
    "float": {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}.__getitem__,
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "complex": lambda parts: complex(*parts),
    "dtype": DTYPES.__getitem__,
    "device": lambda text: torch.device(str(text)),
    "sparse": lambda parts: _sparse(*parts),
}
_FROM_TENSOR: dict[str, Callable[[Any], Any]] = {
    "tensor": lambda tensor: tensor,
    "array": lambda tensor: tensor.numpy(),
    "scalar": lambda tensor: tensor.numpy()[()],
}


def decode(encoded: Encoded, read: Callable[[str], Tensor], depth: int = 0) -> Any:
    """`read` gives the tensor with a label."""
    if depth > 3 * (_MAX_DEPTH + 1):  # A level of dicts takes three of JSON.
        raise MalformedError("a value has too many levels")
    if isinstance(encoded, list):
        if set(map(type, encoded)) <= _PLAIN:
            return encoded
        return [decode(item, read, depth + 1) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    kind, content = next(iter(encoded.items()), ("", None))
    if kind in _FROM_TENSOR and isinstance(content, str):
        make, content = _FROM_TENSOR[kind], read(content)
    elif kind in _MAKERS:
        make, content = _MAKERS[kind], decode(content, read, depth + 1)
    else:
        raise MalformedError(f"it has a value of the unknown kind {kind!r}")
    try:
        return make(content)
    except (TypeError, ValueError, KeyError, IndexError, OverflowError, RuntimeError) as error:
        raise MalformedError(f"it has a bad value of the kind {kind!r} ({error})") from None
