"""stepwell.paddle.Embedding, beside Paddle's own layer and optimizers."""

import copy

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_equal
from paddle import nn

import stepwell.paddle as ours
from stepwell import Table, init

KEYS = np.arange(10) * 10**17 - 5


class Model(nn.Layer):
    def __init__(self, dense=False):
        super().__init__()
        self.keys, half = np.arange(10) if dense else KEYS, nn.initializer.Constant(0.5)
        self.rows = (
            nn.Embedding(10, 4, weight_attr=half)
            if dense
            else ours.Embedding(4, init=init.Constant(0.5))
        )
        self.head = nn.Linear(
            4, 1, weight_attr=nn.initializer.Assign(np.float32([[1], [-2], [3], [1]]))
        )

    def forward(self, ids):
        return self.head(self.rows(ids) + 2 * self.rows(ids.flip(0)))

    def loss(self, step):
        """Every row takes part, as a table counts each row's steps and Paddle the tensor's."""
        generator = np.random.default_rng(step)
        ids = np.concatenate([generator.permutation(10), generator.integers(10, size=4)])
        return (self(paddle.to_tensor(self.keys[ids].reshape(7, 2))) - 1).square().mean()

    def weights(self):
        rows = self.rows.table.lookup(KEYS) if self.keys is KEYS else self.rows.weight.numpy()
        return np.concatenate([rows.ravel(), self.head.weight.numpy().ravel()])


def train(model, optimizer, steps=range(4)):
    for step in steps:
        model.loss(99).backward()
        loss = model.loss(step)
        optimizer.clear_grad(set_to_zero=step % 2 == 0)
        loss.backward()
        model.loss(step + 50).backward()
        optimizer.step()
    return model.weights()


@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adam", "AdamW"])
def test_rows_train_as_paddles_do_under_one_norm(name):
    def run(library, model):
        clip = nn.ClipGradByGlobalNorm(2.0)
        return train(
            model, getattr(library, name)(0.05, parameters=model.parameters(), grad_clip=clip)
        )

    found = run(ours, Model())
    assert_allclose(found, run(paddle.optimizer, Model(dense=True)), atol=1e-5)
    assert np.abs(found[:40] - 0.5).max() > 0.01


def test_to_static_calls_it_between_graphs():
    model, twin = paddle.jit.to_static(Model(), full_graph=False, backend=None), Model()
    assert_allclose(
        *(train(m, ours.SGD(0.001, m.parameters()), range(2)) for m in (model, twin)), atol=1e-6
    )
    with pytest.raises(NotImplementedError, match="static graph"):
        paddle.jit.to_static(Model(), full_graph=True, backend=None).loss(0)


@pytest.mark.parametrize("route", ["file", "nested", "paddle.Model", "deepcopy"])
def test_rows_and_their_state_are_saved_with_the_layer(route, tmp_path):
    def fresh():
        with paddle.utils.unique_name.guard():
            return Model()

    model, twin, path = fresh(), fresh(), str(tmp_path / "model")
    optimizer = ours.Adam(0.05, parameters=model.rows.parameters())
    train(model, optimizer)
    if route == "file":
        paddle.save(model.state_dict(), path)
        assert twin.set_state_dict(paddle.load(path)) == ([], [])
    elif route == "nested":
        paddle.save({"model": model.state_dict(), "epoch": 1}, path)
        twin.set_state_dict(paddle.load(path)["model"])
    elif route == "paddle.Model":
        paddle.Model(model).save(path)
        paddle.Model(twin).load(path)
    else:
        twin = copy.deepcopy(model)
        twin.keys = KEYS
    expected = train(model, optimizer, range(4, 6))
    assert_equal(
        train(twin, ours.Adam(0.05, parameters=twin.rows.parameters()), range(4, 6)), expected
    )


def test_grad_scaler_sees_and_unscales_the_rows(scaler):
    model, twin = Model(), Model()
    optimizer = ours.SGD(0.01, model.rows.parameters())
    for factor in (np.inf, 1):
        scaler.scale(model.loss(0) * factor).backward()
        scaler.step(optimizer)
        assert bool(scaler._cache_found_inf) == (factor != 1)
        scaler.update()
        optimizer.clear_grad()
    twin.loss(0).backward()
    ours.SGD(0.01, twin.rows.parameters()).step()
    assert_equal(model.weights(), twin.weights())


