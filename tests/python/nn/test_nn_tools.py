"""What PyTorch's tools do to a table module either works, or says why it cannot."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from helpers import contents
from stepwell import Table, checkpoint, init, nn, optim

pytestmark = pytest.mark.filterwarnings("error::UserWarning:stepwell", "error:assigning to")

IDS = torch.tensor([1, 2])


def counter(**options):
    """Each step of train() takes 1 from the rows of IDS."""
    return nn.Embedding(1, init=init.Constant(0), **options)


def train(module):
    module.zero_grad()
    module(IDS).sum().backward()
    optim.SGD(module.parameters(), lr=1).step()
    return module


def rows(module):
    return module.table.lookup(IDS).ravel().tolist()


@pytest.fixture(params=[False, True], ids=["set_data", "swap_tensors"])
def _either_conversion(request):
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


HARMLESS = {
    "double": lambda m: m.double(),
    "through meta": lambda m: m.to("meta").to_empty(device="cpu"),
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": lambda m: pickle.loads(pickle.dumps(m)),
    "load": lambda m: (m.load_state_dict(m.state_dict()), m)[1],
    "load by assignment": lambda m: (m.load_state_dict(m.state_dict(), assign=True), m)[1],
    "load with keep_vars": lambda m: (m.load_state_dict(m.state_dict(keep_vars=True)), m)[1],
    "convert by hand": lambda m: (setattr(m.handle, "data", m.handle.data.double()), m)[1],
    "rebuild": lambda m: (setattr(m, "handle", type(m.handle)(m.handle.data)), m)[1],
    "share memory": lambda m: m.share_memory(),
    "freeze and thaw": lambda m: m.requires_grad_(False).requires_grad_(),
}


@pytest.mark.usefixtures("_either_conversion")
@pytest.mark.parametrize("change", HARMLESS)
def test_harmless_changes_are_silent_and_a_penalty_is_still_refused(change):
    module = train(HARMLESS[change](train(HARMLESS[change](counter()))))
    assert rows(module) == [-2, -2]
    with pytest.raises(RuntimeError, match="cannot reach its rows"):
        module.handle.square()


def test_a_module_made_on_meta_or_for_inference_works():
    with torch.device("meta"):
        module = counter()
    assert rows(train(module.to_empty(device="cpu"))) == [-1, -1]
    with torch.inference_mode():
        frozen = copy.deepcopy(module).eval()
        module.double()
    assert rows(frozen.float()) == [-1, -1]


def test_loading_by_assignment_does_not_tie_two_handles():
    first, second = counter(), counter()
    second.load_state_dict(first.state_dict(), assign=True)
    assert (rows(train(first)), rows(second)) == ([-1, -1], [0, 0])


def test_a_table_is_freed_with_its_module_without_the_garbage_collector():
    module = train(counter())
    twin, table = copy.deepcopy(module), weakref.ref(module.table)
    gc.collect()  # The optimizer is in a cycle.
    del module
    assert (table(), rows(twin)) == (None, [-1, -1])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_loads_a_table_once_its_entry_has_the_saved_size(tmp_path):
    dcp.save(train(counter()).state_dict(), checkpoint_id=tmp_path)
    module = counter()
    state = module.state_dict()
    saved = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata["_extra_state"]
    state["_extra_state"] = torch.empty(saved.size, dtype=torch.uint8)
    dcp.load(state, checkpoint_id=tmp_path)
    module.load_state_dict(state)
    assert rows(module) == [-1, -1]


def test_a_step_in_eval_is_refused_only_if_it_would_drop_gradients():
    module = train(train(counter()).eval())
    module(IDS + 1).sum().backward()  # Without a step, as for a saliency map.
    with pytest.raises(ValueError, match=r"gradients from eval\(\) for ids that have no row"):
        optim.SGD(module.parameters(), lr=1).step()
    assert len(module.table) == 2


def with_handle(module, handle):
    return functional_call(module, {"handle": handle}, (IDS,))


UNREACHED = [
    ("replaced by another tensor", lambda m: with_handle(m, torch.zeros(1))),
    ("share one handle", lambda m: with_handle(m, counter().handle.detach())),
    ("the optimizer's param_groups", lambda m: setattr(m.table, "lr", 5)),
    (r"table.configure\(max_rows", lambda m: setattr(m, "max_rows", 5)),
    ("pass it to the constructor", lambda m: setattr(m, "seed", 5)),
    ("table.assign", lambda m: setattr(m, "weight", torch.nn.Parameter(torch.ones(2, 1)))),
]


@pytest.mark.parametrize(("words", "action"), UNREACHED)
def test_what_cannot_reach_the_rows_raises(words, action):
    module = train(counter())
    with pytest.raises((RuntimeError, AttributeError), match=words):
        action(module)
    assert rows(train(module)) == [-2, -2]


def test_a_table_that_has_left_its_module_takes_a_rate_again():
    module = train(counter())
    table, module.table = module.table, Table(1, init=init.Constant(0))
    table.lr = 5
    assert table.lr == 5


def test_functional_call_with_the_modules_own_parameters_works():
    module = train(counter())
    for handle in (module.handle, module.handle.detach()):
        assert with_handle(module, handle).tolist() == [[-1], [-1]]
    assert rows(train(module)) == [-2, -2]


def test_a_sparse_gradient_of_the_output_trains_the_rows():
    module = counter()
    module(IDS).gather(0, torch.tensor([[1]]), sparse_grad=True).sum().backward()
    optim.SGD(module.parameters(), lr=1).step()
    assert rows(module) == [0, -1]


def test_a_forward_mode_tangent_of_the_weights_is_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward AD"):
        nn.EmbeddingBag(1, mode="sum")(IDS[None], None, forward_ad.make_dual(*torch.ones(2, 1, 2)))


@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "find_unused_parameters"])
def test_wrapping_in_ddp_is_silent(tmp_path, monkeypatch, option):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    module = counter()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        train(train(torch.nn.parallel.DistributedDataParallel(module, **{option: True})))
    finally:
        torch.distributed.destroy_process_group()
    assert rows(module) == [-2, -2]


def test_a_modules_own_settings_can_be_assigned():
    bags = nn.EmbeddingBag(1, init=init.Constant(1), max_rows=9)
    bags.mode, bags.padding_idx, bags.dim, bags.max_rows = "sum", 2**64 - 1, 1, 9
    assert bags(torch.tensor([[1, 2, -1]])).item() == 2
    with pytest.raises(ValueError, match="mode must be"):
        bags.mode = "max"


@pytest.mark.parametrize(
    "setting",
    [{"max_rows": 9}, {"min_count": 2}, {"init": init.Constant(1)}],
    ids=lambda setting: next(iter(setting)),
)
def test_no_step_is_taken_without_an_option_of_the_constructor(setting, tmp_path):
    def step(module):
        module(torch.tensor([7, 7])).sum().backward()
        optim.SGD(module.parameters(), lr=1).step()

    other = nn.Embedding(1)
    other.table.assign([7], [[2.0]])
    checkpoint.save(tmp_path, other, None)
    for replace in (
        lambda module: module.load_state_dict(other.state_dict()),
        lambda module: checkpoint.load(tmp_path, module, None),
        lambda module: setattr(module, "table", other.table),
    ):
        replace(module := nn.Embedding(1, **setting))
        with pytest.raises(ValueError, match=f"built with {next(iter(setting))}="):
            step(module)
        assert module.table.lookup([7]) == 2
    for module in (nn.Embedding(1), nn.Embedding(1, seed=5, **setting)):
        module.table = Table(1, **setting)
        step(module)


def under_fake_mode(module):
    with FakeTensorMode(allow_non_fake_inputs=True):
        module(IDS)


TRACERS = {
    "jit": lambda m: torch.jit._get_trace_graph(m, (IDS,)),  # What ONNX's older exporter calls.
    "make_fx": lambda m: make_fx(m)(IDS),
    "pre_dispatch": lambda m: make_fx(m, pre_dispatch=True)(IDS),
    "export": lambda m: torch.export.export(m, (IDS,), strict=False),
    "fake mode": under_fake_mode,
    "vmap": lambda m: torch.vmap(m)(IDS),
    "grad": lambda m: torch.func.grad(lambda x: (x * m(IDS)).sum())(torch.ones(())),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_tracing_is_refused_and_leaves_the_module_usable(tracer):
    module = train(counter())
    before = contents(module.table)
    with pytest.raises(RuntimeError, match="table cannot be read under"):
        TRACERS[tracer](module)
    assert contents(module.table) == before
    with FlopCounterMode(display=False):  # It only watches.
        assert rows(train(module)) == [-2, -2]


def shrunk(tensor, to_bytes):
    view = torch.cat([tensor, tensor]).repeat_interleave(2)[4::2]
    view.untyped_storage().resize_(to_bytes)
    return view


UNREADABLE = {
    "meta": lambda t: t.to("meta"),
    "fake": lambda t: FakeTensorMode().from_tensor(t),
    "wrapper": lambda t: TwoTensor(t, t),
    "functional": torch._to_functional_tensor,
    "sparse": lambda t: t.to_sparse(),
    "nested": lambda t: torch.nested.nested_tensor([t]),
    "freed": lambda t: shrunk(t, 0),
    "shrunk": lambda t: shrunk(t, 6 * t.itemsize),
}


@pytest.mark.parametrize("name", ["ids", "offsets", "per_sample_weights"])
@pytest.mark.parametrize("kind", UNREADABLE)
def test_arguments_without_values_of_their_own_are_refused_by_name(kind, name):
    bags = nn.EmbeddingBag(1, mode="sum")
    arguments = {"ids": IDS + 0, "offsets": IDS - 1, "per_sample_weights": torch.ones(2)}
    arguments[name] = UNREADABLE[kind](arguments[name])
    with pytest.raises((TypeError, ValueError), match=f"^{name} (is|has|must be a dense)"):
        bags(*arguments.values())
    assert len(bags.table) == 0


def test_lazy_arguments_are_made_real():
    bags = nn.EmbeddingBag(1, mode="sum", init=init.Constant(1))
    ids, offsets = AsyncCollectiveTensor(IDS), torch._efficientzerotensor(1, dtype=torch.int64)
    assert bags(ids, offsets, torch._neg_view(torch.ones(2))).item() == -2
    assert bags.table.keys().tolist() == [1, 2]


def test_a_gradient_that_is_freed_before_the_step_is_refused():
    module, grad = counter(), torch.ones(10_000, 1)
    module(torch.arange(10_000)).backward(grad)
    grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="or freed"):
        optim.SGD(module.parameters()).step()
