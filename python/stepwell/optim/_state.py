"""A parameter's state: its keys, and making it from nothing or from any other form.

Which tensors there are follows from the rule's declaration in C++, as a `StateSpec`. Each encoding
has a key of its own, so a tool that casts state to the parameter's dtype cannot make one pass for
another.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell import _native
from stepwell._native import DType, MomentSpec, StateSpec
from stepwell._tensors import is_dtensor, local, placed_like, readable
from stepwell.optim._options import native_dtype

State = dict[str, Any]
_Decode = Callable[[], Tensor]

REMAINDER = "master_remainder"
_MASTER_KEYS = {DType.int16: REMAINDER, DType.float32: "master_weight"}
MASTER_KEYS = frozenset(_MASTER_KEYS.values())

# Values of the weight, in 32 bits or more: its moving average, and schedule-free's y in eval mode.
AVERAGE, TRAINING_POINT = "ema", "y"

# What follows a moment's name in the keys of its values and of its scales.
_FULL_SIZE = ("", None)
SCALES_SUFFIX = "_scales"
_COMPACT = {DType.bfloat16: ("_bf16", None), DType.int8: ("_int8", SCALES_SUFFIX)}

_FLOAT32_COUNTS_TO = 2**24


class _Moment(NamedTuple):
    """This rank's part of a moment, in any encoding."""

    values: Tensor
    scales: Tensor | None = None


def _torch_dtype(dtype: DType) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype.name)
    return result


def _keys_with(name: str, suffixes: tuple[str, str | None]) -> tuple[str, str | None]:
    # Interned, so that the step's lookups compare addresses and not thousands of equal strings.
    values, scales = suffixes
    return sys.intern(name + values), scales and sys.intern(name + scales)


def _moment_keys(moment: MomentSpec) -> tuple[str, str | None]:
    return _keys_with(moment.name, _COMPACT.get(moment.dtype, _FULL_SIZE))


def keys_of(spec: StateSpec) -> list[str | None]:
    """Step, master, and each moment's values and scales. None where there is no such tensor."""
    keys = ["step" if spec.counts_steps else None, _MASTER_KEYS.get(spec.master_dtype)]
    for moment in spec.moments:
        keys += _moment_keys(moment)
    return keys


def moment_name(key: str) -> str:
    """torch.optim's key for the moment that `key` holds a part of. Any other key is returned."""
    suffixes = (suffix for pair in _COMPACT.values() for suffix in pair if suffix)
    return next((key.removesuffix(each) for each in suffixes if str(key).endswith(each)), key)


def is_part_of_8_bit_moment(key: str) -> bool:
    return key.removeprefix(moment_name(key)) in _COMPACT[DType.int8]


def widened(
    state: Mapping[str, Any], spec: StateSpec, run: Callable[[Tensor, _Decode], Any] | None = None
) -> State:
    """The state with bf16 in place of 8-bit moments, whose blocks cannot be cut or joined.

    It loses nothing. `run(values, decode)` may put something else in the place of `decode()`.
    """
    result = dict(state)
    for moment in spec.moments:
        values_key, scales_key = _keys_with(moment.name, _COMPACT[DType.int8])
        if isinstance(values := state.get(values_key), Tensor):
            parts = {key: result.pop(key) for key in (values_key, scales_key) if key in result}
            decode = functools.partial(_decoded, moment, parts, values)
            key = _keys_with(moment.name, _COMPACT[DType.bfloat16])[0]
            if key in result:
                raise _two_encodings(moment.name)
            result[key] = run(values, decode) if run else decode()
    return result


def _decoded(spec: MomentSpec, parts: State, like: Tensor) -> Tensor:
    given = _take_moment(dict(parts), spec.name, like)
    assert given is not None
    return _encode_moment(spec, given, like, DType.bfloat16).values


def _two_encodings(name: str) -> ValueError:
    return ValueError(f"{name} is there in two encodings; remove the stale one")


def of_handle() -> State:
    """A table keeps its own state, but distributed checkpoints want some for every parameter."""
    return {"table": torch.ones((), device="cpu")}


def _is_only_master(state: Mapping[str, Any]) -> bool:
    """Such is the state that `load_master_state_dict` gives a frozen weight."""
    return bool(state) and state.keys() <= MASTER_KEYS


def leftover_master(state: Mapping[str, Any], param: Tensor) -> DType:
    """The type of the master that an fp32 or fp64 weight has from when it was 16-bit, or none."""
    is_wide = param.dtype in (torch.float32, torch.float64)
    found = (dtype for dtype, key in _MASTER_KEYS.items() if is_wide and key in state)
    return next(found, DType.none)


