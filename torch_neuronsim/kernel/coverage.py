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
        self._taints: dict[Tile | Argument, np.ndarray] = {}

    def __contains__(self, buffer: Tile | Argument) -> bool:
        return buffer in self._masks

    def mark(self, view: View) -> None:
        buffer, size = view.storage, self._size(view.storage)
        if (view.size * _unit(view) == size and view.is_contiguous()) or size > MAX_TRACKED_ELEMENTS:
            self._masks[buffer] = None
            return
        if buffer not in self._masks:
            self._masks[buffer] = np.zeros(size, np.uint8)
        if (mask := self._masks[buffer]) is not None:
            cells = _cells(mask, _unordered(view))
            cells[...] = np.iinfo(cells.dtype).max

    def fill(self, buffer: Tile | Argument) -> None:
        self._masks[buffer] = None

    def forget(self, buffer: Tile | Argument) -> None:
        self._masks.pop(buffer, None)
        self._taints.pop(buffer, None)

    def clear(self, tile: Tile, partitions: slice, start: int, stop: int) -> bool:
        """Unmark a range of bytes in some partitions of a tile that has marks, and say if any was marked."""
        cleared = self._mask(tile).reshape(tile.partitions, -1)[partitions, start:stop]
        was_marked = bool(cleared.any())
        cleared[...] = 0
        return was_marked

    def taint(self, view: View, taint: np.ndarray) -> None:
        """Unmark the elements of a marked view whose taint is not 0, and keep it for them."""
        if (size := self._size(view.storage)) <= MAX_TRACKED_ELEMENTS:
            np.copyto(_cells(self._mask(view.storage), view), 0, where=taint != 0)
            if view.storage not in self._taints:
                self._taints[view.storage] = np.zeros(size, np.uint16)
            self._taint_cells(view)[...] = taint

    def taints(self, view: View, gaps: np.ndarray) -> np.ndarray:
        """The taint of each of the view's gaps, which is 0 if nothing was ever written there."""
        return (
            self._taint_cells(view) * gaps
            if view.storage in self._taints
            else np.zeros(view.shape, np.uint16)
        )

    def gaps(self, view: View) -> np.ndarray | None:
        """True for each element of the view of which no byte is marked; None if there is none."""
        if view.storage not in self._masks:
            return np.broadcast_to(True, view.shape)
        if (mask := self._masks[view.storage]) is None:
            return None
        return None if _cells(mask, _unordered(view)).min(initial=1) else _cells(mask, view) == 0

    def _mask(self, buffer: Tile | Argument) -> np.ndarray:
        if (mask := self._masks[buffer]) is None:
            mask = self._masks[buffer] = np.full(self._size(buffer), 0xFF, np.uint8)
        return mask

    def _taint_cells(self, view: View) -> np.ndarray:
        step = 2 * _unit(view)
        strides = [n * step for n in view.strides]
        return np.ndarray(view.shape, np.uint16, self._taints[view.storage], view.offset * step, strides)

    def _size(self, buffer: Tile | Argument) -> int:
        if isinstance(buffer, Tile):
            return buffer.partitions * buffer.partition_bytes
        return self._spans[buffer.position]


def _unordered(view: View) -> View:
    return view if isinstance(view.storage, Tile) else view.footprint()


def _unit(view: View) -> int:
    return view.dtype.itemsize if isinstance(view.storage, Tile) else 1


def _cells(mask: np.ndarray, view: View) -> np.ndarray:
    unit = _unit(view)
    return np.ndarray(view.shape, f"u{unit}", mask, view.offset * unit, [n * unit for n in view.strides])
