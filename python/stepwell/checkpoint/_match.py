"""Finds what a checkpoint has for this rank's model, and refuses it if the two differ."""

from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from stepwell._model_names import some_of
from stepwell._tensors import LINK, local, why_unreadable
from stepwell.checkpoint._blocks import name_of_dtype
from stepwell.checkpoint._manifest import Entry, name_of_table, of_rank
from stepwell.checkpoint._model import LiveModel, LiveTable
from stepwell.checkpoint._optimizers import LiveOptimizer
from stepwell.checkpoint._values import MalformedError, label_of


class Match:
    """On as many ranks as saved, each takes its own state. Otherwise all take rank 0's."""

    def __init__(self, path: Path, manifest: Entry, rank: int, world_size: int) -> None:
        self._path, self._manifest, self._own_rank = path, manifest, rank
        self._same_ranks = world_size == manifest["world_size"]
        self.rank = rank if self._same_ranks else 0
        self.extra_rank = rank if rank < manifest["world_size"] else 0
        self.state = of_rank(manifest["states"], self.rank)
        self.saved_tables: list[Entry] = manifest["tables"]
        self.extra = of_rank(manifest["extras"], self.extra_rank)["value"]
        if not self._same_ranks and len({frozenset(s["model"]) for s in manifest["states"]}) > 1:
            self._refuse_other_ranks("the set of weights")

    def _refuse(self, cause: str) -> NoReturn:
        raise ValueError(
            f"{self._path} is not a checkpoint of this model: {cause}; to load all else, name what "
            "differs in skip="
        )

    def _refuse_other_ranks(self, what: str) -> NoReturn:
        size = self._manifest["world_size"]
        raise ValueError(
            f"{self._path}: {what} differed between the {size} ranks that saved it, so it loads "
            f"only on {size} ranks that divide the model in the same way"
        )

    def tensor(self, label: str, rank: int) -> Entry:
        if not (saved := of_rank(self._manifest["tensors"].get(label, ()), rank)):
            raise MalformedError(f"it lacks the tensor {label!r}")
        return saved

    def check_values(self, model: LiveModel) -> None:
        saved = self.state["model"]
        if missing := model.values.keys() - saved.keys() - model.placeholders:
            self._refuse(f"it lacks {some_of(sorted(missing))}")
        if unexpected := saved.keys() - model.values.keys():
            self._refuse(f"the model lacks {some_of(sorted(unexpected))}")
        first_names: dict[int, str] = {}
        for name, live in model.values.items():
            # What get_extra_state() returns is its module's affair, and may change its shape.
            is_extra_state = name.rpartition(".")[2] == "_extra_state"
            if name in saved and isinstance(live, Tensor) and not is_extra_state:
                self._check_tensor(name, live, saved[name])
                first = first_names.setdefault(id(live), name)
                if saved[first] != saved[name]:
                    self._refuse(f"the model ties {first!r} and {name!r}, which were not tied")

    def _check_tensor(self, name: str, live: Tensor, encoded: Any) -> None:
        if torch.nn.parameter.is_lazy(live):
            raise ValueError(f"checkpoint.load: call the lazy module of {name!r} once, first")
        if reason := why_unreadable(local(live)):
            raise ValueError(f"checkpoint.load: the model's {name!r} {reason}")
        if live.is_sparse and isinstance(encoded, dict) and "sparse" in encoded:
            return  # Its shape is checked once it has been read.
        if (label := label_of(encoded)) is None or live.is_sparse:
            self._refuse(f"{name!r} is a dense tensor in only one of them")
        saved = self.tensor(label, self.rank)
        self.check_form(name, live, saved["dtype"], saved["shape"])
        is_weight = isinstance(live, torch.nn.Parameter) and not hasattr(live, LINK)
        if is_weight and not self._same_ranks and len(self._manifest["tensors"][label]) > 1:
            self._refuse_other_ranks(f"the weight {name!r}")

    def check_form(self, name: str, live: Tensor, dtype: str, shape: list[int]) -> None:
        own = name_of_dtype(live.dtype), list(live.shape)
        if own != (dtype, shape):
            if hasattr(live, LINK):  # The user knows nothing of a handle.
                module = name.rpartition(".")[0]
                self._refuse(f"its module {module!r} is {dtype}, and the model's {own[0]}")
            self._refuse(f"its {name!r} is {dtype} {shape}, and the model's {own[0]} {own[1]}")

    def optimizers(self, live: list[LiveOptimizer]) -> list[Entry]:
        saved = self.state["optimizers"] if live else []
        if len(saved) != len(live):
            self._refuse(f"it has the state of {len(saved)} optimizers, and got {len(live)}")
        for index, (own, state) in enumerate(zip(live, saved, strict=True)):
            if difference := own.difference(state):
                which = f"optimizer {index}" if len(live) > 1 else "optimizer"
                raise ValueError(
                    f"{self._path} is not a checkpoint of this {which}: {difference}; to leave a "
                    "group unread, name its parameters in skip="
                )
        return saved

    def tables(self, model: LiveModel) -> list[int]:
        """The place of each of the model's. Rows that it serves from a snapshot are left unread."""
        live = [table.names for table in model.tables]
        found = list(map(self._table, model.tables))
        for saved in self.saved_tables:
            is_served = all(name in model.snapshots for name in saved["names"])
            if self.rank in saved["ranks"] and saved["names"] not in live and not is_served:
                self._refuse(f"the model lacks {name_of_table(saved['names'])}")
        return list(map(self._manifest["tables"].index, found))

    def _table(self, live: LiveTable) -> Entry:
        name = name_of_table(live.names)
        copies = [saved for saved in self.saved_tables if saved["names"] == live.names]
        if not copies:
            for saved in self.saved_tables:
                if any(each in live.names for each in saved["names"]):
                    self._refuse(f"it has {name_of_table(saved['names'])}, and the model {name}")
            self._refuse(f"it has no rows for {name}")
        own = of_rank(copies, self.rank)
        has_own = own and set(live.shard_ranks(self._own_rank)) <= set(own["ranks"])
        if len(copies) > 1 and not (self._same_ranks and has_own):
            self._refuse_other_ranks(name)
        own = own or copies[0]
        if own["dim"] != live.rows.dim:
            self._refuse(f"its {name} has dim {own['dim']}, and the model's {live.rows.dim}")
        return own
