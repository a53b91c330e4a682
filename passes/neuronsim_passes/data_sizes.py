"""Has a size that depends on data counted on the core and read, so that the ops with that size run there too.

    y = x[mask]   ->   n = read_size(mask.sum());  y = x[positions(mask)[:n]]

The positions are gathered in a buffer of their upper bound, which is also the size that an estimate assumes.
"""

from collections.abc import Callable
from typing import Any, cast

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.metadata import origin_of
from torch_neuronsim.compiler.primitives import count_turns, draw_seed, read_size
from torch_neuronsim.compiler.retrace import fake_execution, retrace
from torch_neuronsim.compiler.sizes import size_of
from torch_neuronsim.compiler.symbols import known_symbols
from torch_neuronsim.machine.control import Assumption

from .subgraphs import located
from .support import is_forced_to_host, unsupported_tensor
from .trip_count import assumed_turns

aten, higher_order = torch.ops.aten, torch.ops.higher_order


def read_sizes(module: GraphModule, context: Context) -> None:
    for node in list(module.graph.nodes):
        if not node.meta.get("unbacked_bindings") and node.target not in BY_MASK:
            continue
        editor = _Editor(node, module, context)
        if node.target in BY_MASK and editor.pick_by_mask():
            continue
        if node.target is higher_order.while_loop_stack_output:
            editor.count_turns()
        elif node.target is higher_order.while_loop:
            editor.read_integer_carries()
        editor.read_host_results()


class _Editor:
    """Makes the sizes of one node known."""

    def __init__(self, node: Node, module: GraphModule, context: Context) -> None:
        self._node, self._module, self._context = node, module, context

    def pick_by_mask(self) -> bool:
        node, args = self._node, cast(tuple[Any, ...], self._node.args)
        axis = 0
        if node.target is aten.index.Tensor:
            given = [(n, index) for n, index in enumerate(args[1]) if index is not None]
            if len(given) != 1 or graph.value(given[0][1]).dtype not in (torch.bool, torch.uint8):
                return False
            axis = given[0][0]
        tensors = (x for each in (node, *node.all_input_nodes) for x in graph.tensors_of(each))
        if any(map(unsupported_tensor, tensors)) or is_forced_to_host(node, self._context):
            return False
        mask_of, pick = BY_MASK[node.target]
        mask, size = self._traced(mask_of, *args), graph.value(node).shape[axis]
        if self._is_unknown(size):
            text = f"that {graph.op_name(node)}{located(node)} picks all of its {{}} elements"
            assumption = Assumption((size_of(graph.value(mask).numel()),), text)
            size = self._read(self._traced(Tensor.sum, mask), size, assumption)
        else:
            size = self._size_node(size)
            self._traced(_assert_count, mask, size)
        node.replace_all_uses_with(self._traced(pick, mask, size, *args))
        self._module.graph.erase_node(node)
        return True

    def count_turns(self) -> None:
        """A stack of a loop's carries has a row for each turn, so a loop before it counts them."""
        node, size = self._node, graph.tensors_of(self._node)[0].shape[0]
        graphs = (
            inner for holder in node.args[:2] for inner in graph.attribute(cast(Node, holder)).modules()
        )
        is_random = any(each.graph.find_nodes(op="call_function", target=draw_seed) for each in graphs)
        if self._is_unknown(size) and not (is_random or any(node.kwargs.values())):
            count = self._add(count_turns, node.args, self._integer())
            self._read(self._traced(lambda x: x.clamp(min=1), count), size, assumed_turns(node, at_least=1))

    def read_integer_carries(self) -> None:
        """They are carried as tensors."""
        values = list(graph.value(self._node))
        for position, result in enumerate(graph.results(self._node)):
            if result and self._is_unknown(size := graph.value(result)):
                values[position] = result.meta["val"] = self._integer()
                users, (turns, _) = list(result.users), assumed_turns(self._node)
                assumption = Assumption(
                    turns, f"that an integer from the while_loop{located(result)} is {{}}"
                )
                read = self._read(result, size, assumption)
                for user in users:
                    user.replace_input_with(result, read)
        self._node.meta["val"] = tuple(values)

    def read_host_results(self) -> None:
        for result in graph.results(self._node):
            tensor = graph.value(result) if result else None
            for axis, size in enumerate(tensor.shape if isinstance(tensor, Tensor) else ()):
                if result and self._is_unknown(size):
                    self._read(result, size, None, axis)

    def _is_unknown(self, size: Any) -> bool:
        symbol, whole = size_of(size), self._module.graph
        return isinstance(symbol, sympy.Symbol) and symbol not in known_symbols(whole)(whole.output_node())

    def _size_node(self, size: Any) -> Any:
        """A size that is known already, as when a mask is used twice."""
        if isinstance(wanted := size_of(size), int):
            return wanted
        for node in self._module.graph.nodes:
            if graph.is_scalar(node) and size_of(graph.value(node)) == wanted and node < self._node:
                return node
        for node in filter(graph.is_tensor, self._module.graph.nodes):
            if wanted in (shape := graph.layout(node).shape):
                return self._add(aten.sym_size.int, (node, shape.index(wanted)), size)
        raise AssertionError(f"no tensor has the size {wanted}")

    def _integer(self) -> Tensor:
        with fake_execution(self._context.fake_mode):
            return torch.empty((), dtype=torch.int64)

    def _read(self, source: Node, size: Any, assumption: Assumption | None, axis: int | None = None) -> Node:
        read = self._add(read_size, (source, axis), size)
        read.meta["assumption"] = assumption
        source.append(read)
        return read

    def _add(self, function: Callable[..., Any], args: tuple[Any, ...], value: Any = None) -> Node:
        with self._module.graph.inserting_before(self._node):
            node = self._module.graph.call_function(function, args)
        node.meta = origin_of(self._node) | {"val": value}
        return node

    def _traced(self, function: Callable[..., Any], *args: Any) -> Any:
        rules = self._context.toolchain.tracing_decompositions
        return retrace(self._module, self._add(function, args), self._context.fake_mode, rules)


