"""Turns a chain of updates to an input, such as a KV cache, back into writes of just those elements.

    a = slice_scatter(select(cache, 0, 1), k, ...);  b = select_scatter(cache, a, 0, 1);  copy_(cache, b)
        ->   copy_(slice(select(cache, 0, 1), ...), k)

Functionalization makes a whole new version of the tensor for each update, and for each view on the way.
"""

import itertools
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.sizes import size_of

from .support import is_forced_to_host, refusal

aten = torch.ops.aten

_VIEW_WRITTEN: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
_IN_PLACE: dict[Any, Any] = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.scatter.src: aten.scatter_.src,
}


def narrow_writes(module: GraphModule, context: Context) -> None:
    for final in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
        state, newest = final.all_input_nodes[0], final.all_input_nodes[-1]
        updates = _updates(state, newest, context)
        writes = [_innermost(update, context) for update in updates]
        # One update of the tensor itself is given its memory when kernels are scheduled.
        if updates and writes != [newest] and _is_safe(final, [state, *updates], writes):
            module.graph.erase_node(final)
            for update, write in zip(updates, writes, strict=True):
                with module.graph.inserting_before(update):
                    _write_in_place(write)
                update.replace_all_uses_with(state)
            module.graph.eliminate_dead_code()


def _is_update(node: Node, context: Context) -> bool:
    is_known = node.target in _VIEW_WRITTEN or node.target in _IN_PLACE
    return is_known and not refusal(node, context) and not is_forced_to_host(node, context)


def _updates(state: Node, newest: Node, context: Context) -> list[Node]:
    """The versions that lead from the input to the newest, or none if it is made in another way."""
    chain: list[Node] = []
    while _is_update(newest, context) and graph.layout(newest) == graph.layout(state):
        chain.insert(0, newest)
        newest = graph.first_input(newest)
    return chain if newest is state and state.op == "placeholder" else []


def _innermost(update: Node, context: Context) -> Node:
    """The update of a view that this one only puts back, or else itself."""
    base, inner = graph.first_input(update), update.args[1]
    if update.target not in _VIEW_WRITTEN or not isinstance(inner, Node):
        return update
    if len(inner.users) > 1 or not _is_update(inner, context):
        return update
    args: Any = map_arg((base, *update.args[2:]), graph.value)
    with context.fake_mode:
        put_back = _VIEW_WRITTEN[update.target](*args, **update.kwargs)
    taken = graph.first_input(inner)
    cells = [(graph.layout_of(x), size_of(x.storage_offset())) for x in (put_back, graph.value(taken))]
    is_same = graph.base_of(taken) is graph.base_of(base) and cells[0] == cells[1]
    return _innermost(inner, context) if is_same else update


def _is_safe(final: Node, versions: list[Node], writes: list[Node]) -> bool:
    """Whether nothing needs a version once the next is written, and none leaves the graph."""
    for (old, new), write in zip(itertools.pairwise(versions), writes, strict=True):
        late = (reader for reader in graph.readers(old) if reader > new)
        if any(old is not versions[0] or reader < final for reader in late):
            return False
        if any(graph.base_of(operand) is old for operand in graph.tensor_arguments(write)[1:]):
            return False
    return all(reader.op != "output" for reader in graph.readers(versions[-1]))


def _write_in_place(write: Node) -> None:
    def add(op: Any, *args: Any, **kwargs: Any) -> Node:
        node = write.graph.call_function(op, args, kwargs)
        node.meta = {key: item for key, item in write.meta.items() if key != "val"}
        return node

    if write.target in _IN_PLACE:
        add(_IN_PLACE[write.target], *write.args, **write.kwargs)
        return
    base, source, *place = write.args
    assert isinstance(base, Node) and isinstance(source, Node)
    # An assignment is traced as a copy into the view's shape, which copy_ does by itself.
    if source.target is aten.copy.default:
        assigned = source.all_input_nodes[-1]
        source = source if graph.base_of(assigned) is graph.base_of(base) else assigned
    add(aten.copy_.default, add(_VIEW_WRITTEN[write.target], base, *place, **write.kwargs), source)
