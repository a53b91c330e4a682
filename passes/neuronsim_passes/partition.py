"""Places every op on the device or the host, in as few regions as the graph's dependences allow.

Regions are numbered stages, device and host by turns. An op takes the first stage of its kind that is not
before any op that it needs, so no two regions can wait for each other.
"""

import logging
from collections import Counter

import torch
from torch.fx import GraphModule, Node

from torch_neuronsim._torch import HigherOrderOperator
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context, Place, Placement
from torch_neuronsim.compiler.primitives import draw_seed
from torch_neuronsim.compiler.symbols import symbol_sources
from torch_neuronsim.errors import OptionError

from .support import is_forced_to_host, refusal, unsupported_operands

aten, prims = torch.ops.aten, torch.ops.prims
logger = logging.getLogger("Neuron")

_FORCED = "it is named in ops_to_partition"


def partition(module: GraphModule, context: Context) -> None:
    known = symbol_sources(module.graph).keys()
    launch_work = _launch_work(module, context)
    placements = context.placements
    for node, needs in graph.predecessors(module.graph).items():
        if node.op != "call_function":
            continue
        stage = max((placements[other].stage for other in needs if other in placements), default=0)
        if node in launch_work:
            placements[node] = Placement(Place.LAUNCH, stage)
            continue
        reason = unsupported_operands(node, known) or refusal(node, context)
        reason = reason or (_FORCED if _is_forced(node, context) else "")
        on_host = bool(reason)
        placements[node] = Placement(
            Place.HOST if on_host else Place.DEVICE, stage + (stage % 2 != on_host), reason
        )
    _check_limits(context)


def _is_forced(node: Node, context: Context) -> bool:
    """An op such as aten::linear never reaches the graph, so its parts go by the call that they came from."""
    calls = [call for _, call in node.meta.get("source_fn_stack") or ()]
    names = (getattr(call, "__name__", str(call)) for call in calls[-1:])
    return is_forced_to_host(node, context) or any(context.options.sends_to_host(f"aten::{n}") for n in names)


def _launch_work(module: GraphModule, context: Context) -> set[Node]:
    """The nodes that work on sizes and Python scalars alone.

    Python floats arrive as float64 tensors. One that an op on real tensors takes is narrowed first.
    """
    floats = set(context.float_inputs)
    work = set()
    for node in list(module.graph.nodes):
        if node.op != "call_function" or graph.is_item(node) or isinstance(node.target, HigherOrderOperator):
            continue
        tensors = [source for source in node.all_input_nodes if graph.tensors_of(source)]
        results = graph.tensors_of(node)
        from_scalars = all(graph.owner(source) in floats for source in tensors) and all(
            x.dim() == 0 for x in results
        )
        is_double = _is_double(node) or (from_scalars and _feeds_doubles(node))
        if graph.is_size_query(node) or node.target is draw_seed or (from_scalars and not results):
            work.add(node)
        elif from_scalars and (tensors or (is_double and not node.is_impure())):
            work.add(node)
            floats.update([node] if is_double else [])
        elif not is_double:
            work.update(_narrowed(node, source) for source in tensors if graph.owner(source) in floats)
    return work


def _is_double(node: Node) -> bool:
    return node.op != "output" and any(x.dtype is torch.float64 for x in graph.tensors_of(node))


def _feeds_doubles(node: Node) -> bool:
    """Sizes on their way to float arithmetic are wrapped as float32 first, and may be combined as such."""
    is_lone = graph.is_tensor(node) and graph.value(node).dim() == 0 and bool(node.users)
    return is_lone and all(_is_double(user) or _feeds_doubles(user) for user in node.users)


def _narrowed(node: Node, source: Node) -> Node:
    with node.graph.inserting_before(node):
        narrow = node.graph.call_function(prims.convert_element_type.default, (source, torch.float32))
    narrow.meta["val"] = graph.value(source).float()
    node.replace_input_with(source, narrow)
    return narrow


def _check_limits(context: Context) -> None:
    """The limits are checks, as in AWS's PartitionerConfig: a miss is an error and changes no placement."""
    options = context.options
    ops = {node: where for node, where in context.placements.items() if where.place is not Place.LAUNCH}
    sizes = Counter((where.stage, where.place) for where in ops.values())
    share = sum(where.reason in ("", _FORCED) for where in ops.values()) / len(ops) if ops else 1.0
    listed = ", ".join(f"{count} on the {place}" for (_, place), count in sorted(sizes.items()))
    logger.info("%.0f%% of ops are supported, in %d subgraphs: %s", 100 * share, len(sizes), listed)
    on_host = sorted({graph.op_name(node) for node, where in ops.items() if where.reason})
    detail = f"Ops by subgraph: {listed}. On the host: {', '.join(on_host) or 'none'}. "
    detail += "Rewrite those, or relax the option."
    if share < (least := options.model_support_percentage_threshold):
        raise OptionError(
            f"{share:.0%} of ops are supported; model_support_percentage_threshold is {least}. {detail}"
        )
    if len(sizes) > (most := options.max_subgraph_count) > 0:
        raise OptionError(f"The graph has {len(sizes)} subgraphs; max_subgraph_count is {most}. {detail}")
    if sizes and (smallest := min(sizes.values())) < (least := options.min_subgraph_size):
        raise OptionError(f"A subgraph has {smallest} ops; min_subgraph_size is {least}. {detail}")
