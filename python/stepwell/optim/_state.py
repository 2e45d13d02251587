"""Makes a parameter's state from nothing, or from any other form of it."""

import cmath
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell import _native
from stepwell._native import DType, MomentSpec, StateSpec, empty_like, is_own
from stepwell._tensors import is_dtensor, local, own_part, placed_like, readable
from stepwell.optim import _keys
from stepwell.optim._options import native_dtype

State = dict[str, Any]

_FLOAT32_COUNTS_TO = 2**24
_promoted = functools.cache(torch.promote_types)


class Moment(NamedTuple):
    """This rank's part of a moment, in any encoding."""

    values: Tensor
    scales: Tensor | None = None


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype.name)
    return result


def widened(
    state: Mapping[str, Any],
    spec: StateSpec,
    run: Callable[[Tensor, Callable[[], Tensor]], Any] = lambda _, decode: decode(),
) -> State:
    """The state with bf16 in place of 8-bit moments, whose blocks cannot be cut or joined.

    It loses nothing. `run(values, decode)` may put something else in the place of `decode()`.
    """
    result = dict(state)
    for moment in spec.moments:
        keys = _keys.of_moment(moment.name, DType.int8)
        if isinstance(values := state.get(keys[0]), Tensor):
            parts = {key: result.pop(key) for key in keys if key in result}
            key = _keys.of_moment(moment.name, DType.bfloat16)[0]
            if key in result and not is_tripwire(result[key], values):
                raise _two_encodings(moment.name)
            result[key] = run(values, functools.partial(_decoded, moment, parts, values))
    return result


def _decoded(spec: MomentSpec, parts: State, like: Tensor) -> Tensor:
    given = _take_moment(dict(parts), spec.name, like)
    assert given is not None
    return encoded(spec, given, like, DType.bfloat16).values


def _two_encodings(name: str) -> ValueError:
    return ValueError(f"{name} is there in two encodings; remove the stale one")


def master_in(state: Mapping[str, Any], dtype: DType, param: Tensor) -> Tensor | None:
    """This rank's part of the master of this type. None if a cast has destroyed its meaning."""
    key = _keys.MASTERS.get(dtype, "")
    master = state.get(key)
    if not isinstance(master, Tensor) or _keys.is_spoiled(key, master.dtype):
        return None
    return _local_values(key, master, param).to(torch_dtype(dtype))


def checksum_in(state: Mapping[str, Any], param: Tensor) -> Tensor | None:
    """None too if a step would not have kept it up to date."""
    found = state.get(_keys.CHECKSUM)
    if not isinstance(found, Tensor) or _keys.is_spoiled(_keys.CHECKSUM, found.dtype):
        return None
    return found if found.device == local(param).device else None


def is_unset(values: Tensor) -> bool:
    """NaN throughout marks a copy of the weight that only holds a place in a state dict."""
    own = local(values)
    first = own[(0,) * own.dim()].item() if own.numel() else 0
    return cmath.isnan(first) and bool(own.isnan().all())


def _local_values(key: str, value: object, param: Tensor) -> Tensor:
    """This rank's part of a tensor that is shaped like the weight, dense and on its device."""
    if not isinstance(value, Tensor) or value.is_nested or value.shape != param.shape:
        shaped = isinstance(value, Tensor) and not value.is_nested
        found = list(value.shape) if shaped else type(value).__name__  # type: ignore[attr-defined]
        raise ValueError(f"{key} must have the weight's shape {list(param.shape)}, got {found}")
    if is_dtensor(param) and not is_dtensor(value):
        value = own_part(readable(key, value).to_dense(), param)
    own, device = readable(key, local(placed_like(value, param))), local(param).device
    # torch.optim.SGD keeps the buffer of a sparse gradient sparse.
    is_ready = own.layout == torch.strided and own.device == device
    return own if is_ready else own.to_dense().to(device)


def _take_moment(state: State, name: str, param: Tensor) -> Moment | None:
    """Removes a moment from `state`, in whichever encoding it has."""
    found = None
    for encoding in _keys.ENCODINGS if state else ():
        values_key, scales_key = _keys.of_moment(name, encoding)
        values = state.pop(values_key, None)
        scales = state.pop(scales_key, None) if scales_key else None
        if values is None or is_tripwire(values, param):
            continue
        if found:
            raise _two_encodings(name)
        values = _local_values(values_key, values, param)
        if scales_key:
            if values.dtype != torch.int8 or not isinstance(scales, Tensor):
                raise ValueError(f"{values_key} must be int8 and come with {scales_key}")
            scales = readable(scales_key, scales).to(values.device)
        found = Moment(values, scales)
    return found


