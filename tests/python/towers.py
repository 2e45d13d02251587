"""A model that reads one collection in every way, for the tests of one process and of several."""

import torch

from stepwell import optim
from stepwell.nn import EmbeddingBagCollection, Feature

KEYS = torch.tensor([-(2**63), -1, *range(0, 4000, 97)])
SCALES = {"user": 0.25, "item": 1, "country": 0}


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        own = {
            name: Feature(4, lr_scale=scale, padding_idx=0 if name == "item" else None)
            for name, scale in SCALES.items()
        }
        self.features = EmbeddingBagCollection(own | {"history": Feature(table="item")})
        for table in self.features.tables.values():
            table.assign(KEYS, torch.randn(len(KEYS), 4))
        self.head = torch.nn.Linear(12, 4)

    def forward(self, ids):
        batch = {"user": ids[:, 0], "country": ids[:, 1], "history": ids[:, 2:4], "item": ids[:, 4]}
        user = self.head(self.features(batch, only=["history", "country", "user"]))
        user = user + self.features.rows("history", ids[:, 5:7]).prod(1)
        item = self.features(batch, only=["item"]) - self.features.rows(
            "item", ids[:, 7], count=False
        )
        return torch.nn.functional.softplus((user * item).sum(1)).mean()


def batches(size):
    """For each step, those of its backward passes."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(passes, size, 8) for passes in (1, 2, 1)]
    return [KEYS[torch.randint(len(KEYS), shape, generator=generator)] for shape in shapes]


def train(model, wrapped, size, rank=0, world=1):
    """Returns the norms, and each table's rows."""
    optimizer, norms = optim.Adagrad(model.parameters(), lr=0.1, eps=1e-3, max_grad_norm=0.5), []
    for step in batches(size):
        optimizer.zero_grad()
        for ids in step:
            wrapped(ids.chunk(world)[rank]).backward()
        optimizer.step()
        norms.append(optimizer.grad_norm.float())
    tables = model.features.tables
    return torch.stack(norms), {
        name: torch.from_numpy(tables[name].lookup(KEYS)) for name in tables
    }
