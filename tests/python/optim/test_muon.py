"""Muon, against its formula in fp64 and against torch.optim.Muon."""

import copy
import math
import os
import signal

import pytest
import torch
from torch.nn import Conv1d, Linear, ModuleDict, ModuleList, Parameter, Sequential

import stepwell
from helpers import assert_same, copies, give_gradients, parameters, snapshot, through_a_file, train
from language_model import Transformer, batches, read_corpus
from stepwell.optim import AdamW, Combined, DynamicLossScale, Muon, _matrices

SHAPES = [(8, 8), (5, 40), (40, 5), (5, 40), (1, 7), (70, 90), (130, 66)]


def orthogonal(x, ns_steps=5, ns_coefficients=(3.4445, -4.775, 2.0315), eps=1e-7):
    """The iteration as a polynomial of the singular values, in fp64."""
    a, b, c = ns_coefficients
    u, s, v = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / max(s.norm(), eps)
    for _ in range(ns_steps):
        s = a * s + b * s**3 + c * s**5
    return u * s @ v


def reference_step(p, buffer, grad, lr, momentum=0.95, nesterov=True, adjust_lr_fn=None, **rest):
    grad = grad.double() * (-1 if rest.pop("maximize", False) else 1)
    buffer.lerp_(grad, 1 - momentum)
    rows, columns = p.shape
    ratio = {
        None: math.sqrt(max(1, rows / columns)),
        "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
        "spectral_unclamped": math.sqrt(rows / columns),
    }[adjust_lr_fn]
    p *= 1 - lr * rest.pop("weight_decay", 0.1)
    p -= lr * ratio * orthogonal(grad.lerp(buffer, momentum) if nesterov else buffer, **rest)


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def direction(kind, grad, **settings):
    p = Parameter(torch.zeros_like(grad))
    p.grad = grad
    kind([p], lr=1, momentum=0, **settings).step()
    return -p.detach() / math.sqrt(max(1, grad.shape[0] / grad[0].numel()))


@pytest.fixture(autouse=True)
def fp32_products(monkeypatch):
    monkeypatch.setattr(_matrices, "cpu_has_bf16_products", lambda: False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 8},
        {"weight_decay": 0, "adjust_lr_fn": "spectral_unclamped", "ns_steps": 0, "maximize": True},
        {"ns_coefficients": (1.5, -0.5, 0), "ns_steps": 2, "eps": 100},
    ],
)
def test_it_follows_the_formula(dtype, settings):
    params = parameters(*SHAPES, dtype=dtype)
    start = [p.detach().double().clone() for p in params]
    expected, buffers = copy.deepcopy(start), [torch.zeros_like(p) for p in start]
    optimizer = Muon(params, lr=0.05, **settings)
    for _ in range(3):
        give_gradients(params)
        optimizer.step()
        for p, weight, buffer in zip(params, expected, buffers, strict=True):
            reference_step(weight, buffer, p.grad, 0.05, **settings)
    for p, first, weight, buffer in zip(params, start, expected, buffers, strict=True):
        tolerance = 1e-10 if dtype == torch.float64 else 1e-3
        assert error(optimizer.master_weight(p) - first, weight - first) < tolerance
        assert error(optimizer.state[p]["momentum_buffer"], buffer) < tolerance


def with_singular_values(values, columns):
    left, right = (torch.linalg.qr(torch.randn(n, len(values)))[0] for n in (len(values), columns))
    return left * values @ right.T


def real_gradients():
    corpus = read_corpus(None)
    model = Transformer(corpus.vocabulary, width=96, depth=1)
    model(next(batches(corpus.train, 1, 0))).backward()
    return [p.grad for p in model.layers.parameters() if p.dim() == 2]


def hard_gradients():
    index = torch.arange(1.0, 81)
    spectra = [1 / index, index**-2, 10 ** (-index / 20), (index <= 8) * 1.0, (index == 1) + 0.003]
    rows = torch.randn(80, 300) * (2 * torch.randn(80, 1)).exp()
    others = [rows, 1 + 0.01 * torch.randn(300, 80), 1e15 * torch.randn(80, 300)]
    return [with_singular_values(values, 300) for values in spectra] + others


