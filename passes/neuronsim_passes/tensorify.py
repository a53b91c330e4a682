"""Keeps on the core the integers of a subgraph that depend on data, since no host can be asked inside a loop.

i = t.item();  y = xs[i] * (i + 1)   ->   y = index(xs, t) * (t + 1)
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_neuronsim._torch import OpOverload
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.metadata import Metadata, origin_of
from torch_neuronsim.compiler.retrace import retrace
from torch_neuronsim.compiler.size_functions import NAMES

aten = torch.ops.aten

_ON_TENSORS: dict[Any, Callable[..., Any]] = {
    aten._assert_scalar.default: aten._assert_async.msg,
    aten.select.int: lambda x, axis, at: aten.index.Tensor(x, [*[None] * (axis % x.dim()), at]).contiguous(),
    aten.select_scatter.default: lambda x, row, axis, at: aten.index_put.default(
        x, [*[None] * (axis % x.dim()), at], row.to(x.dtype)
    ),
    aten.scalar_tensor.default: lambda x, dtype=None, **_: x.to(
        dtype or torch.get_default_dtype(), copy=True
    ),
    aten.full.default: lambda shape, x, dtype=None, **_: x.to(dtype).expand(shape).clone(),
    torch.sym_max: lambda x, y: torch.maximum(*map(torch.as_tensor, (x, y))),
    torch.sym_min: lambda x, y: torch.minimum(*map(torch.as_tensor, (x, y))),
    torch.sym_not: torch.logical_not,
    torch.sym_ite: torch.where,
}


class NotTensorifiable(Exception):
    """An op needs the integer itself, as for a size."""


def tensorify(module: GraphModule, integers: Sequence[Node], context: Context) -> None:
    """`integers` are inputs that were traced as such, and have become tensors."""
    items = module.graph.find_nodes(op="call_function", target=aten._local_scalar_dense.default)
    items = [item for item in items if not isinstance(graph.value(item), torch.SymFloat)]
    if not (integers or items):
        return
    metadata, stale = Metadata(module, context.fake_mode), set[Node]()
    stale.update(user for each in integers for user in each.users if not graph.written_by(user))
    for node in list(module.graph.nodes):
        if node in stale or node in items:
            stale.update(node.users if graph.is_scalar(node) else ())
            function = _as_integer if node in items else _on_tensors(node)
            with module.graph.inserting_before(node):
                new = module.graph.call_function(function, node.args, node.kwargs)
            node.replace_all_uses_with(new)
            new.meta = origin_of(node)
            module.graph.erase_node(node)
            retrace(module, new, context.fake_mode, context.toolchain.tracing_decompositions)
    metadata.refresh()


def _as_integer(x: Tensor) -> Tensor:
    return x.reshape(()).to(torch.bool if x.dtype is torch.bool else torch.int64, copy=True)


def _on_tensors(node: Node) -> Callable[..., Any]:
    op, val = node.target, graph.value(node)
    if op in _ON_TENSORS and (op is not aten.full.default or not any(map(graph.is_tensor, node.args[0]))):  # type: ignore[arg-type]
        return _ON_TENSORS[op]
    if op in NAMES and NAMES[op].startswith("operator") and not isinstance(val, torch.SymFloat):
        return op  # type: ignore[return-value]
    if isinstance(op, OpOverload) and torch.Tag.pointwise in op.tags and not node.kwargs.get("alpha"):
        return lambda *args, **kwargs: op.overloadpacket(*args, **kwargs).to(val.dtype)
    raise NotTensorifiable(
        f"inside it, {graph.op_name(node)} takes a number that depends on values in a tensor"
    )
