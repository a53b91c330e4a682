"""Orders a region's fused groups, and has a kernel generated for each."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch.fx import Node

from . import graph
from .context import Context
from .iteration_space import canonical
from .plan import ControlFlow, Group, KernelCall
from .toposort import toposort

aten = torch.ops.aten


class Scheduled(NamedTuple):
    group: Group
    call: KernelCall | ControlFlow


def schedule(
    nodes: list[Node], needs: dict[Node, set[Node]], live_after: set[Node], context: Context
) -> list[Scheduled]:
    """Kernels for a region's ops. `live_after` are the results that something beyond the region reads.

    Groups are generated last to first, so that a result which its readers turn out not to load, such as
    a constant, is never stored.
    """
    wanted, done = set(live_after), []
    for members in reversed(_ordered_groups(nodes, needs, context)):
        stored = [result for node in members for result in graph.results(node) if result in wanted and result]
        writes = [result for result in stored if not graph.is_empty(graph.value(result))]
        if writes or any(node.is_impure() for node in members):
            group = Group(members, stored)
            generate = context.toolchain.hook.neuronsim_generate_kernel
            call = context.control_flow.get(members[0]) or generate(group=group, context=context)
            wanted.update(memory for memory, _ in call.tensors)
            done.append(Scheduled(group, call))
    return done[::-1]


def _ordered_groups(nodes: list[Node], needs: dict[Node, set[Node]], context: Context) -> list[list[Node]]:
    """Groups in an order that respects their needs, and is otherwise that of their last ops."""
    by_number: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        by_number[context.groups.get(node, node)].append(node)
    position = {node: index for index, node in enumerate(nodes)}
    groups = {position[members[-1]]: members for members in by_number.values()}
    key = {node: last for last, members in groups.items() for node in members}
    waiting = {
        last: {key[n] for node in members for n in needs[node] if n in key} - {last}
        for last, members in groups.items()
    }
    return [groups[last] for last in toposort(waiting)]


def write_in_place(kernels: list[Scheduled], live_after: set[Node], context: Context) -> dict[Node, Node]:
    """Let results take the memory of the input that they are copied to, and drop those copies.

        new = index_put(cache, ...);  copy_(cache, new)   ->   cache[rows] = ...

    Returns the input whose memory each such result now has.
    """
    reused: dict[Node, Node] = {}
    for final in list(kernels):
        copy = final.group.nodes[0]
        if copy.target is not aten.copy_.default:
            continue
        destination, source = copy.all_input_nodes[0], copy.all_input_nodes[-1]
        memory, result = graph.base_of(destination), graph.base_of(source)
        writer = next((n for n, each in enumerate(kernels) if result in each.group.stored), None)
        is_free = result not in live_after and result not in reused
        if writer is None or not is_free or not _same_offsets(destination, source, context):
            continue
        later = [each for each in kernels[writer + 1 :] if each is not final]
        call = kernels[writer].call
        written = {layout for base, layout in call.tensors if base is result}
        read = {layout for base, layout in call.tensors if base is memory}
        if any(base is memory for each in later for base, _ in each.call.tensors):
            continue
        if not read or (memory in call.overwritable and read == written):
            reused[result] = memory
            kernels.remove(final)
    return reused


def _same_offsets(destination: Node, source: Node, context: Context) -> bool:
    """Whether the copy takes every element of the source's base to the same offset in the destination."""
    into, out_of = graph.layout(destination), graph.layout(source)
    return (
        context.storage_dtype(destination) is context.storage_dtype(source)
        and into.shape == out_of.shape
        and canonical(into) == canonical(out_of)
        and canonical(out_of) == canonical(graph.layout(graph.base_of(source)))
    )