def random_gradients():
    return [torch.randn(shape) for shape in [(16, 768), (72, 72), (72, 300), (400, 90)]]


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("gradients", [random_gradients, hard_gradients, real_gradients])
def test_its_error_is_at_most_twice_pytorchs(monkeypatch, gradients, bf16):
    monkeypatch.setattr(_matrices, "cpu_has_bf16_products", lambda: bf16)
    for grad in gradients():
        exact = orthogonal(grad)
        ours, theirs = (error(direction(kind, grad), exact) for kind in (Muon, torch.optim.Muon))
        assert ours <= (2 if bf16 else 0.1) * theirs


def test_products_that_round_their_inputs_keep_it_stable(monkeypatch, request):
    exact = _matrices.MatrixWorker.multiply

    def rough(out, left, right, *rest):
        exact(out, left.bfloat16().float(), right.bfloat16().float(), *rest)

    monkeypatch.setattr(_matrices.MatrixWorker, "multiply", staticmethod(rough))
    backend, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(backend, "fp32_precision", before))
    backend.fp32_precision = "tf32"
    grad = with_singular_values(torch.arange(1.0, 81) ** -2, 300)
    assert torch.linalg.matrix_norm(direction(Muon, grad), 2) < 1.5


@pytest.mark.parametrize("other", [0.0, 1e30, math.inf, math.nan])
def test_one_matrix_of_a_batch_never_affects_another(other):
    params = parameters(*[(6, 20)] * 3)
    twins = copies(params)
    give_gradients(params, twins)
    twins[1].grad *= other
    Muon(params).step()
    Muon(twins).step()
    assert_same(twins[::2], params[::2])
    assert twins[1].isfinite().all() == math.isfinite(other)


def test_convolutions_experts_and_strides():
    grad = torch.randn(6, 4, 3, 3)
    for laid_out in (grad, grad.contiguous(memory_format=torch.channels_last)):
        assert error(direction(Muon, laid_out).flatten(1), orthogonal(grad.flatten(1))) < 1e-4
    assert error(direction(Muon, grad.flatten(1).T), orthogonal(grad.flatten(1).T)) < 1e-4

    (stack,) = parameters((40, 200, 90))  # More than fits in the scratch memory at once.
    experts = copies(stack)
    stack.grad = torch.randn_like(stack)
    for expert, own in zip(experts, stack.grad, strict=True):
        expert.grad = own
    Muon([stack], lr=1, stacked=True).step()
    Muon(experts, lr=1).step()
    torch.testing.assert_close(stack, torch.stack(experts), rtol=0, atol=1e-4)


def test_it_shares_the_norm_the_skip_and_the_scale():
    params = parameters((6, 20), (20,))
    twins = copies(params)
    members = [Muon(params[:1]), AdamW(params[1:])]
    optimizer = Combined(members, max_grad_norm=0.5, loss_scale=DynamicLossScale(4.0))
    plain = Combined([Muon(twins[:1]), AdamW(twins[1:])])
    for step in range(4):
        give_gradients(twins, params, scale=10.0**step)
        for p in params:
            p.grad *= optimizer.scale(torch.ones(()))
        if step == 2:
            before, params[0].grad[0, 0] = snapshot(optimizer), math.inf
            optimizer.step()
            assert_same(snapshot(optimizer), before)
            continue
        norm = torch.nn.utils.clip_grad_norm_(twins, 0.5)
        optimizer.step()
        plain.step()
        assert optimizer.grad_norm.item() == pytest.approx(norm.item())
    torch.testing.assert_close(snapshot(optimizer), snapshot(plain))


@pytest.mark.parametrize(
    "options",
    [{}, {"state_dtype": "bfloat16"}, {"state_dtype": "int8", "master_weights": False}],
    ids=str,
)
def test_compact_state_follows_the_full_one_and_resumes_exactly(options):
    params = [Parameter(torch.zeros(shape, dtype=torch.bfloat16)) for shape in SHAPES]
    twins = copies(params)
    optimizer, full = Muon(params, **options), Muon(twins)
    train(optimizer, 3)
    resumed = Muon(copies(params), **options)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, 3, first=3)
    train(resumed, 3, first=3)
    train(full, 6)
    assert_same(snapshot(resumed), snapshot(optimizer))
    assert error(params[-1], full.master_weight(twins[-1])) < 0.1
    assert optimizer.state[params[0]].get("step", 6) == 6