def loses_master(state: Mapping[str, Any], spec: StateSpec) -> bool:
    """Whether `state` has the master of a bf16 weight and `spec` an fp16 one's, or the reverse."""
    key = _MASTER_KEYS.get(spec.master_dtype)
    return bool(key and key not in state and MASTER_KEYS & state.keys())


def is_spoiled(key: str, dtype: torch.dtype) -> bool:
    """Whether it is a master that was cast to its weight's dtype, as torch.optim's load does."""
    return key in MASTER_KEYS and dtype in (torch.bfloat16, torch.float16)


def master_of(state: Mapping[str, Any], dtype: DType, param: Tensor) -> Tensor | None:
    """This rank's part of the master of this type. None if a cast has destroyed its meaning."""
    key = _MASTER_KEYS.get(dtype, "")
    master = state.get(key)
    if not isinstance(master, Tensor) or is_spoiled(key, master.dtype):
        return None
    return _local_values(key, master, param).to(_torch_dtype(dtype))


def own_part(whole: Tensor, param: Any) -> Tensor:
    """A DTensor like `param`, with this rank's elements of `whole`. It sends no message."""
    spread = sys.modules["torch.distributed.tensor"].distribute_tensor
    part: Tensor = spread(whole.detach(), param.device_mesh, param.placements, src_data_rank=None)
    return part


def _local_values(key: str, value: object, param: Tensor) -> Tensor:
    """This rank's part of a tensor that is shaped like the weight, dense and on its device."""
    if not isinstance(value, Tensor) or value.is_nested or value.shape != param.shape:
        shaped = isinstance(value, Tensor) and not value.is_nested
        found = list(value.shape) if shaped else type(value).__name__  # type: ignore[attr-defined]
        raise ValueError(f"{key} must have the weight's shape {list(param.shape)}, got {found}")
    if is_dtensor(param) and not is_dtensor(value):
        value = own_part(readable(key, value).to_dense(), param)
    # torch.optim.SGD keeps the buffer of a sparse gradient sparse.
    return readable(key, local(placed_like(value, param))).to_dense().to(local(param).device)


def _empty_like(param: Tensor, dtype: DType) -> Tensor:
    layout = torch.contiguous_format if dtype == DType.int8 else torch.preserve_format
    tensor = torch.empty_like(param, dtype=_torch_dtype(dtype), memory_format=layout)
    if type(own := local(tensor)) is Tensor and own.is_cpu:
        _native.prefer_huge_pages(own.data_ptr(), own.nbytes)
    return tensor


def _is_own(values: Tensor | None, own: object, dtype: torch.dtype) -> bool:
    """Whether `values` is the very tensor that the parameter has, which then needs no copy."""
    if values is None or not isinstance(own, Tensor):
        return False
    own = local(own)
    return (
        values.dtype == own.dtype == dtype
        and values.device == own.device
        and _native.is_plain_tensor(own)
        and (values is own or values.is_set_to(own))
    )


def _take_moment(state: State, name: str, param: Tensor) -> _Moment | None:
    """Removes a moment from `state`, in whichever encoding it has."""
    found = None
    for suffixes in (_FULL_SIZE, *_COMPACT.values()):
        values_key, scales_key = _keys_with(name, suffixes)
        values = state.pop(values_key, None)
        scales = state.pop(scales_key, None) if scales_key else None
        if values is None:
            continue
        if found:
            raise _two_encodings(name)
        values = _local_values(values_key, values, param)
        if scales_key:
            if values.dtype != torch.int8 or not isinstance(scales, Tensor):
                raise ValueError(f"{values_key} must be int8 and come with {scales_key}")
            scales = readable(scales_key, scales).to(values.device)
        found = _Moment(values, scales)
    return found


