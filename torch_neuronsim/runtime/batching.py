"""Runs the regions of many small calls as one program, so that each distinct call is compiled only once.

update(a); update(b); update(c)   ->   one start of the core, with the launches of all three
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from .._torch.graph_breaks import EagerOpObserver
from ..compiler.context import Place
from ..compiler.dump import Dump
from ..compiler.plan import LaunchSpec, Plan, Region, TensorSpec
from ..compiler.sizes import Bindings
from ..compiler.toolchain import Toolchain
from ..lru import LRUCache
from . import hbm
from .regions import RegionRunner


class _Deferred(NamedTuple):
    region: Region
    inputs: list[Any]
    toolchain: Toolchain
    dump: Dump
    dry: bool


_batch: ContextVar[list[_Deferred] | None] = ContextVar("batch", default=None)
_runners: LRUCache[Hashable, RegionRunner] = LRUCache(64)


@contextmanager
def one_program() -> Iterator[None]:
    """Compiled calls that only write in place take effect as the block ends, and not at all if it raises.

    They must have the same options, and none may touch what another writes.
    """
    token = _batch.set(batch := list[_Deferred]())
    try:
        yield
    finally:
        _batch.reset(token)
    if batch:
        regions, (_, _, toolchain, dump, dry) = tuple(each.region for each in batch), batch[0]
        runner = _runners.get(regions, lambda: RegionRunner(_joined(regions), 0, toolchain, dump, None))
        slots = dict(enumerate(value for each in batch for value in each.inputs))
        with EagerOpObserver.paused(), toolchain.observed("inference"), hbm.on_device():
            hbm.call(runner, lambda: runner.run(slots, Bindings({}), dry, is_backward=False))


def defer(
    plan: Plan, region: Region, slots: dict[int, Any], toolchain: Toolchain, dump: Dump, dry: bool
) -> bool:
    """Whether the region has joined a batch. It may if one is open, and nothing in its plan waits for it."""
    if (batch := _batch.get()) is None or region is not plan.steps[-1] or region.outputs or region.symbols:
        return False
    if region.place is not Place.DEVICE or not all(isinstance(each, LaunchSpec) for each in region.body):
        return False
    specs = (region.tensors[buffer] for buffer in region.inputs)
    batch.append(
        _Deferred(region, [slots[x.slot] for x in specs if x.slot is not None], toolchain, dump, dry)
    )
    return True


def _joined(regions: Sequence[Region]) -> Region:
    """Its inputs are in the first slots."""
    tensors, launches, inputs = list[TensorSpec](), list[LaunchSpec](), list[int]()
    for region in regions:
        first, slots = len(tensors), {buffer: n for n, buffer in enumerate(region.inputs, len(inputs))}
        tensors += [spec._replace(slot=slots.get(n), recipe=None) for n, spec in enumerate(region.tensors)]
        inputs += [first + buffer for buffer in region.inputs]
        launches += [
            launch._replace(tensors=tuple((first + buffer, layout) for buffer, layout in launch.tensors))
            for launch in region.launches
        ]
    return Region(Place.DEVICE, tensors, launches, inputs, [])
