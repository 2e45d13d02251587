"""What happens around the kernels: streams, waiting, graphs, the status and late errors."""

import contextlib
import copy
import importlib.util
import unittest
import warnings
from pathlib import Path
from unittest import mock

import gpus
import torch
from torch.nn import Parameter
from twins import assert_same, everything, give_gradients, twins

import stepwell
from stepwell import ops, optim
from stepwell.optim._control import Control
from stepwell.optim._ranks import Peers


def carried(optimizer):
    group = optimizer.state_dict()["param_groups"][0]
    return [group[key] for key in ("dynamic_scale", "finite_streak", "skipped_steps")]


class OnAnyGpu:
    def test_clipping_and_a_dynamic_scale_never_wait(self):
        cpu, gpu = twins((1000,), (70, 70))
        options = {"max_grad_norm": 0.1, "loss_scale": optim.DynamicLossScale(8.0, 2)}
        expected = optim.AdamW(cpu, lr=0.5, **options)
        optimizer = optim.AdamW(gpu, lr=torch.tensor(0.5).cuda(), **options)
        one = torch.ones(()).cuda()
        for step, fill in enumerate([None, None, torch.inf, None, None]):
            give_gradients(cpu, gpu, fill)
            wanted = [expected.scale(torch.ones(()))]
            expected.step()
            wanted += [expected.grad_norm, expected.skipped, expected.skipped_steps]
            # CUDA may wait when it first loads a kernel.
            with self.gpu.no_waiting() if step > 1 else contextlib.nullcontext():
                found = [optimizer.scale(one)]
                optimizer.step()
                found += [optimizer.grad_norm, optimizer.skipped, optimizer.skipped_steps]
            assert all(tensor.is_cuda for tensor in found)
            assert_same(found + gpu, wanted + cpu, 1e-5)

    def test_a_graph_replays_as_eager_steps_with_skips_and_a_changing_lr(self):
        cpu, gpu = twins((5000,), (3,))
        lr = torch.tensor(0.5).cuda()
        eager = optim.AdamW(cpu, lr=0.5, skip_nonfinite=True)
        captured = optim.AdamW(gpu, lr=lr, skip_nonfinite=True, capturable=True)
        give_gradients(cpu, gpu)
        eager.step()
        captured.step()
        replay = self.gpu.capture(captured.step)
        for rate, fill in [(0.25, 1.0), (0.125, torch.nan), (1.0, -3.0)]:
            lr.fill_(rate)
            eager.param_groups[0]["lr"] = rate
            for p in cpu + gpu:
                p.grad.fill_(fill)
            eager.step()
            replay()
        assert_same(everything(captured), everything(eager))
        assert captured.state_dict()["param_groups"][0]["skipped_steps"] == 1

    def test_a_graph_moves_the_average_too(self):
        cpu, gpu = twins((300,))
        give_gradients(cpu, gpu)
        eager, captured = (optim.AdamW(params, ema_decay=0.5) for params in (cpu, gpu))
        captured.step()
        replay = self.gpu.capture(captured.step)
        eager.step()
        for _ in range(2):
            with captured.averaged():  # It must leave the state where the graph has it.
                pass
            replay()
            eager.step()
        assert_same(everything(captured), everything(eager))

    def test_a_graph_cannot_capture_muon_or_schedule_free(self):
        for make in (optim.Muon, optim.AdamWScheduleFree):
            cpu, gpu = twins((8, 8))
            give_gradients(cpu, gpu)
            optimizer = make(gpu)
            getattr(optimizer, "train", int)()
            optimizer.step()
            with self.assertRaisesRegex(ValueError, "CUDA graph"):
                self.gpu.capture(optimizer.step)

    def test_a_graph_cannot_make_the_state_or_read_a_host_tensor(self):
        cpu, gpu = twins((3,))
        give_gradients(cpu, gpu)
        optimizer = optim.Adam(gpu, lr=torch.tensor(0.1))
        with self.assertRaisesRegex(ValueError, "take one step before the capture"):
            self.gpu.capture(optimizer.step)
        optimizer.step()
        with self.assertRaisesRegex(ValueError, "is on the host, which a CUDA graph cannot"):
            self.gpu.capture(optimizer.step)

    def after_five_skipped_replays(self):
        """The scale has gone from 1,024 to 32, and the host has run no step since."""
        cpu, gpu = twins((3,))
        give_gradients(cpu, gpu, 1.0)
        optimizer = optim.SGD(gpu, loss_scale=optim.DynamicLossScale(1024.0, 100))
        optimizer.scale(torch.ones(()))
        optimizer.step()
        assert carried(optimizer) == [1024, 1, 0]
        replay = self.gpu.capture(optimizer.step)
        gpu[0].grad.fill_(torch.inf)
        for _ in range(5):
            replay()
        gpu[0].grad.fill_(1.0)
        return optimizer, replay

    def test_writing_one_carried_number_leaves_the_others(self):
        optimizer, _ = self.after_five_skipped_replays()
        assert optimizer.param_groups[0]["dynamic_scale"].item() == 32
        optimizer.param_groups[0]["finite_streak"] = 7
        optimizer.step()
        assert carried(optimizer) == [32, 8, 5]
        assert list(map(type, carried(optimizer))) == [float, int, int]
        assert carried(copy.deepcopy(optimizer)) == [32, 8, 5]

    def test_writing_the_numbers_that_the_host_last_saw_takes_effect(self):
        optimizer, replay = self.after_five_skipped_replays()
        optimizer.param_groups[0].update(dynamic_scale=1024.0, skipped_steps=0)
        with self.assertRaisesRegex(ValueError, "would set dynamic_scale anew at each replay"):
            self.gpu.capture(optimizer.step)
        optimizer.step()
        assert carried(optimizer) == [1024, 1, 0]
        optimizer.param_groups[0]["dynamic_scale"].fill_(4)
        replay()
        assert carried(optimizer) == [4, 2, 0]

    def test_a_graph_cannot_keep_the_first_loss_scale(self):
        _, gpu = twins((3,))
        optimizer, loss = optim.SGD(gpu, loss_scale=optim.DynamicLossScale()), torch.ones(()).cuda()
        with self.assertRaisesRegex(ValueError, "would keep today's loss scale"):
            self.gpu.capture(lambda: optimizer.scale(loss))

    def test_a_graph_goes_on_from_a_loaded_checkpoint(self):
        cpu, gpu = twins((300,), dtype=torch.bfloat16)
        lr, options = torch.tensor(0.5).cuda(), {"skip_nonfinite": True, "state_dtype": torch.int8}
        eager, captured = optim.AdamW(cpu, lr=0.25, **options), optim.AdamW(gpu, lr=lr, **options)
        empty = captured.state_dict()
        give_gradients(cpu, gpu)
        captured.step()
        replay = self.gpu.capture(captured.step)
        for _ in range(3):
            eager.step()
        with self.assertRaisesRegex(ValueError, "a CUDA graph has captured the .* of parameter 0"):
            captured.load_state_dict(empty)
        gpu[0].detach().copy_(cpu[0].detach())
        captured.load_state_dict(eager.state_dict())
        eager.step()
        replay()
        assert_same(everything(captured), everything(eager))

        restore = Control(captured).restorer()  # As checkpoint.load does, to undo a failure.
        eager.step()
        captured.load_state_dict(eager.state_dict())
        restore()
        assert captured.state[gpu[0]]["step"].item() == 4

        lr.fill_(torch.nan)
        replay()
        with self.assertRaisesRegex(ValueError, "lr of group 0 must be finite"):
            captured.state_dict()

    def test_a_graph_goes_on_from_loaded_masters(self):
        for dtype, state_dtype in ((torch.bfloat16, torch.int8), (torch.float16, None)):
            cpu, gpu = twins((300,), dtype=dtype)
            give_gradients(cpu, gpu)
            pair = [optim.AdamW(ps, state_dtype=state_dtype, ema_decay=0.5) for ps in (cpu, gpu)]
            for optimizer in pair:
                optimizer.step()
            replay, weights = self.gpu.capture(pair[1].step), {"0": torch.randn(300)}
            for optimizer, params in zip(pair, (cpu, gpu), strict=True):
                optimizer.load_master_state_dict(torch.nn.ParameterList(params), weights)
            pair[0].step()
            replay()
            assert_same(everything(pair[1]), everything(pair[0]))

    def test_a_load_ends_a_run_of_skips(self):
        optimizer, replay = self.after_five_skipped_replays()
        saved = optimizer.state_dict()
        optimizer.param_groups[0]["params"][0].grad.fill_(torch.nan)
        for _ in range(30):
            replay()
        optimizer.load_state_dict(saved)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".* steps in a row were skipped")
            optimizer.step()
        assert carried(optimizer) == [16, 0, 6]

    def test_a_bad_value_on_the_gpu_skips_the_step_and_raises_later(self):
        cpu, gpu = twins((3,))
        give_gradients(cpu, gpu)
        lr = torch.tensor(0.1).cuda()
        optimizer = optim.Adam([("bias", gpu[0])], lr=lr)
        lr.fill_(torch.nan)
        for later in (optimizer.step, optimizer.state_dict, lambda: optimizer.skipped):
            optimizer.step()
            self.gpu.finish()
            with self.assertRaisesRegex(ValueError, "lr of group 0 must be finite, got nan"):
                later()
        assert_same(gpu, cpu)
        assert optimizer.state[gpu[0]]["step"].item() == 0

    def test_a_bad_value_stops_the_weights_on_the_cpu_too(self):
        cpu, gpu = twins((3,))
        give_gradients(cpu, gpu)
        lr = torch.tensor(0.1).cuda()
        optimizer = optim.SGD([{"params": cpu}, {"params": gpu, "lr": lr}])
        lr.fill_(torch.nan)
        with self.assertRaisesRegex(ValueError, "lr of group 1 must be finite, got nan"):
            optimizer.step()
        assert_same(gpu, cpu)

    def test_what_gradscaler_leaves_is_read_on_the_gpu(self):
        _, (p,) = twins((3,))
        before, p.grad = p.detach().clone(), torch.full_like(p, 8.0)
        optimizer = optim.SGD([p], lr=1.0, fused=True)
        optimizer.grad_scale = torch.tensor(4.0).cuda()
        for step, found_inf in enumerate((2.0, 0.0)):
            optimizer.found_inf = torch.tensor(found_inf).cuda()
            with self.gpu.no_waiting() if step else contextlib.nullcontext():
                optimizer.step()
        assert_same([p], [before - 2])

    def test_a_long_run_of_skips_warns(self):
        cpu, gpu = twins((3,))
        give_gradients(cpu, gpu, torch.nan)
        optimizer = optim.SGD(gpu, skip_nonfinite=True)
        with self.assertWarnsRegex(RuntimeWarning, "gradient of parameter 0 is not finite"):
            for _ in range(21):
                optimizer.step()
                self.gpu.finish()


