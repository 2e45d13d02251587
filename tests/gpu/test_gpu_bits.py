"""A GPU gives the CPU's bits."""

import copy
import itertools
from unittest import mock

import gpus
import torch
from torch.nn import Parameter
from twins import assert_same, everything, give_gradients, twins

import stepwell
from stepwell import ops, optim
from stepwell.optim._matrices import MatrixWorker

RULES = [
    (optim.SGD, {"lr": 0.05, "weight_decay": 0.1}),
    (optim.SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.2}),
    (optim.Adam, {"lr": 0.01, "amsgrad": True, "maximize": True}),
    (optim.AdamW, {"lr": 0.01}),
    (optim.Lion, {"lr": 0.01, "weight_decay": 0.1}),
    (optim.Adagrad, {"lr": 0.05, "lr_decay": 0.01, "initial_accumulator_value": 0.1}),
    (optim.RMSprop, {"lr": 0.01, "weight_decay": 0.1}),
    (optim.RMSprop, {"lr": 0.01, "momentum": 0.5, "centered": True}),
    (optim.FTRL, {"lr": 0.3, "l1": 0.5, "l2": 0.1}),
]
STATES = ({}, {"state_dtype": torch.bfloat16}, {"state_dtype": torch.int8})


def sparse_gradient(rows, shape):
    values = torch.randn(len(rows), *shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)


