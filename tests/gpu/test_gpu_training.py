"""Whole training loops on a GPU. Without one, they are rehearsed on the CPU."""

import copy
import importlib.util
import itertools
import tempfile
import unittest
from contextlib import nullcontext

import gpus
import torch
from twins import assert_same

import stepwell
from stepwell import optim

# With a large eps, Adam does not magnify the rounding errors of a matrix product.
ADAM = {"lr": 0.01, "eps": 1e-3}


def needs(package):
    return unittest.skipUnless(importlib.util.find_spec(package), f"{package} is not installed")


class OnAnyGpu:
    def two_models(self, width=32):
        layers = torch.nn.Linear(32, width), torch.nn.Tanh(), torch.nn.Linear(width, 32)
        model = torch.nn.Sequential(*layers).to(self.gpu.device)
        return model, copy.deepcopy(model)

    def batch(self):
        return torch.randn(16, 32).to(self.gpu.device)

    def test_a_captured_forward_backward_and_step_follows_pytorch(self):
        (model, reference), inputs = self.two_models(), self.batch()
        scale = optim.DynamicLossScale(4.0, 2)
        ours = optim.AdamW(model.parameters(), **ADAM, max_grad_norm=0.1, loss_scale=scale)
        theirs = torch.optim.AdamW(reference.parameters(), **ADAM)

        def iterate():
            ours.zero_grad()
            ours.scale(model(inputs).square().mean()).backward()
            ours.step()

        def follow():
            theirs.zero_grad()
            reference(inputs).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
            theirs.step()

        self.gpu.warm_up(iterate)
        follow()
        replay = self.gpu.capture(iterate)
        for step in range(8):
            inputs.copy_(self.batch() * (torch.nan if step == 3 else 1))
            replay()
            if step != 3:
                follow()
        assert_same(model.parameters(), reference.parameters(), 1e-4)
        group = ours.state_dict()["param_groups"][0]
        assert (group["dynamic_scale"], group["skipped_steps"]) == (32, 1)

    def test_gradscaler_trains_a_model_as_with_pytorch(self):
        models, inputs = self.two_models(), self.batch()
        for model, library in zip(models, (torch.optim, optim), strict=True):
            optimizer = library.SGD(model.parameters(), momentum=0.9, fused=True)
            scaler = torch.amp.GradScaler(self.gpu.device)
            for _ in range(10):
                optimizer.zero_grad()
                scaler.scale(model(inputs).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
        assert_same(models[1].parameters(), models[0].parameters(), 1e-5)

    def test_a_step_inside_backward_gives_an_ordinary_steps_bits(self):
        for options in ({}, {"skip_nonfinite": True, "state_dtype": torch.int8}):
            models, inputs = self.two_models(width=9000), self.batch()
            norms = []
            for model, in_backward in zip(models, (False, True), strict=True):
                optimizer = optim.AdamW(model.parameters(), in_backward=in_backward, **options)
                for _ in range(3):
                    optimizer.zero_grad()
                    model(inputs).square().mean().backward()
                    assert all(
                        (type(p.grad) is not torch.Tensor) == in_backward
                        for p in model.parameters()
                    )
                    optimizer.step()
                norms.append(optimizer.grad_norm)
            assert_same(models[1].parameters(), models[0].parameters())
            assert_same(norms[1:], norms[:1], 1e-6)

    def test_a_step_inside_backward_can_be_captured_without_a_norm(self):
        (model, reference), inputs = self.two_models(), self.batch()
        inside = optim.AdamW(model.parameters(), **ADAM, in_backward=True)
        ordinary = optim.AdamW(reference.parameters(), **ADAM)

        def iterate(module=model, optimizer=inside):
            optimizer.zero_grad()
            module(inputs).square().mean().backward()
            optimizer.step()

        self.gpu.warm_up(iterate)
        replay = self.gpu.capture(iterate)
        for _ in range(3):
            replay()
        for _ in range(4):
            iterate(reference, ordinary)
        assert_same(model.parameters(), reference.parameters(), 1e-4)

    def test_the_running_norm_clips_as_on_the_cpu_and_backward_never_waits(self):
        (model, reference), inputs = self.two_models(), self.batch()
        norms = []
        for module, batch in ((reference.cpu(), inputs.cpu()), (model, inputs)):
            optimizer = optim.SGD(module.parameters(), lr=1.0, max_grad_norm=0.01, in_backward=True)
            for step in range(4):
                loss = module(batch).square().mean()
                with self.gpu.no_waiting() if step == 3 and module is model else nullcontext():
                    loss.backward()
                optimizer.step()
            norms.append(optimizer.grad_norm)
        assert_same([*model.parameters(), norms[1]], [*reference.parameters(), norms[0]], 1e-5)

    def test_muon_and_adafactor_follow_pytorchs(self):
        """Muon works in fp32 if a side is 64 or less, and else in bf16."""
        for name, shape in itertools.product(("Muon", "Adafactor"), ((32, 100), (200, 96))):
            start = torch.randn(shape).to(self.gpu.device)
            found, expected = (torch.nn.Parameter(start.clone()) for _ in range(2))
            pair = getattr(optim, name)([found]), getattr(torch.optim, name)([expected])
            for _ in range(3):
                found.grad = expected.grad = torch.randn_like(start)
                for optimizer in pair:
                    optimizer.step()
            assert (found - expected).norm() < 0.1 * (expected - start).norm()

    def test_a_table_on_the_host_and_a_model_share_one_step(self):
        results = []
        for device in ("cpu", self.gpu.device):
            torch.manual_seed(0)
            table, head = stepwell.nn.Embedding(8), torch.nn.Linear(8, 2)
            table, head = table.to(device), head.to(device)
            members = [
                optim.Adagrad(table.parameters(), eps=1e-3),
                optim.AdamW(head.parameters(), **ADAM),
            ]
            optimizer = optim.Combined(members, max_grad_norm=0.1)
            for step in range(3):
                optimizer.zero_grad()
                head(table(torch.tensor([5, 6, step], device=device))).sum().backward()
                optimizer.step()
            results.append([*head.parameters(), torch.from_numpy(table.table.lookup([5, 6]))])
        assert_same(*results, 1e-4)

    def losses_under_transformers(self, attached, **arguments):
        import transformers

        torch.manual_seed(0)
        sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 2}
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
        rows = (torch.arange(64)[:, None] + torch.arange(8)) % 16
        with tempfile.TemporaryDirectory() as folder:
            trainer = transformers.Trainer(
                transformers.GPT2LMHeadModel(config),
                transformers.TrainingArguments(
                    folder,
                    max_steps=12,
                    learning_rate=0.01,
                    logging_steps=4,
                    save_steps=6,
                    use_cpu=self.gpu.device == "cpu",
                    report_to=[],
                    disable_tqdm=True,
                    **arguments,
                ),
                train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            )
            if attached:
                stepwell.trainers.attach(trainer)
            trainer.train()
        return torch.tensor([log["loss"] for log in trainer.state.log_history if "loss" in log])

    def follows_transformers_own_optimizer(self, tolerance, **arguments):
        ours, theirs = (self.losses_under_transformers(a, **arguments) for a in (True, False))
        assert ours[-1] < 0.7 * ours[0]
        assert_same([ours], [theirs], tolerance)

    @needs("transformers")
    def test_transformers(self):
        self.follows_transformers_own_optimizer(1e-3)