def test_it_and_pytorchs_load_each_others_checkpoints():
    for first, second in [(Muon, torch.optim.Muon), (torch.optim.Muon, Muon)]:
        params = parameters((8, 24))
        saver = first(params, lr=0.1, momentum=0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw")
        train(saver, 3)
        twins, start = copies(params), params[0].detach().clone()
        loader = second(twins)
        loader.load_state_dict(through_a_file(saver.state_dict()))
        train(saver, 1, first=3)
        train(loader, 1, first=3)
        assert error(twins[0] - start, params[0] - start) < 0.05


def test_inside_backward():
    models = [torch.nn.Sequential(*(torch.nn.Linear(9, 9) for _ in range(3)))]
    models.append(copy.deepcopy(models[0]))
    for model, in_backward in zip(models, (False, True), strict=True):
        optimizer = Muon.for_model(model, lr=0.05, in_backward=in_backward)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.eye(9)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-4)


def test_ctrl_c_among_the_products_waits_for_the_end_of_the_step(monkeypatch):
    params = parameters(*SHAPES)
    twins = copies(params)
    give_gradients(params, twins)
    whole, interrupted = Muon(params), Muon(twins)
    whole.step()
    multiply = _matrices.MatrixWorker.multiply

    def interrupting(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        multiply(*arguments)

    monkeypatch.setattr(_matrices.MatrixWorker, "multiply", staticmethod(interrupting))
    with pytest.raises(KeyboardInterrupt):
        interrupted.step()
    assert_same(snapshot(interrupted), snapshot(whole))


def failing(*_):
    raise MemoryError("none left")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda g, _: g.update(ns_steps=100), "ns_steps.* below 100"),
        (lambda g, _: g.update(ns_coefficients=(1, 2)), "three numbers"),
        (lambda g, _: g.update(ns_coefficients=(1, 2, math.nan)), "must be finite"),
        (lambda g, _: g.update(adjust_lr_fn="other"), "other is not supported"),
        (lambda g, _: g.update(lr=1e300), "factors"),
        (lambda g, _: g.update(stacked=True), "two or three dimensions"),
        (lambda g, _: setattr(p := g["params"][0], "grad", p.grad.to_sparse(1)), "must be dense"),
        (lambda _, patch: patch.setattr(_matrices.MatrixWorker, "allocate", failing), "none left"),
        (lambda _, patch: patch.setattr(_matrices.MatrixWorker, "multiply", failing), "none left"),
    ],
)
def test_a_refused_step_changes_nothing(monkeypatch, spoil, words):
    params = parameters((4, 4), (4, 2, 2, 2), (4,))
    optimizer = Combined([Muon(params[:2]), AdamW(params[2:])])
    train(optimizer, 1)
    before = snapshot(optimizer)
    spoil(optimizer.param_groups[0], monkeypatch)
    with pytest.raises((ValueError, TypeError, MemoryError), match=words):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_vectors_and_tables_are_refused_at_once():
    for params in (parameters((4,)), stepwell.nn.Embedding(4).parameters()):
        with pytest.raises(ValueError, match="for_model"):
            Muon(params)


def names_by_group(optimizer):
    return [set(group["param_names"]) for group in optimizer.param_groups]


def test_for_model_picks_the_groups_and_shows_them(capsys):
    model = torch.nn.Module()
    model.tokens, model.ids = torch.nn.Embedding(9, 4), stepwell.nn.Embedding(4)
    model.positions = Parameter(torch.zeros(5, 4))
    model.experts = torch.nn.ParameterDict({"up": Parameter(torch.zeros(3, 4, 8))})
    model.conv, model.norm = torch.nn.Conv1d(4, 4, 3, bias=False), torch.nn.LayerNorm((4, 4))
    for name in ("tied", "frozen", "kept", "hidden", "last"):
        model.add_module(name, torch.nn.Linear(4, 9, bias=False))
    model.tied.weight = model.tokens.weight
    model.frozen.requires_grad_(False)
    optimizer = Muon.for_model(
        torch.compile(model), exclude="kept.*", verbose=True, max_grad_norm=1, state_dtype="int8"
    )
    assert names_by_group(optimizer) == [
        {"conv.weight", "hidden.weight"},
        {"experts.up"},
        {"tokens.weight", "kept.weight", "last.weight"},
        {"positions", "norm.weight", "norm.bias"},
        {"ids.handle"},
    ]
    assert "Muon, for each expert\n  experts.up [3, 4, 8]" in capsys.readouterr().out
    sum(p.sum() for name, p in model.named_parameters() if "ids" not in name).backward()
    model.ids(torch.tensor([3])).sum().backward()
    optimizer.step()
    assert "momentum_buffer_int8" in optimizer.state[model.hidden.weight]
    with pytest.raises(ValueError, match="no parameter's name matches"):
        Muon.for_model(model, exclude=["kept"])