class Simulated(OnAnyGpu, gpus.OnSimulatedGpu):
    def test_it_runs_on_the_current_stream(self):
        cpu, gpu = twins((3,))
        give_gradients(cpu, gpu)
        self.gpu.stream = 1234
        self.addCleanup(setattr, self.gpu, "stream", 0)
        optim.SGD(gpu).step()
        assert self.gpu.library.simulator_last_stream() == 1234

    def backward(self, params, grads):
        """Calls the hooks as autograd would, each on a stream of its own."""
        self.addCleanup(setattr, self.gpu, "stream", 0)
        for stream, (param, grad) in enumerate(zip(params, grads, strict=True), 1):
            param.grad, self.gpu.stream = grad, stream
            (hook,) = param._post_accumulate_grad_hooks.values()
            with mock.patch("stepwell.optim._used_gradient.like", torch.zeros_like):
                hook(param)
            yield stream

    def test_inside_backward_even_a_small_gradient_is_used_on_its_own_stream(self):
        cpu, gpu = twins((3,), (5,))
        optimizer = optim.SGD(gpu, lr=1.0, in_backward=True)
        for stream in self.backward(gpu, [torch.ones_like(p) for p in gpu]):
            assert self.gpu.library.simulator_last_stream() == stream
        optimizer.step()
        assert_same(gpu, [p - 1 for p in cpu])

    def test_inside_backward_a_trainers_norm_is_waited_for_once(self):
        _, gpu = twins((3,), (5,), (8,))
        optimizer = optim.SGD(gpu, in_backward=True)
        grads, waits = [torch.ones_like(p) for p in gpu], self.gpu.library.simulator_waits()
        with Control(optimizer).released(None), self.gpu.no_waiting():
            list(self.backward(gpu, grads))
        optimizer.step()
        assert self.gpu.library.simulator_waits() == waits + 1
        assert optimizer.grad_norm.item() == 4

    def test_inside_backward_ranks_add_up_the_norm_on_the_gpu(self):
        _, gpu = twins((3,), (5,))
        optimizer = optim.SGD(gpu, max_grad_norm=1.0, in_backward=True)
        ranks = mock.Mock(
            has_tables=False, add_up=lambda sums: sums.mul_(2), adds_to_norm=lambda _: True
        )
        grads = [torch.ones_like(p) for p in gpu]
        with mock.patch.object(Peers, "of_dtensors", return_value=ranks), self.gpu.no_waiting():
            list(self.backward(gpu, grads))
        optimizer.step()
        assert optimizer.grad_norm.item() == 4

    def test_inside_backward_a_skip_for_a_bad_value_cannot_be_saved_unawares(self):
        _, gpu = twins((3,))
        optimizer = optim.SGD(gpu, lr=(lr := torch.tensor(0.1).cuda()), in_backward=True)
        list(self.backward(gpu, [torch.ones_like(gpu[0])]))
        optimizer.step()
        with self.assertRaisesRegex(AssertionError, "the host waited"), self.gpu.no_waiting():
            optimizer.state_dict()
        lr.fill_(torch.nan)
        with self.assertRaisesRegex(ValueError, "lr of group 0 must be finite"):
            list(self.backward(gpu, [torch.ones_like(gpu[0])]))
            optimizer.step()
            optimizer.state_dict()


class Real(OnAnyGpu, gpus.OnRealGpu):
    def test_it_runs_on_the_current_stream(self):
        p = Parameter(torch.zeros(10**6, device="cuda"))
        p.grad, optimizer = torch.zeros_like(p), optim.SGD([p], lr=1.0)
        optimizer.step()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            p.grad.fill_(1)
            optimizer.step()
            assert (p == -1).all()

    def test_the_docs_code_runs(self):
        page = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text()
        model = torch.nn.Linear(64, 1).cuda()
        before = model.bias.item()
        names = {"torch": torch, "stepwell": stepwell, "model": model}
        exec(page.split("```py\n")[1].split("```")[0], names)
        assert abs(before - model.bias.item() - 4e-4) < 1e-5

    @unittest.skipUnless(importlib.util.find_spec("cupy"), "CuPy is not installed")
    def test_cupy_on_its_own_stream(self):
        import cupy

        with cupy.cuda.Stream(non_blocking=True):
            p, g, u = cupy.zeros(10**7), cupy.ones(10**7), cupy.zeros(10**7)
            ops.merged_momentum([p], [g], [u], 1.0, mu=0.9)
            assert (p == -1).all()
