"""Gathers and scatters by indirect DMA, which moves one run of elements for each partition."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine import patterns
from torch_neuronsim.machine.dtypes import DType
from torch_neuronsim.machine.memory import Rows, View

from .integers import exact
from .loops import Starts, ceil_div, pieces, shared, target
from .matrix import Matrix
from .selection import Selection, addressable, positions, to_back
from .transpose import LANES, panels

_RUN_ELEMENTS = 4096
_TILES_PER_STEP = 16


class _Transfer(NamedTuple):
    """A window on the values, each partition's row of the table, and the parts of those rows that match it."""

    values: Matrix
    rows: range
    columns: range
    row: View
    parts: list[tuple[slice, Rows]]

    def read_table(self) -> View:
        tile = nl.ndarray((len(self.rows), len(self.columns)), self.values.tensor.dtype)
        for part, source in self.parts:
            nisa.dma_copy(tile[:, part], source)
        return tile


def gather(selection: Selection) -> None:
    for each in _transfers(selection, _RUN_ELEMENTS):
        each.values.store(each.rows, each.columns, each.read_table())


def gather_ns(selection: Selection) -> float:
    """A rough cost, by which to choose between this and a gather on chip."""
    run = patterns.coalesce(selection.table.dims[axis] for axis in selection.whole_axes)
    width = math.prod(size for size, _ in run)
    length = run[-1][0] if run and run[-1][1] == 1 else 1
    tile_ns = target().dma_issue_ns + width // length * run_ns(length, selection.table.dtype)
    return ceil_div(selection.values.size // width, LANES) * tile_ns


def run_ns(length: int, dtype: DType) -> float:
    """The time to move one run of elements for every partition."""
    chip = target()
    return 8 * max(chip.dma_descriptor_ns, length * dtype.itemsize / chip.dma_engine_bytes_per_ns)


def scatter(selection: Selection, op: str | None = None) -> None:
    """Write the values to the table, or combine them with it by add, multiply, maximum or minimum.

    Of the values written to one place, the last stays.
    """
    if selection.is_empty():
        return
    dtype = selection.table.dtype
    by_dma = op is None or (op == "add" and dtype.is_float)
    combiner = None if op is None or by_dma else _Combiner(op, dtype)
    for each in _transfers(selection, _RUN_ELEMENTS if by_dma else _Combiner.WIDTH):
        tile = each.values.load(each.rows, each.columns, dtype)
        if combiner:
            tile = combiner.apply(each.read_table(), combiner.running(tile, each.row))
        for part, destination in each.parts:
            if op and by_dma:
                nisa.dma_compute(destination, [destination, tile[:, part]], nl.add, unique_indices=False)
            else:
                nisa.dma_copy(destination, tile[:, part])


def identity(op: str, dtype: DType) -> float:
    """The value that leaves any other unchanged."""
    if op in ("add", "multiply"):
        return int(op == "multiply")
    if dtype.is_float:
        return math.inf if op == "minimum" else -math.inf
    bits = 1 if dtype is nl.bool_ else 8 * dtype.itemsize
    least = -(1 << bits - 1) if dtype.storage.is_signed else 0
    return least + (1 << bits) - 1 if op == "minimum" else least


class _Combiner:
    """DMA only adds, and only in fp32. For anything else, the partitions that share a row are reduced first."""

    WIDTH = 1024

    def __init__(self, op: str, dtype: DType) -> None:
        self._op = {"add": "maximum"}.get(op, op) if dtype is nl.bool_ else op
        # Partitions reach each other through HBM. The row past the last ends every chain.
        self._values = nl.ndarray((LANES + 1, self.WIDTH), dtype, nl.hbm)
        self._links = nl.ndarray((LANES + 1, 1), nl.int32, nl.hbm)
        nl.store(self._values[LANES:], nl.full((1, self.WIDTH), identity(self._op, dtype), dtype))
        nl.store(self._links[LANES:], nl.full((1, 1), LANES, nl.int32))

    def apply(self, x: View, y: View) -> View:
        return getattr(nl, self._op)(x, y) if x.dtype.is_float else exact(self._op, x, y)

    def running(self, tile: View, row: View) -> View:
        """Each partition reduced with all earlier ones that have its row, by doubling the reach of its link."""
        link = self._previous(row)
        for _ in range((tile.shape[0] - 1).bit_length()):
            tile = self.apply(_follow(link, tile, self._values), tile)
            link = _follow(link, link, self._links)
        return tile

    def _previous(self, row: View) -> View:
        count = row.shape[0]
        nl.store(self._links[:count], row)
        same = exact("equal", nl.load(self._links.ap([(0, count), (1, count)])), row, dtype=nl.float32)
        number, earlier = (nl.ndarray((count, count), nl.float32) for _ in range(2))
        nisa.iota(number, [[1, count]], 1)
        nisa.affine_select(earlier, [[-1, count]], 1, nl.multiply(same, number), 0.0, nl.greater)
        latest = nl.max(earlier, 1, keepdims=True)
        return nl.where(nl.greater(latest, 0), nl.subtract(latest, 1), LANES, nl.int32)


def _follow(link: View, tile: View, scratch: View) -> View:
    """result[p] = tile[link[p]]."""
    scratch = scratch[:, : tile.shape[1]]
    nl.store(scratch[: tile.shape[0]], tile)
    result = nl.ndarray(tile.shape, tile.dtype)
    nisa.dma_copy(result, scratch.vector_select(0, link))
    return result


def _transfers(selection: Selection, widest: int) -> Iterator[_Transfer]:
    table, indices, values, wrap = selection
    whole = selection.whole_axes
    # A kept axis along which an index varies is indexed too, by its own coordinate.
    own = [positions(values.shape, axis) for axis in range(selection.kept) if axis not in whole]
    front = [axis for axis in range(table.ndim) if axis not in whole]
    unit = math.gcd(*(table.strides[axis] for axis in front)) or 1
    steps = [table.strides[axis] // unit for axis in front]
    reach = patterns.span([table.shape[axis] for axis in front], steps)
    indexed = Selection(table.permute([*whole, *front]), [*own, *indices], values, wrap)
    flat, wrap = indexed.flat_index(steps)
    flat = flat[tuple(0 if axis in whole else slice(None) for axis in range(flat.ndim))]

    run = patterns.coalesce(table.dims[axis] for axis in whole)
    width = math.prod(size for size, _ in run)
    matrix, index, parts = Matrix.of(to_back(values, whole), width), Matrix.of(flat, 1), pieces(width, widest)

    def locate(step: range) -> tuple[Hashable, Starts]:
        phase, offset = matrix.locate(step.start, 0)
        index_phase, index_offset = index.locate(step.start, 0)
        return (len(step), phase, index_phase), [(table, 0), (values, offset), (flat, index_offset)]

    for step in shared(_steps(flat.shape, LANES * ceil_div(_TILES_PER_STEP, len(parts))), locate):
        for span, height in panels(len(step)):
            panel = step[nl.ds(span.start * LANES, len(span) * height)]
            found = addressable(index.load_folded(panel, range(1), flat.dtype), reach, wrap)
            for number, rows in enumerate(pieces(panel, LANES)):
                row = found[:, number]
                for part in parts:
                    boxes, left = [], 0
                    for count, offset, box in patterns.boxes(run, part.start, part.stop):
                        pattern = [(unit, reach), *((stride, size) for size, stride in box)]
                        boxes.append((nl.ds(left, count), table.ap(pattern, offset).vector_select(0, row)))
                        left += count
                    yield _Transfer(matrix, rows, part, row, boxes)


def _steps(shape: Sequence[int], longest: int) -> list[range]:
    """The elements in steps that start on the boundaries of inner axes, so that most of them are alike."""
    total = math.prod(shape)
    inner = next(n for axis in range(len(shape) + 1) if (n := math.prod(shape[axis:])) <= longest)
    return pieces(total, longest // inner * inner)
