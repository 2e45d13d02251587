"""stepwell.paddle's optimizers, beside Paddle's own."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_equal
from paddle import nn
from paddle.regularizer import L1Decay, L2Decay

import stepwell.paddle as ours
from helpers import ROOT, run_python

theirs = paddle.optimizer
Clip = nn.ClipGradByGlobalNorm
NAMES = ["SGD", "Momentum", "Adam", "AdamW"]


class Small(nn.Layer):
    def __init__(self, sparse=False, attr=None):
        super().__init__()
        self.embedding = nn.Embedding(20, 8, sparse=sparse)
        self.hidden = nn.Linear(8, 16, weight_attr=attr and paddle.ParamAttr(**attr))
        self.out = nn.Linear(16, 3)

    def forward(self, ids):
        return self.out(self.hidden(self.embedding(ids)).tanh())


def build(make=Small, **options):
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        return make(**options)


def cast(model, dtype):
    model.to(dtype=dtype)
    assert {str(p.dtype) for p in model.parameters()} == {f"paddle.{dtype}"}
    return model


def batch(step):
    return paddle.to_tensor(np.random.default_rng(step).integers(20, size=6))


def train(model, optimizer, steps=range(5), inputs=batch):
    for step in steps:
        (model(inputs(step)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        if isinstance(optimizer._learning_rate, theirs.lr.LRScheduler):
            optimizer._learning_rate.step()
    return weights(model)


def weights(model):
    return np.concatenate([p.astype("float64").numpy().ravel() for p in model.parameters()])


def assert_like_paddle(name, options, model_options=(), inputs=batch, atol=2e-6):
    results = []
    for library in (ours, theirs):
        model = build(**dict(model_options))
        start, settings = weights(model), {"learning_rate": 0.01, "parameters": model.parameters()}
        optimizer = getattr(library, name)(**settings | options(model))
        results.append(train(model, optimizer, inputs=inputs))
    assert_allclose(*results, rtol=0, atol=atol)
    assert np.abs(results[0] - start).max() > 100 * atol


def groups(model, **second):
    rest = model.hidden.parameters() + model.out.parameters()
    return [{"params": model.embedding.parameters()}, {"params": rest} | second]


SHARED = {
    "plain": lambda _: {},
    "scheduler": lambda _: {"learning_rate": theirs.lr.StepDecay(0.02, 2)},
    "decay": lambda _: {"weight_decay": 0.5},
    "global clip": lambda _: {"grad_clip": Clip(0.5)},
    "clip by value": lambda _: {"grad_clip": nn.ClipGradByValue(0.05), "weight_decay": 0.5},
    "clip by norm": lambda _: {"grad_clip": nn.ClipGradByNorm(0.3)},
    "groups": lambda model: {
        "parameters": groups(model, learning_rate=2.0, weight_decay=0.3, beta1=0.5, momentum=0.5),
        "grad_clip": Clip(0.2),
        "weight_decay": 0.1,
    },
}


@pytest.mark.parametrize("case", SHARED)
@pytest.mark.parametrize("name", NAMES)
def test_shared_arguments(name, case):
    assert_like_paddle(name, SHARED[case])


@pytest.mark.parametrize(
    "attr",
    [
        {"learning_rate": 3.0},
        {"need_clip": False},
        {"regularizer": L2Decay(0.7)},
        {"regularizer": L1Decay(0.1)},
        {"trainable": False},
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_a_parameters_own_attributes(name, attr):
    assert_like_paddle(
        name, lambda _: {"grad_clip": Clip(0.5), "weight_decay": 0.2}, {"attr": attr}
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Momentum", {"use_nesterov": True, "use_multi_tensor": True}),
        ("Momentum", {"weight_decay": L1Decay(0.1), "momentum": 0.0}),
        ("Adam", {"amsgrad": True, "beta2": 0.5, "use_multi_tensor": True}),
        ("Adam", {"weight_decay": L1Decay(0.1), "grad_clip": Clip(0.5)}),
        ("AdamW", {"weight_decay": 0.5, "apply_decay_param_fun": lambda n: ".w_" in n}),
        ("AdamW", {"amsgrad": True, "beta2": 0.5, "name": "mine"}),
    ],
)
def test_own_arguments(name, options):
    assert_like_paddle(name, lambda _: options)


@pytest.mark.parametrize("name", NAMES)
def test_a_sparse_gradient_gives_what_a_dense_one_does_in_paddle(name):
    """Paddle's own sparse kernels disagree with its dense ones, or crash."""
    results = [
        train(
            model, getattr(library, name)(0.01, parameters=model.parameters(), grad_clip=Clip(0.5))
        )
        for library, model in ((ours, build(sparse=True)), (theirs, build()))
    ]
    assert_allclose(*results, atol=2e-6)


