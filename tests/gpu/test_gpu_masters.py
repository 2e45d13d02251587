"""Masters, averages and state go in and out of a GPU's optimizer as they do on the CPU."""

import copy

import gpus
import torch
from twins import assert_same, everything, give_gradients, twins

from stepwell import optim


class OnAnyGpu:
    def stepped(self, dtype, **options):
        cpu, gpu = twins((4099,), (13, 9), (), dtype=dtype)
        pair = [optim.AdamW(params, lr=0.1, **options) for params in (cpu, gpu)]
        give_gradients(cpu, gpu)
        for optimizer in pair:
            optimizer.step()
        return pair, [torch.nn.ParameterList(params) for params in (cpu, gpu)]

    def test_values_that_are_on_the_gpu_go_in_and_come_out(self):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            (cpu, gpu), (on_cpu, on_gpu) = self.stepped(dtype, ema_decay=0.5)
            assert_same(gpu.ema_state_dict(on_gpu).values(), cpu.ema_state_dict(on_cpu).values())
            values = {key: torch.randn(p.shape) for key, p in on_cpu.named_parameters()}
            cpu.load_master_state_dict(on_cpu, values)
            gpu.load_master_state_dict(on_gpu, {key: v.cuda() for key, v in values.items()})
            assert_same(everything(gpu), everything(cpu))
            assert_same(gpu.master_state_dict(on_gpu).values(), values.values())

    def test_an_overwritten_weight_is_found(self):
        (_, optimizer), (_, model) = self.stepped(torch.bfloat16)
        model[1].detach().add_(1)
        with self.assertRaisesRegex(RuntimeError, "parameter 1 has been overwritten"):
            optimizer.master_state_dict(model)

    def test_state_from_the_same_gpu_is_copied(self):
        (cpu, gpu), _ = self.stepped(torch.bfloat16, state_dtype="int8")
        saved = copy.deepcopy(gpu.state_dict())
        gpu.state.clear()
        gpu.load_state_dict(saved)
        for state in saved["state"].values():
            for tensor in state.values():
                tensor.zero_()
        assert_same(everything(gpu), everything(cpu))


class Real(OnAnyGpu, gpus.OnRealGpu):
    pass


class Simulated(OnAnyGpu, gpus.OnSimulatedGpu):
    pass
