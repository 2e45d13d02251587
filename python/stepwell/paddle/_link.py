"""Carries the gradients of a table's rows from Paddle's backward pass to the optimizer's step.

An optimizer only sees parameters, so an `Embedding` has one of a single element, its handle. It is
in no graph. The backward pass stores the rows' gradients here, and gives the handle a stand-in
gradient. At the step, that shows what has happened since: `clear_grad()` zeroes it, and GradScaler
divides it. The handle's value is a mark that changes with the rows, so that a copy or an average of
handles, which would miss the rows, is noticed.
"""

import itertools
import math
from collections.abc import Collection
from typing import Any

import numpy as np
import paddle

from stepwell import _native
from stepwell._chosen import Chosen
from stepwell._rows import Floats
from stepwell.table import Table

LINK = "_stepwell_rows"  # The handle's attribute.

_STAND_IN = 2.0**15  # Large, so that any clipping changes it, and exact in 16 bits.
# Exact in 16 bits, too small to show in a logged norm, and in no order that an average would keep.
_MARKS = itertools.cycle([(128 + n**3 % 113) / 2**20 for n in range(113)])


def _value_of(tensor: Any) -> float:
    return 0.0 if tensor is None else float(tensor.astype("float32").item())


class Link:
    """A table, its handle, and the gradients that wait for the next step."""

    def __init__(self, table: Table, handle: Any, options: Collection[str] = ()) -> None:
        self.table, self._handle, self.chosen = table, handle, Chosen(table, options)
        self._records: list[tuple[_native.ForwardPass, Floats]] = []
        self._is_hooked = self._lacks_rows = self._was_in_a_loss = False
        setattr(handle, LINK, self)
        handle.no_sync = True  # DataParallel leaves it alone.
        self.mark()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is only the table, which the layer's copy links to its own handle."""
        return self.table.__reduce__()

    def mark(self) -> None:
        self._mark, handle = next(_MARKS), self._handle
        handle.set_value(paddle.to_tensor([self._mark], "float32").astype(handle.dtype))

    def check(self) -> None:
        if _value_of(self._handle) != self._mark:
            raise RuntimeError(
                "an Embedding's handle was changed by code that cannot see the rows; use an "
                "optimizer of stepwell.paddle, initialize rows by the layer's `init`, and copy "
                "them with set_state_dict"
            )

    def track(self, pass_: _native.ForwardPass, rows: Any, training: bool) -> None:
        """Has `backward()` bring the gradient of these rows here."""
        if not self._is_hooked:
            self._handle.register_hook(lambda _: setattr(self, "_was_in_a_loss", True))
            self._is_hooked = True
        rows.stop_gradient = False
        rows.register_hook(
            lambda grad: self._record(pass_, np.ascontiguousarray(grad.numpy()), training)
        )

    def _record(self, pass_: _native.ForwardPass, grad: Floats, training: bool) -> None:
        handle = self._handle
        stand_in = _value_of(handle._grad_ivar())
        if stand_in == 0:
            self._records, stand_in, self._lacks_rows = [], _STAND_IN, False
        self._lacks_rows |= not training and pass_.has_keys_without_rows()
        self._records.append((pass_, grad))
        if not np.isfinite(grad).all():
            stand_in = math.inf  # So that GradScaler sees the overflow.
        handle._set_grad_ivar(paddle.full_like(handle, stand_in))

    def update(self, handle_grad: Any, *, is_scaled: bool) -> _native.TableUpdate | None:
        """The table's part in a step, or None if it has none."""
        if self._was_in_a_loss:
            self._was_in_a_loss = False
            raise ValueError(
                "step: the loss has a term in an Embedding's handle, such as a penalty over all "
                "parameters, which misses the rows; apply it to the layer's output, or use "
                "weight_decay"
            )
        self.check()
        factor = _value_of(handle_grad) / _STAND_IN
        if factor == 0 or not self._records:
            return None
        self.chosen.check(self.table, "step: an Embedding ")
        if self._lacks_rows:
            raise ValueError(
                "step: an Embedding has gradients from eval() for ids that have no row, and only "
                "training mode adds ids; call its train(), or set its handle's stop_gradient"
            )
        if not math.isfinite(factor):
            raise ValueError(
                "step: the gradient of an Embedding is not finite; nothing has changed"
            )
        records = self._records
        if is_scaled and math.frexp(factor)[0] == 0.5:
            records = [(pass_, rows * np.float32(factor)) for pass_, rows in records]
        elif factor != 1:
            raise ValueError(
                "step: the gradient of an Embedding's handle was changed by a tool that cannot see "
                "the rows, such as clip_grad_norm_; use the optimizer's grad_clip and "
                "weight_decay, and a loss scale that is a power of two"
            )
        self.mark()
        return self.table._executor(records)
