"""Each op's values and gradients against PyTorch in fp64, one line per case."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from binding import DTYPES, c, ffi, from_c, made, ok, shape, to_c
from tolerance import FLOATS, assert_close, name, tolerance


@dataclass
class Labels:
    dims: tuple
    limit: int


@dataclass
class Positive:
    dims: tuple


def draw(spec, dtype):
    if isinstance(spec, Labels):
        return torch.randint(spec.limit, spec.dims, dtype=torch.int32)
    if isinstance(spec, Positive):
        return (torch.rand(spec.dims) * 3 + 0.25).to(dtype)
    return torch.randn(spec).to(dtype)


def gelu(x):
    return F.gelu(x, approximate="tanh")


def dense(x, w, b=ffi.NULL, residual=ffi.NULL, activation=c.HST_IDENTITY, dropout=0.0):
    return c.hst_dense(x, w, b, [activation, dropout, residual])


def attention(qkv, heads):
    q, k, v = (p.unflatten(2, (heads, -1)).transpose(1, 2) for p in qkv.chunk(3, dim=2))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten().long())


def case(title, ours, theirs, *inputs, roundings=3):
    return pytest.param(ours, theirs, inputs, roundings, id=title)


def linear_case(rows, inner, out):
    return case(
        f"linear-{rows}x{inner}x{out}", c.hst_linear, F.linear, (rows, inner), (out, inner), (out,)
    )


def attention_case(batch, length, heads, depth):
    return case(
        f"attention-{batch}x{length}x{heads}x{depth}",
        lambda x: c.hst_causal_attention(x, heads, 0),
        lambda x: attention(x, heads),
        (batch, length, 3 * heads * depth),
        roundings=12,
    )


def norm_case(rows, width):
    return case(
        f"layer_norm-{rows}x{width}",
        lambda x, w, b: c.hst_layer_norm(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, (width,), w, b),
        (rows, width),
        (width,),
        (width,),
    )


def head_case(rows, width, classes):
    return case(
        f"head-{rows}x{width}x{classes}",
        lambda x, w, y: c.hst_linear_cross_entropy(c.hst_affine(x, 0.125, 0), w, y),
        lambda x, w, y: cross_entropy(F.linear(x / 8, w), y),
        (rows, width),
        (classes, width),
        Labels((rows,), classes),
        roundings=8,
    )


# fmt: off
CASES = [
    case("add", c.hst_add, torch.add, (3, 1, 37), (5, 37)),
    case("add-long", c.hst_add, torch.add, (3, 7001), (3, 1)),
    case("add-empty", c.hst_add, torch.add, (0, 3), (3,)),
    case("add-self", lambda x: c.hst_add(x, x), lambda x: x + x, (19,)),
    case("sub", c.hst_sub, torch.sub, (4, 17), ()),
    case("mul", c.hst_mul, torch.mul, (2, 3, 4, 5), (3, 1, 5)),
    case("div", c.hst_div, torch.div, (9, 33), Positive((33,))),
    case("where", lambda a, b: c.hst_where(c.hst_less(a, b), a, b), lambda a, b: torch.where(a < b, a, b), (6, 21), (21,)),
    case("affine", lambda x: c.hst_affine(x, -1.5, 2), lambda x: 2 - 1.5 * x, (45,)),
    case("exp", c.hst_exp, torch.exp, (131,)),
    case("log", c.hst_log, torch.log, Positive((131,))),
    case("sqrt", c.hst_sqrt, torch.sqrt, Positive((131,))),
    case("sigmoid", c.hst_sigmoid, torch.sigmoid, (131,)),
    case("gelu", c.hst_gelu, gelu, (131,)),
    case("reshape", lambda x: c.hst_reshape(c.hst_transpose(x, 0, 2), shape(-1, 6)), lambda x: x.transpose(0, 2).reshape(-1, 6), (3, 4, 5)),
    case("slice", lambda x: c.hst_mul(c.hst_slice(x, 1, 2, 20), c.hst_slice(x, -1, 7, 20)), lambda x: x[:, 2:22] * x[:, 7:27], (5, 30)),
    case("sum-rows", lambda x: c.hst_sum(x, -1), lambda x: x.sum(-1, True), (7, 9001)),
    case("sum-columns", lambda x: c.hst_sum(x, 1), lambda x: x.sum(1, True), (3, 301, 19)),
    case("sum-empty", lambda x: c.hst_sum(x, 0), lambda x: x.sum(0, True), (0, 4)),
    case("mean", lambda x: c.hst_mean(x, 0), lambda x: x.mean(0, True), (13, 40)),
    case("max-rows", lambda x: c.hst_max(x, 1), lambda x: x.amax(1, True), (11, 4100)),
    case("max-columns", lambda x: c.hst_max(x, 0), lambda x: x.amax(0, True), (200, 23)),
    case("softmax", lambda x: c.hst_softmax(x, 1), lambda x: x.softmax(1), (4, 27, 3)),
    case("log_softmax", lambda x: c.hst_log_softmax(x, -1), lambda x: x.log_softmax(-1), (8, 50)),
    case("matmul", c.hst_matmul, torch.matmul, (2, 3, 17, 33), (2, 3, 33, 9)),
    case("matmul-transposed", lambda a, b: c.hst_matmul(c.hst_transpose(a, 0, 1), c.hst_transpose(b, 0, 1)), lambda a, b: a.T @ b.T, (70, 101), (67, 70)),
    case("matmul-no-k", c.hst_matmul, torch.matmul, (3, 0), (0, 4)),
    case("embedding", c.hst_embedding, lambda t, i: t[i.long()], (11, 70), Labels((5, 60), 11)),
    case("cross_entropy", c.hst_cross_entropy, cross_entropy, (3, 5, 41), Labels((3, 5), 41)),
    case("linear-no-bias", dense, F.linear, (2, 9, 24), (40, 24)),
    case("linear-empty", c.hst_linear, F.linear, (0, 8), (4, 8), (4,)),
    case("linear-on-itself", lambda x: dense(x, x, residual=x), lambda x: x + x @ x.T, (32, 32), roundings=6),
    case("dense-gelu", lambda x, w, b: dense(x, w, b, activation=c.HST_GELU), lambda x, w, b: gelu(F.linear(x, w, b)), (50, 8), (72, 8), (72,), roundings=6),
    case("dense-gelu-odd", lambda x, w, b: dense(x, w, b, activation=c.HST_GELU), lambda x, w, b: gelu(F.linear(x, w, b)), (21, 7), (35, 7), (35,), roundings=6),
    case("dense-residual", dense, lambda x, w, b, r: r + F.linear(x, w, b), (3, 20, 48), (80, 48), (80,), (3, 20, 80)),
    *(linear_case(*dims) for dims in [(1, 1, 1), (1, 300, 130), (7, 31, 17), (130, 64, 1), (97, 128, 256), (200, 1101, 67), (1100, 40, 1050)]),
    *(attention_case(*dims) for dims in [(1, 2, 1, 8), (2, 17, 3, 5), (2, 64, 2, 32), (1, 131, 2, 64), (1, 200, 1, 80)]),
    *(norm_case(*dims) for dims in [(2, 5), (37, 128), (300, 385), (70, 768), (9, 5000)]),
    *(head_case(*dims) for dims in [(5, 16, 3), (70, 48, 256), (130, 33, 1031), (24, 16, 4109)]),
]
# fmt: on


def backward_through(context, result, weights):
    weighted = c.hst_mul(c.hst_to(result, c.HST_FP32), to_c(context, weights.float()))
    ok(c.hst_backward(c.hst_sum(c.hst_reshape(weighted, shape(weights.numel())), 0)))


def as_inputs(context, values):
    handles = [to_c(context, value) for value in values]
    return [
        c.hst_parameter(b"x", h) if v.is_floating_point() else h
        for h, v in zip(handles, values, strict=True)
    ]


def compare(context, ours, theirs, values, dtype, roundings):
    exact = [v.double().requires_grad_() if v.is_floating_point() else v for v in values]
    expected = theirs(*exact)
    # A loss is scaled, as in training, so that its gradients stay above fp16's subnormals.
    weights = (torch.randn(expected.shape) if expected.dim() else torch.tensor(1000.0)).to(dtype)
    expected.backward(weights.double())

    handles = as_inputs(context, values)
    result = ours(*handles)
    limit = tolerance(dtype, roundings, max(max(v.shape, default=1) for v in values))
    assert_close(from_c(result), expected.detach(), limit, "result")
    backward_through(context, result, weights)
    for index, (handle, value) in enumerate(zip(handles, exact, strict=True)):
        if value.requires_grad:
            assert_close(from_c(c.hst_gradient(handle)), value.grad, limit, f"gradient {index}")


@pytest.mark.parametrize("fusion", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("dtype", FLOATS, ids=name)
@pytest.mark.parametrize(("ours", "theirs", "inputs", "roundings"), CASES)
def test_op(context, ours, theirs, inputs, roundings, dtype, fusion):
    c.hst_set_fusion(context, fusion)
    compare(context, ours, theirs, [draw(spec, dtype) for spec in inputs], dtype, roundings)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=name)
def test_head_over_several_chunks(context, dtype):
    ours, theirs, inputs, roundings = head_case(700, 8, 50257).values
    c.hst_autocast(context, DTYPES[dtype])
    compare(context, ours, theirs, [draw(spec, torch.float32) for spec in inputs], dtype, roundings)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=name)
def test_autocast_chooses_dtypes(context, dtype):
    c.hst_autocast(context, DTYPES[dtype])
    x = to_c(context, torch.randn(4, 4))
    product = c.hst_matmul(x, x)
    results = [product, c.hst_gelu(product), c.hst_mul(product, c.hst_scalar(context, 2))]
    assert [from_c(r).dtype for r in results] == [dtype] * 3
    results = [
        c.hst_exp(product),
        c.hst_softmax(product, 0),
        c.hst_add(product, x),
        dense(x, x, residual=x),
    ]
    assert [from_c(r).dtype for r in results] == [torch.float32] * 4


DROPOUTS = [
    pytest.param(
        lambda x, w, r: dense(x, w, residual=r, activation=c.HST_GELU, dropout=0.3),
        [(70, 24), (50, 24), (70, 50)],
        id="dense",
    ),
    pytest.param(lambda x: c.hst_causal_attention(x, 2, 0.3), [(2, 90, 60)], id="attention"),
]


@pytest.mark.parametrize(("op", "inputs"), DROPOUTS)
def test_fused_dropout_matches_the_plain_definition(device, op, inputs):
    torch.manual_seed(0)
    values, weights, outcomes = [torch.randn(dims) for dims in inputs], None, []
    for fusion in (True, False):
        context = made(c.hst_context_new(device, 7))
        c.hst_set_fusion(context, fusion)
        handles = as_inputs(context, values)
        result = op(*handles)
        weights = torch.randn(from_c(result).shape) if weights is None else weights
        backward_through(context, result, weights)
        outcomes.append([from_c(h) for h in [result, *map(c.hst_gradient, handles)]])
        c.hst_context_free(context)
    for fused, plain in zip(*outcomes, strict=True):
        assert_close(fused, plain.double(), tolerance(torch.float32, 12, 90))


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=name)
def test_attention_dropout_uses_one_mask_both_ways(context, dtype):
    """With the identity for values, the result is the dropped weights, whoever drew the mask."""
    length, rate = 64, 0.25
    qkv = torch.cat([torch.randn(2, length, 2 * length), torch.eye(length).repeat(2, 1, 1)], 2)
    (handle,) = as_inputs(context, [qkv.to(dtype)])
    result, again = (c.hst_causal_attention(handle, 1, rate) for _ in range(2))
    kept, weights = from_c(result) != 0, torch.randn(2, length, length).to(dtype)
    assert kept.sum() / (length * (length + 1)) == pytest.approx(1 - rate, abs=0.03)
    assert not torch.equal(kept, from_c(again) != 0)

    exact = qkv.to(dtype).double().requires_grad_()
    q, k, v = exact.chunk(3, 2)
    scores = (q @ k.mT / length**0.5).where(torch.ones(length, length).tril() > 0, -torch.inf)
    ((scores.softmax(-1) * kept / (1 - rate)) @ v).backward(weights.double())
    backward_through(context, result, weights)
    assert_close(from_c(c.hst_gradient(handle)), exact.grad, tolerance(dtype, 12, length))


def test_dropout_keeps_the_mean_and_draws_afresh(context):
    count = 1 << 20
    ones = c.hst_full(context, c.HST_FP32, shape(count), 1)
    first, second = (from_c(c.hst_dropout(ones, 0.25)) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert first.mean().item() == pytest.approx(1, abs=5 * first.std().item() / count**0.5)
    for other in (second, first.roll(1), first.roll(1024)):
        assert abs(torch.corrcoef(torch.stack([first, other]))[0, 1]) < 5 / count**0.5
    c.hst_set_training(context, False)
    assert from_c(c.hst_dropout(ones, 0.25)).eq(1).all()


def test_normal_has_the_normal_distribution(context):
    count = 1 << 20
    draws = from_c(c.hst_normal(context, shape(count), 2)).double().sort().values
    distance = (torch.special.ndtr(draws / 2) - torch.arange(count) / count).abs().max()
    assert distance < 2 / count**0.5  # Kolmogorov and Smirnov, at 0.1%


@pytest.mark.parametrize("function", ["exp", "log", "sqrt", "sigmoid"])
def test_elementary_functions_over_the_whole_range(context, function):
    bits = torch.randint(-(2**31), 2**31, (200_000,), dtype=torch.int32)
    special = torch.tensor([0.0, -0.0, 1, torch.inf, -torch.inf, torch.nan, 88.72, -103.9])
    x = torch.cat([bits.view(torch.float32), special, torch.linspace(-110, 110, 100_001)])
    actual = from_c(getattr(c, f"hst_{function}")(to_c(context, x)))
    expected = getattr(torch, function)(x.double()).float()
    # Sigmoid's subnormal results come from the inverse of a number that has overflowed.
    floor = 2.0**-126 if function == "sigmoid" else 2.0**-149
    torch.testing.assert_close(actual, expected, rtol=3 * 2.0**-23, atol=floor, equal_nan=True)
