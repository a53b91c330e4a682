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


_QUEUES = {queue.name.lower(): queue for queue in Queue}
_ON_SBUF, _ON_PSUM = (SharedResource.SBUF_PORT, Memory.SBUF), (SharedResource.PSUM_PORT, Memory.PSUM)
_PORTS = {Engine.vector: [_ON_SBUF, _ON_PSUM], Engine.gpsimd: [_ON_SBUF], Engine.scalar: [_ON_PSUM]}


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
    ports: list[SharedResource] = []
    if target.generation < 3:
        for port, memory in _PORTS.get(engine, ()):
            ports += [port] * any(view.memory is memory for view in views)
        for view in filter(_is_far_strided, views):
            cycles = max(cycles, 2 * view.free_size)
    return Cost(_QUEUES[engine], picoseconds(cycles / ghz), picoseconds(latency), tuple(ports))


def _is_far_strided(view: View) -> bool:
    return view.shape[-1] > 1 and view.strides[-1] * view.dtype.itemsize > _NEAR_STRIDE_BYTES
