"""Pointwise ops and reductions against eager, across dtypes, special values and the edges of tiles."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, int8, int32, int64, special, uint8
from torch.utils._pytree import tree_leaves

import torch_neuronsim
from support import check, check_gradients, on_device


def named(names, module=torch):
    return {name: getattr(module, name) for name in names.split()}


def expressions(*texts):
    return {text: eval(f"lambda x, y=None: {text}") for text in texts}


# Equal to eager's in every bit.
EXACT_UNARY = named(
    "abs neg sign signbit floor ceil round trunc relu square isnan isinf isfinite"
) | expressions(
    *("x + 3", "x * -7", "5 - x", "x // 3", "x % -3", "x > 2", "x.clamp(1, 5)", "x.bool()", "x.logical_not()")
)
EXACT_FLOAT_UNARY = named("frac frexp nan_to_num angle reciprocal") | expressions(
    *("x + 0.1", "x - 0.1", "0.1 - x", "x * 0.1", "x / 0.1", "x / 49", "x / 2.0**-140", "x // 0.1"),
    *("x % 1.1", "x.fmod(1.1)", "x == 0.1", "x <= 0.1", "x.clamp(0.1, 0.7)", "x.copysign(-0.0)"),
    *("x.round(decimals=2)", "x.div(0.1, rounding_mode='trunc')", "x.half()", "x.bfloat16()"),
    *("F.leaky_relu(x)", "F.hardtanh(x)"),
)
EXACT_BINARY = named("add sub mul div eq lt ge copysign logical_and logical_xor")
EXACT_FLOAT_BINARY = named("nextafter floor_divide") | expressions("x.div(y, rounding_mode='trunc')")
# Equal but for the sign of a zero, on which eager's vectorised and scalar kernels differ.
CHOICES = named("maximum minimum fmax fmin")
BITWISE = named("bitwise_and bitwise_or bitwise_xor") | expressions("~x", "x << (y & 7)", "x >> (y & 7)")

UNARY = (
    named("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh")
    | named("asinh acosh atanh sigmoid erf erfc erfinv")
    | named("erfcx ndtri", special)
    | named("softplus elu", F)
    | expressions("x**0.5", "x**-0.5", "x**-1", "x**-2", "x**3", "x**1.75", "1.75**x", "F.softplus(x, 3, 2)")
    | expressions("x.abs().lgamma()")
)
BINARY = named("atan2 hypot pow remainder fmod xlogy")
# These cancel near their roots, in eager too, so the error is bounded absolutely.
CANCELLING = named("lgamma digamma") | named("silu mish logsigmoid", F) | expressions("x.logaddexp(x / 3)")


def floats(dtype, count):
    """Special values, then ordinary ones, then ones from every binade."""
    info = torch.finfo(dtype)
    sizes = [0, info.tiny * info.eps, info.tiny / 2, info.tiny, 0.1, 0.5, 1 - info.eps, 1, 1 + info.eps, 1.5]
    sizes += [2, 2.5, 3, 8, 49, 1000, 2**23 + 1, 2**31, info.max, math.inf]
    least, most = math.log2(info.tiny * info.eps), math.log2(info.max)
    spread = torch.empty(count, dtype=torch.float64).uniform_(least, most).exp2()
    sizes = torch.cat([torch.tensor(sizes), torch.rand(count), torch.rand(count) * 12, spread])
    return torch.cat([sizes, -sizes, torch.tensor([math.nan])]).to(dtype)


def values(dtype, count):
    if dtype.is_floating_point:
        return floats(dtype, count)
    info = torch.iinfo(dtype)
    edges = torch.tensor([0, 1, -1, 2, 3, -7, 2**24 + 1, 2**53 + 1, info.min, info.max, info.max - 1])
    return torch.cat([edges, torch.randint(info.min, info.max, (count,))]).to(dtype)


def pairs(dtype):
    return [each.flatten() for each in torch.meshgrid(*[values(dtype, 8)] * 2, indexing="ij")]


def assert_agree(ops, args, agrees, or_in_float64=False):
    """Run all the ops in one graph, and describe the first wrong element of each.

    Eager's float32 kernels are a few units off, and some overflow early, so float64 can be a second judge.
    """
    found = []
    results = on_device(lambda *args: [op(*args) for op in ops.values()])(*args)
    for (name, op), result in zip(ops.items(), results, strict=True):
        for got, want in zip(tree_leaves(result), tree_leaves(op(*args)), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            right = agrees(got, want) | (got.isnan() & want.isnan())
            if or_in_float64:
                right |= agrees(got, op(*(x.double() for x in args)).to(want.dtype))
            if not right.all():
                *given, ours, theirs = (x[~right][0].item() for x in (*args, got, want))
                found.append(f"{name} of {given} is {ours}, not {theirs}; {(~right).sum()} are wrong")
    assert not found, "\n".join(found)


def identical(got, want):
    return (got == want) & (got.signbit() == want.signbit())


def close(got, want, floor=0.0):
    """Within 8 units of float32's last place, or one of a 16-bit float's."""
    info = torch.finfo(want.dtype)
    units = 8 if want.dtype is float32 else 1
    allowed = units * info.eps * want.double().abs().clamp(min=max(floor, info.tiny))
    return (got == want) | (want.isfinite() & ((got.double() - want.double()).abs() <= allowed))


FLOATS = [float32, bfloat16, float16]
INTEGERS = [int64, int32, int8, uint8]


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_exact_ops_give_eagers_bits(dtype):
    unary, binary = (EXACT_FLOAT_UNARY, EXACT_FLOAT_BINARY) if dtype.is_floating_point else ({}, BITWISE)
    assert_agree(EXACT_UNARY | unary, [values(dtype, 200)], identical)
    assert_agree(EXACT_BINARY | binary, pairs(dtype), identical)
    assert_agree(CHOICES, pairs(dtype), torch.eq)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_are_accurate_over_the_whole_range(dtype):
    x = floats(dtype, 1000)
    ops = UNARY if dtype is float32 else {name: op for name, op in UNARY.items() if name not in dir(special)}
    assert_agree(ops, [x], close, or_in_float64=True)
    assert_agree(CANCELLING, [x], lambda got, want: close(got, want, floor=2.0), or_in_float64=True)
    assert_agree(BINARY, pairs(dtype), close, or_in_float64=True)


def test_logarithms_of_powers_are_whole():
    twos, tens = torch.arange(-149, 128), torch.arange(11)
    got = on_device(lambda x, y: (x.log2(), y.log10()))(twos.double().exp2().float(), 10.0**tens)
    assert all(torch.equal(ours, want.float()) for ours, want in zip(got, (twos, tens), strict=True))


def test_ldexp_does_not_overflow_early():
    x, exponent = torch.tensor([1e-40, 1e38, 0.0, 3.0]), torch.tensor([200, -200, 500, -2])
    check(torch.ldexp, x, exponent, rtol=0, atol=0)


def test_operands_are_promoted_as_in_eager():
    ops = [torch.add, torch.mul, torch.div, torch.lt, torch.maximum, torch.atan2]
    ops += [lambda x, y: torch.where(x > 3, x, y)]

    def mixed(*xs):
        both = [(x, y) for x, y in itertools.permutations(xs, 2)] + [(x, y[1]) for x in xs[:3] for y in xs]
        return [ops[n % len(ops)](*pair) for n, pair in enumerate(both * 2)]

    check(
        mixed,
        *((torch.rand(9) * 100 + 1).to(dtype) for dtype in (bfloat16, uint8, int64, torch.bool, float16)),
    )


@pytest.mark.parametrize("name", ["silu(x)", "gelu(x)", "softplus(x)", "mish(x)", "relu(x).pow(2).rsqrt()"])
def test_the_functions_of_models_take_one_instruction_each(name):
    x = torch.randn(128, 64)
    cost = check(eval(f"lambda x: F.{name}"), x)["instructions"]
    assert cost == check(torch.neg, x)["instructions"] + name.count(".")


ANY_REDUCTION = expressions(
    *(
        f"x.{name}(y)"
        for name in [
            "sum",
            "amax",
            "amin",
            "max",
            "min",
            "argmax",
            "argmin",
            "any",
            "all",
            "cumsum",
            "cummax",
            "cummin",
        ]
    ),
    *("x.count_nonzero(y)", "x.sign().prod(y)", "x.sign().cumprod(y)"),
)
FLOAT_REDUCTION = expressions(
    *(
        f"x.{name}(y)"
        for name in ["mean", "var", "std", "softmax", "log_softmax", "logsumexp", "logcumsumexp", "nansum"]
    ),
    *(f"x.norm({p}, y)" for p in (0, 1, 2, "math.inf")),
    "torch.var_mean(x.clamp(-9, 9), y, correction=0)",
)


@pytest.mark.parametrize(
    ("dtype", "shape", "dim", "target"),
    [
        (float32, (129, 127), 1, "trn2"),
        (float32, (129, 3, 9), 0, "trn1"),
        (float32, (8, 16_383), -1, "trn1"),
        (bfloat16, (127, 513), 1, "trn2"),
        (int64, (128, 129), 0, "trn2"),
        (int8, (2, 16_383), 1, "trn1"),
        (torch.bool, (130, 3), 1, "trn2"),
    ],
    ids=str,
)
def test_reductions(dtype, shape, dim, target):
    x = (torch.randn(shape) * 3).round(decimals=1)
    if dtype.is_floating_point:
        rows = x.movedim(dim, -1).flatten(0, -2)
        rows[0, 2], rows[1, 1], rows[2, :2], rows[3], rows[4, 0] = math.nan, math.inf, -math.inf, 7, -300
    x = x.long() * (2**55 + 1) if dtype is int64 else x.long().bool() if dtype is torch.bool else x.to(dtype)
    ops = ANY_REDUCTION | (FLOAT_REDUCTION if dtype.is_floating_point else {})
    ops = [op for name, op in ops.items() if dtype is not torch.bool or "arg" not in name]
    tolerance = {float32: (1e-5, 1e-6 * shape[dim] ** 0.5), bfloat16: (2**-7, 1e-2)}.get(dtype, (0, 0))
    check(lambda x: [op(x, dim) for op in ops], x, rtol=tolerance[0], atol=tolerance[1], target=target)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_reductions_over_nothing():
    ops = (torch.sum, torch.prod, torch.mean, torch.var, torch.any, torch.all, torch.logsumexp, torch.cumsum)
    check(
        lambda x: [op(x, 1) for op in ops] + [x.norm(2, 1), torch.cdist(x.T, x.T, math.inf)], torch.ones(3, 0)
    )


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf])
def test_distances_and_their_gradients(p):
    def distances(a, b):
        return torch.cat([torch.cdist(a, b, p).flatten(), F.pdist(a, p)])

    check_gradients(distances, torch.randn(7, 5), torch.randn(2, 4, 5))


def test_an_op_on_float64_runs_whole_on_the_host():
    x = torch.rand(4, dtype=torch.float64)
    (fallback,) = torch_neuronsim.explain(F.hardswish, x).fallbacks
    assert (fallback.op, fallback.reason) == ("aten.hardswish", "the chip has no float64 dtype")


@pytest.mark.parametrize(
    ("shape", "dim"), [((3, 5, 4096), None), ((2, 50_257), 1), ((20_000, 3), 0)], ids=str
)
def test_long_reductions_are_spread_over_the_lanes(shape, dim):
    def reductions(x):
        folds = (torch.sum, torch.mean, torch.amax, torch.amin, torch.argmax, torch.argmin)
        return [fold(x, dim) for fold in folds] + [(x > 4).any(), x.bfloat16().sum(dim), x.long().sum(dim)]

    x = torch.randint(-5, 6, shape).float()
    check(reductions, x)
    spread, in_one_lane = (check(lambda x: x.amax(dim), x, dynamic=dynamic) for dynamic in (False, True))
    assert spread["engine_active_s"]["vector"] < in_one_lane["engine_active_s"]["vector"] / 10


def test_scalars_are_converted_as_in_eager():
    def mixed(x, small):
        counted = torch.arange(0.5, 5, 1.5, dtype=torch.int64)
        return x * 2**63, small < 300, small + 300, torch.where(x > 0, small.long(), 2**62 + 1), counted

    check(mixed, torch.randn(5), values(uint8, 0)[:5])


@pytest.mark.parametrize("op", [lambda x: x.clamp(min=300), lambda x: x**-1])
def test_scalars_that_eager_refuses_are_refused(op):
    with pytest.raises(
        RuntimeError, match=r"overflow|outside the representable range|negative integer powers"
    ):
        on_device(op, fallback="allow")(torch.ones(3, dtype=int8))


def test_a_bound_that_no_value_reaches_is_taken_as_eager_takes_it():
    def outcome(op):
        try:
            return op(torch.tensor([-128, 1, 127], dtype=int8)).tolist()
        except RuntimeError as error:
            return str(error).splitlines()[0]

    def clamped(x):
        return x.clamp(max=300)

    assert outcome(on_device(clamped, fallback="allow")) == outcome(clamped)


def test_fake_quantization():
    def quantized(x, scales):
        by_channel = torch.fake_quantize_per_channel_affine(x, scales.detach(), scales.int(), 1, -8, 7)
        return by_channel + torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15) * scales

    check_gradients(quantized, torch.randn(40, 3) * 2, torch.tensor([0.1, 0.3, 1.5]))
