"""Table modules beside PyTorch's, under our optimizers."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import stepwell
from helpers import RULES, assert_same, contents, through_a_file
from stepwell import init, nn, optim

KEYS = torch.tensor([0, -1, -(2**63), 2**63 - 1, 7, 10**15])


def twins(ours, make):
    """PyTorch's module with the rows that ours gives to KEYS."""
    rows = torch.from_numpy(copy.deepcopy(ours.table).pull(KEYS))
    return ours, make(rows)


def rows_of(module):
    return torch.from_numpy(copy.deepcopy(module.table).pull(KEYS))


@given(
    st.lists(st.lists(st.integers(0, 5), max_size=5), min_size=1, max_size=5),
    st.sampled_from([("mean", None), ("sum", None), ("sum", False), ("sum", True)]),
    st.sampled_from([None, 0, 2]),
    st.booleans(),
    st.integers(1, 2),
)
def test_bags_equal_pytorchs(bags, pooling, padding, last_offset, passes):
    mode, weights_train = pooling
    options = {"mode": mode, "include_last_offset": last_offset}
    ours, theirs = twins(
        nn.EmbeddingBag(
            19, **options, padding_idx=None if padding is None else KEYS[padding].item()
        ),
        lambda rows: torch.nn.EmbeddingBag.from_pretrained(
            rows, False, **options, padding_idx=padding
        ),
    )
    rows = torch.tensor([row for bag in bags for row in bag], dtype=torch.int64)
    offsets = torch.tensor([0, *map(len, bags)]).cumsum(0)[: len(bags) + last_offset]
    weights, grad = torch.randn(len(rows)), torch.randn(len(bags), 19)
    results = []
    for module, ids, library in ((ours, KEYS[rows], optim), (theirs, rows, torch.optim)):
        own = None if weights_train is None else weights.clone().requires_grad_(weights_train)
        for _ in range(passes):
            output = module(ids, offsets, own)
            output.backward(grad)
        library.SGD(module.parameters(), lr=1).step()
        results.append((output, own.grad if weights_train else None))
    assert_close(*results)
    assert_close(rows_of(ours), theirs.weight)
    assert len(ours.table) == len(set(rows.tolist()) - {padding})
    assert ours.table.stats()["dropped_gradients"] == 0


def test_two_dimensional_bags_and_embeddings_with_padding():
    ids = torch.tensor([[3, 0], [0, 0]])
    options = {"padding_idx": 0, "init": init.Constant(2)}
    assert nn.EmbeddingBag(1, **options)(ids).tolist() == [[2], [0]]
    assert nn.Embedding(1, **options)(ids).tolist() == [[[2], [0]], [[0], [0]]]


