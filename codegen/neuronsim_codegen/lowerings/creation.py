"""Ops that make a tensor: from nothing, by counting, or as a copy in some dtype."""

from typing import Any

import torch
from torch.fx import Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.machine.dtypes import FLOAT8, FROM_TORCH, DType, float32, int64

from ..expression import Value, call, constant, from_float8, to_float8
from .registry import LoweringSite, pointwise

aten, prims = torch.ops.aten, torch.ops.prims

# The emitter converts every result to its node's dtype, so a copy or a cast has nothing more to do.
# Under vmap, a Python number may be cast as if it were a tensor.
pointwise(
    aten.clone.default,
    aten._to_copy.default,
    aten.lift_fresh_copy.default,
    prims.convert_element_type.default,
    promote="none",
)(lambda x, *, dtype: x if isinstance(x, Value) else constant(x, dtype))
pointwise(aten.copy.default, promote="none")(lambda _, src: src)
pointwise(aten.full.default)(lambda _, value: value)
pointwise(aten.scalar_tensor.default)(lambda value: value)


def _repeats_elements(node: Node) -> str | None:
    shape, strides, _ = graph.layout(node)
    repeats = any(stride == 0 and size != 1 for size, stride in zip(shape, strides, strict=True))
    return "its elements share memory" if repeats and 0 not in shape else None


@pointwise(aten.empty.memory_format, aten.empty_permuted.default, promote="none")
@pointwise(aten.empty_strided.default, promote="none", refuse=_repeats_elements)
def empty(*, dtype: DType) -> Value:
    return constant(0, dtype)


@pointwise(aten.arange.start_step, promote="none", uses_positions=True)
def arange(start: Any, _: Any, step: Any, *, site: LoweringSite) -> Value:
    """Whole numbers are counted exactly, and converted last."""
    if not site.dtype.is_float:
        start, step = (int(n) if isinstance(n, float) else n for n in (start, step))
    is_whole = all(isinstance(n, int) or getattr(n, "is_integer", None) is True for n in (start, step))
    per_row = site.index_map.repeat != 1
    count = Value(".row_index" if per_row else ".flat_index", (), int64 if is_whole else float32, per_row)
    if not is_whole and all(isinstance(n, int | float) for n in (start, step)) and 0 < -start / step < 2**24:
        # Counting from the element nearest zero keeps the digits that `start + ...` would cancel.
        nearest = round(-start / step)
        count, start = count - nearest, start + nearest * step
    count = count if step == 1 else count * step
    return count if start == 0 else count + start


@pointwise(prims.iota.default, promote="none", uses_positions=True)
def iota(length: Any, start: Any, step: Any, *, site: LoweringSite) -> Value:
    return arange(start, length, step, site=site)


def _changes_width(node: Node) -> str | None:
    same = graph.value(node).element_size() == graph.value(graph.first_input(node)).element_size()
    return None if same else "it views elements as a dtype of another width"


@pointwise(aten.view.dtype, promote="none", refuse=_changes_width)
def bitcast(x: Value, *, site: LoweringSite) -> Value:
    before, after = (graph.value(node).dtype for node in (graph.first_input(site.node), site.node))
    stored = to_float8(x, FLOAT8[before]) if before in FLOAT8 else x.to(FROM_TORCH[before])
    viewed = call("tiles.bitcast", stored, dtype=FROM_TORCH[after])
    return from_float8(viewed, FLOAT8[after]) if after in FLOAT8 else viewed
