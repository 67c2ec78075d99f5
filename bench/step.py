"""The optimizer's step with unscaling and clipping, on raw buffers, beside PyTorch's."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from binding import DTYPES, address, c, ffi, made, ok, open_device
from reference_gpt2 import GPT2

TURNS = 5
# The weights' dtype, the storages, and the bytes of state for each weight, that weight included.
STORAGES = {
    "fp32": (torch.float32, c.HST_WEIGHTS_FP32, c.HST_MOMENTS_FP32, 12),
    "bf16 with masters": (torch.bfloat16, c.HST_WEIGHTS_MASTER, c.HST_MOMENTS_FP32, 14),
    "split": (torch.bfloat16, c.HST_WEIGHTS_SPLIT, c.HST_MOMENTS_FP32, 12),
    "stochastic": (torch.bfloat16, c.HST_WEIGHTS_STOCHASTIC, c.HST_MOMENTS_FP32, 10),
    "split, bf16 moments": (torch.bfloat16, c.HST_WEIGHTS_SPLIT, c.HST_MOMENTS_BF16, 8),
    "stochastic, 8-bit moments": (torch.bfloat16, c.HST_WEIGHTS_STOCHASTIC, c.HST_MOMENTS_8BIT, 4),
}


def milliseconds(run: Callable[[], object], device: str) -> float:
    repeats, wait = (30, torch.cuda.synchronize) if device == "cuda" else (3, lambda: None)
    run()
    wait()
    began = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return 1e3 * (time.perf_counter() - began) / repeats


def pytorch_step(weights: list[torch.Tensor], gradients: list[torch.Tensor]) -> Callable[[], None]:
    """What GradScaler does, without its wait for the device."""
    masters = [w.to(torch.float32, copy=True) for w in weights]
    for master, gradient in zip(masters, gradients, strict=True):
        master.grad = gradient.to(torch.float32, copy=True)
    wide = [master.grad for master in masters]
    optimizer = torch.optim.AdamW(masters, fused=True)
    optimizer.found_inf = torch.zeros((), device=wide[0].device)
    inverse_scale = torch.ones((), device=wide[0].device)
    has_masters = weights[0].dtype != torch.float32

    def step() -> None:
        if has_masters:
            torch._foreach_copy_(wide, gradients)
        torch._amp_foreach_non_finite_check_and_unscale_(wide, optimizer.found_inf, inverse_scale)
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        if has_masters:
            torch._foreach_copy_(weights, masters)

    return step


def compare(title: str, counts: list[int], storage: str, where: str) -> None:
    dtype, weight_storage, moment_storage, state_bytes = STORAGES[storage]
    weights, gradients = (
        [torch.randn(n, dtype=dtype, device=where) for n in counts] for _ in range(2)
    )
    device = open_device(where)
    policy = ffi.new("hst_policy *", c.hst_policy_at(c.HST_O2, DTYPES[dtype]))
    policy.weights, policy.moments = weight_storage, moment_storage
    policy.max_grad_norm = 1
    optimizer = made(c.hst_optimizer_new(device, policy, ffi.NULL))
    for index, (w, g) in enumerate(zip(weights, gradients, strict=True)):
        buffers = [w.numel(), address(w), DTYPES[dtype], address(g), DTYPES[dtype]]
        ok(c.hst_optimizer_add(optimizer, b"%d" % index, ffi.new("hst_buffers *", buffers)))
    source, copy = torch.randn(2, 1 << 28, device=where)
    runs = [
        lambda: ok(c.hst_step(optimizer, ffi.NULL)),
        pytorch_step([w.clone() for w in weights], gradients),
        lambda: copy.copy_(source),
    ]
    turns = [[milliseconds(run, where) for run in runs] for _ in range(TURNS)]
    c.hst_optimizer_free(optimizer)
    c.hst_device_free(device)

    ours, theirs, copying = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(turn[1] / turn[0] for turn in turns)
    moved = 2 * (dtype.itemsize + state_bytes)  # gradients are read twice; state, read and written
    rate, limit = sum(counts) * moved / ours / 1e6, 2 * source.nbytes / copying / 1e6
    times = f"{ours:.3f} | {theirs:.3f} | {ratio:.2f}x"
    print(f"| {title} | {storage} | {times} | {rate:.0f} of {limit:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    where = parser.parse_args().device
    with torch.device("meta"):
        gpt2 = [p.numel() for p in GPT2(12, 768, 12, 50257, 1024).parameters()]
    print("| Update | Weights | ms | PyTorch, ms | Ratio | GB/s, and a copy's |")
    print("|---" * 6 + "|")
    for title, counts in [
        ("GPT-2's 124M", gpt2),
        ("448 small tensors", [64, 256, 1024, 16384] * 112),
    ]:
        for storage in STORAGES:
            compare(title, counts, storage, where)


if __name__ == "__main__":
    main()
