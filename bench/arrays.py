"""Casts and vector operations beside PyTorch, NumPy with ml_dtypes, and NumKong."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from timing import (
    Runner,
    as_kong,
    as_numpy,
    c,
    ffi,
    from_c,
    from_python,
    kong_dtype,
    label,
    over_memory,
    race,
)

import numkong as nk
import numpy as np
import torch

SIZES = {"1 Ki": 1 << 10, "256 Ki": 1 << 18, "64 Mi": 1 << 26}
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass
class Row:
    title: str
    function: str
    dtypes: tuple[torch.dtype, torch.dtype]  # of the output, and of x and y
    peers: dict[str, Callable[..., object]]  # each takes the output, x and y as its own arrays
    traffic: str  # which of the three it reads and writes: "xyo" is out = f(x, y)
    options: dict[str, object] = field(default_factory=dict)


def cast_row(source: torch.dtype, dtype: torch.dtype) -> Row:
    target = kong_dtype(dtype)
    peers = {
        "PyTorch": lambda out, x, y: out.copy_(x),
        "NumPy": lambda out, x, y: np.copyto(out, x, "unsafe"),
        "NumKong": lambda out, x, y: nk.astype(x, target, out=out),
    }
    return Row(f"{label(source)} to {label(dtype)}", "cast", (dtype, source), peers, "xo")


def torch_statistics(out: torch.Tensor, x: torch.Tensor, _: torch.Tensor) -> object:
    error = (out.copy_(x) - x).abs_()
    relative = error / x.abs()
    return (
        error.mean(),
        error.max(),
        relative.nanmean(),
        relative.max(),
        out.isinf().sum(),
        x.isnan().sum(),
        ((out == 0) & (x != 0)).sum(),
    )


def torch_histogram(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> object:
    return torch_statistics(out, x, y), (x.view(torch.int32) >> 23 & 255).bincount()


def torch_stochastic(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> object:
    noisy = y.view(torch.int32).random_(1 << 16).add_(x.view(torch.int32))
    return out.copy_(noisy.bitwise_and_(-1 << 16).view(FP32))


def cast_rows() -> Iterator[Row]:
    for dtype in (BF16, FP16, E4M3, E5M2, torch.float64, torch.int32):
        yield cast_row(FP32, dtype)
        yield cast_row(dtype, FP32)
    yield cast_row(BF16, FP16)
    yield cast_row(BF16, E4M3)
    yield cast_row(torch.float64, FP16)
    stats = ffi.new("hst_cast_stats *")
    for title, function, dtypes, peer, traffic, options in [
        (
            "round fp32 to bf16",
            "round",
            (BF16, FP32),
            lambda out, x, y: x.copy_(out.copy_(x)),
            "xx",
            {},
        ),
        (
            "quantize to e4m3",
            "quantize",
            (E4M3, FP32),
            lambda out, x, y: out.copy_(x / (x.abs().max() / 448)),
            "xxo",
            {},
        ),
        (
            "dequantize e4m3",
            "dequantize",
            (FP32, E4M3),
            lambda out, x, y: out.copy_(x).mul_(0.5),
            "xo",
            {},
        ),
        ("to fp16 with statistics", "cast", (FP16, FP32), torch_statistics, "xo", {"stats": stats}),
        (
            "to fp16 with a histogram",
            "cast",
            (FP16, FP32),
            torch_histogram,
            "xo",
            {"stats": stats, "histogram": True},
        ),
        (
            "to bf16 stochastically",
            "cast",
            (BF16, FP32),
            torch_stochastic,
            "xo",
            {"rounding": c.HST_STOCHASTIC},
        ),
    ]:
        yield Row(title, function, dtypes, {"PyTorch": peer}, traffic, options)


def vector_rows() -> Iterator[Row]:
    # fmt: off
    table = [
        ("dot", "xy", lambda o, x, y: torch.dot(x, y), lambda o, x, y: np.dot(x, y), lambda o, x, y: nk.dot(x, y)),
        ("norm", "x", lambda o, x, y: torch.linalg.vector_norm(x), lambda o, x, y: np.dot(x, x) ** 0.5, lambda o, x, y: x.norm()),
        ("total", "x", lambda o, x, y: x.sum(), lambda o, x, y: x.sum(), lambda o, x, y: x.sum()),
        ("largest_magnitude", "x", lambda o, x, y: x.aminmax(), lambda o, x, y: (x.min(), x.max()), lambda o, x, y: x.minmax()),
        ("all_finite", "x", lambda o, x, y: x.aminmax(), lambda o, x, y: np.isfinite(x).all(), lambda o, x, y: x.sum()),
        ("axpy", "xoo", lambda o, x, y: o.add_(x, alpha=2**-10), lambda o, x, y: np.add(o, x * 2**-10, out=o), lambda o, x, y: nk.blend(o, x, alpha=1, beta=2**-10, out=o)),
        ("array_add", "xyo", lambda o, x, y: torch.add(x, y, out=o), lambda o, x, y: np.add(x, y, out=o), lambda o, x, y: nk.add(x, y, out=o)),
        ("array_mul", "xyo", lambda o, x, y: torch.mul(x, y, out=o), lambda o, x, y: np.multiply(x, y, out=o), lambda o, x, y: nk.multiply(x, y, out=o)),
        ("array_scale", "xo", lambda o, x, y: torch.mul(x, 0.5, out=o), lambda o, x, y: np.multiply(x, 0.5, out=o), lambda o, x, y: nk.scale(x, alpha=0.5, beta=0, out=o)),
    ]
    # fmt: on
    for function, traffic, *functions in table:
        peers = dict(zip(("PyTorch", "NumPy", "NumKong"), functions, strict=True))
        for dtype in (BF16, FP16, FP32):
            yield Row(
                f"{function.removeprefix('array_')} {label(dtype)}",
                function,
                (dtype, dtype),
                peers,
                traffic,
            )
            if function == "axpy" and dtype != FP32:
                mixed = {name: peers[name] for name in ("PyTorch", "NumPy")}
                yield Row(f"axpy {label(dtype)} into fp32", function, (FP32, dtype), mixed, traffic)


def measure(row: Row, values: torch.Tensor, others: dict[str, Runner]) -> dict[str, float]:
    out, x, y = (v.to(row.dtypes[i > 0], copy=True) for i, v in enumerate(values))
    third = torch.ones(1) if "quantize" in row.function else y
    runners = {
        "ours": from_c(row.function, [out, x, third], ffi.new("hst_cast_options *", row.options))
    }
    for name, peer in row.peers.items():
        convert = {"PyTorch": lambda t: t, "NumPy": as_numpy, "NumKong": as_kong}[name]
        o, a, b = map(convert, (out, x, y))
        runners[name] = from_python(lambda peer=peer, o=o, a=a, b=b: peer(o, a, b))
    return race(runners | others)


def compare(row: Row, values: torch.Tensor) -> list[float]:
    """Prints a line of the table, and returns its ratios to PyTorch."""
    is_update = row.traffic[-2:] in ("oo", "xx")
    plain, plain_bytes = over_memory(
        "update" if is_update else "copy" if "o" in row.traffic else "read"
    )
    cells, over_pytorch = [row.title], []
    for count in SIZES.values():
        times = measure(
            row, values[:, :count], {"memory": plain} if count == values.shape[1] else {}
        )
        ours, plain_seconds = times.pop("ours"), times.pop("memory", None)
        fastest = min(times, key=times.get)
        over_pytorch.append(times["PyTorch"] / ours)
        cells.append(
            f"{1e6 * ours:.{2 if ours < 1e-4 else 0}f} ({times[fastest] / ours:.2f}x {fastest})"
        )
    moved = count * sum(row.dtypes[array != "o"].itemsize for array in row.traffic)
    print(
        "|",
        " | ".join(cells),
        f"| {moved / ours / 1e9:.0f} ({moved / ours * plain_seconds / plain_bytes:.0%}) |",
        flush=True,
    )
    return over_pytorch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose title contains this")
    only = parser.parse_args().only
    np.seterr(all="ignore")
    values = 20 * torch.randn(3, max(SIZES.values()))
    print(
        "Our microseconds (the ratio to the fastest peer), and GB/s (the share of a plain pass's).\n"
    )
    print("| Function |", " | ".join(SIZES), "| GB/s |\n" + "|---" * 5 + "|")
    rows = [row for row in [*cast_rows(), *vector_rows()] if only in row.title]
    over_pytorch = [ratio for row in rows for ratio in compare(row, values)]
    print(f"\nGeometric mean over PyTorch: {statistics.geometric_mean(over_pytorch):.1f}x")


if __name__ == "__main__":
    main()
