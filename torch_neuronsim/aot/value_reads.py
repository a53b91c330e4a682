"""Values that a model's Python read as it was traced. The graph computes each again, and every call checks it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from .. import _torch
from .aliasing import written_by

aten = torch.ops.aten

_GIVE_NUMBERS = (aten.item.default, aten._local_scalar_dense.default)
_GIVE_BOOLS = (aten.is_nonzero.default, aten.equal.default, aten.allclose.default)
# They have no tag for it, since they are made of other ops.
_SIZED_BY_VALUES = (aten.where.default, aten.nonzero_numpy.default, aten.repeat_interleave.self_Tensor)
_SUMMATION_TOLERANCE = 1e-5


class ValueRead(NamedTuple):
    """A value that Python read. `is_per_row` says that a batch gives it whenever all of its parts do."""

    value: torch.Tensor
    line: str
    is_per_row: bool

    def check(self, got: torch.Tensor, rounding: float) -> None:
        """`rounding` is the relative error that the compiler's options allow a float."""
        tolerance = 0.0
        if got.is_floating_point():
            tolerance = max(_SUMMATION_TOLERANCE, rounding, 2 * torch.finfo(got.dtype).eps)
        if got.shape != self.value.shape or not (
            got.double().allclose(self.value.double(), tolerance, 0, True)
            if tolerance
            else got.equal(self.value)
        ):
            raise RuntimeError(
                f"The model's Python read a value at {self.line}, and the trace holds only where that is "
                f"{_shown(self.value)}. In this call it is {_shown(got)}. Keep the value a tensor, with "
                "torch.where or torch.cond for a branch, or use torch.compile."
            )

    @classmethod
    def decode(cls, fields: Any) -> ValueRead:
        match fields:
            case [torch.Tensor(), str(), bool()]:
                return cls(*fields)
        raise ValueError(f"{fields!r} does not describe a value to check")


def return_reads(
    module: GraphModule,
    copies: Sequence[Node],
    measured: Collection[Node],
    inputs: Collection[Node],
    replay: Callable[[], Sequence[torch.Tensor]],
) -> tuple[ValueRead, ...]:
    """Adds an output for each value that Python read, after the model's own.

    `copies` hold what it took as lists or arrays, it asked for the sizes of `measured`, and `replay` runs the
    graph on the example.
    """
    graph, read = module.graph, list(copies)
    sized = _ancestors(measured)
    for node in list(graph.nodes):
        with graph.inserting_before(node.next):
            added = _recomputed(node, node in sized)
        for each in added:
            each.meta["origin"] = node.meta["origin"]
        read += added[-1:]
        if node.target in _GIVE_NUMBERS + _GIVE_BOOLS and not node.users:
            graph.erase_node(node)
    # A value that comes from literals alone is the same in every call.
    is_writing = any(map(written_by, graph.nodes))
    read = [node for node in read if is_writing or any(map(_may_vary, _ancestors([node])))]
    output = graph.output_node()
    results = _torch.tree_leaves(output.args)
    output.args = ([*results, *read],)
    module.recompile()
    values = replay()[len(results) :] if read else []
    return tuple(
        ValueRead(value.clone(), "{1}:{2}".format(*node.meta["origin"]), _is_per_row(node, value, inputs))
        for node, value in zip(read, values, strict=True)
    )


def _recomputed(node: Node, is_measured: bool) -> list[Node]:
    """New nodes, the last of which is a tensor of what `node` gave to Python."""
    call: Any = node.graph.call_function
    operands = [each.meta.get("val") for each in node.args if isinstance(each, Node)]
    if node.target in _GIVE_NUMBERS:
        return [call(aten.clone.default, node.args)]
    if node.target is aten.is_nonzero.default:
        return [call(aten.ne.Scalar, (node.args[0], 0))]
    if node.target is aten.allclose.default:
        close = call(aten.isclose.default, node.args, node.kwargs)
        return [close, call(aten.all.default, (close,))]
    if node.target is aten.equal.default and len({x.shape for x in operands if x is not None}) == 1:
        same = call(aten.eq.Tensor, node.args)
        return [same, call(aten.all.default, (same,))]
    if is_measured and _is_sized_by_values(node):
        first = next(iter(node.users)) if isinstance(node.meta["val"], list | tuple) else node
        with node.graph.inserting_before(first.next):
            count = call(aten.sym_numel.default, (first,))
            return [count, call(aten.scalar_tensor.default, (count,), {"dtype": torch.int64})]
    return []


def _is_sized_by_values(node: Node) -> bool:
    if node.target is aten.index.Tensor:
        return any(each.meta["val"].dtype in (torch.bool, torch.uint8) for each in node.all_input_nodes[1:])
    if node.target is aten.one_hot.default:
        return node.args[1:] in ((), (-1,))
    return node.target in _SIZED_BY_VALUES or torch.Tag.dynamic_output_shape in _tags(node)


def _may_vary(node: Node) -> bool:
    return node.op == "placeholder" or torch.Tag.nondeterministic_seeded in _tags(node)


def _is_per_row(node: Node, value: torch.Tensor, inputs: Collection[Node]) -> bool:
    """`any` and `all` over an element-wise test are, as is a value that no input affects."""
    sources, reached = _ancestors([node]), set[Node]()
    for each in node.graph.nodes:
        if each in sources and (each in inputs or not reached.isdisjoint(each.all_input_nodes)):
            reached.add(each)
    reductions = [
        each for each in reached if each.op != "placeholder" and torch.Tag.pointwise not in _tags(each)
    ]
    if len(reductions) > 1 or (reached and value.dtype != torch.bool):
        return False
    return all(each.target in (aten.any.default, aten.all.default) for each in reductions)


def _tags(node: Node) -> Sequence[torch.Tag]:
    return getattr(node.target, "tags", ())


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    found, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _shown(value: torch.Tensor) -> str:
    shown = ", ".join(map(str, value.flatten()[:8].tolist()))
    return shown if value.numel() == 1 else f"[{shown}{', ...' * (value.numel() > 8)}]"
