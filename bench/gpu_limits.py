"""Prints the GPU's name and its rates on a large product, in GFLOP/s, as JSON."""

import json

import torch
from triton.testing import do_bench

SIDE = 8192


def product_rate(dtype: torch.dtype) -> int:
    a, b = torch.randn(2, SIDE, SIDE, dtype=dtype, device="cuda")
    return round(
        2 * SIDE**3 / do_bench(lambda: a @ b, warmup=5, rep=20, return_mode="median") / 1e6
    )


if __name__ == "__main__":
    rates = {"bf16": product_rate(torch.bfloat16), "fp16": product_rate(torch.float16)}
    print(json.dumps({"card": torch.cuda.get_device_name(), **rates}))