@pytest.mark.parametrize("guards", [{}, {"max_grad_norm": 0.5, "loss_scale": 64}])
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_a_model_trains_as_with_a_dense_embedding(name, options, guards):
    """Every row is used in every step, so rows and tensors count steps alike."""
    ours, theirs = twins(
        nn.Embedding(4, init=init.Normal(std=1)),
        lambda rows: torch.nn.Embedding.from_pretrained(rows, False),
    )
    head = torch.nn.Linear(4, 1)
    results = []
    for embedding, ids in ((ours, KEYS), (theirs, torch.arange(6))):
        model = torch.nn.Sequential(embedding, copy.deepcopy(head))
        optimizer = getattr(optim, name)(model.parameters(), **options, **guards)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(8):
            optimizer.zero_grad(set_to_none=step % 2)
            for part in (ids[:4], ids[2:]):
                optimizer.scale((model(part) * model(ids[:1])).sin().sum()).backward()
            optimizer.step()
            schedule.step()
        results.append((model(ids), optimizer.grad_norm))
    assert_close(*results, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_four_backward_calls_equal_one_large_batch():
    ids, grad = torch.randint(3000, (8000,)), torch.randn(8000, 5)
    tables = []
    for parts in (1, 4):
        module = nn.Embedding(5, seed=1)
        optimizer = optim.Adam(module.parameters(), max_grad_norm=torch.inf)
        for part, part_grad in zip(ids.chunk(parts), grad.chunk(parts), strict=True):
            module(part).backward(part_grad)
        optimizer.step()
        tables.append((contents(module.table), optimizer.grad_norm))
    assert tables[0] == tables[1]
    assert_close(tables[0][1].float(), torch.zeros(3000, 5).index_add_(0, ids, grad).norm())


def counter(**options):
    """A row is minus the sum of its gradients."""
    module = nn.Embedding(1, init=init.Constant(0), **options)
    return module, optim.SGD(module.parameters(), lr=1)


def backward(module, *ids):
    module(torch.tensor(ids)).sum().backward()


@pytest.mark.parametrize("set_to_none", [False, True])
def test_zero_grad_discards_the_record(set_to_none):
    module, optimizer = counter()
    backward(module, 1)
    module.zero_grad(set_to_none)
    optimizer.step()
    backward(module, 1)
    optimizer.zero_grad(set_to_none)
    backward(module, 2)
    optimizer.step()
    assert module.table.lookup([1, 2]).tolist() == [[0], [-1]]


def test_only_keys_with_a_row_at_forward_time_train():
    module, optimizer = counter(min_count=2)
    backward(module, 1, 2, 2, 3, 3)
    backward(module, 1)
    module.table.erase(2)
    module.table.assign([9], [[0]])  # It takes the freed row.
    optimizer.step()
    assert module.table.lookup([1, 2, 3, 9]).tolist() == [[-1], [0], [-2], [0]]
    assert module.table.stats()["dropped_gradients"] == 3


@pytest.mark.parametrize("one_backward", [False, True])
@pytest.mark.parametrize("passes", [2, 100])
def test_max_rows_spares_the_rows_whose_gradients_are_still_to_come(passes, one_backward):
    """The old ids have higher counts, so the new ones would go first."""
    module, optimizer = counter(max_rows=2 * passes)
    module.table.pull(list(range(-2 * passes, 0)) * 2)
    for step in range(2):  # The second step displaces the first one's rows.
        ids = torch.arange(2 * passes) + 2 * passes * step
        losses = []
        for part in ids.split(2):
            losses.append(module(part).sum())
            if not one_backward:
                losses[-1].backward()
        if one_backward:
            sum(losses).backward()
        else:
            losses.clear()
        with pytest.raises(ValueError, match=f"needs {2 * passes + 1} rows at once.*wait for a"):
            module(torch.tensor([0 if step else -1, ids[0]]))
        optimizer.step()
        optimizer.zero_grad()
        assert module.table.lookup(ids).ravel().tolist() == [-1] * len(ids)


def test_max_rows_spares_nothing_for_a_gradient_that_cannot_come():
    module = nn.Embedding(1, max_rows=2)
    optimizer = optim.SGD(module.parameters(), skip_nonfinite=True)
    with torch.no_grad():
        module(torch.tensor([1, 2]))
    backward(module, 3, 4)
    optimizer.zero_grad()
    (module(torch.tensor([5, 6])).sum() * torch.inf).backward()
    optimizer.step()
    backward(module, 7, 8)
    assert module.table.keys().tolist() == [7, 8]


def test_an_update_after_a_save_is_in_the_next_delta(tmp_path):
    module, optimizer = counter()
    module.table.save(tmp_path)
    for value in (-1, -2):
        optimizer.zero_grad()
        backward(module, 1)
        module.table.save(tmp_path, delta=True)
        optimizer.step()
        module.table.save(tmp_path, delta=True)
        assert stepwell.Table.load(tmp_path).lookup(1) == value


def test_eval_and_frozen_modules_only_look_up():
    module, optimizer = counter()
    backward(module, 1)
    before = contents(module.table)
    for switch in (module.eval, lambda: module.train().requires_grad_(False)):
        switch()
        assert module(torch.tensor([1, 2])).tolist() == [[0], [0]]
        assert contents(module.table) == before
    module.requires_grad_().eval()
    backward(module, 1, 2)
    with pytest.raises(ValueError, match="ids that have no row"):
        optimizer.step()
    assert contents(module.table) == before


@pytest.mark.parametrize("fault", ["rows", "dense"])
def test_one_bad_gradient_skips_or_refuses_the_whole_step(fault):
    model = torch.nn.Sequential(nn.Embedding(2), torch.nn.Linear(2, 1))
    rows = model[0](KEYS)
    model[1](rows.detach()).sum().backward()
    rows.backward(torch.full_like(rows, torch.nan if fault == "rows" else 1))
    if fault == "dense":
        model[1].bias.grad.fill_(torch.inf)
    before = copy.deepcopy(model.state_dict())

    optimizer = optim.Adam(model.parameters(), skip_nonfinite=True)
    optimizer.step()
    assert optimizer.skipped
    if fault == "rows":
        with pytest.raises(ValueError, match="gradient of parameter 0 is not finite, and a table"):
            optim.Adam(model.parameters()).step()
    assert_same(model.state_dict(), before)


def test_rowwise_adagrad_through_the_optimizer():
    module = nn.EmbeddingBag(2, mode="sum", init=init.Constant(0))
    module(torch.tensor([[1, 1]])).backward(torch.tensor([[1.0, 7.0]]))
    optim.Adagrad(module.parameters(), lr=1, rowwise=True).step()
    assert module.table.lookup(1) == pytest.approx([-0.2, -1.4])


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
@pytest.mark.parametrize("row_dtype", ["float32", "bfloat16"])
def test_rowwise_adam_leaves_dense_weights_their_own_moments(kind, row_dtype):
    module = nn.Embedding(2, init=init.Constant(0), row_dtype=row_dtype)
    dense, grad = torch.zeros(2, requires_grad=True), torch.tensor([1.0, 7.0])
    optimizer = kind([module.handle, dense], lr=1, rowwise=True)
    (module(torch.tensor(1)) + dense).backward(grad)
    optimizer.step()
    assert module.table.lookup(1) == pytest.approx([-0.2, -1.4], rel=0.01)
    assert dense.tolist() == pytest.approx([-1, -1])
    assert optimizer.state_dict()["param_groups"][0]["rowwise"]
    assert "rowwise" not in {
        *kind([dense]).state_dict()["param_groups"][0],
        *kind([dense]).defaults,
    }
    with pytest.raises(ValueError, match="applies to tables, and group 0 has none"):
        kind([dense], rowwise=True).step()


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "load": lambda module: loaded(module, assign=False),
    "assign": lambda module: loaded(module, assign=True),
    "to": lambda module: copy.deepcopy(module).double().float(),
}


