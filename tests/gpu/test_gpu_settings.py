"""A setting that the user keeps in a tensor on a GPU stays that tensor through a load."""

import gpus
import torch
from twins import assert_same, everything, give_gradients, twins

from stepwell import optim
from stepwell.optim._control import Control


def on_gpu(number):
    return torch.tensor(number).cuda()


class OnAnyGpu:
    def test_a_filled_setting_counts_after_a_load(self):
        for is_captured_first in (False, True):
            cpu, gpu = twins((300,))
            give_gradients(cpu, gpu)
            lr, beta = on_gpu(0.5), on_gpu(0.5)
            expected = optim.AdamW(cpu, lr=0.25, betas=(0.75, 0.5))
            optimizer = optim.AdamW(gpu, lr=lr, betas=(beta, 0.5))
            expected.step()
            optimizer.step()
            step = self.gpu.capture(optimizer.step) if is_captured_first else None
            gpu[0].detach().copy_(cpu[0].detach())
            optimizer.load_state_dict(expected.state_dict())
            assert (lr.item(), beta.item()) == (0.25, 0.75)

            step = step or self.gpu.capture(optimizer.step)
            expected.param_groups[0].update(lr=0.125, betas=(0.25, 0.5))
            lr.fill_(0.125)
            beta.fill_(0.25)
            expected.step()
            step()
            assert_same(everything(optimizer), everything(expected))

    def test_a_load_leaves_an_earlier_state_dict_alone(self):
        lr = on_gpu(0.5)
        optimizer = optim.SGD(twins((3,))[1], lr=lr)
        earlier = optimizer.state_dict()
        optimizer.load_state_dict(optim.SGD(twins((3,))[0], lr=0.25).state_dict())
        optimizer.load_state_dict(earlier)
        assert optimizer.param_groups[0]["lr"] is lr
        assert lr.item() == 0.5

    def test_a_refused_load_changes_no_setting(self):
        cpu, gpu = twins((3,), (3,))
        lr, decay = on_gpu(0.5), on_gpu(0.5)
        optimizer = optim.SGD([{"params": [p]} for p in gpu], lr=lr, weight_decay=decay)
        other = optim.SGD([{"params": cpu[:1]}, {"params": cpu[1:], "lr": 0.25}], lr=0.125)
        with self.assertRaisesRegex(ValueError, "one tensor is the lr of several groups"):
            optimizer.load_state_dict(other.state_dict())
        assert (lr.item(), decay.item()) == (0.5, 0.5)

    def test_a_load_that_is_undone_restores_the_settings(self):
        cpu, gpu = twins((3,))
        lr, beta = on_gpu(0.5), on_gpu(0.5)
        optimizer = optim.Combined([optim.Adam(gpu, lr=lr, betas=(0.75, beta))])
        restore = Control(optimizer).restorer()  # As checkpoint.load does, to undo a failure.
        optimizer.load_state_dict(optim.Adam(cpu, lr=0.25, betas=(0.5, 0.25)).state_dict())
        restore()
        group = optimizer.param_groups[0]
        assert group["lr"] is lr
        assert group["betas"][1] is beta
        assert (lr.item(), group["betas"][0], beta.item()) == (0.5, 0.75, 0.5)


class Real(OnAnyGpu, gpus.OnRealGpu):
    pass


class Simulated(OnAnyGpu, gpus.OnSimulatedGpu):
    pass