def _assert_count(mask: Tensor, count: int) -> None:
    aten._assert_async.msg(mask.sum() == count, "a mask picks another number of elements than was expected")


def _coordinates(mask: Tensor, count: int) -> list[Tensor]:
    """For each axis, where along it the elements lie that the mask picks."""
    flat = mask.reshape(-1)
    bound = flat.numel()
    # What the mask does not pick goes to a spare place at the end.
    places = torch.where(flat, flat.cumsum(0) - 1, bound)
    buffer = places.new_zeros(bound + 1).index_copy(0, places, torch.arange(bound))
    rest, coordinates = buffer.as_strided((count,), (1,)), list[Tensor]()
    for size in mask.shape[:0:-1]:
        rest, coordinates = rest // size, [rest % size, *coordinates]
    return [rest, *coordinates][: mask.dim()]


def _nonzero(mask: Tensor, count: int, x: Tensor) -> Tensor:
    if not mask.dim():
        return torch.zeros((count, 0), dtype=torch.int64)
    return torch.stack(_coordinates(mask, count)).t()


def _index(mask: Tensor, count: int, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    axis = [index is None for index in indices].index(False)
    x, mask = (x, mask) if mask.dim() else (x.unsqueeze(axis), mask[None])
    return aten.index.Tensor(x, [*[None] * axis, *_coordinates(mask, count)])


def _masked_select(mask: Tensor, count: int, x: Tensor, _: Tensor) -> Tensor:
    return _index(mask, count, x.expand(mask.shape), [mask])


# For each op: its mask, and its result from that and the count.
BY_MASK: dict[Any, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    aten.nonzero.default: (lambda x: x != 0, _nonzero),
    aten.index.Tensor: (lambda _, indices: next(x for x in indices if x is not None).bool(), _index),
    aten.masked_select.default: (lambda x, mask: torch.broadcast_tensors(x, mask)[1], _masked_select),
}
