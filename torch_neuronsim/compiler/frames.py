"""Whether ops can share one loop over rows and columns, and how each one's elements map onto it.

A kernel walks a matrix in row-major order. Each op lays its own shape over that walk, so reshapes between
ops cost nothing. An op can use another's result without a trip through HBM if the pattern by which it
reads that result, along the walk, is the pattern by which the other would write it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from . import graph
from .context import Context
from .graph import Layout
from .lowering import Kind
from .sizes import Size, normal, product


class Frame(NamedTuple):
    """An op's shape, its axes from outermost to innermost, and how many steps each element lasts.

    An op with one element for each row, such as the one after a sum, lasts for all the columns.
    """

    shape: tuple[Size, ...]
    order: tuple[int, ...]
    repeat: Size = 1
    # The axes that lie along a row, for an op that has such.
    row_axes: tuple[int, ...] = ()

    def reading(self, layout: Layout) -> Layout:
        """An input, broadcast to the op's shape, as the walk meets its elements."""
        missing = len(self.shape) - len(layout.shape)
        strides = [0] * missing + [
            0 if n == 1 else s for n, s in zip(layout.shape, layout.strides, strict=True)
        ]
        walked = Layout(
            tuple(self.shape[a] for a in self.order), tuple(strides[a] for a in self.order), layout.offset
        )
        return _lasting(walked, self.repeat)

    def writing(self, layout: Layout, columns: Size | None) -> Layout:
        """A result, as the walk meets its elements."""
        # Unequal shapes prove nothing: a size that is guarded to be 1 may stand as 1 in the result alone.
        is_per_row = layout.shape != self.shape and (
            len(layout.shape) != len(self.shape) or all(layout.shape[axis] == 1 for axis in self.row_axes)
        )
        return _lasting(layout, columns) if is_per_row else self.reading(layout)


def _lasting(layout: Layout, repeat: Size) -> Layout:
    return layout if repeat == 1 else Layout((*layout.shape, repeat), (*layout.strides, 0), layout.offset)


def canonical(layout: Layout) -> Layout:
    """The fewest axes that visit the same elements in the same order."""
    shape: list[Size] = []
    strides: list[Size] = []
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if size == 1:
            continue
        if strides and strides[-1] == normal(size * stride):
            shape[-1], strides[-1] = normal(shape[-1] * size), normal(stride)
        else:
            shape.append(normal(size))
            strides.append(normal(stride))
    return Layout(tuple(shape), tuple(strides), layout.offset)


@dataclass
class Walk:
    """The frames of a group's ops. `columns` is None if every op is pointwise, and any width will do."""

    frames: dict[Node, Frame]
    columns: Size | None

    def reading(self, node: Node, source: Node) -> Layout:
        return self.frames[node].reading(graph.layout(source))

    def writing(self, result: Node) -> Layout:
        return self.frames[graph.producer(result)].writing(graph.layout(result), self.columns)

    def aligned(self, node: Node, source: Node) -> bool:
        return canonical(self.reading(node, source)) == canonical(self.writing(graph.owner(source)))


def find_walk(nodes: Sequence[Node], context: Context) -> Walk | None:
    """One walk that serves all the nodes, or None."""
    members = set(nodes)
    edges: dict[Node, list[tuple[Node, Node]]] = {node: [] for node in nodes}
    for node in nodes:
        for source in filter(graph.is_tensor, node.all_input_nodes):
            if graph.producer(source) in members:
                edges[node].append((node, source))
                edges[graph.producer(source)].append((node, source))
    fixed = {node: _fixed_frame(node, context) for node in nodes if context.lowering(node).axes}
    widths = {columns for _, columns in fixed.values()}
    if len(widths) > 1:
        return None
    anchor = next(iter(fixed), nodes[-1])
    starts = [fixed[anchor][0]] if fixed else _plain_frames(anchor, [], context)
    for start in starts:
        walk = Walk({anchor: start}, next(iter(widths), None))
        if _spread(walk, edges, {node: frame for node, (frame, _) in fixed.items()}, context):
            return walk
    return None


def _spread(
    walk: Walk, edges: dict[Node, list[tuple[Node, Node]]], fixed: dict[Node, Frame], context: Context
) -> bool:
    """Give frames to the neighbours of framed nodes until all have one."""
    frames = walk.frames
    steps = product(next(iter(frames.values())).shape)
    pending = list(frames)
    for known in pending:
        for node in (end for reader, source in edges[known] for end in (reader, graph.producer(source))):
            if node in frames:
                continue
            for frame in [fixed[node]] if node in fixed else _candidates(node, walk, steps, context):
                frames[node] = frame
                settled = [(r, s) for r, s in edges[node] if r in frames and graph.producer(s) in frames]
                if product((*frame.shape, frame.repeat)) == steps and all(walk.aligned(*e) for e in settled):
                    break
            else:
                return False
            pending.append(node)
    return len(frames) == len(edges)


def _fixed_frame(node: Node, context: Context) -> tuple[Frame, Size]:
    lowering = context.lowering(node)
    assert lowering.axes is not None
    shape = graph.layout(graph.first_input(node) if lowering.kind is Kind.REDUCTION else node).shape
    axes = sorted({axis % len(shape) for axis in lowering.axes(node)}) if shape else []
    order = (*(axis for axis in range(len(shape)) if axis not in axes), *axes)
    return Frame(shape, order, row_axes=tuple(axes)), product(shape[axis] for axis in axes)


def _plain_frames(node: Node, orders: list[tuple[int, ...]], context: Context) -> list[Frame]:
    """Frames for a pointwise op: in the order of its result's memory, its own order, or another op's."""
    shape, strides, _ = graph.layout(node)
    hint = context.shape_env.guarding_hint_or_throw if context.shape_env else int
    by_memory = tuple(sorted(range(len(shape)), key=lambda axis: -hint(strides[axis])))
    choices = (by_memory, tuple(range(len(shape))), *(order for order in orders if len(order) == len(shape)))
    return [Frame(shape, order) for order in dict.fromkeys(choices)]


def _candidates(node: Node, walk: Walk, steps: Size, context: Context) -> Iterator[Frame]:
    for frame in _plain_frames(node, [frame.order for frame in walk.frames.values()], context):
        sizes = [frame.shape[axis] for axis in frame.order]
        if walk.columns is None:
            yield frame
        elif product(sizes) != steps:
            yield frame._replace(repeat=walk.columns)
        elif any(product(sizes[cut:]) == walk.columns for cut in range(len(sizes) + 1)):
            yield frame
