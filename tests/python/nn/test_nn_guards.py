"""The ways in which a table could train wrong without a word."""

import gc
import pickle

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from helpers import contents, run_python
from stepwell import _torch_private, init, nn, optim

IDS = torch.tensor([1, 2])


def overwrite_gradient(module):
    buffer = torch.ones(5000, 2, 3)  # A small one would be copied.
    module(IDS.expand(5000, 2)).backward(buffer)
    buffer.zero_()
    optim.Adam(module.parameters()).step()


def share_the_table(module):
    other = nn.Embedding(3)
    other.table = module.table
    other(IDS).sum().backward()
    optim.Adam([module.handle, other.handle]).step()


MISUSES = [
    ("overwritten in place", overwrite_gradient),
    ("that of another parameter too", share_the_table),
    ("adam.Adam cannot train", lambda m: torch.optim.Adam(m.parameters()).step()),
    ("state of Adam, and cannot be trained by SGD", lambda m: optim.SGD(m.parameters()).step()),
    ("trained by Adam with amsgrad", lambda m: optim.Adam(m.parameters(), amsgrad=True).step()),
    ("no state_dtype", lambda m: optim.Adam(m.parameters(), state_dtype=torch.int8).step()),
    ("group 0 has none", lambda _: optim.Adagrad([torch.ones(1)], rowwise=True).step()),
    ("the saved table has dim 4", lambda m: m.load_state_dict(nn.Embedding(4).state_dict())),
]


@pytest.mark.parametrize(("words", "misuse"), MISUSES)
def test_misuse_raises_and_leaves_the_rows(words, misuse):
    module = nn.Embedding(3)
    module(IDS).sum().backward()
    optim.Adam(module.parameters()).step()
    before = contents(module.table)
    gc.collect(1)  # The optimizer above may be in a cycle.
    with pytest.raises(ValueError, match=words):
        misuse(module)
    assert contents(module.table) | {"counts": None} == before | {"counts": None}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((IDS.float()[None],), "ids must be a tensor of integers"),
        ((IDS,), "with 1-D offsets"),
        ((IDS, torch.tensor([1])), "offsets must start at 0"),
        ((IDS, torch.tensor([0, 3])), "offsets must start at 0"),
        ((IDS[None], None, torch.ones(1, 2)), "needs mode 'sum'"),
    ],
)
def test_bad_bags(arguments, words):
    module = nn.EmbeddingBag(2)
    with pytest.raises((TypeError, ValueError), match=words):
        module(*arguments)
    assert len(module.table) == 0


def test_a_wrapper_around_ours_and_a_frozen_table_are_let_through():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.steps = [lambda: inner.step()]  # No search of its attributes would find ours.

        def step(self):
            self.steps[0]()

    module = nn.Embedding(1, init=init.Constant(0))
    module, inner = pickle.loads(pickle.dumps((module, optim.SGD(module.parameters(), lr=1))))
    module(IDS).sum().backward()
    Wrapper(inner).step()
    del inner
    module.zero_grad()
    torch.optim.SGD(module.requires_grad_(False).parameters()).step()
    assert module.table.lookup(1) == -1


def test_a_backward_pass_for_other_inputs_records_nothing():
    module = nn.EmbeddingBagCollection({"id": nn.Feature(1, init=init.Constant(3))})
    weights = torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(module({"id": (IDS, None, weights)}).sum(), weights)[0][0] == 3
    (weights * module({"id": IDS})).sum().backward(inputs=[weights])
    assert module.handle.grad is None
    (weights * module({"id": IDS})).sum().backward(inputs=[module.handle])
    assert module.handle.grad.norm().item() == pytest.approx(8**0.5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def run(module):
        scale = torch.ones((), requires_grad=True)
        checkpoint(
            lambda s: (module(IDS) * s).square(), scale, use_reentrant=reentrant
        ).sum().backward()
        optim.SGD(module.parameters(), lr=1).step()
        return module.table.lookup(1)

    assert run(nn.Embedding(1, init=init.Constant(1))) == -1
    with pytest.raises(RuntimeError, match="read these ids twice"):
        run(nn.Embedding(1, min_count=2))


def test_several_ranks_need_a_declared_local_table():
    script = """
import torch, stepwell
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
ids = torch.tensor([1])
stepwell.nn.Embedding(1, local=True)(ids)
stepwell.nn.Embedding(1).eval()(ids)
stepwell.nn.Embedding(1)(ids)
"""
    error = run_python("-c", script, check=False)
    assert "line 8" in error
    assert "pass local=True" in error


def test_pytorchs_private_calls_still_answer_as_expected():
    leaf, seen = torch.ones(1, requires_grad=True), []
    for run in (torch.autograd.backward, lambda out: torch.autograd.grad(out, [leaf])):
        out = leaf * 2
        node = out.grad_fn.next_functions[0][0]
        out.register_hook(
            lambda _, node=node: seen.append(
                (_torch_private.in_backward(), _torch_private.will_accumulate(node))
            )
        )
        run(out)
    assert seen == [(True, True), (True, False)]
    assert not _torch_private.in_backward()
    assert _torch_private.version_of(leaf.detach().add_(1)) == 1


def test_a_gradient_that_autograd_shares_with_a_dense_parameter_is_copied():
    module = nn.Embedding(2, init=init.Constant(0))
    ids, positions = torch.arange(5000), torch.zeros(5000, 2, requires_grad=True)
    for _ in range(2):
        ((module(ids[None]) + positions.unsqueeze(0)) * 2).sum().backward()
    positions.grad.data.clamp_(-0.1, 0.1)
    optim.SGD([module.handle, positions], lr=1).step()
    assert module.table.lookup(1).tolist() == [-4, -4]


def test_a_profiler_and_global_hooks_see_the_step():
    optimizer = optim.SGD([torch.ones(1, requires_grad=True)])
    with register_optimizer_step_pre_hook(lambda self, *_: ((self, lambda: 7), {})):
        assert optimizer.step() == 7
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
        optimizer.zero_grad()
    names = {event.name for event in profile.function_events}
    assert names >= {"Optimizer.step#SGD.step", "Optimizer.zero_grad#SGD.zero_grad"}


def test_pytorch_still_tells_whether_memory_is_shared():
    tensor = torch.ones(2)
    assert not _torch_private.shares_memory(tensor)
    assert _torch_private.shares_memory(tensor[:1])


def test_configure_decides_between_a_saved_option_and_the_constructors():
    def step():
        optimizer.zero_grad()
        limited(torch.tensor([[7]])).sum().backward()
        optimizer.step()

    limited = nn.EmbeddingBagCollection({"id": nn.Feature(1, max_rows=100, seed=1)})
    optimizer = optim.SGD(limited.parameters())
    saved = nn.EmbeddingBagCollection({"id": 1}).state_dict()
    for _ in range(2):
        limited.load_state_dict(saved)
        with pytest.raises(ValueError, match=r"'id' was built with .* configure\(max_rows=100\)"):
            step()
    limited.tables["id"].configure(max_rows=200)
    step()
    limited.load_state_dict(saved)  # The run goes back to before its call of configure().
    step()
    assert "max_rows=None" in repr(limited.tables["id"])


def test_tied_handles_are_refused():
    first, second = nn.Embedding(1), nn.Embedding(1)
    second.handle = first.handle
    with pytest.raises(RuntimeError, match="share one handle"):
        second(IDS)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_vocabulary_size_is_explained(kind):
    for make in (lambda: kind(1000, 64), lambda: kind(num_embeddings=1000, embedding_dim=64)):
        with pytest.raises(TypeError, match=f"{kind.__name__} takes only dim"):
            make()
