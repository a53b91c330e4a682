"""Joins small loads that step evenly through one tensor, as those of successive heads do.

    a = load(x[:, 0:64]);  ...;  b = load(x[:, 64:128])   ->   t = load(x[:, 0:128]);  a, b = t[:, 0], t[:, 1]

Such a load costs the time to issue it and not that of its bytes. Loads of the very same elements become one.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from torch_neuronsim.compiler.context import BlockContext
from torch_neuronsim.machine.isa.dma import DmaCopy
from torch_neuronsim.machine.memory import Argument, Memory, Tile, View
from torch_neuronsim.machine.program import Block, peak_bytes
from torch_neuronsim.machine.targets import Target
from torch_neuronsim.machine.verify import capacity

from .uses import Uses

_MERGED_BYTES = 2048
_LONGEST_RUN = 8


class _Loaded(NamedTuple):
    """A tile that only these loads write."""

    tile: Tile
    loads: list[DmaCopy]

    @property
    def start(self) -> int:
        return self.loads[0].src.offset


def merge_loads(block: Block, context: BlockContext) -> None:
    alike = [each for each in _alike(block, context.target).values() if len(each) > 1]
    if not alike:
        return
    in_sbuf = {tile: span for tile, span in block.lifetimes().items() if tile.memory is Memory.SBUF}
    needed = peak_bytes(in_sbuf, lambda tile: tile.partition_bytes)[0] + 2 * _MERGED_BYTES * len(alike)
    if needed > capacity(Memory.SBUF, context.target, block) // 2:
        return
    slots: dict[object, tuple[Tile, int]] = {}
    dropped: set[object] = set()
    runs = [run for each in alike for run in _runs(each)]
    for first, *rest in runs:
        count = 1 + len(rest) if rest[0].start > first.start else 1
        merged = Tile(Memory.SBUF, first.tile.partitions, count * first.tile.partition_bytes)
        slots.update({each.tile: (merged, number % count) for number, each in enumerate((first, *rest))})
        dropped.update(load for each in rest for load in each.loads)
    block.instructions[:] = [each for each in block.instructions if each not in dropped]
    for instruction in block.instructions:
        for role, view in instruction.operands():
            if view.storage in slots:
                setattr(instruction, role.name, _in_slot(view, *slots[view.storage]))
    for first, *rest in runs:
        for load in first.loads if rest[0].start > first.start else ():
            slot_size = first.tile.partition_bytes // load.dst.dtype.itemsize
            load.dst = _repeated(load.dst, 1 + len(rest), slot_size)
            load.src = _repeated(load.src, 1 + len(rest), rest[0].start - first.start)


def _alike(block: Block, target: Target) -> dict[Hashable, list[_Loaded]]:
    """The tiles that small loads fill, by all that is said of those loads but where they start."""
    uses = Uses(block)
    found: dict[Hashable, list[_Loaded]] = defaultdict(list)
    for tile, writers in list(uses.writers.items()):
        loads = [each for each in map(block.instructions.__getitem__, writers) if isinstance(each, DmaCopy)]
        if not isinstance(tile, Tile) or tile.resident or len(loads) < len(writers):
            continue
        if 2 * tile.partition_bytes > _MERGED_BYTES:
            continue
        if all(_is_small(load, target) and not uses.writers[load.src.storage] for load in loads):
            start = loads[0].src.offset
            sources = [(x.src.storage, x.src.dims, x.src.offset - start) for x in loads]
            places = [(x.dst.dtype, x.dst.dims, x.dst.offset) for x in loads]
            found[tile.partitions, tile.partition_bytes, *sources, *places].append(_Loaded(tile, loads))
    return found


def _is_small(load: DmaCopy, target: Target) -> bool:
    by_partition = isinstance(load.src.storage, Argument) and load.src.shape[:1] == load.dst.shape[:1]
    return load.mergeable and by_partition and load.transfer_ns(target) < target.dma_issue_ns


def _runs(alike: list[_Loaded]) -> Iterator[list[_Loaded]]:
    """Neighbours whose starts advance by one distance, which may be zero."""
    first = 0
    while first + 1 < len(alike):
        distance, stop = alike[first + 1].start - alike[first].start, first + 1
        fitting = _MERGED_BYTES // alike[first].tile.partition_bytes if distance else _LONGEST_RUN
        end = min(len(alike), first + min(_LONGEST_RUN, fitting))
        while stop < end and alike[stop].start - alike[stop - 1].start == distance >= 0:
            stop += 1
        if stop > first + 1:
            yield alike[first:stop]
        first = stop


def _in_slot(view: View, merged: Tile, number: int) -> View:
    pitch, wide = view.pitch, merged.partition_bytes // view.dtype.itemsize
    partition, within = divmod(view.offset, pitch)
    return View(
        merged, view.dtype, view.shape, (wide, *view.strides[1:]), partition * wide + number * pitch + within
    )


def _repeated(view: View, count: int, stride: int) -> View:
    first, *rest = zip(view.strides, view.shape, strict=True)
    return view.ap([first, (stride, count), *rest])
