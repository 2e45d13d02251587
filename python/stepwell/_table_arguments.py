"""Converts a table's settings, keys and rows to the types that the C++ library takes.

The values of settings are checked there, and not here.
"""

import contextlib
import dataclasses
import operator
from types import EllipsisType, ModuleType
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from stepwell import _native, rules
from stepwell import init as initializers
from stepwell.init import Constant, Normal, TruncatedNormal, Uniform
from stepwell.rules import Rule

Initializer = Constant | Uniform | Normal | TruncatedNormal
Duplicates = Literal["sum", "mean", "sequential"]
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


class _CommonOptions(TypedDict, total=False):
    init: Initializer
    seed: int
    min_count: int
    admit_probability: float
    max_rows: int | None


class Options(_CommonOptions, total=False):
    """The keyword arguments of `Table`, apart from `rule`."""

    dtype: str


class ModuleOptions(_CommonOptions, total=False):
    """The same for a module, where `dtype` would be taken for the type of its output."""

    row_dtype: str


def row_type(dtype: Any, argument: str = "dtype") -> _native.RowType:
    """From a type's name, or from PyTorch's or NumPy's object for it."""
    name = type_name(dtype) or ""
    if name not in _native.RowType.__members__:
        raise ValueError(f"{argument} must be 'float32' or 'bfloat16', got {dtype!r}")
    return _native.RowType[name]


def row_type_or_saved(dtype: Any) -> _native.RowType | None:
    """For a load, where None stands for the type that was saved."""
    return None if dtype is None else row_type(dtype)


def _named(argument: str, settings: Any, home: ModuleType) -> tuple[str, dict[str, Any]]:
    """The class name and the fields of a rule or an initializer, which must come from `home`."""
    name = type(settings).__name__
    if type(settings) is not getattr(home, name, None):
        raise TypeError(f"{argument} must be made by a class of {home.__name__}, got {settings!r}")
    values = dataclasses.asdict(settings)
    if "betas" in values:  # The library has a field for each.
        values["beta1"], values["beta2"] = values["betas"]
    return name, values


def settings_from(home: ModuleType, name: str, values: dict[str, Any]) -> Any:
    """The inverse of `_named`."""
    fields = dict(values)
    if "beta1" in fields:
        fields["betas"] = fields.pop("beta1"), fields.pop("beta2")
    return getattr(home, name)(**fields)


def whole(name: str, value: Any) -> int:
    """The argument `name` as an int that fits in 64 bits."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} is out of range: {value}")
    return operator.index(value)


def type_name(dtype: Any) -> str | None:
    """The name of an export's type, from that name or from PyTorch's or NumPy's object for it."""
    return None if dtype is None else getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")


def native_options(
    rule: Rule | None = None,
    init: Initializer | None = None,
    seed: int = 0,
    min_count: int = 1,
    admit_probability: float = 1.0,
    max_rows: int | None = None,
    dtype: str = "float32",
) -> _native.TableOptions:
    """The options for a new table."""
    if named_rule := None if rule is None else _named("rule", rule, rules):
        _native.check_first_rule(*named_rule)
    return _native.TableOptions(
        named_rule,
        _named("init", Normal() if init is None else init, initializers),
        operator.index(seed) % 2**64,
        whole("min_count", min_count),
        admit_probability,
        None if max_rows is None else whole("max_rows", max_rows),
        row_type(dtype),
    )


def may_refuse_keys(options: _native.TableOptions) -> bool:
    """Whether a key that has been pulled may be without a row."""
    return options.min_count > 1 or options.admit_probability < 1 or bool(options.max_rows)


def native_changes(
    max_rows: int | EllipsisType | None,
    min_count: int | EllipsisType,
    admit_probability: float | EllipsisType,
) -> _native.TableChanges:
    """The arguments of `configure`, where `...` stands for a setting that stays as it is."""
    changes = _native.TableChanges()
    if max_rows is not ...:
        changes.max_rows = changes.NO_LIMIT if max_rows is None else whole("max_rows", max_rows)
    if min_count is not ...:
        changes.min_count = whole("min_count", min_count)
    if admit_probability is not ...:
        if not hasattr(admit_probability, "__float__"):
            raise TypeError(f"admit_probability must be a number, got {admit_probability!r}")
        changes.admit_probability = float(admit_probability)
    return changes