@pytest.mark.parametrize("lazy", [False, True])
def test_lazy_mode_moves_only_the_rows_of_the_batch(lazy):
    model = build(sparse=True)
    optimizer = ours.Adam(0.01, parameters=model.parameters(), lazy_mode=lazy)
    moved = train(model, optimizer, [0]) != train(model, optimizer, [1])
    expected = {*batch(1).tolist(), *([] if lazy else batch(0).tolist())}
    assert set(np.flatnonzero(moved[:160]) // 8) == expected


def test_what_paddles_cpu_kernels_lack():
    model, twin = build(), build()
    found = train(model, ours.AdamW(0.01, parameters=model.parameters(), lr_ratio=lambda _: 2))
    assert_allclose(found, train(twin, theirs.AdamW(0.02, parameters=twin.parameters())), atol=2e-6)
    found = train(model, ours.Momentum(0.01, parameters=model.parameters(), rescale_grad=2.0))
    expected = train(twin, theirs.Momentum(0.02, parameters=twin.parameters()))
    assert_allclose(found, expected, atol=4e-6)


def normal(*shape):
    return lambda step: paddle.to_tensor(np.random.default_rng(step).normal(size=shape), "float32")


def residual():
    block = paddle.vision.models.resnet.BasicBlock(4, 4)
    return nn.Sequential(block, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, 2))


MODELS = {
    "LeNet": (paddle.vision.models.LeNet, normal(2, 1, 28, 28)),
    "batch norm": (residual, normal(4, 4, 6, 6)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), normal(2, 5, 8)),
    "DataParallel": (lambda: paddle.DataParallel(Small()), batch),
    "to_static": (lambda: paddle.jit.to_static(Small(), full_graph=True, backend=None), batch),
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("name", "options"), [("Momentum", {}), ("AdamW", {"epsilon": 1e-3})])
def test_models(name, options, kind):
    make, inputs = MODELS[kind]
    assert_like_paddle(
        name, lambda _: options | {"grad_clip": Clip(1.0)}, {"make": make}, inputs, 1e-5
    )


def test_paddle_model_fits_saves_and_loads(tmp_path):
    data = [(np.array([i]), np.array([i % 3])) for i in range(20)]

    @paddle.utils.unique_name.guard()
    def fit(library, load=None):
        network = build(lambda: nn.Sequential(Small(), nn.Flatten()))
        model = paddle.Model(network)
        model.prepare(library.Adam(0.01, parameters=network.parameters()), nn.CrossEntropyLoss())
        if load:
            model.load(load)
        model.fit(paddle.io.Subset(data, range(20)), batch_size=5, shuffle=False, verbose=0)
        model.save(str(tmp_path / library.__name__[:6]))
        return weights(network)

    assert_allclose(fit(ours), fit(theirs), atol=2e-6)
    resumed = [fit(library, str(tmp_path / library.__name__[:6])) for library in (ours, theirs)]
    assert_allclose(*resumed, atol=4e-6)


