"""It reads the free memory of the whole card, so nothing else may use that meanwhile."""

import gc

import gpus
import torch

from stepwell import optim


class Real(gpus.OnRealGpu):
    def test_scratch_memory_goes_back_with_the_optimizer(self):
        param = torch.nn.Parameter(torch.zeros(8, 1024, device="cuda"))
        rows, values = torch.zeros(1, 2**18, dtype=torch.int64), torch.zeros(2**18, 1024)
        param.grad = torch.sparse_coo_tensor(rows, values, param.shape).cuda()
        optimizer = optim.SGD([param])
        optimizer.step()  # It sums the rows in 1 GiB.
        torch.cuda.synchronize()
        before = torch.cuda.mem_get_info()[0]
        del optimizer
        gc.collect()
        assert torch.cuda.mem_get_info()[0] - before > 2**29
