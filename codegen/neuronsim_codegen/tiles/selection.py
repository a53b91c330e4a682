"""The one form that every gather and scatter takes: elements of a table, paired with values by indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import torch_neuronsim.nki.language as nl
from torch_neuronsim.kernel.builder import at_least_1d
from torch_neuronsim.machine.memory import View

from .copies import along
from .integers import exact
from .iteration import elements

Indices = Sequence[View | None]


class Selection(NamedTuple):
    """values[k..., p...] goes with table[k..., indices[0][k..., p...], indices[1][k..., p...], ...].

    The k axes are kept, and the p axes picked. Every index has the shape of `values`, by broadcasting.
    A negative index counts from the end if `wrap`, and is otherwise out of range.
    """

    table: View
    indices: Sequence[View]
    values: View
    wrap: bool

    @classmethod
    def subscript(cls, table: View, indices: Indices, values: View, wrap: bool) -> Selection:
        """As in table[indices], to whose shape the values are broadcast."""
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        axes, kept = list(given), [axis for axis in range(table.ndim) if axis not in given]
        picked, rest = (
            np.broadcast_shapes(*(x.shape for x in given.values())),
            [table.shape[axis] for axis in kept],
        )
        # The indices' axes stand where the indexed ones did if those are neighbours, and otherwise first.
        first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        while values.ndim > len(rest) + len(picked):
            values = values[0]
        values = nl.broadcast_to(values, [*rest[:first], *picked, *rest[first:]])
        values = to_back(values, range(first, first + len(picked)))
        return cls(
            to_back(table, axes), [nl.broadcast_to(x, values.shape) for x in given.values()], values, wrap
        )

    @classmethod
    def along_axis(cls, table: View, axis: int, index: View, values: View) -> Selection:
        """As in torch.gather and torch.scatter, where the other tensors may be larger than the index."""
        table, index, values = map(at_least_1d, (table, index, values))
        axis %= index.ndim
        for other, size in enumerate(index.shape):
            values = along(values, other, slice(size))
            table = table if other == axis else along(table, other, slice(size))
        return cls(to_back(table, [axis]), [to_back(index, [axis])], to_back(values, [axis]), wrap=False)

    @property
    def kept(self) -> int:
        return self.table.ndim - len(self.indices)

    @property
    def whole_axes(self) -> list[int]:
        """The kept axes along which no index varies, in the table's order in memory."""
        same = [
            axis
            for axis in range(self.kept)
            if self.table.shape[axis] == 1 or not any(index.strides[axis] for index in self.indices)
        ]
        return sorted(same, key=lambda axis: -self.table.strides[axis])

    def flat_index(self, steps: Sequence[int]) -> tuple[View, bool]:
        """The sum of each index times its step, and whether it may be negative. Several are checked here."""
        if list(steps) == [1]:
            return self.indices[0], self.wrap
        shape = self.values.shape
        varies = [any(index.strides[axis] for index in self.indices) for axis in range(len(shape))]
        distinct = tuple(slice(None if each else 1) for each in varies)
        indices = [index[distinct] for index in self.indices]
        flat = nl.ndarray(indices[0].shape, nl.int32, nl.hbm)
        for tile in elements([*indices, flat], live=5):
            total = None
            for index, size, step in zip(indices, self.table.shape[self.kept :], steps, strict=True):
                term = checked(tile.load(index), size, self.wrap)
                term = term if step == 1 else exact("multiply", term, step)
                total = term if total is None else exact("add", total, term)
            assert total is not None
            tile.store(flat, total)
        return nl.broadcast_to(flat, shape), False

    def in_two_stages(self, scratch: Callable[[Sequence[int]], View]) -> tuple[Selection, ...]:
        """A gather of whole rows and then one within them, if the last index alone varies along the last axis."""
        *others, last = self.indices
        table, values, kept = self.table, self.values, self.kept
        if not others or values.ndim == kept or any(index.strides[-1] for index in others):
            return ()
        rows = scratch((*values.shape[:-1], table.shape[-1]))
        order = [*range(kept), rows.ndim - 1, *range(kept, rows.ndim - 1)]
        spread = [nl.broadcast_to(along(index, -1, slice(1)), rows.shape).permute(order) for index in others]
        first = Selection(to_back(table, range(kept, table.ndim - 1)), spread, rows.permute(order), self.wrap)
        return first, Selection(rows, [last], values, self.wrap)

    def is_empty(self) -> bool:
        """Whether there is nothing to move. Any index into an empty axis is an error when it runs."""
        if self.values.size and not self.table.size:
            checked(nl.load(self.indices[0].ap([(0, 1), (0, 1)])), 0, wrap=False)
        return not (self.values.size and self.table.size)


def checked(index: View, size: int, wrap: bool) -> View:
    """A tile of indices as the hardware takes them. One out of range is an error when it runs."""
    return exact("check_index", index, -size * wrap, size, dtype=nl.int32)


def addressable(index: View, size: int, wrap: bool) -> View:
    """The same for an instruction that checks the range itself."""
    return index if index.dtype is nl.int32 and not wrap else checked(index, size, wrap)


def positions(shape: Sequence[int], axis: int, backwards: bool = False) -> View:
    """A tensor in HBM that holds each element's own coordinate along an axis."""
    line = nl.ndarray((shape[axis],), nl.int32, nl.hbm)
    for tile in elements([line], live=2):
        count = tile.flat_index(nl.int32)
        tile.store(line, exact("subtract", shape[axis] - 1, count) if backwards else count)
    return line.ap([(int(other == axis), size) for other, size in enumerate(shape)])


def to_back(tensor: View, axes: Sequence[int]) -> View:
    return tensor.permute([*(axis for axis in range(tensor.ndim) if axis not in axes), *axes])
