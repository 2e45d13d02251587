"""What real jobs put around the step, on one rank. Without a GPU, it is rehearsed on the CPU."""

import copy
import os
import tempfile
from unittest import mock

import gpus
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from twins import assert_same

import stepwell
from stepwell import optim

# With a large eps, Adam does not magnify the rounding errors of a matrix product.
ADAM = {"lr": 0.01, "eps": 1e-3}
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def weights(model):
    """Of a single rank, whose shards are whole."""
    return [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]


class OnAnyGpu:
    def join(self, backend=None):
        with mock.patch.dict(os.environ, LOOPBACK):
            store, device = dist.HashStore(), self.gpu.device
            dist.init_process_group(backend or self.gpu.backend, store=store, rank=0, world_size=1)
            self.addCleanup(dist.destroy_process_group)
            dist.all_reduce(torch.zeros(1, device=device))  # NCCL connects at its first use.

    def model(self):
        torch.manual_seed(0)
        layers = torch.nn.Linear(72, 96), torch.nn.Tanh(), torch.nn.Linear(96, 72)
        return torch.nn.Sequential(*layers).to(self.gpu.device)

    def sharded(self, **options):
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.gpu.device)
        return fully_shard(self.model(), mesh=mesh, **options)

    def train(self, model, optimizer, steps=range(4), clip=None):
        for step in steps:
            inputs = torch.randn(256, 72, generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            model(inputs.to(self.gpu.device)).sub(1).square().mean().backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
        return weights(model)

    def follows_pytorch(self, model):
        plain = self.model()
        expected = self.train(plain, torch.optim.AdamW(plain.parameters(), **ADAM), clip=0.1)
        found = self.train(model, optim.AdamW(model.parameters(), **ADAM, max_grad_norm=0.1))
        assert_same(found, expected, 1e-4)

    def test_a_process_group_adds_up_the_norm_without_waiting(self):
        self.join()
        models = self.model(), self.model()
        for model, group in zip(models, (None, dist.group.WORLD), strict=True):
            optimizer = optim.AdamW(model.parameters(), max_grad_norm=0.1, process_group=group)
            self.train(model, optimizer, range(1))
            with self.gpu.no_waiting():
                optimizer.step()
        assert_same(models[1].parameters(), models[0].parameters())

    def test_ddp(self):
        self.join()
        self.follows_pytorch(DistributedDataParallel(self.model(), gradient_as_bucket_view=True))

    def test_fsdp2(self):
        self.join()
        self.follows_pytorch(self.sharded())

    def test_fsdp2_with_the_step_on_the_host(self):
        is_real = self.gpu.device == "cuda"
        self.join("cpu:gloo,cuda:nccl" if is_real else None)
        model = self.sharded(offload_policy=CPUOffloadPolicy(pin_memory=is_real))
        assert all(weight.is_cpu for weight in weights(model))
        self.follows_pytorch(model)

    def test_fsdp2_with_a_running_norm(self):
        self.join()
        options = ADAM | {"max_grad_norm": 1e6, "in_backward": True}  # Their orders may differ.
        models = self.model(), self.sharded()
        pair = [optim.AdamW(model.parameters(), **options) for model in models]
        assert_same(*map(self.train, models, pair), 1e-4)
        assert_same([pair[1].grad_norm], [pair[0].grad_norm], 1e-4)

    def test_muon_and_adafactor_under_fsdp2(self):
        self.join()
        start = self.model()[0].weight
        for make in (optim.Muon, optim.Adafactor):
            models = self.model(), self.sharded()
            expected, found = (self.train(m, make([m[0].weight], lr=0.01))[0] for m in models)
            assert (found - expected).norm() < 0.05 * (expected - start).norm()

    def test_a_checkpoint_resumes_exactly(self):
        self.join()
        for build in (self.model, self.sharded, lambda: DistributedDataParallel(self.model())):
            models = build(), build()
            options = {"max_grad_norm": 0.1, "state_dtype": torch.int8}
            pair = [optim.AdamW(model.parameters(), **options) for model in models]
            self.train(models[0], pair[0])
            with tempfile.TemporaryDirectory() as folder:
                stepwell.checkpoint.save(folder, models[0], pair[0])
                stepwell.checkpoint.load(folder, models[1], pair[1])
            assert_same(
                *(self.train(*each, range(4, 6)) for each in zip(models, pair, strict=True))
            )

    def test_a_checkpoint_has_a_table_and_the_masters_of_a_model(self):
        head = torch.nn.Linear(8, 2, dtype=torch.bfloat16)
        model = torch.nn.ModuleList([stepwell.nn.Embedding(8), head]).to(self.gpu.device)
        models, ids = (model, copy.deepcopy(model)), torch.tensor([5, 6], device=self.gpu.device)
        pair = [optim.AdamW(each.parameters()) for each in models]

        def step(which):
            (table, head), optimizer = models[which], pair[which]
            optimizer.zero_grad()
            head(table(ids).bfloat16()).sum().backward()
            optimizer.step()
            return table(ids), optimizer.master_weight(head.weight)

        step(0)
        with tempfile.TemporaryDirectory() as folder:
            stepwell.checkpoint.save(folder, models[0], pair[0])
            stepwell.checkpoint.load(folder, models[1], pair[1])
        assert_same(step(1), step(0))


class Rehearsed(OnAnyGpu, gpus.OnCpu):
    pass


class Real(OnAnyGpu, gpus.OnRealGpu):
    pass
