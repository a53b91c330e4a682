"""Which elements of each buffer hold values, exactly."""

from collections.abc import Sequence

import numpy as np

from ..machine import patterns
from ..machine.memory import Argument, Tile, View

# A tensor in HBM with more elements than this counts as wholly written once any of it is.
MAX_TRACKED_ELEMENTS = 1 << 28


class Coverage:
    """A mask has a byte for each byte of a tile, or for each element in HBM. A whole buffer needs none."""

    def __init__(self, arguments: Sequence[View] = ()) -> None:
        self._spans = [patterns.span(view.shape, view.strides) for view in arguments]
        self._masks: dict[Tile | Argument, np.ndarray | None] = {}

    def __contains__(self, buffer: Tile | Argument) -> bool:
        return buffer in self._masks

    def mark(self, view: View) -> None:
        buffer, size = view.buffer, self._size(view.buffer)
        if (view.size * _unit(view) == size and view.is_contiguous()) or size > MAX_TRACKED_ELEMENTS:
            self._masks[buffer] = None
            return
        if buffer not in self._masks:
            self._masks[buffer] = np.zeros(size, np.uint8)
        if (mask := self._masks[buffer]) is not None:
            cells = _cells(mask, view)
            cells[...] = np.iinfo(cells.dtype).max

    def fill(self, buffer: Tile | Argument) -> None:
        self._masks[buffer] = None

    def forget(self, buffer: Tile | Argument) -> None:
        self._masks.pop(buffer, None)

    def clear(self, tile: Tile, partitions: slice, start: int, stop: int) -> None:
        """Unmark a range of bytes in some partitions of a tile that has marks."""
        if (mask := self._masks[tile]) is None:
            mask = self._masks[tile] = np.full(self._size(tile), 0xFF, np.uint8)
        mask.reshape(tile.partitions, -1)[partitions, start:stop] = 0

    def gaps(self, view: View) -> np.ndarray | None:
        """True for each element of the view that is not marked; None if all are."""
        if view.buffer not in self._masks:
            return np.broadcast_to(True, view.shape)
        if (mask := self._masks[view.buffer]) is None:
            return None
        cells = _cells(mask, view)
        marked = np.iinfo(cells.dtype).max
        return None if cells.min(initial=marked) == marked else cells != marked

    def _size(self, buffer: Tile | Argument) -> int:
        if isinstance(buffer, Tile):
            return buffer.partitions * buffer.partition_bytes
        return self._spans[buffer.position]


def _unit(view: View) -> int:
    return view.dtype.itemsize if isinstance(view.buffer, Tile) else 1


def _cells(mask: np.ndarray, view: View) -> np.ndarray:
    unit = _unit(view)
    return np.ndarray(view.shape, f"u{unit}", mask, view.offset * unit, [n * unit for n in view.strides])
