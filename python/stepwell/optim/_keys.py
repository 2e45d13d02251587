"""The keys of a parameter's state.

Which tensors there are follows from the rule's declaration in C++, as a `StateSpec`. Each encoding
has a key of its own, so a tool that casts state to the parameter's dtype cannot make one pass for
another.
"""

import functools
import sys

import torch

from stepwell._native import DType

REMAINDER, WHOLE_MASTER = "master_remainder", "master_weight"
MASTERS = {DType.int16: REMAINDER, DType.float32: WHOLE_MASTER}  # Of bf16 and of fp16 weights.
# Of the bf16 weight and its remainder as the optimizer last wrote them. 0 stands for unknown.
CHECKSUM = "master_checksum"
OF_MASTERS = frozenset({REMAINDER, WHOLE_MASTER, CHECKSUM})

# Values of the weight, in 32 bits or more: its moving average, and schedule-free's y in eval mode.
AVERAGE, TRAINING_POINT = "ema", "y"

# What follows a moment's name in the keys of its values and of its scales.
_FULL_SIZE = ("", None)
SCALES_SUFFIX = "_scales"
COMPACT = {DType.bfloat16: ("_bf16", None), DType.int8: ("_int8", SCALES_SUFFIX)}
ENCODINGS = (DType.float32, *COMPACT)


@functools.cache
def of_moment(name: str, dtype: DType) -> tuple[str, str | None]:
    """The keys of its values and of its scales."""
    values, scales = COMPACT.get(dtype, _FULL_SIZE)
    # Interned, so that the step's lookups compare addresses and not thousands of equal strings.
    return sys.intern(name + values), scales and sys.intern(name + scales)


@functools.lru_cache
def moment_name(key: str) -> str:
    """torch.optim's key for the moment that `key` holds a part of. Any other key is returned."""
    suffixes = (suffix for pair in COMPACT.values() for suffix in pair if suffix)
    return next((key.removesuffix(each) for each in suffixes if key.endswith(each)), key)


def is_spoiled(key: str, dtype: torch.dtype) -> bool:
    """Whether it belongs to a master, and torch.optim's load has cast it to the weight's dtype."""
    if key == CHECKSUM:
        return dtype != torch.int64
    return key in OF_MASTERS and dtype in (torch.bfloat16, torch.float16)