def keeping_nulls(values: Any) -> Any:
    """An Arrow column or table that has nulls, as lists with None for them. Else `values` itself.

    `np.asarray` gives a null in a dictionary-encoded column some other row's value.
    """
    if not hasattr(values, "to_pylist"):
        return values
    if not hasattr(values, "columns"):
        return values.to_pylist() if getattr(values, "null_count", 0) else values
    if any(column.null_count for column in values.columns):
        return list(zip(*(column.to_pylist() for column in values.columns), strict=True))
    return values


def _from_dlpack(values: Any) -> NDArray[Any]:
    """Some libraries' own conversions give the bits of a type that NumPy lacks, as integers."""
    values = values.detach() if hasattr(values, "detach") else values
    with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
        return np.from_dlpack(values)
    with contextlib.suppress(BufferError, RuntimeError, TypeError):
        return _native.widen_floats(values.__dlpack__())
    if "float" in str(getattr(values, "dtype", "")).lower():  # As on a GPU.
        return np.asarray(values.astype("float32"))
    return np.asarray(values)


def _holds_foreign_arrays(values: Any) -> bool:
    while isinstance(values, list | tuple) and values:
        values = values[0]
    return hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray)


def lacks_storage(tensor: Any) -> bool:
    """Whether some elements of a strided PyTorch tensor lie beyond the end of its storage."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    return bool(tensor.numel() and tensor.untyped_storage().nbytes() < (last + 1) * tensor.itemsize)


def _as_array(name: str, values: Any) -> NDArray[Any]:
    """`np.asarray`, made safe for other libraries' arrays without importing those libraries."""
    if isinstance(values, np.ndarray):
        return np.asarray(values)
    if isinstance(values, list | tuple) and _holds_foreign_arrays(values):
        return np.stack([_as_array(name, each) for each in values])
    if not hasattr(values, "untyped_storage"):
        values = keeping_nulls(values)
        return _from_dlpack(values) if hasattr(values, "__dlpack__") else np.asarray(values)
    tensor = values.detach()
    # PyTorch would hand NumPy a pointer into memory that is no longer there.
    if str(tensor.layout) == "torch.strided" and not tensor.is_nested and lacks_storage(tensor):
        raise TypeError(f"{name} is a tensor whose storage has been freed or shrunk")
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return np.asarray((tensor.float() if is_narrow else tensor).resolve_neg().cpu())


def as_keys(keys: Any) -> NDArray[np.int64]:
    """Integers of any type as a contiguous int64 array. A uint64 keeps its bits."""
    if type(keys) is np.ndarray and keys.dtype is _INT64 and keys.flags.carray:
        return keys
    keys = keeping_nulls(keys)
    array = _as_array("keys", keys)
    if array.dtype.kind in "fO" and not (hasattr(keys, "dtype") or _holds_foreign_arrays(keys)):
        # NumPy makes floats of an empty list, and of one with both negative and uint64 integers.
        items = np.asarray(keys, dtype=object)
        if all(isinstance(key, (int, np.integer)) for key in items.flat):
            for key in items.flat:
                if not -(2**63) <= key < 2**64:
                    raise ValueError(f"keys must fit in 64 bits, got {key}")
            unsigned = [int(key) % 2**64 for key in items.flat]
            array = np.array(unsigned, np.uint64).reshape(items.shape)
    if array.dtype.kind not in "iu":
        raise TypeError(f"keys must be integers, got {array.dtype}")
    if array.dtype == np.uint64:
        array = array.view(np.int64)
    return np.require(array, np.int64, ["C", "A"])


def in_key_order(keys: NDArray[np.int64], by_shard: list[NDArray[Any]]) -> NDArray[Any]:
    """Joins the shards' answers, each for its own share of `keys`, in the shape of `keys`."""
    answers = np.empty(keys.shape, by_shard[0].dtype)
    answers.flat[_native.split_keys(keys, len(by_shard))[0]] = np.concatenate(by_shard)
    return answers


def as_factors(factors: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """One number or an array of this shape, as a float32 array of this shape."""
    array = _as_array("factors", factors)
    return as_floats("factors", np.full(shape, array) if array.ndim == 0 else array, shape)


def as_floats(name: str, values: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """The argument `name`, which must have this shape, as a contiguous float32 array."""
    is_ready = type(values) is np.ndarray and values.dtype is _FLOAT32 and values.flags.carray
    array: NDArray[Any] = values if is_ready else _as_array(name, values)
    # The narrow floats of ml_dtypes, which JAX uses, are of no kind that NumPy knows.
    if array.dtype.kind not in "fiu" and "float" not in array.dtype.name:
        raise TypeError(f"{name} must be real numbers, got {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array if is_ready else np.require(array, np.float32, ["C", "A"])