def test_grad_scaler_skips_an_overflow_and_unscales(scaler):
    model, twin = build(), build()
    optimizer = ours.Adam(0.01, parameters=model.parameters(), epsilon=0.1)
    for step, factor in ((9, np.inf), (0, 1), (1, 1)):
        scaler.scale((model(batch(step)) - 1).square().mean() * factor).backward()
        scaler.minimize(optimizer, paddle.zeros([]))
        assert bool(scaler._cache_found_inf) == (factor != 1)
        optimizer.clear_grad()
    expected = train(twin, theirs.Adam(0.01, parameters=twin.parameters(), epsilon=0.1), range(2))
    assert_allclose(weights(model), expected, atol=1e-6)


def through_file(state, folder):
    paddle.save(state, str(folder / "state"))
    return paddle.load(str(folder / "state"))


@pytest.mark.parametrize(("first", "second"), [(ours, theirs), (theirs, ours)])
@pytest.mark.parametrize("name", NAMES)
def test_pdopt_files_go_both_ways(name, first, second, tmp_path):
    def run(*libraries):
        model, saved = build(), None
        for stage, library in enumerate(libraries):
            with paddle.utils.unique_name.guard():
                optimizer = getattr(library, name)(
                    theirs.lr.StepDecay(0.02, 2), parameters=model.parameters()
                )
                if saved:
                    optimizer.set_state_dict(saved)
                train(model, optimizer, range(3 * stage, 3 * stage + 3))
                saved = through_file(optimizer.state_dict(), tmp_path)
        return weights(model), set(saved)

    found, expected = run(first, second), run(theirs, theirs)
    assert_allclose(found[0], expected[0], atol=2e-6)
    assert found[1] == expected[1]


def layout(state):
    flat = {**state, **state.get("master_weights", {})}
    return {k: (v.name, v.dtype, v.shape) for k, v in flat.items() if k != "master_weights"}


@pytest.mark.parametrize("name", NAMES)
def test_masters_are_saved_as_paddle_saves_them(name):
    model = cast(build(), "bfloat16")
    mine, paddles = (
        getattr(x, name)(parameters=model.parameters(), multi_precision=True)
        for x in (ours, theirs)
    )
    set_gradients(model, 0)
    mine.step()
    with paddle.utils.unique_name.guard():
        paddles._create_accumulators(
            paddle.base.framework.default_main_program().global_block(), model.parameters()
        )
    assert layout(mine.state_dict()) == layout(paddles.state_dict())


def set_gradients(model, step):
    generator = np.random.default_rng(step)
    model.clear_gradients(False)
    for p in model.parameters():
        grad = paddle.to_tensor(generator.normal(1, size=p.shape), "float32").astype("bfloat16")
        paddle.autograd.backward([p.astype("float32")], [grad.astype("float32")])


def descend(model, optimizer, steps):
    for step in steps:
        set_gradients(model, step)
        optimizer.step()
    return weights(model)


PRECISIONS = [
    ("float32", {}),
    ("float32", {"state_dtype": "int8"}),
    ("float32", {"state_dtype": paddle.bfloat16}),
    ("bfloat16", {}),
    ("bfloat16", {"multi_precision": True}),
    ("float16", {"master_weights": True, "state_dtype": "int8"}),
]