def tripwire(param: Tensor) -> Tensor:
    """Holds the key of a moment that is there in another encoding. Whoever uses it fails."""
    return torch.empty((0,) * (param.dim() + 1), device=local(param).device)


def is_tripwire(value: object, param: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dim() == param.dim() + 1 and value.numel() == 0


def _empty_moment(param: Tensor, dtype: DType) -> Moment:
    values = empty_like(param, dtype)
    if dtype != DType.int8:
        return Moment(values)
    blocks = -(-local(values).numel() // _native.ELEMENTS_PER_SCALE)
    return Moment(values, local(values).new_empty(blocks, dtype=torch.float32))


def encoded(spec: MomentSpec, given: Moment, param: Tensor, dtype: DType) -> Moment:
    """A copy of `given` in `dtype`, laid out and placed like the weight."""
    values, scales = given
    if values.is_complex() and not param.is_complex():
        raise ValueError(f"{spec.name} is complex, but its weight is not")
    copy, copy_scales = _empty_moment(param, dtype)
    own = local(copy)
    if scales is None and (dtype not in _keys.COMPACT or values.dtype == copy.dtype):
        own.copy_(values)
    elif dtype not in _keys.ENCODINGS:
        own.copy_(encoded(spec, given, values, DType.float32).values)
    else:
        is_narrowed = dtype == DType.int8 and values.element_size() > 2 and any(values.stride())
        if is_narrowed and not values.isfinite().all():
            raise ValueError(
                f"{spec.name} has an element that is not finite, which in 8 bits would freeze "
                "its neighbours; set it to zero, or use another state_dtype"
            )
        if scales is None and values.dtype != torch.bfloat16:
            values = values.float()
        _native.convert_moment(spec, values, scales, own, copy_scales)
    return Moment(copy, copy_scales)


def _moment(spec: MomentSpec, given: Moment | None, param: Tensor, own: Mapping[str, Any]) -> State:
    values_key, scales_key = _keys.of_moment(spec.name, spec.dtype)
    if (
        given
        and is_own(given.values, own.get(values_key), spec.dtype)
        and (not scales_key or is_own(given.scales, own.get(scales_key), DType.float32))
    ):
        return {key: own[key] for key in (values_key, scales_key) if key}
    if given or spec.initial:
        new = encoded(spec, given or _initial_values(spec, local(param)), param, spec.dtype)
    else:  # Zero has no set bit in any encoding.
        new = _empty_moment(param, spec.dtype)
        for tensor in new if scales_key else new[:1]:
            local(tensor).zero_()
    return {values_key: new.values} | ({scales_key: new.scales} if scales_key else {})


def _model_of(moment: MomentSpec, param: Any, given: object) -> Tensor:
    """What a moment is shaped and placed like: the weight, unless it is kept by row or by column.

    Ranks that split a matrix each keep the moments of all its rows and columns.
    """
    if moment.is_like_weight:
        return param  # type: ignore[no-any-return]
    shape, own = torch.Size(moment.shape(list(param.shape))), local(param)
    if isinstance(given, Tensor) and given.shape != shape:
        raise ValueError(f"{moment.name} must have shape {list(shape)}, got {list(given.shape)}")
    model = own.new_empty(moment.shape([*own.shape[:-2], *param.shape[-2:]]))
    if not is_dtensor(param):
        return model
    spread = sys.modules["torch.distributed.tensor"]
    placements = [
        each if getattr(each, "dim", param.dim()) < param.dim() - 2 else spread.Replicate()
        for each in param.placements
    ]
    stride = torch.empty(shape, device="meta").stride()
    result: Tensor = spread.DTensor.from_local(
        model, param.device_mesh, placements, shape=shape, stride=stride
    )
    return result.to(own.device)  # An offloaded weight is not on its mesh's device.


def _initial_values(moment: MomentSpec, param: Tensor) -> Moment:
    value = complex(moment.initial, moment.initial) if param.is_complex() else moment.initial
    dtype = torch.promote_types(param.dtype, torch.float32)
    return Moment(torch.full((), value, dtype=dtype, device=param.device).expand(param.shape))


def wide_dtype(param: Tensor) -> DType:
    """The type of the weight's arithmetic."""
    return native_dtype(_promoted(param.dtype, torch.float32))


def _kept_or_copied(values: Tensor, own: Any, param: Tensor, dtype: DType) -> Any:
    if is_own(values, own, dtype):
        return own
    copy = empty_like(param, dtype)
    local(copy).copy_(values)
    return copy


def _step(count: Any, own: Any, param: Tensor) -> Any:
    """In float32, as in PyTorch, while that can count. On a GPU the host cannot see when it no
    longer can, so there it is float64 from the start."""
    number = float(readable("step", local(count)) if isinstance(count, Tensor) else count)
    dtype = torch.float32 if number < _FLOAT32_COUNTS_TO and not param.is_cuda else torch.float64
    if count is own and is_own(count, own, native_dtype(dtype)) and count.device == param.device:
        return own
    return torch.full((), number, dtype=dtype, device=param.device)


def _masters(given: State, param: Tensor, spec: StateSpec, own: Mapping[str, Any]) -> State:
    """A master of another type than the weight's stays as it is: see _masters.Keeper."""
    wanted = spec.master_dtype
    if wanted == DType.none and (param.element_size() == 2 or _keys.OF_MASTERS.isdisjoint(given)):
        return {}
    found = ((kind, master_in(given, kind, param)) for kind in (wanted, *_keys.MASTERS))
    kind, master = next((pair for pair in found if pair[1] is not None), (wanted, None))
    if kind == DType.none:
        return {}
    key, device = _keys.MASTERS[kind], local(param).device
    if master is None:  # Zeros are a fresh master of either kind: the live weight wins.
        new = {key: empty_like(param, kind).zero_()}
    else:
        new = {key: _kept_or_copied(master, own.get(key), param, kind)}
    if key == _keys.REMAINDER:
        checksum: Any = given.get(_keys.CHECKSUM) if master is not None else None
        if not isinstance(checksum, Tensor) or _keys.is_spoiled(_keys.CHECKSUM, checksum.dtype):
            checksum = torch.zeros((), dtype=torch.int64, device=device)
        elif checksum is not own.get(_keys.CHECKSUM):  # That of a whole weight suits no shard.
            checksum = checksum.to(device) * (not is_dtensor(param))
        new[_keys.CHECKSUM] = checksum.to(device)
    return new


def _check_complete(spec: StateSpec, moments: list[Moment | None], has_step: bool) -> None:
    """State that has begun must have all that its rule has needed from the first step on."""
    if not (has_step or any(moments)):
        return
    pairs = zip(spec.moments, moments, strict=True)
    missing = [moment.name for moment, found in pairs if not (found or moment.may_start_late)]
    if spec.counts_steps and not (has_step or spec.count_may_start_late):
        missing.append("step")
    if missing:
        raise ValueError(f"{' and '.join(sorted(missing))} must be in the state too")


@torch.no_grad()
def conform(
    given: Mapping[str, Any], param: Tensor, spec: StateSpec, own: Mapping[str, Any]
) -> State:
    """The state `given` in the form of `spec`. Keys that are not ours stay as they are.

    Tensors are copied, except those in `own`. A DTensor's state may be given whole, in plain
    tensors. None counts as absent. A frozen weight that has only a master gets no more.
    """
    rest, specs = dict(given), spec.moments
    narrow = (rest.get(_keys.of_moment(moment.name, DType.int8)[0]) for moment in specs)
    if is_dtensor(param) and not any(map(is_dtensor, narrow)):  # Their blocks span the shards.
        rest = widened(rest, spec)
    step = rest.pop("step", None)
    models = [_model_of(moment, param, rest.get(moment.name)) for moment in specs]
    moments = [_take_moment(rest, m.name, p) for m, p in zip(specs, models, strict=True)]
    _check_complete(spec, moments, step is not None)

    new: State = {}
    is_frozen = not param.requires_grad and param.grad is None
    if not (is_frozen and given and given.keys() <= _keys.OF_MASTERS):
        if spec.counts_steps or step is not None:
            # torch.optim.SGD keeps no count: its first step is the one that finds no buffer.
            restart = step is None or (bool(moments) and not any(moments))
            new["step"] = _step(any(moments) if restart else step, own.get("step"), local(param))
        for moment, found, model in zip(specs, moments, models, strict=True):
            new |= _moment(moment, found, model, own)
            if moment.dtype == DType.int8 and is_dtensor(param):
                # It is saved under this key, and `set_state_dict` takes only keys that are here.
                new[_keys.of_moment(moment.name, DType.bfloat16)[0]] = tripwire(param)

    for key in (_keys.AVERAGE, _keys.TRAINING_POINT):
        if (value := rest.pop(key, None)) is not None:
            values = _local_values(key, value, param)
            if not is_unset(values):
                new[key] = _kept_or_copied(values, own.get(key), param, wide_dtype(param))
    new |= _masters(rest, param, spec, own)
    return new | {key: value for key, value in rest.items() if key not in _keys.OF_MASTERS}
