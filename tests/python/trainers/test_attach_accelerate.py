"""`attach` on an Accelerator: the same loop must give what it gives with PyTorch's optimizer."""

import copy
import pickle
import warnings
import weakref

import accelerate
import pytest
import torch
from torch.distributed.fsdp import fully_shard

import stepwell
from attached import GradientWatch, overflow_at
from helpers import assert_same, fragments, snapshot, through_a_file
from ranks import on_ranks
from stepwell import optim
from stepwell.trainers import attach

INPUTS = torch.randn(12, 5, 4, generator=torch.Generator().manual_seed(0))


def clip_all(accelerator, model):
    return accelerator.clip_grad_norm_(model.parameters(), 0.1)


def clip_and_look(accelerator, model):
    return torch.stack([clip_all(accelerator, model)]).sum()


def clip_twice(accelerator, model):
    accelerator.clip_grad_norm_(model.parameters(), 0.2)
    return clip_all(accelerator, model)


def clip_then_add(accelerator, model):
    norm = clip_all(accelerator, model)
    accelerator.backward(model(INPUTS[0]).sum())
    return norm


def clip_then_by_value(accelerator, model):
    norm = clip_all(accelerator, model)
    accelerator.clip_grad_value_(model.parameters(), 0.01)
    return norm


def clip_then_a_part(accelerator, model):
    norm = clip_all(accelerator, model)
    accelerator.clip_grad_norm_(model[1].parameters(), 0.05)
    return norm


