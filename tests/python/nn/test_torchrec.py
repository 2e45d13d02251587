"""A collection beside TorchRec's own modules, on its own KeyedJaggedTensor."""

import pytest
import torch
from torch.testing import assert_close

from stepwell import nn, optim
from stepwell.nn import EmbeddingBagCollection, Feature

torchrec = pytest.importorskip("torchrec")

NAMES, ROWS = ["history", "other", "user", "item"], 30


def batch(seed, weighted=False):
    torch.manual_seed(seed)
    lengths = torch.randint(4, (len(NAMES) * 6,), dtype=torch.int32)
    values = torch.randint(ROWS, (int(lengths.sum()),))
    weights = torch.rand(len(values)) if weighted else None
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return torchrec.KeyedJaggedTensor(NAMES, values, weights, offsets=offsets)


def twins(pooling, weighted):
    configs = [
        torchrec.EmbeddingBagConfig(
            name=names[0],
            embedding_dim=8,
            num_embeddings=ROWS,
            feature_names=names,
            pooling=torchrec.PoolingType[pooling.upper()],
        )
        for names in (["user"], ["item", "history"])
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)
    ours = EmbeddingBagCollection(
        {
            "user": Feature(8, mode=pooling, lr_scale=0.5),
            "item": Feature(8, mode=pooling),
            "history": Feature(table="item", mode=pooling),
        }
    )
    for name, bags in theirs.embedding_bags.items():
        ours.tables[name].assign(range(ROWS), bags.weight)
    return ours, theirs


@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("mean", False), ("sum", True)])
def test_pooled_and_sequence_features_train_as_torchrecs(pooling, weighted):
    ours, theirs = twins(pooling, weighted)
    config = torchrec.EmbeddingConfig(
        name="item", embedding_dim=8, num_embeddings=ROWS, feature_names=["other"]
    )
    sequences = torchrec.EmbeddingCollection([config])
    user, item = (bags.weight for bags in theirs.embedding_bags.values())
    sequences.embeddings["item"].weight = item
    settings = {"lr": 0.1, "eps": 1e-3}
    optimizers = [
        optim.Adagrad(ours.parameters(), **settings),
        torch.optim.Adagrad([{"params": [user], "lr": 0.05}, {"params": [item]}], **settings),
    ]
    for seed in range(4):
        given = batch(seed, weighted)
        found = ours(given), ours.rows("item", given["other"].values())
        expected = theirs(given).values(), sequences(given)["other"].values()
        assert_close(found, expected)
        for (pooled, rows), optimizer in zip((found, expected), optimizers, strict=True):
            optimizer.zero_grad()
            (pooled.sin().sum() + rows.cos().sum()).backward()
            optimizer.step()
    for name, weight in {"user": user, "item": item}.items():
        assert_close(torch.from_numpy(ours.tables[name].lookup(range(ROWS))), weight)


@pytest.mark.parametrize("prepare", [lambda module: module, nn.freeze])
def test_only_takes_a_batch_that_has_more_or_fewer_features(prepare):
    ours, theirs = twins("sum", False)
    given = batch(0)
    expected = theirs(given).to_dict()
    for each in (given, given.permute([3, 0])):
        found = prepare(ours)(each, only=["history", "item"])
        assert_close(found, torch.cat([expected["history"], expected["item"]], 1))


def test_a_batch_size_for_each_feature_is_refused():
    given = torchrec.KeyedJaggedTensor(
        ["user", "item", "history"],
        torch.arange(6),
        lengths=torch.ones(6, dtype=torch.int32),
        stride_per_key_per_rank=[[1], [2], [3]],
    )
    with pytest.raises(ValueError, match="one batch size"):
        twins("sum", False)[0](given)


def test_torchrecs_wrappers_step_our_optimizer():
    ours, _ = twins("sum", False)
    before = ours.tables["item"].lookup([3])
    keyed = torchrec.optim.KeyedOptimizerWrapper(
        dict(ours.named_parameters()), lambda params: optim.SGD(params, lr=1)
    )
    optimizer = torchrec.optim.CombinedOptimizer([keyed])
    optimizer.zero_grad()
    ours.rows("item", torch.tensor([3])).sum().backward()
    optimizer.step()
    assert_close(ours.tables["item"].lookup([3]), before - 1)
