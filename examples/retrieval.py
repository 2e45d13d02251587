"""Trains a two-tower model that retrieves each user's next item, and serves it from its export.

    python examples/retrieval.py ratings.dat --compare --query 9 --query 2850

The file has a user, an item, a rating and a Unix time on each line. The user tower attends over the
user's earlier items, which it reads from the item tower's table. The latest tenth is held out.
"""

import argparse
import copy
import tempfile
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import stepwell
from ratings import read_cells, to_ratings
from stepwell.nn import EmbeddingBagCollection, Feature

DIM, HISTORY, BATCH, NEGATIVES, TOP = 32, 20, 256, 512, 10
ROW_LR, DENSE_LR = 0.3, 0.003
NONE = 0  # The key that pads a short history.


class TwoTowers(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features: Any = EmbeddingBagCollection(
            {"user": Feature(DIM, lr_scale=0.2), "item": Feature(DIM, padding_idx=NONE)}
        )
        self.positions = torch.nn.Parameter(torch.zeros(1 + HISTORY, DIM))
        self.attention = torch.nn.MultiheadAttention(DIM, num_heads=2, batch_first=True)
        self.output = torch.nn.Linear(DIM, DIM)

    def users(self, users: Tensor, histories: Tensor) -> Tensor:
        user = self.features({"user": users}, only=["user"])[:, None]
        sequence = torch.cat([user, self.features.rows("item", histories)], 1) + self.positions
        is_padding = torch.nn.functional.pad(histories == NONE, (1, 0))
        attended, _ = self.attention(user, sequence, sequence, is_padding, need_weights=False)
        return self.output(user + attended)[:, 0]  # type: ignore[no-any-return]

    def forward(self, users: Tensor, histories: Tensor, items: Tensor, negatives: Tensor) -> Tensor:
        """The loss of picking each user's item from among it and the negatives."""
        queries = self.users(users, histories)
        own = (queries * self.features({"item": items}, only=["item"])).sum(1, keepdim=True)
        others = queries @ self.features.rows("item", negatives, count=False).T
        others = others.masked_fill(items[:, None] == negatives, -torch.inf)
        return -torch.cat([own, others], 1).log_softmax(1)[:, 0].mean()


class WithVocabulary(torch.nn.Module):
    """The collection in plain PyTorch, with the same first rows for the training set's keys."""

    def __init__(self, features: EmbeddingBagCollection, keys: dict[str, Tensor]) -> None:
        super().__init__()
        self.keys, self.embeddings = {}, torch.nn.ModuleDict()
        for name, own in keys.items():
            self.keys[name] = own.unique()
            rows = torch.from_numpy(copy.deepcopy(features.tables[name]).pull(self.keys[name]))
            self.embeddings[name] = torch.nn.Embedding.from_pretrained(
                torch.cat([rows, torch.zeros(1, DIM)]), freeze=False, padding_idx=len(rows)
            )

    def rows(self, name: str, ids: Tensor, count: bool = True) -> Tensor:
        keys = self.keys[name]
        place = torch.searchsorted(keys, ids.contiguous()).clamp(max=len(keys) - 1)
        return self.embeddings[name](place.where(keys[place] == ids, len(keys)))  # type: ignore[no-any-return]

    def forward(self, batch: dict[str, Tensor], only: list[str]) -> Tensor:
        return torch.cat([self.rows(name, batch[name]) for name in only], 1)


def train(model: TwoTowers, optimizers: list[Any], events: list[Tensor]) -> None:
    """One pass in the order of time. Negatives are drawn evenly from the items seen so far."""
    generator, seen = torch.Generator().manual_seed(0), events[2][:0]
    for users, histories, items in zip(*(each.split(BATCH) for each in events), strict=True):
        seen = torch.cat([seen, items]).unique()
        negatives = seen[torch.randint(len(seen), (NEGATIVES,), generator=generator)]
        model.zero_grad()
        model(users, histories, items, negatives).backward()
        for optimizer in optimizers:
            optimizer.step()
    model.eval().requires_grad_(False)


def best(scores: Tensor, catalog: Tensor, histories: Tensor) -> Tensor:
    """The keys with the highest scores, apart from those in the history. `catalog` is sorted."""
    place = torch.searchsorted(catalog, histories).clamp(max=len(catalog) - 1)
    penalty = torch.where(catalog[place] == histories, -torch.inf, 0)
    return catalog[scores.scatter_add(1, place, penalty).topk(min(TOP, len(catalog))).indices]


def recall(score: Any, catalog: Tensor, events: list[Tensor]) -> float:
    """The share of events whose item is among the best by `score(users, histories)`."""
    hits = [
        (best(score(users, histories), catalog, histories) == items[:, None]).any(1)
        for users, histories, items in zip(*(each.split(1024) for each in events), strict=True)
    ]
    return torch.cat(hits).float().mean().item()


def padded(history: deque[int]) -> list[int]:
    return [*history, *[NONE] * (HISTORY - len(history))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--compare", action="store_true", help="also train it in plain PyTorch")
    parser.add_argument("--query", action="append", default=[], help="a user to recommend to")
    parser.add_argument("--folder", type=Path, help="where to keep the exports")
    arguments = parser.parse_args()

    table = to_ratings(read_cells(arguments.file), timed=True).sort_values("time", kind="stable")
    if len(table) < 10:
        raise SystemExit(f"{arguments.file} has {len(table)} ratings; training needs 10")
    pairs = stepwell.hash_keys(table[["user", "item"]].to_numpy())
    latest: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=HISTORY))
    histories = []
    for user, item in pairs.tolist():
        histories.append(padded(latest[user]))
        latest[user].appendleft(item)
    events = [torch.tensor(each) for each in (pairs[:, 0], np.array(histories), pairs[:, 1])]
    cut = len(table) * 9 // 10
    past, future = [each[:cut] for each in events], [each[cut:] for each in events]
    catalog = past[2].unique()

    def report(name: str, score: Any) -> None:
        print(f"recall@{TOP}, {name}: {recall(score, catalog, future):.4f}")

    def report_model(name: str, model: TwoTowers, rows: Tensor) -> None:
        report(name, lambda users, histories: model.users(users, histories) @ rows.T)

    for name, items in {"ever": past[2], "in the last tenth": past[2][cut * 9 // 10 :]}.items():
        counts = torch.searchsorted(catalog, items).bincount(minlength=len(catalog)).float()
        report(f"most popular {name}", lambda users, _, own=counts: own.expand(len(users), -1))

    torch.manual_seed(0)
    model = TwoTowers()
    twin = copy.deepcopy(model)
    dense = [p for name, p in model.named_parameters() if not name.startswith("features.")]
    optimizer = stepwell.optim.Combined(
        [
            stepwell.optim.Adagrad(model.features.parameters(), lr=ROW_LR, eps=1e-4),
            stepwell.optim.Adam(dense, lr=DENSE_LR),
        ]
    )
    train(model, [optimizer], past)
    report_model("Stepwell", model, model.features.rows("item", catalog))

    if arguments.compare:
        dense = [p for name, p in twin.named_parameters() if not name.startswith("features.")]
        twin.features = WithVocabulary(twin.features, {"user": past[0], "item": catalog})
        user, item = twin.features.parameters()
        groups: Any = [{"params": [user], "lr": 0.2 * ROW_LR}, {"params": [item]}]
        train(
            twin,
            [
                torch.optim.Adagrad(groups, lr=ROW_LR, eps=1e-4),
                torch.optim.Adam(dense, lr=DENSE_LR),
            ],
            past,
        )
        report_model("PyTorch with a vocabulary", twin, twin.features.rows("item", catalog))

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("user", "item"):
            model.features.tables[name].export(folder / name, dtype="float16")
            model.features.tables[name] = stepwell.Snapshot(folder / name)
        served = model.features.tables["item"]  # A server needs no list of items but this one.
        catalog = torch.from_numpy(served.keys())
        rows = torch.from_numpy(served.lookup(catalog))
        report_model("served from float16 exports", model, rows)

        names = dict(zip(pairs[:, 1].tolist(), table.item, strict=True))
        for query in arguments.query:
            key = torch.from_numpy(stepwell.hash_keys([query]))
            history = torch.tensor([padded(latest[int(key)])])
            found = best(model.users(key, history) @ rows.T, catalog, history)[0]
            note = "" if latest[int(key)] else ", who has no history"
            print(f"for user {query}{note}:", *(names[each] for each in found.tolist()))


if __name__ == "__main__":
    main()