def clip_and_copy(accelerator, model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch prefers clone().
        return torch.tensor(clip_all(accelerator, model))


def clip_then_edit_data(accelerator, model):
    norm = clip_all(accelerator, model)
    model[0].weight.grad.data.add_(1)
    return norm


def clip_then_edit_an_earlier_alias(accelerator, model):
    alias, norm = model[0].weight.grad.data, clip_all(accelerator, model)
    alias.add_(1)
    return norm


def clip_then_read(accelerator, model):
    clip_all(accelerator, model)
    return torch.cat(tensors=[p.grad for p in (model[0].bias, model[1].bias)]).norm()


def clip_then_copy_a_gradient(accelerator, model):
    clip_all(accelerator, model)
    return torch.asarray(model[0].bias.grad, copy=True).norm()  # It asks no __torch_function__.


def clip_then_convert_a_gradient(accelerator, model):
    clip_all(accelerator, model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.tensor(model[0].bias.grad, dtype=torch.float64).norm()


def clip_then_copy_an_earlier_reference(accelerator, model):
    grad, _ = model[0].bias.grad, clip_all(accelerator, model)
    return torch.asarray(grad, copy=True).norm()


def clip_then_add_without_the_accelerator(accelerator, model):
    norm = clip_all(accelerator, model)
    model(INPUTS[0]).sum().backward()
    return norm


CLIPS = [
    clip_then_copy_an_earlier_reference,
    clip_then_add_without_the_accelerator,
    clip_then_copy_a_gradient,
    clip_then_convert_a_gradient,
    clip_then_edit_data,
    clip_then_edit_an_earlier_alias,
    clip_then_read,
    clip_all,
    clip_and_look,
    clip_twice,
    clip_then_add,
    clip_then_by_value,
    clip_then_a_part,
    clip_and_copy,
    lambda accelerator, model: accelerator.clip_grad_norm_([model[0].weight], 0.1),
    lambda accelerator, model: accelerator.clip_grad_norm_(model.parameters(), 0.1, norm_type=1),
    lambda accelerator, model: accelerator.clip_grad_value_(model.parameters(), 0.01) or 0,
    lambda accelerator, model: 0,
]


class Loop:
    def __init__(
        self, library, scaler=False, late=False, dtype=torch.float32, batches=2, **options
    ):
        torch.manual_seed(0)
        self.accelerator = accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=batches
        )
        if scaler:  # Accelerate makes one only for a GPU.
            accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
            accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(optimizer)
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 1)).to(dtype)
        optimizer = library.SGD(model.parameters(), lr=0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        if library is optim and not late:
            attach(accelerator, **options)
        self.model, self.optimizer, self.schedule = accelerator.prepare(model, optimizer, schedule)
        if late:
            attach(accelerator, **options)

    def run(self, clip=clip_all, inputs=INPUTS):
        accelerator, logs = self.accelerator, []
        for batch in inputs:
            with accelerator.accumulate(self.model):
                accelerator.backward(self.model(batch.to(self.model[0].weight)).square().mean())
                norm = clip(accelerator, self.model) if accelerator.sync_gradients else 0
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
            skipped = accelerator.optimizer_step_was_skipped
            logs.append([float(norm), self.schedule.get_last_lr()[0], skipped])
        return self.model.state_dict(), torch.tensor(logs).nan_to_num(torch.inf, torch.inf)


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("late", [False, True])
def test_each_way_to_clip_gives_pytorchs_result(clip, late):
    torch.testing.assert_close(Loop(optim, late=late).run(clip), Loop(torch.optim).run(clip))


@pytest.mark.parametrize("clip", [clip_all, clip_and_look, *CLIPS[-4:]])
def test_overflows_are_skipped_and_hold_the_schedule(clip):
    def run(*arguments, **options):
        loop = Loop(*arguments, **options)
        overflow_at(loop.model[0].weight, 3)
        return loop.run(clip), loop.accelerator.scaler

    (expected, their_scaler), (found, our_scaler) = run(torch.optim, True), run(optim, True)
    assert expected[1][:, 2].tolist() == [0, 0, 0, 1, 1] + [0] * 7
    torch.testing.assert_close(found, expected)
    assert our_scaler.state_dict() == their_scaler.state_dict()
    if clip is CLIPS[-2]:
        with pytest.raises(ValueError, match="clipped only by norm"):
            run(optim, loss_scale=1024.0)
    else:
        torch.testing.assert_close(run(optim, loss_scale=1024.0)[0], expected)


@pytest.mark.parametrize("clip", [clip_all, clip_and_look, clip_then_read])
def test_an_overflow_is_skipped_however_early_the_clipping_is_done(clip):
    loop = Loop(optim, batches=1)
    overflow_at(loop.model[0].weight, 2)
    weights, logs = loop.run(clip, INPUTS[:3])
    assert logs[:, 2].tolist() == [0, 1, 0]
    assert all(weight.isfinite().all() for weight in weights.values())


@pytest.mark.parametrize("scaler", [False, True])
def test_only_the_step_reads_the_gradients(scaler):
    loop = Loop(optim, scaler)
    with GradientWatch(loop.model) as watch:
        loop.run()
    assert not watch.operators


def test_inside_backward():
    def measure(accelerator, model):
        return accelerator.clip_grad_norm_(model.parameters(), 1000)

    inside = Loop(optim, batches=1, in_backward=True, max_grad_norm=1000)
    torch.testing.assert_close(inside.run(measure), Loop(torch.optim, batches=1).run(measure))
    with pytest.raises(RuntimeError, match=r"give the optimizer max_grad_norm=0\.1"):
        inside.run(clip_all)
    with pytest.raises(RuntimeError, match="read the norm only after"):
        Loop(optim, batches=1, in_backward=True, max_grad_norm=0.1).run(clip_and_look)
    with pytest.raises(RuntimeError, match="already used and freed"):
        Loop(optim, batches=1, in_backward=True, max_grad_norm=0.1).run(CLIPS[-4])
    with pytest.raises(ValueError, match="under the trainer's GradScaler"):
        Loop(optim, True, batches=1, in_backward=True)


def test_with_accumulation_it_takes_the_ordinary_step_which_clips_exactly():
    torch.testing.assert_close(Loop(optim, in_backward=True).run(), Loop(torch.optim).run())


def test_inside_backward_no_sync_accumulates():
    def run(loop):
        with loop.accelerator.no_sync(loop.model):
            loop.accelerator.backward(loop.model(INPUTS[0]).sum())
        loop.accelerator.backward(loop.model(INPUTS[1]).sum())
        loop.optimizer.step()
        return loop.model.state_dict()

    torch.testing.assert_close(
        run(Loop(optim, batches=1, in_backward=True)), run(Loop(torch.optim, batches=1))
    )


def clipped(library):
    loop = Loop(library)
    loop.accelerator.backward(loop.model(INPUTS[0]).sum())
    return loop, clip_all(loop.accelerator, loop.model)


def test_the_norm_is_true_or_nan_if_the_prepared_optimizer_never_steps():
    expected = clipped(torch.optim)[1]
    for then, norm in [
        (lambda loop: loop.optimizer.zero_grad(), expected),
        (lambda loop: (loop.optimizer.optimizer.step(), loop.model.zero_grad()), expected),
        (lambda loop: loop.model.zero_grad(), expected * torch.nan),
    ]:
        loop, found = clipped(optim)
        then(loop)
        torch.testing.assert_close(found + 0, norm, equal_nan=True)


def test_replacing_a_gradient_between_clipping_and_the_step_is_refused():
    loop, _ = clipped(optim)
    loop.model[0].weight.grad = torch.ones(3, 4)
    with pytest.raises(RuntimeError, match="changed after the call to clip"):
        loop.optimizer.step()


def test_a_gradient_that_is_kept_past_the_step_stays_usable():
    loop, _ = clipped(optim)
    kept = loop.model[0].weight.grad
    loop.optimizer.step()
    assert type(loop.model[0].weight.grad) is torch.Tensor
    assert torch.equal(kept, loop.model[0].weight.grad)


def test_a_tables_gradient_is_clipped_when_it_is_read():
    accelerator, table = accelerate.Accelerator(cpu=True), stepwell.nn.Embedding(4)
    attach(accelerator)
    accelerator.prepare(optim.SGD(table.parameters()))
    accelerator.backward(table(torch.tensor([1])).sum())
    norm = clip_all(accelerator, table)
    assert (table.handle.grad.norm().item(), norm.item()) == pytest.approx((0.1, 2))


def read_a_shard_after_clipping(rank, world):
    accelerator, model = accelerate.Accelerator(cpu=True), fully_shard(torch.nn.Linear(4, 1, False))
    attach(accelerator)
    accelerator.prepare_optimizer(optim.SGD(model.parameters()))
    accelerator.backward(model(torch.ones(4)).sum())
    clip_all(accelerator, model)
    return model.weight.grad.to_local().norm().item()


def test_a_shard_of_a_gradient_is_clipped_when_it_is_read():
    assert on_ranks(1, read_a_shard_after_clipping) == [pytest.approx(0.1)]


def test_save_state_resumes_exactly(tmp_path):
    straight, resumed = (Loop(optim, True, dtype=torch.bfloat16, state_dtype="int8") for _ in "ab")
    straight.run(inputs=INPUTS[:6])
    straight.accelerator.save_state(tmp_path)
    resumed.accelerator.load_state(tmp_path)
    assert_same(resumed.run(inputs=INPUTS[6:]), straight.run(inputs=INPUTS[6:]))
    assert_same(snapshot(resumed.optimizer), snapshot(straight.optimizer))
    assert "momentum_buffer_int8" in snapshot(resumed.optimizer)[0]


def test_the_norm_and_the_optimizer_can_be_copied_and_pickled():
    accelerate.state.GradientState._reset_state()  # It may refer to loaders of other tests.
    loop, norms = Loop(optim), []
    loop.run(lambda *arguments: norms.append(clip_all(*arguments)) or 0, INPUTS[:2])
    expected = loop.optimizer.grad_norm.float()
    assert f"{norms[0]:.3f}" == f"{expected:.3f}"
    assert pickle.loads(pickle.dumps(norms[0])) == copy.deepcopy(norms[0]) == expected
    copied = pickle.loads(pickle.dumps(loop.optimizer))
    assert type(copied) is type(loop.optimizer)
    assert_same(snapshot(copied), snapshot(loop.optimizer))


def test_refusals():
    loop = Loop(torch.optim)
    with pytest.raises(TypeError, match="lr is not one of Stepwell's options"):
        attach(loop.accelerator, lr=1)
    attach(loop.accelerator)
    with pytest.raises(TypeError, match=r"must be one of stepwell\.optim, got torch"):
        loop.run()
    with pytest.raises(ValueError, match="either loss_scale or a GradScaler"):
        Loop(optim, True, loss_scale=8.0).run()
    with pytest.raises(ValueError, match="skip_nonfinite must be on"):
        Loop(optim, True, skip_nonfinite=False).run()
    with pytest.raises(ValueError, match="state_dtype must be"):
        Loop(optim, state_dtype="int3")


def test_the_docs_code_runs():
    (fragment,) = (each for each in fragments("fine-tuning.md") if "accelerate" in each)
    names = {"stepwell": stepwell, "accelerate": accelerate, "model": torch.nn.Linear(4, 1)}
    names |= {"loader": torch.utils.data.DataLoader(INPUTS), "loss_of": torch.sum}
    exec(fragment, names)
    assert names["norm"] == names["optimizer"].grad_norm.float() > 0


def test_inside_backward_follows_parameters_that_prepare_has_replaced():
    """Accelerate's FSDP2 mode shards the model after it has wrapped the optimizer."""
    loop = Loop(optim, batches=1, in_backward=True)
    old = weakref.ref(loop.model[1].weight)
    loop.model.load_state_dict(copy.deepcopy(loop.model.state_dict()), assign=True)
    loop.optimizer.param_groups[0]["params"] = list(loop.model.parameters())
    assert old() is None
    before = loop.model[1].weight.clone()
    loop.accelerator.backward(loop.model(INPUTS[0]).sum())
    assert not loop.model[1].weight.equal(before)


def test_a_resume_makes_no_second_copy_of_the_state():
    saver, loader = (Loop(optim, dtype=torch.bfloat16, state_dtype="int8") for _ in "ab")
    saver.run()
    saved = through_a_file(saver.optimizer.state_dict())
    loader.optimizer.load_state_dict(saved)
    for found, given in zip(loader.optimizer.state.values(), saved["state"].values(), strict=True):
        assert all(tensor is given[key] for key, tensor in found.items())


def test_state_never_stays_a_mapping_of_its_file(tmp_path):
    saver, loader = Loop(optim), Loop(optim)
    saver.run()
    torch.save(saver.optimizer.state_dict(), path := tmp_path / "last.pt")
    loader.optimizer.load_state_dict(torch.load(path, mmap=True))
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same(*(each.optimizer.state_dict()["state"] for each in (loader, saver)))