class Rehearsed(OnAnyGpu, gpus.OnCpu):
    pass


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        torch.cuda._sleep(3 * 10**8)
        return grad.clone()


class Real(OnAnyGpu, gpus.OnRealGpu):
    def test_a_step_inside_backward_follows_each_branch_onto_its_stream(self):
        for options in ({}, {"skip_nonfinite": True}):
            params = [torch.nn.Parameter(torch.zeros(n, device="cuda")) for n in (2**19, 8)]
            optimizer = optim.SGD(params, lr=1.0, in_backward=True, **options)
            side = torch.cuda.Stream()
            for factor in (1, 2, 4, 8):
                torch.cuda.synchronize()
                loss = params[0].sum()
                with torch.cuda.stream(side):
                    slow = SlowBackward.apply(params[1] * factor).sum()
                torch.cuda.current_stream().wait_stream(side)
                (loss + slow).backward()
                optimizer.step()
            assert [param.unique().tolist() for param in params] == [[-4], [-15]]

    def test_gradscaler_trains_a_table_on_the_host_while_the_gpu_is_busy(self):
        table = stepwell.nn.Embedding(1, init=stepwell.init.Constant(0))
        bias = torch.nn.Parameter(torch.zeros(1, device="cuda"))
        optimizer = optim.SGD([*table.parameters(), bias], lr=0.5)
        scaler = torch.amp.GradScaler("cuda", init_scale=2.0, growth_interval=1)
        for _ in range(6):
            optimizer.zero_grad()
            scaler.scale((table(torch.tensor([3])).cuda() + bias).sum()).backward()
            torch.cuda._sleep(10**8)
            scaler.step(optimizer)
            scaler.update()
        assert (table.table.lookup(3).item(), bias.item()) == (-3, -3)

    @needs("transformers")
    def test_transformers_in_fp16(self):
        self.follows_transformers_own_optimizer(0.1, fp16=True)
