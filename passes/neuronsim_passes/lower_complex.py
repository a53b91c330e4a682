"""Computes complex64 tensors as pairs of floats, which is how they lie in memory.

    y = view_as_real(view_as_complex(x) * z)   ->   y = complex_mul(x, view_as_real(z))

A complex tensor that enters or leaves the graph, or that the host reads or writes, is viewed as it is needed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from torch_neuronsim._torch import schema
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.primitives import complex_mul
from torch_neuronsim.compiler.strides import copy_in_order, memory_order, significant_strides

from .rewriting import inline
from .support import is_forced_to_host, unsupported_tensor

aten, prims = torch.ops.aten, torch.ops.prims

# These take the pairs as one more axis.
_MOVEMENT = (
    *(aten.view, aten._unsafe_view, aten.expand, aten.repeat, aten.alias, aten.detach, aten.clone),
    *(aten.unsqueeze, aten.slice, aten.select, aten.permute, aten.transpose, aten.flip, aten.cat, aten.stack),
    *(aten.split, aten.split_with_sizes, aten.unbind, aten.index, aten.index_select, aten.lift_fresh_copy),
    *(aten.slice_scatter, aten.select_scatter, aten.slice_backward, aten.select_backward, aten.neg),
)


def _pair(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(real.float(), imaginary.float()), -1)


def _conjugate(z: Tensor) -> Tensor:
    return complex_mul(z, None, True)


def _multiply(z: Tensor, w: Tensor | float, conjugates: bool = False) -> Tensor:
    if not isinstance(w, Tensor):
        return z * w
    z, w = torch.broadcast_tensors(z, w)
    return complex_mul(z, w, conjugates)


def _magnitude(z: Tensor) -> Tensor:
    return torch.hypot(*z.unbind(-1))


def _sign(z: Tensor) -> Tensor:
    size = _magnitude(z).unsqueeze(-1)
    return torch.where(size == 0, 0.0, z / size)


def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return _pair(size * angle.cos(), size * angle.sin())


def _sum(z: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: object = None) -> Tensor:
    rank = z.dim() - 1
    return z.sum([axis % rank for axis in dim or range(rank)], keepdim) if rank else z.clone()


def _squeeze(z: Tensor, dim: int | list[int] | None = None) -> Tensor:
    return (
        z.squeeze()
        if dim is None
        else z.squeeze([n - (n < 0) for n in ([dim] if isinstance(dim, int) else dim)])
    )


# Each rule gets its complex operands as pairs. Those in `_PROMOTING` get their real ones as pairs too.
_PROMOTING: dict[Any, Callable[..., Tensor]] = {
    aten.mul: _multiply,
    aten.add: torch.add,
    aten.sub: torch.sub,
    aten._to_copy: lambda z, **_: z.clone(),
    prims.convert_element_type: lambda z, _: z.clone(),
}
_RULES: dict[Any, Callable[..., Tensor]] = _PROMOTING | {
    aten.view_as_complex: lambda x: x,
    aten.view_as_real: lambda z: z,
    aten.complex: _pair,
    aten.polar: _polar,
    aten.exp: lambda z: _polar(z[..., 0].exp(), z[..., 1]),
    aten.abs: _magnitude,
    aten.angle: lambda z: torch.atan2(z[..., 1], z[..., 0]),
    aten.sgn: _sign,
    aten.sum: _sum,
    aten.squeeze: _squeeze,
    aten.t: lambda z: z.transpose(0, 1) if z.dim() == 3 else z,
    aten.embedding: lambda z, index, *_: aten.embedding(z.flatten(1), index).unflatten(-1, (-1, 2)),
    **dict.fromkeys((aten._conj, aten._conj_physical, aten.conj_physical), _conjugate),
}


def lower_complex(module: GraphModule, context: Context) -> None:
    nodes = [node for node in module.graph.nodes if any(map(_is_complex, (node, *node.all_input_nodes)))]
    if not nodes:
        return
    lowerer = _Lowerer(module, context)
    for node in nodes:
        lowerer.visit(node)
    module.graph.eliminate_dead_code()


def _is_complex(node: object) -> bool:
    return isinstance(node, Node) and any(x.is_complex() for x in graph.tensors_of(node))


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_alias(node: Node) -> bool:
    """Whether the node is a complex view of a complex tensor, be it a lazy conjugate."""
    return _is_complex(node) and (graph.is_view(node) or _packet(node) is aten._conj)


def _replace_by_number(node: Node, number: complex) -> None:
    """A backward graph conjugates a Python number as if it were a tensor."""
    for user in list(node.users):
        user.args = map_arg(user.args, lambda each: number if each is node else each)


class _Lowerer:
    def __init__(self, module: GraphModule, context: Context) -> None:
        self._module, self._context = module, context
        self._mutated = graph.mutated_inputs(module.graph)
        self._pairs: dict[Node, Any] = {}

    def visit(self, node: Node) -> None:
        """The node's own view of the result stays for the users that are not lowered."""
        if graph.is_size_query(node):
            if node.target is aten.sym_size.int and graph.first_input(node) in self._pairs:
                source, axis = graph.first_input(node), node.args[1]
                node.args = (self._pairs[source], axis % graph.value(source).dim())
        elif graph.is_item(node):
            if graph.first_input(node) in self._pairs:
                self._pairs[node] = self._pairs[graph.first_input(node)][node.args[1]]
        elif _packet(node) in (aten._conj, aten.clone) and isinstance(node.args[0], complex):
            _replace_by_number(
                node, node.args[0].conjugate() if _packet(node) is aten._conj else node.args[0]
            )
        elif self._can_lower(node):
            result = self._lowered(node)
            if _is_alias(node) or _packet(node) is aten.view_as_complex:
                self._pairs[node] = result
                return
            if _is_complex(node):
                pairs, result = result, inline(node, self._context, torch.view_as_complex, result)
                self._pairs[result] = pairs
            node.replace_all_uses_with(result)

    def _can_lower(self, node: Node) -> bool:
        packet = _packet(node)
        if (packet not in _RULES and packet not in _MOVEMENT) or is_forced_to_host(node, self._context):
            return False
        if node.target is aten.view.dtype or isinstance(node.kwargs.get("alpha"), complex):
            return False
        if packet in (*_PROMOTING, aten.sum) and not _is_complex(node):
            return False
        is_mixed = not all(map(_is_complex, filter(graph.is_tensor, node.all_input_nodes)))
        if is_mixed and packet in (aten.cat, aten.stack, aten.slice_scatter, aten.select_scatter, aten.sum):
            return False
        for each in (node, *node.all_input_nodes):
            for x in graph.tensors_of(each):
                if x.dtype is not torch.complex64 and (unsupported_tensor(x) or x.is_complex()):
                    return False
                if x.is_complex() and (not x.is_cpu or graph.base_of(each) in self._mutated):
                    return False
        return True

    def _pairs_of(self, node: Node, reader: Node) -> Node:
        if node not in self._pairs:
            context = self._context
            self._pairs[node] = inline(reader, context, _as_pairs, node)
            if node in context.static_inputs or node.op == "get_attr":
                views = {each for each in node.users if _packet(each) is aten.view_as_real}
                context.static_inputs |= views
                context.shared_inputs |= views
        return self._pairs[node]

    def _lowered(self, node: Node) -> Any:
        packet, args = _packet(node), list(node.args)
        rule = _RULES.get(packet) or functools.partial(_moved, node.target)
        if packet is aten.mul:
            args = sorted(args, key=lambda each: not _is_complex(each))
            if isinstance(args[1], Node) and _packet(args[1]) is aten._conj:
                rule, args[1] = functools.partial(rule, conjugates=True), graph.first_input(args[1])
        is_real = [not _is_complex(each) for each in args]
        if packet is aten.mul and not graph.is_tensor(args[1]) and not isinstance(args[1], complex):
            is_real[1] = False
        promoted = [n for n in range(2 if packet in (aten.mul, aten.add, aten.sub) else 1) if is_real[n]]
        like = graph.value(node)

        def apply(*given: Any, **named: Any) -> Any:
            operands = [
                _promoted(x) if n in promoted and packet in _PROMOTING else x for n, x in enumerate(given)
            ]
            result = rule(*operands, **named)
            is_view = _is_alias(node) or packet is aten.view_as_complex
            return result if is_view else _laid_out(result, like)

        args, kwargs = map_arg(
            (args, node.kwargs), lambda x: self._pairs_of(x, node) if _is_complex(x) else x
        )
        return inline(node, self._context, apply, *args, **kwargs)


