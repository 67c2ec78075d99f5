"""The step on raw buffers, against PyTorch's optimizers on fp32 masters."""

import pytest
import torch
from binding import DTYPES, address, array, c, ffi, made, ok
from tolerance import FLOATS, assert_close, name, tolerance

COUNTS = [1, 5, 4096, 4097, 20_001]
ALGORITHMS = {
    "adamw": (c.HST_ADAMW, torch.optim.AdamW, {}),
    "adam": (c.HST_ADAM, torch.optim.Adam, {}),
    "sgd": (c.HST_SGD, torch.optim.SGD, {}),
    "momentum": (c.HST_SGD, torch.optim.SGD, {"momentum": 0.875}),
    "nesterov": (c.HST_SGD, torch.optim.SGD, {"momentum": 0.875, "nesterov": True}),
}


def fp16_policy():
    policy = ffi.new("hst_policy *", c.hst_policy_for(c.HST_FP16))
    policy.scaler.initial_scale, policy.scaler.growth_interval = 256, 6
    return policy


def new_optimizer(
    device, policy, weights, gradients, algorithm=c.HST_ADAMW, scaler=ffi.NULL, **group
):
    options = ffi.new("hst_optimizer_options *", c.hst_optimizer_defaults())
    options.algorithm, options.scaler = algorithm, scaler
    for key, value in group.items():
        setattr(options.group, key, value)
    optimizer = made(c.hst_optimizer_new(device, policy, options))
    for index, (w, g) in enumerate(zip(weights, gradients, strict=True)):
        buffers = [w.numel(), address(w), DTYPES[w.dtype], address(g), DTYPES[g.dtype]]
        ok(c.hst_optimizer_add(optimizer, b"p%d" % index, ffi.new("hst_buffers *", buffers)))
    return optimizer


def masters_of(optimizer, counts):
    masters = [torch.empty(count) for count in counts]
    for index, master in enumerate(masters):
        ok(
            c.hst_optimizer_get_master(
                optimizer, b"p%d" % index, ffi.cast("float *", address(master)), len(master)
            )
        )
    return torch.cat(masters)


def follow_pytorch(target, device, algorithm, dtype, offset, steps):
    torch.manual_seed(0)
    ours, theirs, settings = ALGORITHMS[algorithm]
    policy = fp16_policy()
    policy.max_grad_norm = 1
    weights, gradients = (
        [torch.randn(offset + n).to(target, dtype)[offset:] for n in COUNTS] for _ in range(2)
    )
    optimizer = new_optimizer(device, policy, weights, gradients, ours, **settings)
    masters = [w.to("cpu", torch.float32, copy=True) for w in weights]
    start, reference = (
        torch.cat(masters).double(),
        theirs(masters, lr=1e-3, weight_decay=0.01, **settings),
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=6)
    scale, report = ffi.new("float *"), ffi.new("hst_step_report *")
    for step in range(steps):
        ok(c.hst_loss_scale(optimizer, scale))
        assert scale[0] == scaler.scale(torch.ones(())).item()
        for g in gradients:
            g.copy_(torch.randn(g.shape) * scale[0] * 10 ** (step % 3 - 3))
        if overflows := step % 15 in (6, 7):
            gradients[step % 5][-1] = torch.inf
        ok(c.hst_step(optimizer, report))
        assert (report.outcome == c.HST_STEP_SKIPPED) == overflows == report.culprit_count
        assert not overflows or ffi.string(report.culprit) == b"p%d" % (step % 5)

        for master, g in zip(masters, gradients, strict=True):
            master.grad = g.to("cpu", torch.float32, copy=True)
        scaler.unscale_(reference)
        torch.nn.utils.clip_grad_norm_(masters, 1)
        scaler.step(reference)
        scaler.update()
    exact, expected = masters_of(optimizer, COUNTS), torch.cat(masters).double()
    c.hst_optimizer_free(optimizer)
    assert torch.equal(torch.cat(weights).cpu(), exact.to(dtype))
    # PyTorch's factor for the decay is rounded the same way at every step, so that error adds up.
    limit = tolerance(torch.float32, steps) + steps * 2**-25
    assert_close(exact, expected, limit)
    assert (expected - start).norm() > 100 * limit * expected.norm()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_thousand_steps_follow_pytorch(target, device, algorithm):
    follow_pytorch(target, device, algorithm, torch.float32, 0, 1000)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_masters_follow_pytorch(target, device, dtype, offset):
    follow_pytorch(target, device, "adamw", dtype, offset, 30)