class OnAnyGpu:
    scale = 1  # The simulator divides the sizes of the large tests by this.

    def every_rule(self, dtype, *modes):
        for (make, settings), options in itertools.product(RULES, modes):
            if make is optim.FTRL and "state_dtype" in options:
                continue  # It refuses compact state.
            with self.subTest(f"{make.__name__} {settings} {options}"):
                shapes = (), (0,), (3,), (67, 5), (4099,), (3, 5, 3, 2), (13, 9), (300,)
                cpu, gpu = twins(*shapes, dtype=dtype)
                for params in (cpu, gpu):
                    params[-3] = Parameter(params[-3].detach().permute(0, 3, 1, 2))
                    params[-2] = Parameter(params[-2].detach().t())
                    params[-1] = Parameter(params[-1].detach()[1:])
                pair = [make(ps, **settings, **options, loss_scale=3.0) for ps in (cpu, gpu)]
                for _ in range(3):
                    give_gradients(cpu, gpu)
                    for optimizer in pair:
                        optimizer.scale(torch.ones(()))
                        optimizer.step()
                assert_same(everything(pair[1]), everything(pair[0]))
                assert_same(map(pair[1].master_weight, gpu), map(pair[0].master_weight, cpu))

    def test_fp32(self):
        self.every_rule(torch.float32, *STATES[:: self.scale])

    def test_fp64_and_complex(self):
        self.every_rule(torch.float64, {})
        self.every_rule(torch.complex64, {})

    def test_16_bits_with_masters(self):
        for dtype in (torch.bfloat16, torch.float16):
            self.every_rule(dtype, *STATES[:: self.scale])

    def test_16_bits_without_masters(self):
        modes = [state | {"master_weights": False} for state in STATES]
        self.every_rule(torch.bfloat16, *modes)
        self.every_rule(torch.float16, *modes[:: self.scale])

    def test_fp32_gradients_of_16_bit_weights(self):
        for dtype, state in itertools.product((torch.bfloat16, torch.float16), STATES):
            (p,), (q,) = twins((5000,), dtype=dtype)
            pair = [optim.AdamW([x], **state) for x in (p, q)]
            p.grad_dtype = q.grad_dtype = torch.float32
            for _ in range(3):
                p.grad = torch.randn(5000)
                q.grad = p.grad.cuda()
                for optimizer in pair:
                    optimizer.step()
            assert_same(everything(pair[1]), everything(pair[0]))

    def test_fp16_is_widened_and_rounded_as_pytorch_does(self):
        """Every finite value, and the numbers around each tie between two."""
        halves = torch.arange(0, 0x7C00, self.scale, dtype=torch.int16).view(torch.float16)
        ties = (halves.view(torch.int16) + 1).view(torch.float16).float().clamp(max=2**16)
        ties = (ties + halves) / 2
        near = torch.cat([ties, ties.nextafter(0 * ties), ties.nextafter(2 * ties)])
        for values in (halves, -halves, near, -near):
            weight = Parameter(torch.zeros(len(values), dtype=torch.float16).cuda())
            weight.grad_dtype = values.dtype
            weight.grad = (-values).cuda()
            optimizer = optim.SGD([weight], lr=1.0)
            optimizer.step()
            assert torch.equal(weight.detach().cpu(), values.half())
            assert torch.equal(optimizer.master_weight(weight).cpu().half(), values.half())

    def test_a_thousand_tensors_whose_gradients_stay_move_and_go(self):
        cpu, gpu = twins(*[(1 + i % 300,) for i in range(1000 // self.scale)])
        pair = [optim.AdamW([{"params": ps[::2]}, {"params": ps[1::2]}]) for ps in (cpu, gpu)]
        give_gradients(cpu, gpu)
        for step in range(6):
            if step == 2:
                give_gradients(cpu[-5:], gpu[-5:])
            if step == 4:
                cpu[3].grad = gpu[3].grad = None
            for optimizer in pair:
                optimizer.param_groups[1]["lr"] = 0.1 / (1 + step)
                optimizer.step()
        assert_same(everything(pair[1]), everything(pair[0]))

    def test_large_tensors_and_their_norm(self):
        cpu, gpu = twins((30_000_001 // self.scale**3,), (7,), (20_000_000 // self.scale**3,))
        pair = [
            optim.AdamW([{"params": [a, b]}, {"params": [c], **STATES[2]}], skip_nonfinite=True)
            for a, b, c in (cpu, gpu)
        ]
        for _ in range(2):
            give_gradients(cpu, gpu)
            for optimizer in pair:
                optimizer.step()
        assert_same(everything(pair[1]), everything(pair[0]))
        assert_same([pair[1].grad_norm], [torch.cat([p.grad for p in cpu]).double().norm()], 1e-6)

    def sparse_steps(self, shape, draw_rows):
        for lazy, state_dtype in itertools.product((False, True), (None, torch.int8)):
            (p,), (q,) = twins(shape)
            pair = [optim.AdamW([x], lazy=lazy, state_dtype=state_dtype) for x in (p, q)]
            for _ in range(3):
                p.grad = sparse_gradient(draw_rows(), shape)
                self.gpu.give_sparse(q, p.grad)
                for optimizer in pair:
                    optimizer.step()
            assert_same(everything(pair[1]), everything(pair[0]))

    def test_sparse_rows(self):
        self.sparse_steps((500, 37), lambda: torch.randint(500, (700,)))

    def test_a_large_sparse_gradient_with_hot_rows(self):
        """It takes several passes of the sort, and its first row comes thousands of times."""
        height = 300_000 // self.scale**2
        self.sparse_steps((height, 64), lambda: (height * torch.rand(height) ** 4).long() % height)

    def test_combined_rules_share_a_norm_and_a_skip(self):
        cpu, gpu = twins((700,), (30, 9), (5,), dtype=torch.bfloat16)
        pair = [
            optim.Combined(
                [optim.AdamW([a], state_dtype=torch.int8), optim.Lion([b]), optim.Adagrad([c])],
                skip_nonfinite=True,
            )
            for a, b, c in (cpu, gpu)
        ]
        for step in range(4):
            give_gradients(cpu, gpu)
            if step == 1:
                give_gradients(cpu[1:2], gpu[1:2], torch.nan)
            for optimizer in pair:
                optimizer.step()
        assert_same(everything(pair[1]), everything(pair[0]))
        assert_same([pair[1].grad_norm], [pair[0].grad_norm], 1e-6)
        assert pair[1].skipped_steps.item() == 1

    def test_the_moving_average_and_its_swap(self):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            cpu, gpu = twins((4099,), (13, 9), dtype=dtype)
            pair = [
                optim.AdamW(ps, lr=0.1, ema_decay=0.7, skip_nonfinite=True) for ps in (cpu, gpu)
            ]
            for fill in (None, torch.nan, None, None):
                give_gradients(cpu, gpu, fill)
                for optimizer in pair:
                    optimizer.step()
                with pair[0].averaged(), pair[1].averaged():
                    assert_same(gpu, cpu)
            assert_same(everything(pair[1]), everything(pair[0]))

    def test_schedule_free_averages_in_both_modes(self):
        for dtype, state in zip(
            (torch.float32, torch.bfloat16, torch.float16), STATES, strict=True
        ):
            cpu, gpu = twins((4099,), (13, 9), dtype=dtype)
            options = {"lr": 0.1, "warmup_steps": 2, "skip_nonfinite": True} | state
            pair = [optim.AdamWScheduleFree(params, **options) for params in (cpu, gpu)]
            for fill in (None, torch.nan, None, None):
                give_gradients(cpu, gpu, fill)
                for optimizer in pair:
                    optimizer.train()
                    optimizer.step()
                    optimizer.eval()
                assert_same(everything(pair[1]), everything(pair[0]))

    def test_muon_up_to_its_matrix_products(self):
        """Those are the framework's, and may be in bf16. The momentum does not depend on them."""
        for dtype in (torch.float32, torch.bfloat16):
            cpu, gpu = twins((48, 48), (48, 48), (16, 200), (130, 24), (8, 3, 3, 3), dtype=dtype)
            starts = [p.detach().float().clone() for p in cpu]
            pair = [
                optim.Muon(ps, lr=0.1, weight_decay=0, skip_nonfinite=True) for ps in (cpu, gpu)
            ]
            for fill in (None, torch.nan, None):
                give_gradients(cpu, gpu, fill)
                for optimizer in pair:
                    optimizer.step()
            for start, p, q in zip(starts, cpu, gpu, strict=True):
                assert_same(
                    [pair[1].state[q]["momentum_buffer"]], [pair[0].state[p]["momentum_buffer"]]
                )
                expected, found = pair[0].master_weight(p), pair[1].master_weight(q).cpu()
                assert (found - expected).norm() < 0.1 * (expected - start).norm()

    def test_muon_in_bf16(self):
        """Only matrices whose sides are both above 64 take that path."""
        cpu, gpu = twins((72, 130), (72, 130), (130, 65))
        starts, dtypes = [p.detach().clone() for p in cpu], set()
        give_gradients(cpu, gpu)
        optim.Muon(cpu, lr=0.1, weight_decay=0).step()

        def multiply(out, *rest, real=MatrixWorker.multiply):
            dtypes.add(out.dtype)
            real(out, *rest)

        with (
            mock.patch("torch.cuda.is_bf16_supported", return_value=True),
            mock.patch.object(MatrixWorker, "multiply", staticmethod(multiply)),
        ):
            optim.Muon(gpu, lr=0.1, weight_decay=0).step()
        assert dtypes == {torch.bfloat16}
        for start, p, q in zip(starts, cpu, gpu, strict=True):
            assert (q.cpu() - p).norm() < 0.1 * (p - start).norm()

    def test_adafactor_up_to_the_order_of_its_sums(self):
        for dtype in (torch.float32, torch.bfloat16):
            cpu, gpu = twins((7,), (130, 67), (3, 40, 9), (2000 // self.scale, 300), dtype=dtype)
            pair = [optim.Adafactor(params, skip_nonfinite=True) for params in (cpu, gpu)]
            for fill in (None, torch.nan, None):
                give_gradients(cpu, gpu, fill)
                for optimizer in pair:
                    optimizer.step()
            assert_same(map(pair[1].master_weight, gpu), map(pair[0].master_weight, cpu), 1e-5)

    def test_adafactor_gives_tensors_that_share_its_launches_the_bits_of_each_alone(self):
        """The third tensor needs more scratch memory than a round has, and so is alone."""
        shapes = (7,), (30, 67), (240_000, 2, 1), (5000, 3), (0, 4), (3, 40, 9), (900,), (9, 4500)
        cpu, together = twins(*shapes)
        alone = [Parameter(p.detach().cuda()) for p in cpu]
        optimizers = [optim.Adafactor(together), *(optim.Adafactor([p]) for p in alone)]
        for _ in range(2):
            give_gradients(cpu, together)
            for p, q in zip(cpu, alone, strict=True):
                q.grad = p.grad.cuda()
            for optimizer in optimizers:
                optimizer.step()
        assert_same(together, alone)

    def test_8_bit_moments_around_a_spike(self):
        """A warp leaves its short path if any of its blocks has an element to cut down."""
        cpu, gpu = twins((9000,), dtype=torch.bfloat16)
        pair = [optim.AdamW(params, state_dtype=torch.int8) for params in (cpu, gpu)]
        for spike in (1.0, 1e4, 1e15, 1.0):
            give_gradients(cpu, gpu)
            for param, optimizer in zip(cpu + gpu, pair, strict=True):
                param.grad[::3001].fill_(spike)
                optimizer.step()
        assert_same(everything(pair[1]), everything(pair[0]))

    def test_resuming_is_exact_and_crosses_devices_and_encodings(self):
        cpu, gpu = twins((300,), dtype=torch.bfloat16)
        scale = optim.DynamicLossScale(4.0, 1)
        pair = [optim.AdamW(params, loss_scale=scale) for params in (cpu, gpu)]
        for round_ in range(2):
            for fill in (None, torch.inf, None, None):
                give_gradients(cpu, gpu, fill)
                for optimizer in pair:
                    optimizer.scale(torch.ones(()))
                    optimizer.step()
            saved = [optimizer.state_dict() for optimizer in reversed(pair)]
            assert saved[0]["param_groups"] == saved[1]["param_groups"]
            assert saved[0]["param_groups"][0]["dynamic_scale"] == 16 * 4**round_
            assert_same(everything(pair[1]), everything(pair[0]))
            pair = [optim.AdamW(params, state_dtype=torch.int8) for params in (cpu, gpu)]
            for optimizer, state in zip(pair, saved, strict=True):
                optimizer.load_state_dict(state)

    def test_cpu_parameters_and_tables_share_a_norm_with_the_gpu(self):
        cpu, gpu = twins((100,), (100,))
        mixed, table = [gpu[0], Parameter(cpu[1].detach().clone())], stepwell.nn.Embedding(4)
        tables = [table, copy.deepcopy(table)]
        pair = [
            optim.Adam([*params, *t.parameters()], max_grad_norm=1.0)
            for params, t in zip((cpu, mixed), tables, strict=True)
        ]
        for _ in range(2):
            give_gradients(cpu, mixed)
            for optimizer, module in zip(pair, tables, strict=True):
                module.zero_grad()
                module(torch.tensor([5, 6])).sum().backward()
                optimizer.step()
        rows = [torch.from_numpy(t.table.lookup([5, 6])) for t in tables]
        assert_same([*mixed, rows[1], pair[1].grad_norm], [*cpu, rows[0], pair[0].grad_norm], 1e-6)

    def test_operators(self):
        p, g, m, v, u = torch.rand(5, 3001).unbind()
        given = [p.half(), g.half(), torch.tensor([0.1]), m, v, u, p, torch.tensor(False)]
        given += [torch.tensor([0.9]), torch.tensor([0.999])]
        results = []
        for tensors in ([t.cuda() for t in given], given):
            p, g, lr, m, v, u, master, skip, *powers = tensors
            shared = {"master_params": [master], "skip_update": skip}
            for _ in range(2):
                ops.merged_adamw([p], [g], lr, [m], [v], powers[:1], powers[1:], **shared)
                ops.merged_momentum([p], [g], [u], lr, mu=0.9, **shared)
            results.append(tensors)
        assert_same(*results)


class Simulated(OnAnyGpu, gpus.OnSimulatedGpu):
    scale = 10


class Real(OnAnyGpu, gpus.OnRealGpu):
    def test_over_two_to_the_31_elements(self):
        size = 2**31 + 5
        if torch.cuda.mem_get_info()[0] < 12 * size:
            self.skipTest("it needs 24 GiB")
        p = Parameter(torch.zeros(size, dtype=torch.bfloat16, device="cuda"))
        p.grad = torch.ones_like(p)
        optimizer = optim.SGD([p], lr=1.0, momentum=0.5, skip_nonfinite=True)
        optimizer.step()
        assert all((part == -1).all() for part in p.detach().split(2**28))
        assert abs(optimizer.grad_norm.item() ** 2 - size) < 1