def _encode_moment(spec: MomentSpec, given: _Moment, param: Tensor, dtype: DType) -> _Moment:
    """A copy of `given` in `dtype`, laid out and placed like the weight."""
    values, scales = given
    if values.is_complex() and not param.is_complex():
        raise ValueError(f"{spec.name} is complex, but its weight is not")
    copy, copy_scales = _empty_like(param, dtype), None
    own = local(copy)
    if scales is None and (dtype not in _COMPACT or values.dtype == copy.dtype):
        own.copy_(values)
    elif copy.dtype not in (torch.float32, torch.bfloat16, torch.int8):
        own.copy_(_encode_moment(spec, given, values, DType.float32).values)
    else:
        if dtype == DType.int8:
            blocks = -(-own.numel() // _native.ELEMENTS_PER_SCALE)
            copy_scales = torch.empty(blocks, dtype=torch.float32, device=own.device)
        if scales is None and values.dtype != torch.bfloat16:
            values = values.float()
        _native.convert_moment(spec, values, scales, own, copy_scales)
    return _Moment(copy, copy_scales)


def _conform_moment(
    spec: MomentSpec, given: _Moment | None, param: Tensor, own: Mapping[str, Any]
) -> State:
    values_key, scales_key = _moment_keys(spec)
    if (
        given
        and _is_own(given.values, own.get(values_key), _torch_dtype(spec.dtype))
        and (not scales_key or _is_own(given.scales, own.get(scales_key), torch.float32))
    ):
        return {key: own[key] for key in (values_key, scales_key) if key}
    encoded = _encode_moment(spec, given or _initial_values(spec, local(param)), param, spec.dtype)
    return {values_key: encoded.values} | ({scales_key: encoded.scales} if scales_key else {})


def conform_weight_copy(key: str, given: object, param: Tensor, own: Mapping[str, Any]) -> Any:
    """Some values of the weight, in the type of its arithmetic."""
    values = _local_values(key, given, param)
    dtype = torch.promote_types(param.dtype, torch.float32)
    if _is_own(values, own.get(key), dtype):
        return own[key]
    copy = _empty_like(param, native_dtype(dtype))
    local(copy).copy_(values)
    return copy


def _initial_values(moment: MomentSpec, param: Tensor) -> _Moment:
    value = complex(moment.initial, moment.initial) if param.is_complex() else moment.initial
    dtype = torch.promote_types(param.dtype, torch.float32)
    return _Moment(torch.full((), value, dtype=dtype, device=param.device).expand(param.shape))


def _step_tensor(count: Any, param: Tensor) -> Tensor:
    """In float32, as in PyTorch, while that can count. On a GPU the host cannot see when it no
    longer can, so there it is float64 from the start."""
    count = float(readable("step", local(count)) if isinstance(count, Tensor) else count)
    small = count < _FLOAT32_COUNTS_TO and not param.is_cuda
    return torch.full(
        (), count, dtype=torch.float32 if small else torch.float64, device=param.device
    )


def _check_complete(spec: StateSpec, moments: list[_Moment | None], has_step: bool) -> None:
    """State that has begun must have all that its rule has needed from the first step on."""
    pairs = zip(spec.moments, moments, strict=True)
    missing = [moment.name for moment, found in pairs if not (found or moment.may_start_late)]
    if spec.counts_steps and not (has_step or spec.count_may_start_late):
        missing.append("step")
    if missing and (has_step or any(moments)):
        raise ValueError(f"{' and '.join(sorted(missing))} must be in the state too")


def lost_moments(state: Mapping[str, Any], spec: StateSpec) -> str:
    """Names the moments that may start late, and that `state` lacks though it has steps."""
    late = [moment.name for moment in spec.moments if moment.may_start_late]
    lost = [name for name in late if not any(key.startswith(name) for key in state)]
    return " or ".join(lost) if "step" in state else ""


@torch.no_grad()
def conform(
    given: Mapping[str, Any], param: Tensor, spec: StateSpec, own: Mapping[str, Any]
) -> State:
    """The state `given` in the form of `spec`. Keys that are not ours stay as they are.

    Tensors are copied, except those that are already in `own`, the parameter's present state. A
    DTensor's state may be given whole, in plain tensors. A frozen weight that has only a master
    gets no more.
    """
    rest = dict(given)
    narrow = [value for key, value in rest.items() if is_part_of_8_bit_moment(str(key))]
    if is_dtensor(param) and not any(map(is_dtensor, narrow)):  # Their blocks span the shards.
        rest = widened(rest, spec)
    step = rest.pop("step", None)
    moments = [_take_moment(rest, moment.name, param) for moment in spec.moments]
    _check_complete(spec, moments, step is not None)

    new: State = {}
    is_frozen = not param.requires_grad and param.grad is None
    if not (is_frozen and _is_only_master(given)):
        if spec.counts_steps or step is not None:
            # torch.optim.SGD keeps no count: its first step is the one that finds no buffer.
            restart = step is None or (bool(moments) and not any(moments))
            new["step"] = _step_tensor(any(moments) if restart else step, local(param))
        for moment, found in zip(spec.moments, moments, strict=True):
            new |= _conform_moment(moment, found, param, own)

    for name in (name for name in (AVERAGE, TRAINING_POINT) if name in rest):
        new[name] = conform_weight_copy(name, rest.pop(name), param, own)

    dtype = leftover_master(rest, param) if spec.master_dtype == DType.none else spec.master_dtype
    if key := _MASTER_KEYS.get(dtype):
        master = master_of(rest, dtype, param)
        if _is_own(master, own.get(key), _torch_dtype(dtype)):
            new[key] = own[key]
        else:
            # Zeros are a fresh master of either kind: the live weight wins where they disagree.
            new[key] = _empty_like(param, dtype).zero_()
            if master is not None:
                local(new[key]).copy_(master)
    return new | {key: value for key, value in rest.items() if key not in _MASTER_KEYS.values()}
