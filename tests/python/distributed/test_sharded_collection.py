"""A collection sharded over real processes, against one process on the joined batch."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import towers
from ranks import on_ranks
from stepwell import init, nn, optim
from stepwell.distributed import shard
from stepwell.nn import EmbeddingBagCollection, Feature

KEYS = torch.tensor([0, -1, -(2**63), *range(5, 4000, 97)])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.features = EmbeddingBagCollection(
            {
                "user": Feature(3, init=init.Normal(0, 1)),
                "item": Feature(16, min_count=3, padding_idx=5, init=init.Normal(0, 1)),
                "history": Feature(table="item", mode="mean"),
            }
        )
        self.weights = torch.nn.Parameter(torch.rand(4))
        self.head = torch.nn.Linear(self.features.dim, 1)

    def forward(self, ids):
        history = (ids[:, 2:], None, self.weights.expand(len(ids), 4))
        pooled = self.features({"user": ids[:, 0], "item": ids[:, 1], "history": history})
        return (self.head(pooled) - 1).square().mean()


def train(model, wrapped, rank, world):
    """Odd steps add up two backward passes. Returns the norms, the output and the weights."""
    optimizer = optim.AdamW(model.parameters(), lr=0.05, eps=1e-3, max_grad_norm=0.5)
    norms = []
    for step in range(4):
        optimizer.zero_grad()
        generator = torch.Generator().manual_seed(step)
        for ids in KEYS[torch.randint(len(KEYS), (1 + step % 2, 12, 6), generator=generator)]:
            wrapped(ids.chunk(world)[rank]).backward()
        optimizer.step()
        norms.append(optimizer.grad_norm.item())
    output = model.features.eval()(KEYS[:, None].expand(-1, 3))
    return torch.tensor(norms), output.detach(), model.weights.detach()


def run_training(rank, world):
    model = Model()
    shard(model)
    return train(model, DistributedDataParallel(model), rank, world)


def test_ranks_equal_one_process_on_the_joined_batch():
    model = Model()
    expected = train(model, model, 0, 1)
    for found in on_ranks(3, run_training):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def run_towers(rank, world):
    model = towers.Towers()
    shard(model)
    trained = towers.train(model, DistributedDataParallel(model), 12, rank, world)
    model.features({"country": KEYS + 1}, only=["country"])
    model.features.rows("item", KEYS + 1, count=False)
    return trained, [table.stats()["rows"] for table in model.features.tables.values()]


def test_towers_on_ranks_equal_one_process():
    model = towers.Towers()
    expected = towers.train(model, model, 12), [len(towers.KEYS)] * 3
    for found in on_ranks(2, run_towers):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def step_once(rank, world):
    """One pass is the usual step, in which gradients travel without their keys."""
    features = EmbeddingBagCollection(
        {str(scale): Feature(1, init=init.Constant(0), lr_scale=scale) for scale in (0, 1, 3)}
    )
    features.tables["0"].assign([7], [[5.0]])
    shard(features)
    optimizer = optim.SGD(features.parameters(), lr=1)
    features(torch.full((1, 3), 7)).sum().backward()
    optimizer.step()
    return features(torch.full((1, 3), 7)).tolist()


def test_lr_scale_holds_in_the_usual_step():
    assert on_ranks(2, step_once) == [[[5, -1, -3]]] * 2


def count_collectives(rank, world):
    counts = []
    for features in (1, 9):
        module = EmbeddingBagCollection({str(number): 4 + number for number in range(features)})
        shard(module)
        optimizer = optim.SGD(module.parameters(), max_grad_norm=1.0)
        for _ in range(3):  # The first steps learn the sizes of the messages, and compare replicas.
            before = dist.group.WORLD._get_sequence_number_for_group()
            module(KEYS[:, None].expand(-1, features)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    return counts


def test_the_collectives_do_not_grow_with_the_features():
    assert on_ranks(2, count_collectives) == [[6, 6]] * 2


def refuse_on_one_rank(rank, world):
    module = EmbeddingBagCollection({"a": 2, "b": 2})
    shard(module)
    ids = {"a": KEYS, "b": KEYS[1:] if rank else KEYS}
    with pytest.raises((ValueError, RuntimeError), match="feature 'b' has a batch of"):
        module(ids)
    sizes = [table.stats()["rows"] for table in module.tables.values()]
    module({"a": KEYS, "b": KEYS})
    return sizes, module.tables["b"].stats()["rows"]


def test_one_ranks_bad_input_is_raised_on_all_and_changes_nothing():
    for sizes, rows in on_ranks(2, refuse_on_one_rank):
        assert (sizes, rows) == ([0, 0], len(KEYS))


def shard_in_other_orders(rank, world):
    names = ["user", "item"][:: -1 if rank else 1]
    shares = {"user": 1, "item": 1, "history": Feature(table=names[0])}
    for model in (
        EmbeddingBagCollection(dict.fromkeys(names, 1)),
        EmbeddingBagCollection(shares),
        torch.nn.ModuleDict({name: nn.Embedding(1) for name in names}),
    ):
        with pytest.raises(ValueError, match="the same tables, in the same order"):
            shard(model)
    features = EmbeddingBagCollection({"user": 1, "item": Feature(1, max_rows=4)})
    shard(features)
    with pytest.raises(ValueError, match="in table 'item'"):
        features(torch.arange(60).view(30, 2))


def test_ranks_must_agree_on_their_features_and_errors_name_the_table():
    on_ranks(2, shard_in_other_orders)