def _as_pairs(z: Tensor) -> Tensor:
    return _conjugate(torch.view_as_real(z.conj())) if z.is_conj() else torch.view_as_real(z)


def _promoted(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return _pair(x, torch.zeros_like(x))
    parts = (x.real, x.imag) if isinstance(x, complex) else (x, 0.0)
    return _pair(*(torch.full((), each, dtype=torch.float32, device="cpu") for each in parts))


def _moved(op: Any, *args: Any, **kwargs: Any) -> Any:
    """An op that only moves elements, with its sizes and axes adjusted for one more axis at the end."""
    given = dict(zip((formal.name for formal in schema(op).arguments), args, strict=False)) | kwargs
    given.pop("memory_format", None)
    for name, item in given.items():
        if name in ("size", "repeats", "input_sizes"):
            given[name] = [*item, 2 if name != "repeats" else 1]
        elif name == "dims":
            given[name] = [axis - (axis < 0) for axis in item] + [-1] * (op is aten.permute.default)
        elif name in ("dim", "dim0", "dim1"):
            given[name] = item - (item < 0)
    if op in graph.RESHAPES:
        return given["self"].reshape(given["size"])
    values = list(given.values())
    return op(*values[: len(args)], **dict(list(given.items())[len(args) :]))


def _laid_out(result: Tensor, like: Tensor) -> Tensor:
    """With the strides that were traced, on which a later view may rely."""
    strides, order = significant_strides(like), memory_order(like)
    if like.is_complex():
        strides, order = [*(2 * (stride or 0) for stride in strides), 1], [*order, like.dim()]
    return result if significant_strides(result) == strides else copy_in_order(result, order)
