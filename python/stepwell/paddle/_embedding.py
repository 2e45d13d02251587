"""A Paddle layer over a `Table`."""

from typing import Any

import numpy as np
import paddle
from paddle.jit.sot import psdb
from typing_extensions import Unpack

from stepwell import _native
from stepwell._table_arguments import ModuleOptions, as_keys, whole
from stepwell.paddle._link import Link
from stepwell.table import Table


class _AnyLength(int):
    """Paddle loads an entry only if its shape equals the layer's, but tables differ in size."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return True


class _SavedTable(paddle.Tensor):
    """A table's entry in a state dict: a checkpoint as bytes. Paddle loads it by `set_value`."""

    def __init__(self, link: Link) -> None:
        saved = link.table._serialize()
        super().__init__(saved, paddle.CPUPlace())
        self._link, self._length = link, _AnyLength(len(saved))

    @property
    def shape(self) -> list[int]:
        return [self._length]

    def set_value(self, value: Any) -> None:
        table = self._link.table
        loaded = table._deserialize(np.ascontiguousarray(value))
        if loaded.dim() != table.dim:
            raise ValueError(f"the saved rows have a dim of {loaded.dim()}, not {table.dim}")
        self._link.chosen.note_replacement(table, Table._wrap(loaded))
        table._native = loaded
        self._link.mark()


class Embedding(paddle.nn.Layer):
    """`paddle.nn.Embedding` for any int64 id, with no vocabulary size and no collisions.

    In training mode, new ids are counted and get a row. In `eval()`, or when its parameter is
    frozen, an id without a row reads as zeros. Train it with an optimizer of `stepwell.paddle`.
    The rows, `layer.table`, stay on the CPU. `state_dict()` has a copy of them and of their state.

    Args:
        dim: The length of a row.
        padding_idx: An id that reads as zeros and never gets a row.
        local: Lets each rank train a table of its own.
        **options: `Table`'s `init`, `seed`, `min_count`, `admit_probability` and `max_rows`, and
            its `dtype` as `row_dtype`. Without a `seed`, it draws one from Paddle's generator.
    """

    def __init__(
        self,
        dim: int,
        *,
        padding_idx: int | None = None,
        local: bool = False,
        **options: Unpack[ModuleOptions],
    ) -> None:
        super().__init__()
        settings: dict[str, Any] = dict(options)
        settings.setdefault("dtype", settings.pop("row_dtype", "float32"))
        if "seed" not in settings:
            settings["seed"] = int(paddle.randint(0, 2**31 - 1).item())
        table = Table(dim, **settings)
        self.padding_idx = None if padding_idx is None else whole("padding_idx", padding_idx)
        self.local = local
        zero = paddle.nn.initializer.Constant(0)
        self.handle = self.create_parameter([1], default_initializer=zero)
        self._link = Link(table, self.handle, options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["_link"], Table):
            self._link = Link(state["_link"], self.handle)

    @property
    def table(self) -> Table:
        """The rows. Assign another table, such as one from `Table.load_paddle`, to replace them."""
        return self._link.table

    @table.setter
    def table(self, table: Table) -> None:
        if not isinstance(table, Table) or table.dim != self.table.dim:
            raise ValueError(f"table must be a Table with a dim of {self.table.dim}, got {table!r}")
        self.handle.clear_gradient(False)
        self._link.chosen.note_replacement(self.table, table)
        self._link.table = table

    def forward(self, x: Any) -> Any:
        """Returns the rows of ids of any shape, with one more dimension of size `dim`."""
        return _read(self, x)

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given = (include_sublayers, structured_name_prefix, include_non_persistable_buffer, *args)
        entries = super()._state_dict_impl(destination, *given, **kwargs)
        if not include_non_persistable_buffer:  # Only to_static asks for those.
            del entries[structured_name_prefix + "handle"]
            entries[structured_name_prefix + "table"] = _SavedTable(self._link)
        return entries


@paddle.jit.marker.force_dynamic  # type: ignore[untyped-decorator]
def _read(layer: Embedding, ids: Any) -> Any:
    psdb.fallback(recursive=True)  # Keeps to_static from tracing what this function calls.
    handle, link = layer.handle, layer._link
    if not paddle.in_dynamic_mode():
        raise NotImplementedError(
            "stepwell.paddle.Embedding cannot be part of a static graph; call it outside of "
            "to_static, or pass full_graph=False"
        )
    link.check()
    trains = paddle.is_grad_enabled() and not handle.stop_gradient
    if trains and not layer.local and paddle.distributed.get_world_size() > 1:
        raise NotImplementedError(
            "each rank would train a table of its own, and they would drift apart; pass "
            "local=True if that is what you want"
        )
    keys, dim = as_keys(ids), link.table.dim
    layout = _native.Layout([(dim, "", 1)], [("", 0, False, layer.padding_idx)])
    pass_ = layout.group_bags(keys, keys.size, None, None)
    rows = np.empty((*keys.shape, dim), np.float32)
    link.table._embed(pass_, layer.training and not handle.stop_gradient, rows)
    # A hook on a leaf runs only in backward(), and Paddle's PyLayer crashes in a second one.
    leaf = paddle.to_tensor(rows, place=handle.place)
    if trains:
        link.track(pass_, leaf, layer.training)
    return leaf.clone() if handle.dtype == leaf.dtype else leaf.astype(handle.dtype)
