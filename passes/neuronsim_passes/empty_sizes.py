"""Guards reductions and products against a size that depends on data, and so may be zero.

    x.sum(0)   ->   pad(x, one row of 0).sum(0)

A kernel does nothing on empty operands, which is right only if its results are empty too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.lowering import Kind
from torch_neuronsim.compiler.sizes import hint_of, size_of, symbols_in

aten = torch.ops.aten

_ONLY_MOVE = (aten.cat, aten.constant_pad_nd, aten.index, aten.index_select, aten.gather, aten.embedding)


def _may_be_zero(size: Any) -> bool:
    return hint_of(size) is None and not statically_known_true(size > 0)


def may_reduce_nothing(node: Node, context: Context) -> bool:
    """Whether an operand may be empty when a result is not."""
    sizes = [size for each in node.all_input_nodes for x in graph.tensors_of(each) for size in x.shape]
    unsure = symbols_in(size_of(size) for size in sizes if _may_be_zero(size))
    if not unsure or getattr(node.target, "overloadpacket", None) in _ONLY_MOVE or graph.written_by(node):
        return False
    if context.lowering(node).in_place or context.lowering(node).kind is Kind.POINTWISE:
        return False
    return any(
        not unsure <= symbols_in(map(size_of, filter(_may_be_zero, x.shape))) for x in graph.tensors_of(node)
    )


def padding_rule(node: Node, context: Context) -> Callable[..., Any] | None:
    """The op on operands that are never empty."""
    if node.target in (aten.mm.default, aten.bmm.default, aten.addmm.default):
        return functools.partial(_product, node.target)
    axes_of = context.lowering(node).axes
    rule = _REDUCTIONS.get(graph.op_name(node).removeprefix("aten."))
    return functools.partial(rule, node.target, axes_of(node)) if rule and axes_of else None


def _padded(x: Tensor, axes: Sequence[int], neutral: Any) -> Tensor:
    is_padded = [
        _may_be_zero(size) and (axis in axes or axis - x.dim() in axes) for axis, size in enumerate(x.shape)
    ]
    return aten.constant_pad_nd(x, [n for each in reversed(is_padded) for n in (0, int(each))], neutral)


def _product(op: Any, *operands: Tensor, **factors: Any) -> Tensor:
    *bias, left, right = operands
    return op(*bias, _padded(left, [-1], 0), _padded(right, [-2], 0), **factors)


def _with_identity(identity: int, op: Any, axes: Sequence[int], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(_padded(x, axes, identity), *args, **kwargs)


def _extreme(sign: int, op: Any, axes: Sequence[int], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    aten._assert_scalar(
        math.prod(x.shape[axis] for axis in axes) > 0, f"{op} takes the extreme of an empty tensor"
    )
    if x.is_floating_point() or x.dtype is torch.bool:
        neutral = -sign * math.inf if x.is_floating_point() else sign < 0
    else:
        neutral = torch.iinfo(x.dtype).min if sign > 0 else torch.iinfo(x.dtype).max
    return op(_padded(x, axes, neutral), *args, **kwargs)


def _mean(
    _: Any, axes: Sequence[int], x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    total = x.sum(list(axes), keepdim, dtype=torch.float32)
    return (total / math.prod(x.shape[axis] for axis in axes)).to(dtype or x.dtype)


def _variance(
    op: Any, axes: Sequence[int], x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    mean = _mean(op, axes, x, keepdim=True, dtype=torch.float32)
    squares = (x - mean).square().sum(list(axes), keepdim)
    count = torch.full((), math.prod(x.shape[axis] for axis in axes), dtype=torch.float32)
    variance = (squares / (count - (1 if correction is None else correction)).clamp(min=0)).to(x.dtype)
    return variance if op is aten.var.correction else (variance, mean.view(variance.shape).to(x.dtype))


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sum", "any"), functools.partial(_with_identity, 0)),
    "prod": functools.partial(_with_identity, 1),
    **dict.fromkeys(("amax", "max", "argmax"), functools.partial(_extreme, 1)),
    **dict.fromkeys(("amin", "min", "argmin"), functools.partial(_extreme, -1)),
    "mean": _mean,
    **dict.fromkeys(("var", "var_mean"), _variance),
}