@pytest.mark.parametrize(
    "moments",
    [c.HST_MOMENTS_FP32, c.HST_MOMENTS_BF16, c.HST_MOMENTS_8BIT],
    ids=["fp32", "bf16", "8bit"],
)
@pytest.mark.parametrize(
    "storage", [c.HST_WEIGHTS_MASTER, c.HST_WEIGHTS_SPLIT], ids=["master", "split"]
)
def test_compact_state_stays_near_exact_adamw(target, device, storage, moments):
    """Gradients with a steady part, whose sizes differ a thousandfold within each block."""
    torch.manual_seed(0)
    count, policy = 3 * 4096 + 77, ffi.new("hst_policy *", c.hst_policy_at(c.HST_O2, c.HST_BF16))
    policy.weights, policy.moments = storage, moments
    weights, gradients = torch.zeros(2, count, dtype=torch.bfloat16, device=target)
    optimizer = new_optimizer(device, policy, [weights], [gradients], beta2=0.99)
    master, sizes, steady = torch.zeros(count), 10 ** (-3 * torch.rand(count)), torch.randn(count)
    reference = torch.optim.AdamW([master], betas=(0.9, 0.99))
    for _ in range(200):
        gradients.copy_(sizes * (steady + torch.randn(count)))
        master.grad = gradients.float().cpu()
        ok(c.hst_step(optimizer, ffi.new("hst_step_report *")))
        reference.step()
    ours = masters_of(optimizer, [count])
    c.hst_optimizer_free(optimizer)
    # A moment holds about the last 100 roundings, each with a relative error under its format's.
    roundoff = [2**-24, 2**-8, 2**-4][moments]
    assert_close(ours, master.double(), max(2 * roundoff, tolerance(torch.float32, 200)))
    assert (ours @ master / master.square().sum()).item() == pytest.approx(1, abs=0.01)


def test_two_optimizers_share_one_scaler(target, device):
    settings = ffi.new("hst_scaler_options *", c.hst_scaler_defaults(c.HST_FP16))
    settings.initial_scale = 1024
    scaler, scale = made(c.hst_scaler_new(device, settings)), ffi.new("float *")
    weights, gradients = (
        torch.ones(2, 1, device=target),
        torch.tensor([[torch.inf], [1024]], device=target),
    )
    for w, g in zip(weights, gradients, strict=True):
        optimizer = new_optimizer(
            device, ffi.NULL, [w], [g], c.HST_SGD, scaler, learning_rate=0.5, weight_decay=0
        )
        ok(c.hst_step(optimizer, ffi.new("hst_step_report *")))
        c.hst_optimizer_free(optimizer)
    ok(c.hst_scaler_update(scaler))
    assert c.hst_scaler_update(scaler) == c.HST_INVALID
    ok(c.hst_scaler_scale(scaler, scale))
    c.hst_scaler_free(scaler)
    assert weights.flatten().tolist() == [1, 0.5] and scale[0] == 512


def test_the_pieces_of_a_step_work_alone(target, device):
    scaler, is_finite, loss = (
        made(c.hst_scaler_new(device, ffi.NULL)),
        ffi.new("bool *"),
        ffi.new("float *", 2),
    )
    x = torch.tensor([65536.0, torch.nan], device=target)
    gradients = ffi.new("hst_array[]", [array(part, device) for part in x.split(1)])
    ok(c.hst_scaler_check(scaler, gradients, 1, is_finite))
    ok(c.hst_scaler_unscale(scaler, gradients, 1))
    assert is_finite[0] and x[0] == 1
    ok(c.hst_scaler_check(scaler, gradients, 2, is_finite))
    settings = ffi.new("hst_scaler_options *", c.hst_scaler_defaults(c.HST_FP16))
    settings.initial_scale = 64
    ok(c.hst_scaler_set_options(scaler, settings))
    ok(c.hst_scaler_update(scaler))
    ok(c.hst_scaler_reset_stats(scaler))
    ok(c.hst_scaler_get_stats(scaler, stats := ffi.new("hst_scaler_stats *")))
    ok(c.hst_scaler_scale_loss(scaler, loss))
    assert not is_finite[0] and loss[0] == 64 and (stats.steps, stats.overflow_rate) == (0, 0)
    ok(c.hst_scaler_reset(scaler))
    ok(c.hst_scaler_scale(scaler, loss))
    c.hst_scaler_free(scaler)
    assert loss[0] == 64


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        (torch.float16, [300, 400], [0.6, 0.8]),
        (torch.float32, [3e19, 4e19], [0.6, 0.8]),
        (torch.float32, [0, 0], [0, 0]),
        (torch.bfloat16, [torch.inf, 2], [torch.inf, 2]),
    ],
)
def test_clipping_alone(target, device, dtype, given, expected):
    x = torch.tensor(given, dtype=dtype, device=target)
    halves = ffi.new("hst_array[]", [array(part, device) for part in x.split(1)])
    ok(c.hst_clip_by_norm(halves, 2, 1, ffi.NULL))
    torch.testing.assert_close(x.cpu(), torch.tensor(expected, dtype=dtype))
    ok(c.hst_clip_by_value(halves, 2, 0.5))
    assert x.tolist() == [value if value in (0, torch.inf) else 0.5 for value in expected]