@pytest.mark.parametrize(("dtype", "options"), PRECISIONS, ids=str)
@pytest.mark.parametrize("name", ["Momentum", "AdamW"])
def test_any_precision_keeps_small_steps_and_resumes_exactly(name, dtype, options, tmp_path):
    def fresh(library=ours, dtype=dtype, options=options):
        model = build()
        for p in model.parameters():
            p.set_value(paddle.ones_like(p))
        cast(model, dtype)
        return model, getattr(library, name)(1e-4, parameters=model.parameters(), **options)

    model, optimizer = fresh()
    descend(model, optimizer, range(20))
    twin, resumed = fresh()
    twin.set_state_dict(through_file(model.state_dict(), tmp_path))
    resumed.set_state_dict(through_file(optimizer.state_dict(), tmp_path))
    found = descend(model, optimizer, range(20, 60))
    assert_equal(descend(twin, resumed, range(20, 60)), found)
    expected = descend(*fresh(theirs, "float32", {}), range(60))
    assert (1 - found).mean() == pytest.approx((1 - expected).mean(), rel=0.15)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_master_does_not_undo_weights_that_were_loaded(dtype):
    model = cast(build(), dtype)
    optimizer = ours.AdamW(1e-6, parameters=model.parameters(), multi_precision=True)
    descend(model, optimizer, range(2))
    model.set_state_dict({name: paddle.full_like(p, 3) for name, p in model.state_dict().items()})
    assert (descend(model, optimizer, range(1)) == 3).all()


def test_state_is_converted_between_precisions():
    model = build()
    optimizer = theirs.Adam(parameters=model.parameters())
    descend(model, optimizer, range(3))
    original = state = optimizer.state_dict()
    for dtype in ("int8", "bfloat16", None):
        loader = ours.Adam(parameters=model.parameters(), state_dtype=dtype)
        loader.set_state_dict(state)
        state = loader.state_dict()
    assert len(state) == len(original)
    for key, value in original.items():
        found = state[key.rpartition("_")[0] + "_0"]
        assert_allclose(
            found.numpy(), value.numpy(), rtol=0.1, atol=0.02 * value.abs().max().item()
        )


def test_low_precision_moments_and_amp_decorate():
    model = cast(build(), "bfloat16")
    optimizer = ours.AdamW(parameters=model.parameters(), use_lowprecision_moment=True)
    descend(model, optimizer, range(2))
    assert optimizer.state_dict()["linear_0.w_0_moment2_0"].dtype == paddle.bfloat16
    paddle.amp.decorate(model, optimizer, level="O2", dtype="bfloat16")
    optimizer._multi_precision = True  # Which the CPU build's decorate may leave out.
    descend(model, optimizer, range(1))
    power = optimizer.state_dict()["linear_0.w_0_fp32_master_0_beta1_pow_acc_0"]
    assert power.item() == pytest.approx(0.9**4)


def test_bad_state_is_refused_and_changes_nothing():
    model = build()
    optimizer = ours.Adam(parameters=model.parameters())
    descend(model, optimizer, range(2))
    good = optimizer.state_dict()
    key = "linear_1.w_0_moment2_0"
    for bad, words in (
        ({f"other_{k}": v for k, v in good.items()}, "unique_name.guard"),
        ({k: v for k, v in good.items() if k != key}, "has no moment2"),
        (good | {key: paddle.zeros([2])}, "must have shape"),
    ):
        with pytest.raises(ValueError, match=words):
            optimizer.set_state_dict(bad)
    assert optimizer.state_dict()[key] is good[key]


def test_a_static_graph_is_refused():
    model = build()
    optimizer = ours.SGD(parameters=model.parameters())
    paddle.enable_static()
    try:
        for call in (ours.Adam, optimizer.step, lambda: optimizer.apply_gradients([])):
            with pytest.raises(NotImplementedError, match="static graph"):
                call()
    finally:
        paddle.disable_static()


def test_it_needs_no_pytorch_and_the_example_follows_paddle():
    example = ROOT / "examples" / "paddle_model.py"
    program = f"""import runpy, sys
sys.modules["torch"] = None
sys.argv[1:] = ["--steps", "10"]
runpy.run_path({str(example)!r}, run_name="__main__")"""
    lines = run_python("-c", program).splitlines()
    curve = [[float(x) for x in line.split()[-2:]] for line in lines if line.startswith("loss at")]
    found, expected = zip(*curve, strict=True)
    assert found == pytest.approx(expected, abs=2e-3)
    assert found[-1] < 0.9 * found[0]
