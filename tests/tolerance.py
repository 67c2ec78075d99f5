"""Tolerances that follow from the formats.

One rounding has a relative error of at most the unit roundoff u, which is half of finfo.eps. Errors
of independent roundings add in quadrature, so n of them stay within sqrt(n) u in the L2 norm.
"""

import math

import torch

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def name(dtype):
    return str(dtype).removeprefix("torch.")


def roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def tolerance(dtype, roundings, longest_sum=1):
    """For `roundings` stores in `dtype`, each after an fp32 sum of up to `longest_sum` terms."""
    each = roundoff(dtype) ** 2 + (16 + longest_sum) * roundoff(torch.float32) ** 2
    return math.sqrt(roundings * each)


def assert_close(actual, expected, limit, what=""):
    assert actual.shape == expected.shape, what
    error = (actual.double() - expected).norm().item()
    assert error <= limit * expected.norm().item(), (
        f"{what}: {error / expected.norm():.3g} > {limit:.3g}"
    )