def test_eval_padding_and_another_table():
    layer = ours.Embedding(2, padding_idx=0, init=init.Constant(1))
    assert layer(paddle.to_tensor([0, 7])).tolist() == [[0, 0], [1, 1]]
    layer.eval()
    assert layer(paddle.to_tensor([8, 7], "int32")).tolist() == [[0, 0], [1, 1]]
    assert layer.table.keys().tolist() == [7]
    with pytest.raises(ValueError, match="a dim of 3, not 2"):
        layer.set_state_dict(ours.Embedding(3).state_dict())
    layer.table = Table(2)
    assert not layer(paddle.to_tensor([7])).any()


def test_what_would_train_rows_wrongly_is_refused(monkeypatch):
    model = Model()
    optimizer = ours.SGD(0.01, model.parameters())
    model.loss(0).backward()
    before = model.weights()
    with pytest.raises(NotImplementedError, match="takes only ClipGradByGlobalNorm"):
        ours.SGD(0.01, model.parameters(), grad_clip=nn.ClipGradByValue(1)).step()
    with pytest.raises(ValueError, match="takes no rescale_grad"):
        ours.Momentum(0.01, parameters=model.parameters(), rescale_grad=0.5).step()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(ValueError, match="cannot see the rows"):
        optimizer.step()
    optimizer.clear_grad()
    (model.loss(0) * np.inf).backward()
    with pytest.raises(ValueError, match="not finite"):
        optimizer.step()
    assert_equal(model.weights(), before)

    paddle.optimizer.SGD(0.01, model.parameters()).step()
    with pytest.raises(RuntimeError, match="use an optimizer of stepwell"):
        model.loss(0)
    monkeypatch.setattr(paddle.distributed, "get_world_size", lambda: 2)
    with pytest.raises(NotImplementedError, match="local=True"):
        Model().loss(0)


def test_a_table_reads_paddles_bfloat16_as_numbers():
    table = Table(2)
    table.assign([1], paddle.full([1, 2], 0.5).astype("bfloat16"))
    assert table.lookup(1).tolist() == [0.5, 0.5]


def test_each_backward_counts_once_and_paddle_grad_not_at_all():
    def run(library, model):
        loss = model.loss(0)
        paddle.grad(loss, model.parameters(), retain_graph=True, allow_unused=True)
        loss.backward(retain_graph=True)
        loss.backward()
        library.SGD(0.01, model.parameters()).step()
        return model.weights()

    assert_allclose(run(ours, Model()), run(paddle.optimizer, Model(dense=True)), atol=1e-6)


def test_new_rows_follow_paddles_seed():
    def rows(seed):
        paddle.seed(seed)
        return [tuple(ours.Embedding(2)(paddle.to_tensor(7)).tolist()) for _ in range(2)]

    assert rows(1) == rows(1)
    assert len({*rows(1), *rows(2)}) == 4


def test_a_penalty_over_all_parameters_is_refused():
    model = Model()
    (model.loss(0) + sum(p.square().sum() for p in model.parameters())).backward()
    with pytest.raises(ValueError, match="apply it to the layer's output"):
        ours.SGD(0.01, model.parameters()).step()


@pytest.mark.parametrize("share", [1, 0.01])
def test_a_copy_or_average_of_parameters_is_refused(share):
    model = Model()
    target = copy.deepcopy(model)
    train(model, ours.SGD(0.001, model.parameters()), range(1))
    for old, new in zip(target.parameters(), model.parameters(), strict=True):
        old.set_value((1 - share) * old + share * new)
    with pytest.raises(RuntimeError, match="copy them with set_state_dict"):
        target.loss(0)
    target.set_state_dict(model.state_dict())
    assert_equal(target.loss(0).item(), model.loss(0).item())


def test_a_bfloat16_layer_trains():
    layer = ours.Embedding(2, init=init.Constant(1))
    layer.to(dtype="bfloat16")
    optimizer = ours.SGD(0.25, layer.parameters())
    for _ in range(2):
        layer(paddle.to_tensor([7])).astype("float32").sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    assert layer.table.lookup(7).tolist() == [0.5, 0.5]


def test_gradients_from_eval_for_ids_without_a_row_are_refused():
    layer = ours.Embedding(2)
    layer.eval()
    layer(paddle.to_tensor([5])).sum().backward()
    with pytest.raises(ValueError, match="ids that have no row"):
        ours.SGD(parameters=layer.parameters()).step()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_no_step_is_taken_without_an_option_of_the_constructor(is_loaded):
    layer, other = ours.Embedding(1, max_rows=9), ours.Embedding(1)
    optimizer = ours.SGD(parameters=layer.parameters())
    layer.set_state_dict(other.state_dict()) if is_loaded else setattr(layer, "table", other.table)
    layer(paddle.to_tensor([7])).sum().backward()
    with pytest.raises(ValueError, match="built with max_rows=9"):
        optimizer.step()
    layer.table.configure(max_rows=9)
    optimizer.step()
