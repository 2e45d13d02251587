import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import Parameter
from torch.testing import assert_close

from helpers import RULES, assert_same, copies, parameters, snapshot, train
from stepwell import _native, optim


def sparse(rows, values, shape):
    indices = torch.tensor([rows], dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


@given(
    st.sampled_from(RULES),
    st.sampled_from([torch.float32, torch.float64, torch.complex64, torch.bfloat16, torch.float16]),
    st.sampled_from([(), (0,), (3,), (64,), (5, 7), (700,), (1101,)]),
    st.lists(st.lists(st.integers(0, 59), max_size=80), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_equals_the_dense_gradient_on_the_rows_that_it_updates(
    rule, dtype, row, steps, lazy, turned
):
    name, options = rule
    weight = parameters((60, *row), dtype=dtype)[0]
    if turned:
        weight.data = weight.data.transpose(0, -1).contiguous().transpose(0, -1)
    (twin,) = copies([weight])
    ours = getattr(optim, name)([weight], **options, lazy=lazy)
    dense = getattr(optim, name)([twin], **options)
    for optimizer in (ours, dense):
        train(optimizer, 1)
    for rows in steps:
        values = torch.randint(-2, 3, (len(rows), *row)).to(dtype)  # Their sums are exact.
        weight.grad = sparse(rows, values, weight.shape)
        twin.grad = torch.zeros_like(twin).index_add_(
            0, torch.tensor(rows, dtype=torch.int64), values
        )
        (before,) = snapshot(dense)
        ours.step()
        dense.step()
        absent = [i for i in range(60) if i not in rows] if lazy else []
        for key, tensor in ({"weight": twin.data} | dense.state[twin]).items():
            if tensor.dim():
                tensor[absent] = before[key][absent]
        if "master_checksum" in (state := dense.state[twin]):
            checksum = _native.master_checksum(twin.data, state["master_remainder"])
            state["master_checksum"].fill_(checksum)
        assert_same(snapshot(ours), snapshot(dense))


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("Adagrad", {})])
def test_an_embedding_beside_dense_layers_follows_pytorch(name, options):
    def run(library):
        torch.manual_seed(1)
        model = torch.nn.Sequential(torch.nn.Embedding(50, 6, sparse=True), torch.nn.Linear(6, 1))
        optimizer = getattr(library, name)(model.parameters(), lr=0.05, **options)
        for _ in range(10):
            optimizer.zero_grad()
            model(torch.randint(50, (30,))).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    assert_close(run(optim), run(torch.optim))


def test_duplicates_are_summed_in_fp32_before_the_norm():
    weight = Parameter(torch.zeros(4, 1, dtype=torch.bfloat16))
    weight.grad = sparse([2] * 1000, torch.ones(1000, 1, dtype=torch.bfloat16), (4, 1))
    optimizer = optim.SGD([weight], lr=1, max_grad_norm=2)
    optimizer.step()
    assert optimizer.grad_norm == 1000
    assert weight.flatten().tolist() == [0, 0, -2, 0]


def test_lazy_8_bit_moments_spare_the_other_rows_of_a_block():
    (weight,) = parameters((40, 5))
    optimizer, decoded = (
        optim.Adam([weight], lazy=True, state_dtype=torch.int8),
        optim.Adam([weight]),
    )
    train(optimizer, 2)
    decoded.load_state_dict(optimizer.state_dict())
    (before,) = snapshot(decoded)
    weight.grad = sparse([3, 4, 13, 39], torch.full((4, 5), 9.0), (40, 5))
    optimizer.step()
    decoded.load_state_dict(optimizer.state_dict())
    (after,) = snapshot(decoded)
    for key in ("weight", "exp_avg", "exp_avg_sq"):
        assert (before[key] != after[key]).any(1).nonzero().flatten().tolist() == [3, 4, 13, 39]


@pytest.mark.parametrize("row", [-1, 4])
def test_a_row_out_of_range_changes_nothing(row):
    params = parameters((3,), (4, 2))
    optimizer = optim.Adam(params)
    train(optimizer, 1)
    before = snapshot(optimizer)
    params[1].grad = sparse([0, row], torch.ones(2, 2), (4, 2))
    with pytest.raises(
        ValueError, match=f"parameter 1 names row {row} at position 1, but .* 4 rows"
    ):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_a_gradient_that_is_sparse_in_two_dimensions():
    weight = Parameter(torch.zeros(3, 3))
    weight.grad = torch.eye(3).to_sparse()
    optim.SGD([weight], lr=1).step()
    assert_same(weight.detach(), -torch.eye(3))
    with pytest.raises(ValueError, match="lazy=True updates whole rows"):
        optim.SGD([weight], lazy=True).step()
    weight.grad = torch.sparse_coo_tensor([[0], [3]], [1.0], (3, 3), check_invariants=False)
    with pytest.raises(ValueError, match="index out of range"):
        optim.SGD([weight]).step()


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_a_bf16_master_follows_overwritten_rows_as_under_the_dense_gradient(name):
    torch.manual_seed(0)
    start = torch.randn(300, 24).bfloat16()
    sparse, dense = Parameter(start.clone()), Parameter(start.clone())
    pair = [getattr(optim, name)([p], lr=0.01, skip_nonfinite=True) for p in (sparse, dense)]
    for step in range(9):
        rows, values = torch.randperm(300)[None, :20], torch.randn(20, 24).bfloat16()
        if step in (3, 6):
            with torch.no_grad():
                sparse[step * 10 :] *= 2
                dense[step * 10 :] *= 2
        if step == 6:  # The step after a write is skipped.
            values[0, 0] = torch.nan
        sparse.grad = torch.sparse_coo_tensor(rows, values, start.shape, check_invariants=True)
        dense.grad = sparse.grad.to_dense()
        for optimizer in pair:
            optimizer.step()
        if step != 6:
            assert torch.equal(pair[0].master_weight(sparse), pair[1].master_weight(dense))
            assert_same(pair[0].state[sparse], pair[1].state[dense])
