"""The cost of an instruction in whole picoseconds, for both the scheduler and the timeline."""

import enum
from typing import NamedTuple

from .instruction import Engine, Instruction
from .isa.dma import Transfer
from .memory import Memory, View
from .targets import Target

# On v2 a port falls to half its rate when neighbours are further apart than this.
_NEAR_STRIDE_BYTES = 16


class Queue(enum.IntEnum):
    """Each engine has one in-order queue. DMA has several, so that a load need not wait behind a store."""

    TENSOR = 0
    VECTOR = 1
    SCALAR = 2
    GPSIMD = 3
    LOAD = 4
    PREFETCH = 5
    STORE = 6


class SharedResource(enum.IntEnum):
    """Hardware that serves one queue at a time."""

    DESCRIPTORS = 0
    DMA_ENGINES = 1
    SBUF_PORT = 2  # of Vector and GpSimd, on v2
    PSUM_PORT = 3  # of Vector and Scalar, on v2


class Cost(NamedTuple):
    """`latency` runs from the end of the `busy` time until another instruction can read the result."""

    queue: Queue
    busy: int
    latency: int
    ports: tuple[SharedResource, ...] = ()


def picoseconds(nanoseconds: float) -> int:
    return round(nanoseconds * 1000)


def cost(instruction: Instruction, target: Target) -> Cost:
    views = [view for _, view in instruction.operands()]
    if isinstance(instruction, Transfer):
        load_queue = Queue.PREFETCH if instruction.prefetch else Queue.LOAD
        queue = Queue.STORE if views[0].memory is Memory.HBM else load_queue
        return Cost(
            queue, picoseconds(instruction.transfer_ns(target)), picoseconds(instruction.latency_ns(target))
        )
    engine, cycles = instruction.engine, instruction.cycles(target)
    ghz = getattr(target, f"{engine}_ghz")
    latency = target.tensor_latency_ns if engine == Engine.tensor else target.lane_latency_cycles / ghz
    ports = []
    if target.generation < 3:
        if engine in (Engine.vector, Engine.gpsimd) and any(view.memory is Memory.SBUF for view in views):
            ports.append(SharedResource.SBUF_PORT)
        if engine in (Engine.vector, Engine.scalar) and any(view.memory is Memory.PSUM for view in views):
            ports.append(SharedResource.PSUM_PORT)
        cycles = max([cycles, *(2 * view.free_size for view in views if _is_far_strided(view))])
    return Cost(Queue[engine.upper()], picoseconds(cycles / ghz), picoseconds(latency), tuple(ports))


def _is_far_strided(view: View) -> bool:
    return view.shape[-1] > 1 and view.strides[-1] * view.dtype.itemsize > _NEAR_STRIDE_BYTES
