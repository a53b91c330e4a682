"""Applies stencils to the last axes of a tensor, one axis after another while a band is in SBUF.

Planes lie on the partitions. Outputs whose stencils differ only by an even shift form a run, which takes one
strided instruction for each tap.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from math import inf, prod
from typing import NamedTuple

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine import patterns
from torch_neuronsim.machine.memory import View

from .bands import Box, Planes, cut, extent, stretch, volume, whole
from .integers import exact
from .loops import Starts, pieces, shared, step_size
from .stencils import Stencil, transposed
from .transpose import LANES

Stencils = Sequence[Sequence[Stencil]]

# With more taps than this, one reduction is quicker than an instruction for each.
_MAX_UNROLLED_TAPS = 3
# Where a pixel is repeated, each copy joins another run. A longer burst is a run by itself.
_OPEN_RUNS = 4
_TILES_PER_STEP = 8
_ALL = slice(None)


class _Run(NamedTuple):
    """Output `outputs[n]` has the stencil `taps`, moved by `n * shift`."""

    outputs: range
    taps: Stencil
    shift: int

    def written(self) -> slice:
        return slice(self.outputs[0], self.outputs[-1] + 1, self.outputs.step)

    def read(self, tile: View, axis: int, source: int) -> View:
        pattern = [(stride, size) for size, stride in tile.dims]
        pattern[axis] = (tile.strides[axis] * self.shift, len(self.outputs))
        return tile.ap(pattern, source * tile.strides[axis])


def _runs(stencils: Sequence[Stencil]) -> list[_Run]:
    alike: dict[Stencil, list[_Run]] = defaultdict(list)
    bursts, singles = [], []
    for stencil, group in itertools.groupby(range(len(stencils)), stencils.__getitem__):
        equal = list(group)
        if len(equal) > _OPEN_RUNS:
            bursts.append(_Run(range(equal[0], equal[-1] + 1), stencil, 0))
        else:
            singles += [(output, stencil) for output in equal]
    for output, stencil in singles:
        first = stencil[0][0] if stencil else 0
        runs = alike[tuple((source - first, weight) for source, weight in stencil)]
        for index in range(max(0, len(runs) - _OPEN_RUNS), len(runs)):
            outputs, taps, shift = runs[index]
            moved = first - (taps[0][0] if taps else 0)
            if len(outputs) == 1 and (moved > 0 or not taps):
                runs[index] = _Run(range(outputs[0], output + 1, output - outputs[0]), taps, moved)
                break
            if len(outputs) > 1 and (output, moved) == (outputs[-1] + outputs.step, shift * len(outputs)):
                runs[index] = _Run(range(outputs[0], output + 1, outputs.step), taps, shift)
                break
        else:
            runs.append(_Run(range(output, output + 1), stencil, 0))
    return bursts + [run for runs in alike.values() for run in runs]


def _hull(stencils: Stencils, box: Box) -> Box:
    """The inputs that a box of outputs draws on."""
    sources = (
        [n for output in span for n, _ in axis[output]] for axis, span in zip(stencils, box, strict=True)
    )
    return tuple(range(min(each), max(each) + 1) if each else range(1) for each in sources)


def _local(stencils: Stencils, box: Box, inputs: Box) -> tuple[tuple[Stencil, ...], ...]:
    """The stencils of a box, as far as they fall in a band and counted from its corner."""
    return tuple(
        tuple(tuple((n - held.start, weight) for n, weight in axis[o] if n in held) for o in span)
        for axis, span, held in zip(stencils, box, inputs, strict=True)
    )


def _boxes(stencils: Stencils, most: int) -> list[Box]:
    """Boxes whose bands fit too. One that has a single output may need its band in parts."""
    pending, boxes = cut(whole([len(axis) for axis in stencils]), most)[::-1], []
    while pending:
        box = pending.pop()
        needed = prod(map(max, extent(box), extent(_hull(stencils, box))))
        if needed <= most or volume(box) == 1:
            boxes.append(box)
        else:
            pending += cut(box, max(1, volume(box) * most // needed))[::-1]
    return boxes


def _tiles(
    outs: Sequence[View], ins: Sequence[View], stencils: Stencils, live: int, positional: bool = False
) -> Iterator[tuple[range, Box, list[Box]]]:
    """Planes, a box of their outputs, and the bands that it reads, in order."""
    if not outs[0].size:
        return
    rank, most = len(stencils), nl.tile_size.total_available_sbuf_size // (4 * live)
    planes, boxes = prod(outs[0].shape[:-rank]), _boxes(stencils, most)
    hulls = {box: _hull(stencils, box) for box in boxes}
    forms: dict[Hashable, int] = {}
    keys = {box: forms.setdefault(_local(stencils, box, hulls[box]), len(forms)) for box in boxes}

    def locate(step: tuple[range, list[Box]]) -> tuple[Hashable, Starts]:
        lanes, group = step
        key: list[Hashable] = [len(lanes), *((box if positional else keys[box]) for box in group)]
        starts = []
        for tensors, places in ((outs, group), (ins, [hulls[box] for box in group])):
            for tensor in tensors:
                located = [Planes.of(tensor, rank).locate(lanes.start, place) for place in places]
                key += [(phase, offset - located[0][1]) for phase, offset in located]
                starts.append((tensor, located[0][1]))
        return tuple(key), starts

    groups = [
        boxes[span.start : span.stop] for span in pieces(len(boxes), step_size(len(boxes), _TILES_PER_STEP))
    ]
    height = step_size(planes, LANES * max(1, _TILES_PER_STEP // len(boxes)), LANES)
    steps = itertools.product(pieces(planes, height), groups)
    for span, group in shared(list(steps), locate):
        for lanes, box in itertools.product(pieces(span, LANES), group):
            yield lanes, box, cut(hulls[box], most)


def _load(tensor: View, lanes: range, box: Box) -> View:
    return Planes.of(tensor, len(box)).load(lanes, box, tensor.dtype)[:, 0]


def _store(tensor: View, lanes: range, box: Box, tile: View) -> None:
    matrix = Planes.of(tensor, len(box)).matrix(box)
    matrix.store(lanes, range(volume(box)), tile.reshape((len(lanes), volume(box))))


def _around(tile: View, axis: int) -> View:
    """[planes, earlier axes, the axis, later axes]."""
    lanes, *sizes = tile.shape
    return tile.reshape((lanes, prod(sizes[:axis]), sizes[axis], prod(sizes[axis + 1 :])))


def _resized(tile: View, axis: int, size: int) -> list[int]:
    return [size if n == axis + 1 else old for n, old in enumerate(tile.shape)]


def apply(out: View, x: View, stencils: Stencils, op: Callable[..., View] = nl.add) -> None:
    """out = the weighted sum over each stencil, or by another `op` its maximum."""
    # Strided passes over the last axis are the slow ones, so they get the smaller tile.
    order = range(len(stencils))[:: 1 if out.size < x.size else -1]
    for lanes, box, bands in _tiles([out], [x], stencils, live=6):
        total = None
        for band in bands:
            tile, local = _load(x, lanes, band), _local(stencils, box, band)
            for axis in order:
                tile = _apply_axis(tile, axis, local[axis], op)
            total = tile if total is None else op(total, tile, nl.float32)
        assert total is not None
        _store(out, lanes, box, total)


def apply_backward(out: View, gradient: View, stencils: Stencils) -> None:
    """The gradient of `apply` with a sum."""
    apply(out, gradient, _transposed(stencils, out))


def _transposed(stencils: Stencils, x: View) -> Stencils:
    return list(map(transposed, stencils, x.shape[-len(stencils) :]))


def _apply_axis(tile: View, axis: int, stencils: Sequence[Stencil], op: Callable[..., View]) -> View:
    if stencils == tuple(((n, 1.0),) for n in range(tile.shape[axis + 1])):
        return tile
    result = nl.ndarray(_resized(tile, axis, len(stencils)), nl.float32)
    for run in _runs(stencils):
        into = _around(result, axis)[:, :, run.written()]
        taps = [(run.read(_around(tile, axis), 2, source), weight) for source, weight in run.taps]
        if not taps:
            nisa.memset(into, 0 if op is nl.add else -inf)
            continue
        (first, weight), *rest = taps
        steps = {later.offset - view.offset for (view, _), (later, _) in itertools.pairwise(taps)}
        is_even = len(steps) == 1 and all(other == weight for _, other in rest)
        if is_even and len(taps) > _MAX_UNROLLED_TAPS:
            window = first.ap([*zip(first.strides, first.shape, strict=True), (*steps, len(taps))])
            nisa.tensor_reduce(into, op, window, 4)
            if weight != 1:
                nisa.activation(into, "copy", into, scale=weight)
        elif rest and all(other == 1 for _, other in taps):
            for count, (view, _) in enumerate(rest):
                nisa.tensor_tensor(into, into if count else first, view, op)
        else:
            nisa.activation(into, "copy", first, scale=weight)
            for view, weight in rest:
                nisa.scalar_tensor_tensor(into, view, nl.multiply, weight, op, into)
    return result


def _positions(lanes: range, box: Box, strides: Sequence[int], start: int) -> View:
    tile = nl.ndarray((len(lanes), *extent(box)), nl.int32)
    nisa.iota(tile, list(zip(strides, extent(box), strict=True)), start, 0)
    return tile


def _keep_greater(best: View, place: View, candidate: View, candidate_place: View) -> None:
    """As in eager, the first of equal values wins, and the last NaN."""
    wins = nl.logical_or(nl.greater(candidate, best), nl.not_equal(candidate, candidate))
    nisa.tensor_copy_predicated(best, candidate, wins)
    nisa.tensor_copy_predicated(place, candidate_place, wins)


def select(out: View | None, indices: View, x: View, stencils: Stencils) -> None:
    """The maximum over each stencil, and its flat position in the plane."""
    shape = x.shape[-len(stencils) :]
    outs = [indices] if out is None else [indices, out]
    for lanes, box, bands in _tiles(outs, [x], stencils, live=12, positional=True):
        found: list[tuple[View, View]] = []
        for band in bands:
            local = _local(stencils, box, band)
            if found and not all(map(any, local)):
                continue
            start = stretch(band, shape).start
            pair = _load(x, lanes, band), _positions(lanes, band, patterns.dense_strides(shape), start)
            for axis in reversed(range(len(stencils))):
                pair = _select_axis(*pair, axis, local[axis])
            found.append(pair)
            if len(found) > 1:
                _keep_greater(*found[0], *found.pop())
        best, place = found[0]
        _store(
            indices, lanes, box, exact("convert", place.reshape((len(lanes), volume(box))), dtype=nl.int64)
        )
        if out is not None:
            _store(out, lanes, box, best)


def _select_axis(values: View, places: View, axis: int, stencils: Sequence[Stencil]) -> tuple[View, View]:
    best, place = (nl.ndarray(_resized(tile, axis, len(stencils)), tile.dtype) for tile in (values, places))
    for run in _runs(stencils):
        into = [_around(tile, axis)[:, :, run.written()] for tile in (best, place)]
        for count, (source, _) in enumerate(run.taps):
            candidate = [run.read(_around(tile, axis), 2, source) for tile in (values, places)]
            if count:
                _keep_greater(*into, *candidate)
            else:
                for dst, src in zip(into, candidate, strict=True):
                    nisa.tensor_copy(dst, src)
        if not run.taps:
            nisa.tensor_copy(into[0], nl.full(into[0].shape, -inf, nl.float32))
            nisa.memset(into[1], 0)
    return best, place


def select_backward(out: View, gradient: View, indices: View, stencils: Stencils) -> None:
    """The gradient of `select`: each place sums the windows that it won."""
    shape, stencils = out.shape[-len(stencils) :], _transposed(stencils, out)
    for lanes, box, bands in _tiles([out], [gradient, indices], stencils, live=12, positional=True):
        total = nl.zeros((len(lanes), *extent(box)), nl.float32)
        # The engines compare in fp32, so positions count from the box's first.
        here = _positions(lanes, box, patterns.dense_strides(shape), 0)
        for band in bands:
            flat = _load(indices, lanes, band).reshape((len(lanes), volume(band)))
            winners = exact("subtract", flat, stretch(box, shape).start, dtype=nl.int32)
            operands = _load(gradient, lanes, band), winners.reshape((len(lanes), *extent(band)))
            links = [
                [(run, source) for run in _runs(axis) for source, _ in run.taps]
                for axis in _local(stencils, box, band)
            ]
            for link in itertools.product(*links):
                values, won = operands
                for axis, (run, source) in enumerate(link, 1):
                    values, won = run.read(values, axis, source), run.read(won, axis, source)
                index = (_ALL, *(run.written() for run, _ in link))
                nisa.tensor_copy_predicated(
                    total[index], nl.add(total[index], values, nl.float32), nl.equal(won, here[index])
                )
        _store(out, lanes, box, total)
