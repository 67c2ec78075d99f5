"""The functions on arrays against ml_dtypes and PyTorch, and each device against portable C."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from binding import DTYPES, array, c, ffi, made, ok, open_device
from tolerance import FLOATS, assert_close, name, tolerance

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def random_bits(dtype, *dims):
    """Any bits at all in the first half, and values of an everyday size in the second."""
    bits = torch.randint(256, (*dims, dtype.itemsize), dtype=torch.uint8).view(dtype).squeeze(-1)
    everyday = torch.randn(dims, dtype=torch.float64) * 2 ** torch.randint(-12, 9, dims).double()
    bits[..., dims[-1] // 2 :] = (everyday if dtype.is_signed else everyday.abs()).to(dtype)[
        ..., dims[-1] // 2 :
    ]
    return bits


def cast(x, dtype, device, **options):
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    ok(c.hst_cast(array(out, device), array(x, device), ffi.new("hst_cast_options *", options)))
    return out.cpu()


def assert_same_bits(actual, expected):
    numbers = ~expected.double().isnan()
    assert torch.equal(~actual.double().isnan(), numbers)
    assert torch.equal(*(x.unsqueeze(-1).view(torch.uint8)[numbers] for x in (actual, expected)))


@pytest.fixture
def portable(device, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("HALFSTEP_ISA", "portable")
    handle = open_device("cpu")
    yield handle
    c.hst_device_free(handle)


@pytest.mark.parametrize("dtype", FLOATS[1:] + FP8, ids=name)
def test_casts_match_ml_dtypes(target, device, dtype):
    x = random_bits(torch.float32, 1 << 20)
    with np.errstate(all="ignore"):
        expected = x.numpy().astype(getattr(ml_dtypes, name(dtype), np.float16))
    assert_same_bits(
        cast(x.to(target), dtype, device), torch.from_numpy(expected.view(np.uint8)).view(dtype)
    )


@pytest.mark.parametrize("rounding", range(3), ids=["nearest", "zero", "stochastic"])
def test_every_cast_gives_the_same_bits_everywhere(target, device, portable, rounding):
    layouts = [lambda x: x, lambda x: x[:, 1:-2], lambda x: x.T]
    for (source, dtype), lay in itertools.product(itertools.product(DTYPES, DTYPES), layouts):
        x = random_bits(source, 3, 1000)
        options = {"rounding": rounding, "saturate": not dtype.is_floating_point, "seed": 9}
        assert_same_bits(
            cast(lay(x.to(target)), dtype, device, **options),
            cast(lay(x), dtype, portable, **options),
        )


@pytest.mark.parametrize("dtype", FLOATS[1:] + FP8, ids=name)
def test_statistics_match_pytorch(target, device, dtype):
    x, stats = random_bits(torch.float32, 300_001).clamp(-1e30, 1e30), ffi.new("hst_cast_stats *")
    y = cast(x.to(target), dtype, device, stats=stats, histogram=True).double()
    measured = x.isfinite() & y.isfinite()
    errors = (y - x)[measured].abs()
    assert (stats.measured, stats.nans) == (measured.sum(), x.isnan().sum())
    assert (stats.overflows, stats.flushed) == (
        (x.isfinite() & ~measured).sum(),
        ((x != 0) & (y == 0)).sum(),
    )
    assert stats.largest_error == errors.max()
    assert stats.mean_error == pytest.approx(errors.mean().item(), rel=1e-5)
    assert stats.mean_relative_error == pytest.approx(
        (errors / x[measured].abs()).nan_to_num().mean().item(), rel=1e-5
    )
    assert (
        list(stats.exponents)
        == (x[x != 0].view(torch.int32) >> 23 & 255).bincount(minlength=256).tolist()
    )


@pytest.mark.parametrize("count", [100_000, 100_003])
@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_vector_operations(target, device, dtype, count):
    torch.manual_seed(0)
    x, y = (torch.rand(2, count) - 0.25).to(target, dtype)
    exact, result = x.double().cpu(), ffi.new("double *")
    for function, expected in [
        (c.hst_total, exact.sum()),
        (c.hst_norm, exact.norm()),
        (c.hst_largest_magnitude, exact.max()),
        (lambda a, r: c.hst_dot(a, array(y, device), r), exact @ y.double().cpu()),
    ]:
        ok(function(array(x, device), result))
        assert result[0] == pytest.approx(expected.item(), rel=tolerance(torch.float32, 1, 512))
    sums = y.to(torch.float32, copy=True)
    ok(c.hst_axpy(array(sums, device), 0.3, array(x, device)))
    assert torch.equal(sums.cpu(), x.float().cpu() * 0.3 + y.float().cpu())
    x[-1] = torch.nan
    ok(c.hst_all_finite(array(x, device), is_finite := ffi.new("bool *", True)))
    assert not is_finite[0]


@pytest.mark.parametrize("packed", [False, True], ids=["as it lies", "packed"])
@pytest.mark.parametrize("weights", FLOATS + FP8, ids=name)
@pytest.mark.parametrize("inputs", FLOATS, ids=name)
def test_gemm(target, device, inputs, weights, packed):
    torch.manual_seed(0)
    for (m, n, k), output, batch in [
        ((3, 520, 1100), torch.float32, 1),
        ((210, 333, 1050), torch.bfloat16, 2),
        ((128, 256, 64), inputs, 2),
    ]:
        a, before = (
            torch.randn(batch, m, k).to(target, inputs),
            torch.randn(batch, m, n).to(target, output),
        )
        w, result = torch.randn(n, k, device=target), before.clone()
        b, exact = w.to(weights), w.to(weights).double()
        options = ffi.new("hst_gemm_options *", [0.5, -2, batch, m * k, 0, m * n])
        if weights in FP8:
            scales = torch.empty(n, device=target)
            options.b_scales = array(scales, device)
            ok(c.hst_quantize(array(b, device), options.b_scales, array(w, device), ffi.NULL))
            exact = b.double() * scales[:, None]
            assert_close(exact, w.double(), tolerance(weights, 1))
        arguments = array(result[0], device), array(a[0], device)
        if packed:
            handle = made(c.hst_packed_new(array(b.T, device), DTYPES[inputs]))
            ok(c.hst_gemm_packed(*arguments, handle, options))
            c.hst_packed_free(handle)
        else:
            ok(c.hst_gemm(*arguments, array(b.T, device), options))
        assert_close(
            result, 0.5 * a.double() @ exact.T - 2 * before.double(), tolerance(output, 1, k)
        )
