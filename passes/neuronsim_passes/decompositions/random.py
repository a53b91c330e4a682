"""Distributions, as functions of random tensors that the device makes from a seed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_neuronsim.compiler import primitives
from torch_neuronsim.compiler.primitives import draw_seed
from torch_neuronsim.compiler.sizes import size_of

from ..support import unsupported_tensor
from .registry import RULES, decomposition

aten = torch.ops.aten

Sampler = Callable[..., Tensor]


def _filling(*ops: Any) -> Callable[[Sampler], Sampler]:
    """Register `sample(like, *parameters)` for ops that draw a tensor like their first argument."""

    def register(sample: Sampler) -> Sampler:
        RULES.update(dict.fromkeys(ops, functools.partial(_draw, sample)))
        return sample

    return register


def _draw(sample: Sampler, like: Tensor, *args: Any, generator: Any = None, **kwargs: Any) -> Tensor:
    if generator is not None or unsupported_tensor(like):
        return NotImplemented
    values = sample(like, *args, **kwargs)
    return values if values is NotImplemented else values.to(like.dtype)


def _unit(like: Tensor) -> Tensor:
    return primitives.random_uniform(draw_seed(), like.shape)


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


@_filling(aten.uniform.default)
def uniform(like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    _require(low <= high, f"uniform_ needs from <= to, and got from={low} and to={high}")
    if (low, high, like.dtype) == (0, 1, torch.float32):
        return _unit(like)
    values = (_unit(like) * (high - low) + low).to(like.dtype)
    # Rounding can reach the open end.
    return torch.where(values < high, values, low)


@_filling(aten.normal_functional.default)
def normal(like: Tensor, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    if isinstance(std, Tensor):
        aten._assert_async.msg((std >= 0).all(), "normal expects all elements of std >= 0.0")
    else:
        _require(std >= 0, f"normal expects std >= 0.0, and got {std}")
    return primitives.random_normal(draw_seed(), like.shape) * std + mean


@_filling(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(like: Tensor, p: Any = 0.5) -> Tensor:
    if isinstance(p, Tensor):
        aten._assert_async.msg(((p >= 0) & (p <= 1)).all(), "bernoulli expects probabilities in [0, 1]")
        return _unit(like) < p
    _require(0 <= p <= 1, f"bernoulli expects p in [0, 1], and got {p}")
    return primitives.random_mask(draw_seed(), like.shape, p)


_filling(aten.bernoulli.default)(lambda p: bernoulli(p, p))


@_filling(aten.exponential.default)
def exponential(like: Tensor, lambd: float = 1.0) -> Tensor:
    _require(lambd > 0, f"exponential_ expects lambda > 0.0, and got {lambd}")
    # Samplers divide by the result, so it is never zero.
    return (1 - _unit(like)).clamp(max=1 - 2.0**-24).log() * (-1 / lambd)


@_filling(aten.geometric.default)
def geometric(like: Tensor, p: float) -> Tensor:
    _require(0 < p < 1, f"geometric_ expects p in (0, 1), and got {p}")
    return exponential(like, -math.log1p(-p)).ceil()


@_filling(aten.cauchy.default)
def cauchy(like: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    _require(sigma > 0, f"cauchy_ expects sigma > 0.0, and got {sigma}")
    return torch.tan((_unit(like) - 0.5) * math.pi) * sigma + median


@_filling(aten.log_normal.default)
def log_normal(like: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return normal(like, mean, std).exp()


@_filling(aten.random.default, getattr(aten.random, "from"))
def integers(like: Tensor, low: int = 0, high: int | None = None) -> Tensor:
    """With no upper end, up to the last whole number that the dtype counts to."""
    if high is None and like.is_floating_point():
        high = round(2 / torch.finfo(like.dtype).eps) + 1
    elif high is None:
        high = 2 if like.dtype is torch.bool else torch.iinfo(like.dtype).max + 1
    _require(low < high, f"random_ expects 'from' to be less than 'to', and got from={low} and to={high}")
    count = high - low
    if isinstance(count, int) and count > 2**63:
        return NotImplemented
    bits = primitives.random_bits(draw_seed(), like.shape)
    return (bits & (count - 1) if isinstance(count, int) and count.bit_count() == 1 else bits % count) + low


@_filling(aten.random.to)
def integers_below(like: Tensor, high: int) -> Tensor:
    return integers(like, 0, high)


def _new(
    sample: Sampler, default: torch.dtype | None, *args: Any, generator: Any = None, **options: Any
) -> Tensor:
    """An op whose last positional argument is the size."""
    options["dtype"] = options.get("dtype") or default
    return _draw(sample, torch.empty(args[-1], **options), *args[:-1], generator=generator)


def _new_like(sample: Sampler, x: Tensor, *args: Any, generator: Any = None, **options: Any) -> Tensor:
    return _draw(sample, torch.empty_like(x, **options), *args, generator=generator)


for _sample, _default, _ops in (
    (uniform, None, (aten.rand.default, aten.rand.generator)),
    (normal, None, (aten.randn.default, aten.randn.generator, aten.normal.float_float)),
    (integers, torch.int64, (aten.randint.low, aten.randint.low_generator)),
    (integers_below, torch.int64, (aten.randint.default, aten.randint.generator)),
):
    RULES.update(dict.fromkeys(_ops, functools.partial(_new, _sample, _default)))

for _sample, _op in (
    (uniform, aten.rand_like.default),
    (normal, aten.randn_like.default),
    (integers, aten.randint_like.low_dtype),
    (integers_below, aten.randint_like.default),
):
    RULES[_op] = functools.partial(_new_like, _sample)


@decomposition(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal_around(mean: Any, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    shape: Sequence[int] = torch.broadcast_shapes(*(x.shape for x in tensors))
    return _draw(normal, tensors[0].new_empty(shape), mean, std, generator=generator)


@decomposition(aten.native_dropout.default)
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = bernoulli(x, 1 - p)
    return x * keep * (0.0 if p == 1 else 1 / (1 - p)), keep


@decomposition(aten.rrelu_with_noise_functional.default)
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    if generator is not None:
        return NotImplemented
    slope = torch.where(x <= 0, uniform(x, lower, upper) if training else (lower + upper) / 2, 1.0)
    return (x * slope).to(x.dtype), (slope if training else noise).to(noise.dtype, copy=True)


@decomposition(aten.randperm.default, aten.randperm.generator)
def randperm(n: int, *, generator: Any = None, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    def shuffled(like: Tensor) -> Tensor:
        return primitives.random_bits(draw_seed(), like.shape).argsort()

    return _new(shuffled, torch.int64, [n], generator=generator, dtype=dtype, **options)


@decomposition(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    if generator is not None:
        return NotImplemented
    weights = weights.float()
    is_valid = (weights.amin(-1) >= 0) & ((most := weights.amax(-1)) > 0) & (most < math.inf)
    aten._assert_async.msg(
        is_valid.all(), "a row of probabilities has inf, nan or an element < 0, or is all 0"
    )
    if replacement and size_of(count) != 1:
        running = weights.cumsum(-1)
        shares = 1 - primitives.random_uniform(draw_seed(), [*weights.shape[:-1], count])
        return torch.searchsorted(running, shares * running[..., -1:])
    # A race of exponential clocks, each at the rate of its weight.
    speeds = weights / exponential(weights)
    return speeds.argmax(-1, keepdim=True) if size_of(count) == 1 else speeds.topk(count).indices
