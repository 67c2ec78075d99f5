"""The step on raw buffers, against PyTorch's AdamW on fp32 masters."""

import pytest
import torch
from binding import DTYPES, address, c, ffi, made, ok
from tolerance import FLOATS, assert_close, name, tolerance

COUNTS = [1, 5, 4096, 4097, 70_001]


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_steps_follow_pytorch(target, device, dtype, offset):
    torch.manual_seed(0)
    policy = ffi.new("hst_policy *", c.hst_policy_for(c.HST_FP16))
    policy.max_grad_norm, policy.scaler.initial_scale, policy.scaler.growth_interval = 1, 256, 4
    optimizer = made(c.hst_optimizer_new(device, policy, ffi.NULL))
    weights, gradients = (
        [torch.randn(offset + count).to(target, dtype)[offset:] for count in COUNTS]
        for _ in range(2)
    )
    for index, (w, g) in enumerate(zip(weights, gradients, strict=True)):
        buffers = [w.numel(), address(w), DTYPES[dtype], address(g), DTYPES[dtype]]
        ok(c.hst_optimizer_add(optimizer, b"p%d" % index, ffi.new("hst_buffers *", buffers)))

    masters = [w.to("cpu", torch.float32, copy=True) for w in weights]
    reference = torch.optim.AdamW(masters)
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=4)
    scale, report = ffi.new("float *"), ffi.new("hst_step_report *")
    for step in range(30):
        ok(c.hst_loss_scale(optimizer, scale))
        assert scale[0] == scaler.scale(torch.ones(())).item()
        for g in gradients:
            g.copy_(torch.randn(g.shape) * scale[0] * 10 ** (step % 3 - 3))
        if step % 7 == 5:
            gradients[step % 5][-1] = torch.inf
        ok(c.hst_step(optimizer, report))
        assert (report.outcome == c.HST_STEP_SKIPPED) == (step % 7 == 5)
        assert step % 7 != 5 or ffi.string(report.culprit) == b"p%d" % (step % 5)

        for master, g in zip(masters, gradients, strict=True):
            master.grad = g.to("cpu", torch.float32, copy=True)
        scaler.unscale_(reference)
        torch.nn.utils.clip_grad_norm_(masters, 1)
        scaler.step(reference)
        scaler.update()
    c.hst_optimizer_free(optimizer)
    assert_close(torch.cat(weights).cpu(), torch.cat(masters).double(), tolerance(dtype, 1, 30))
