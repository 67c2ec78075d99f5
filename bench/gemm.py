"""Products x @ weights.T beside PyTorch, NumPy and NumKong, square, odd and skinny."""

import argparse
import os

from timing import (
    DTYPES,
    Runner,
    array,
    as_kong,
    as_numpy,
    c,
    ffi,
    from_c,
    from_python,
    label,
    limits,
    made,
    open_device,
    over_memory,
    race,
)

import numkong as nk
import numpy as np
import torch

FP32, BF16, FP16, E4M3 = torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn
PAIRS = [(BF16, BF16), (FP16, FP16), (FP32, FP32), (BF16, E4M3)]  # of x, and of the weights
# The last weights are far larger than the caches, so that their rate is memory's.
SHAPES = [
    (2048, 2048, 2048),
    (256, 3072, 768),
    (333, 1001, 517),
    (64, 64, 64),
    (32, 4096, 1024),
    (1, 1024, 1024),
    (8, 4096, 4096),
    (1, 65536, 4096),
]


def peers(x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> dict[str, Runner]:
    # PyTorch has no mixed product, so it widens 8-bit weights first; NumKong narrows x instead.
    kong_x, kong_weights = as_kong(x.to(weights.dtype)), nk.dots_pack(as_kong(weights))
    kong_out = nk.dots_packed(kong_x[:1], kong_weights)
    kong_out = nk.empty(tuple(out.shape), dtype=kong_out.dtype)
    runs = {
        "PyTorch": lambda: torch.mm(x, weights.to(x.dtype).T, out=out),
        "NumKong": lambda: nk.dots_packed(kong_x, kong_weights, out=kong_out),
    }
    if x.dtype == FP32:
        a, b, result = map(as_numpy, (x, weights, out))
        runs["NumPy"] = lambda: np.matmul(a, b.T, out=result)
    return {name: from_python(run) for name, run in runs.items()}


def operands(
    shape: tuple[int, int, int], pair: tuple[torch.dtype, torch.dtype]
) -> list[torch.Tensor]:
    m, n, k = shape
    return [
        torch.empty(m, n, dtype=pair[0]),
        torch.randn(m, k).to(pair[0]),
        torch.randn(n, k).to(pair[1]),
    ]


def compare(
    shape: tuple[int, int, int], pair: tuple[torch.dtype, torch.dtype], rates: dict[str, float]
) -> None:
    out, x, weights = operands(shape, pair)
    packed = made(c.hst_packed_new(array(weights.T), DTYPES[x.dtype]))
    ours = {
        name: from_c(name, [out, x, weights.T], ffi.NULL, packed)
        for name in ("gemm", "gemm_packed")
    }
    read, read_bytes = over_memory("read")
    times = race(ours | peers(x, weights, out) | ({"memory": read} if shape == SHAPES[-1] else {}))
    bandwidth = read_bytes / times.pop("memory", 1)
    c.hst_packed_free(packed)

    plain, prepacked = times.pop("gemm"), times.pop("gemm_packed")
    fastest, flops = min(times, key=times.get), 2e-9 * out.numel() * x.shape[1]
    peak = rates["bf16"] if x.dtype == BF16 and rates["bf16"] else rates["fp32"]
    limit = f"{flops / plain / peak:.0%} of peak" if peak else ""
    if shape == SHAPES[-1]:
        limit = f"{weights.nbytes / plain / bandwidth:.0%} of bandwidth"
    cells = [
        " x ".join(map(str, shape)),
        label(weights.dtype),
        f"{flops / plain:.0f}",
        f"{flops / prepacked:.0f}",
        f"{flops / times[fastest]:.0f} ({fastest})",
        f"{times[fastest] / plain:.2f}x",
        limit,
    ]
    print("|", " | ".join(cells), "|", flush=True)


def compare_on_avx2() -> None:
    os.environ["HALFSTEP_ISA"] = "avx2"
    device, runners = open_device("cpu"), {}
    for pair in PAIRS[:3]:
        out, x, weights = operands(SHAPES[0], pair)
        runners[label(pair[0])] = from_c("gemm", [out, x, weights.T], device=device)
    rates = [f"{name} {2e-9 * 2048**3 / seconds:.0f}" for name, seconds in race(runners).items()]
    print("\nHeld to AVX2, at 2048 x 2048 x 2048:", ", ".join(rates), "GFLOP/s")
    c.hst_device_free(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="run only the shapes with this m")
    rows, rates = parser.parse_args().rows, limits()
    print(f"Peaks in GFLOP/s: {rates}\n")
    print(
        "| m x n x k | Weights | GFLOP/s | Packed | Fastest peer | Ratio | Limit |\n"
        + "|---" * 7
        + "|"
    )
    for shape in SHAPES:
        for pair in PAIRS if rows in (None, shape[0]) else []:
            compare(shape, pair, rates)
    if rates["fp32"]:  # only x86 has its peak measured
        compare_on_avx2()


if __name__ == "__main__":
    main()