def loaded(module, **options):
    other = nn.Embedding(3)
    other.load_state_dict(through_a_file(module.state_dict()), **options)
    return other


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_trains_on_exactly(how):
    def train(module):
        optimizer = optim.AdamW(module.parameters(), lr=0.1)
        for size in (3, 6):
            optimizer.zero_grad()
            module(KEYS[:size]).exp().sum().backward()
            optimizer.step()
        return contents(module.table)

    module = nn.Embedding(3, min_count=2)
    train(module)
    twin = COPIES[how](module)
    with pytest.raises(ValueError, match=r"cannot train a stepwell\.nn table"):
        torch.optim.SGD(twin.parameters()).step()
    assert train(twin) == train(module)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_output_takes_the_modules_dtype_and_rows_stay_fp32(dtype):
    module = nn.Embedding(1, init=init.Constant(1)).to(dtype)
    output = module(torch.tensor(5))
    output.sum().backward()
    optim.SGD(module.parameters(), lr=2**-20).step()
    assert (output.dtype, output.shape) == (dtype, (1,))
    assert module.table.lookup(5) == 1 - 2**-20


def test_the_default_seed_comes_from_pytorch():
    first, second = nn.Embedding(4), nn.Embedding(4)
    torch.manual_seed(0)
    assert_same(nn.Embedding(4)(KEYS), first(KEYS))
    assert not torch.equal(first(KEYS), second(KEYS))


def test_a_compiled_model_trains_its_table():
    module, optimizer = counter()
    loss = torch.compile(lambda ids: (2 * module(ids + 1)).sum(), backend="aot_eager")
    for _ in range(2):
        optimizer.zero_grad()
        loss(torch.tensor([0])).backward()
        optimizer.step()
    assert module.table.lookup(1) == -4


def test_backward_may_run_inside_a_compiled_function():
    module = nn.Embedding(1, init=init.Constant(0))
    optimizer, grad = optim.SGD(module.parameters(), lr=1), torch.ones(1, 1).mul_(2)

    @torch.compile(backend="aot_eager")
    def step(ids):
        module(ids).backward(grad)
        optimizer.step()

    step(torch.tensor([4]))
    assert module.table.lookup(4) == -2
