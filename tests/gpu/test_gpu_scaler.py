"""GradScaler copies its scale to the host without waiting. Nothing may read it too early."""

from unittest import mock

import gpus
import torch
from torch.nn import Parameter

import stepwell
from stepwell import optim
from stepwell.trainers._mixins import mix_in
from stepwell.trainers._scaler import ScalerMixin


class BusyGpu(gpus.SimulatedGpu):
    """A copy to the host that does not block holds NaN until someone waits for the GPU."""

    def __init__(self):
        super().__init__()
        self.late = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if (kwargs or {}).get("non_blocking") and args[0].is_cuda and not result.is_cuda:
            self.late.append((result, result.clone()))
            result.fill_(torch.nan)
        return result

    def finish(self):
        while self.late:
            torch.Tensor.copy_(*self.late.pop())
        super().finish()


class Simulated(gpus.OnSimulatedGpu):
    @classmethod
    def setUpClass(cls):
        cls.gpu = BusyGpu()

    def scaler(self):
        with mock.patch("torch.cuda.is_available", return_value=True):
            scaler = torch.amp.GradScaler("cuda", init_scale=4.0)
        scaler.scale(torch.ones(()).cuda())
        return scaler

    def test_a_table_on_the_host(self):
        table = stepwell.nn.Embedding(1, init=stepwell.init.Constant(0))
        optimizer = optim.SGD(table.parameters(), lr=1.0)
        (4 * table(torch.tensor([7]))).sum().backward()
        self.scaler().step(optimizer)
        assert table.table.lookup(7).item() == -1

    def with_a_first_weight_on_the_host(self, **options):
        params = [Parameter(torch.zeros(1)), Parameter(torch.zeros(1).cuda())]
        for param in params:
            param.grad = torch.full_like(param, 4.0)
        return params, optim.SGD(params, lr=1.0, **options)

    def test_a_weight_on_the_host_under_a_trainer(self):
        (params, optimizer), scaler = self.with_a_first_weight_on_the_host(), self.scaler()
        mix_in(scaler, ScalerMixin)
        for gradient in (4.0, torch.inf):
            params[0].grad.fill_(gradient)
            scaler.step(optimizer)
            scaler.update()
        assert [param.item() for param in params] == [-1, -1]
        assert scaler.get_scale() == 2

    def test_otherwise_a_weight_on_the_host_is_refused(self):
        for fused in (False, True):
            params, optimizer = self.with_a_first_weight_on_the_host(fused=fused)
            with self.assertRaisesRegex(RuntimeError, "before its scale has arrived"):
                self.scaler().step(optimizer)
            assert [(param.item(), param.grad.item()) for param in params] == [(0, 4)] * 2
