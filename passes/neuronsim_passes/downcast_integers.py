"""Gives up exact integers where AWS's --native-int64 and --implicit-integer-downcast ask for that.

    mul(a, 3)  ->  wrap(mul(wrap(a), 3)), where wrap(x) = int64(int32(x))
    mm(a, b)   ->  int32(mm(float32(a), float32(b)))

The graph's own dtypes stay. What a decomposed op keeps to itself, such as a sort's keys, stays exact.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from torch_neuronsim import OptionError
from torch_neuronsim._torch import OpOverload
from torch_neuronsim.compiler import collectives, graph
from torch_neuronsim.compiler.context import Context

from .auto_cast import source_op

aten = torch.ops.aten

# For each op that has no integer datapath, AWS's name for its kind and the arguments that hold its values.
_LOSSY: dict[Any, tuple[str, tuple[int, ...]]] = {
    aten.mm: ("dot", (0, 1)),
    aten.bmm: ("dot", (0, 1)),
    aten.addmm: ("dot", (0, 1, 2)),
    aten.baddbmm: ("dot", (0, 1, 2)),
    aten.scatter_add: ("scatter", (0, 3)),
    aten.scatter_reduce: ("scatter", (0, 3)),
    aten.index_add: ("scatter", (0, 3)),
    aten.index_reduce: ("scatter", (0, 3)),
    aten.index_put: ("scatter", (0, 2)),
    collectives.all_reduce.overloadpacket: ("all_reduce", (0,)),
    collectives.reduce_scatter.overloadpacket: ("reduce_scatter", (0,)),
    aten.pow: ("pow", (0, 1)),
}
# Tracing has already made these a product and a sum.
_VECTOR_PRODUCTS = ("aten.dot", "aten.vdot", "aten.mv", "aten.addmv")
_STEPS_OF_PRODUCT = {aten.mul: ("dot", (0, 1)), aten.sum: ("dot", (0,))}


def downcast_integers(module: GraphModule, context: Context) -> None:
    mode = context.options.native_int64
    if mode is not None and (mode != "enabled" or context.target.generation < 3):
        _wrap_int64(module)
    if context.options.implicit_integer_downcast is not None:
        for node in list(module.graph.nodes):
            _downcast(node, context)


def _wrap_int64(module: GraphModule) -> None:
    """Cut to 32 bits each int64 tensor that enters the graph, or that one of the model's ops hands on."""
    for node in list(module.graph.nodes):
        if graph.is_item(node) or graph.is_view(node) or not _is_aten(node):
            continue
        entering = {
            x for x in node.all_input_nodes if _is_int64(x) and graph.base_of(x).op != "call_function"
        }
        if not graph.is_size_query(node):
            for x in entering.difference(graph.written_by(node)):
                node.replace_input_with(x, _cast(_cast(x, torch.int32, node), torch.int64, node))
        for result in filter(_is_int64, graph.results(node)):
            assert result is not None
            if any(
                each.op == "output" or source_op(each) != source_op(node) for each in graph.readers(result)
            ):
                _cast_for_users(result, torch.int32, torch.int64)


def _downcast(node: Node, context: Context) -> None:
    is_step = str(node.meta.get("original_aten")).rpartition(".")[0] in _VECTOR_PRODUCTS
    lossy = _LOSSY | _STEPS_OF_PRODUCT if is_step else _LOSSY
    if not isinstance(node.target, OpOverload) or node.target.overloadpacket not in lossy:
        return
    (kind, positions), dtype = lossy[node.target.overloadpacket], graph.value(node).dtype
    narrow = torch.int32 if kind == "pow" else torch.float32
    if dtype not in {torch.int32, torch.int64} - {narrow} or not graph.arguments(node).get(
        "accumulate", True
    ):
        return
    if kind not in context.options.downcast_ops():
        line = graph.origin(node).line
        raise OptionError(
            f"{graph.op_name(node)} of {dtype}{f' (at {line})' if line else ''} needs a downcast to {narrow}, which "
            f"--implicit-integer-downcast does not permit. Add {kind!r} to that flag, or cast the operands."
        )
    for position in positions:
        node.update_arg(
            position,
            map_arg(node.args[position], lambda x: _cast(x, narrow, node) if graph.is_tensor(x) else x),
        )
    if node.kwargs.get("dtype"):
        node.update_kwarg("dtype", narrow)
    _cast_for_users(node, dtype)


def _is_aten(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


def _is_int64(node: Node | None) -> bool:
    return node is not None and graph.is_tensor(node) and graph.value(node).dtype is torch.int64


def _cast(x: Node, dtype: torch.dtype, reader: Node) -> Node:
    with x.graph.inserting_before(reader):
        return _new_cast(x, dtype, reader)


def _cast_for_users(result: Node, *dtypes: torch.dtype) -> None:
    users, cast = list(result.users), result
    for dtype in dtypes:
        with result.graph.inserting_after(cast):
            cast = _new_cast(cast, dtype, result)
    for user in users:
        user.replace_input_with(result, cast)


def _new_cast(x: Node, dtype: torch.dtype, like: Node) -> Node:
    cast = x.graph.call_function(aten._to_copy.default, (x,), {"dtype": dtype})
    cast.meta = like.meta | {"val": graph.value(x).to(dtype, copy=True)}
    return cast