class Block(torch.nn.Module):
    def __init__(self, outputs=4):
        super().__init__()
        self.up, self.down = Linear(4, 8), Linear(8, outputs)


class Declaring(ModuleDict):
    def get_output_embeddings(self):
        return self.vocabulary


def backbone():
    return ModuleDict({"patch_embed": Linear(4, 4), "layers": ModuleList([Block()])})


@pytest.mark.parametrize(
    ("build", "hidden"),
    [
        (backbone, "layers.0.up layers.0.down"),
        (lambda: ModuleDict({"embedder": backbone()}), "layers.0.up layers.0.down"),
        (lambda: ModuleDict({"classifier": backbone()}), "layers.0.up layers.0.down"),
        (lambda: ModuleDict({"embeddings": ModuleList([Block()]), "x": Block()}), "x.up"),
        (lambda: ModuleList([Block(), Block(outputs=3)]), "0.up 0.down 1.up"),
        (lambda: ModuleList([Linear(4, 4), Linear(4, 4)]), "0"),
        (lambda: ModuleList([Sequential(Linear(4, 4), Linear(4, 4))]), "0.0"),
        (lambda: Sequential(Conv1d(4, 4, 3), Conv1d(4, 2, 1)), "0"),
        (lambda: Declaring({"vocabulary": Linear(4, 9), "x": Block()}), "x.up"),
        (lambda: Declaring({k: Linear(4, 4) for k in ("vocabulary", "v_head", "x")}), "x"),
    ],
)
def test_for_model_tells_hidden_layers_from_outer_ones(build, hidden):
    found = names_by_group(Muon.for_model(build()))[0]
    found = {name.removeprefix("embedder.").removeprefix("classifier.") for name in found}
    assert found == {f"{layer}.weight" for layer in hidden.split()}


def test_for_model_sees_through_parametrizations():
    layers = [torch.nn.Embedding(9, 4), Conv1d(4, 4, 3), Linear(4, 4), Linear(4, 2)]
    model = Sequential(*map(torch.nn.utils.parametrizations.weight_norm, layers))
    hidden, outer, _ = names_by_group(Muon.for_model(model))
    assert hidden == {f"{i}.parametrizations.weight.original1" for i in (1, 2)}
    assert outer == {f"{i}.parametrizations.weight.original1" for i in (0, 3)}


def test_for_model_refuses_what_it_would_get_wrong():
    with pytest.raises(TypeError, match="sets stacked by itself"):
        Muon.for_model(Block(), stacked=True)
    with pytest.raises(ValueError, match="'weight' has no shape yet"):
        Muon.for_model(torch.nn.LazyLinear(4))


def test_a_torn_step_is_neither_trained_on_nor_saved(monkeypatch):
    optimizer = Muon(params := parameters((3, 3), (4, 4), (5, 5)))
    train(optimizer, 1)
    saved, before = through_a_file(optimizer.state_dict()), copies(params)
    multiply = _matrices.MatrixWorker.multiply

    def fail_late(*arguments):
        with pytest.raises(RuntimeError, match="in the middle of a step"):
            optimizer.state_dict()  # As a signal handler would.
        if not all(map(torch.equal, params, before)):
            raise MemoryError
        multiply(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(_matrices.MatrixWorker, "multiply", staticmethod(fail_late))
        with pytest.raises(MemoryError):
            optimizer.step()
    for go_on in (optimizer.step, optimizer.state_dict):
        with pytest.raises(RuntimeError, match="from a checkpoint"):
            go_on()
    optimizer.load_state_dict(saved)
    optimizer.step()


def test_for_model_finds_the_output_layer_of_a_decoder_that_is_not_defined_last():
    def stack(*widths):
        return Sequential(*map(Linear, widths, widths[1:]))

    parts = {"encoder": stack(9, 8, 2), "decoder": stack(2, 8, 9), "latent": stack(2, 2)}
    groups = Muon.for_model(ModuleDict(parts)).param_groups
    assert groups[0]["param_names"] == ["encoder.0.weight", "encoder.1.weight", "decoder.0.weight"]
