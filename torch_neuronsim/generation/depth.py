"""Deepens the program of a few equal layers to that of many, which spares tracing them.

    start  L0  L1  L2  L3  end   ->   start  L0  L1  L2  L1' L2' ... L3'  end'

What takes each buffer of L1 to its counterpart in L2 takes each copy to the next. Copies alternate between the
blocks of L1 and L2, as the turns of successive kernels do, so the layers that are added must be even.
"""

import dataclasses
import re

from ..machine.program import Launch
from ..runtime import events
from ..runtime.events import Allocation

_LAYER = re.compile(r"(?<=\blayers\.)\d+")


def traced_depth(layers: int) -> int:
    return min(layers, 4 + layers % 2)


def deepened(
    event: events.ProgramRun, added: int, later: dict[tuple[Allocation, int], Allocation]
) -> events.ProgramRun:
    """`later` has the counterpart of a traced weight or cache some layers on, which programs share."""
    program, weights, tensors = event.program, dict(event.weights), dict(event.tensors)
    inputs, traced = set(program.inputs), dict[int, tuple[Allocation, int]]()
    launches, buffers, outputs = program.launches, list(program.buffers), set(program.outputs)
    numbers = [int(found[0]) if (found := _LAYER.search(each.origin.module)) else None for each in launches]
    if not added or 1 not in numbers:
        return event
    first, second, rest = map(numbers.index, (1, 2, 3))
    pattern = launches[first:second], launches[second:rest]
    following = {
        earlier: next_
        for one, other in zip(*pattern, strict=True)
        for (earlier, _), (next_, _) in zip(one.bases, other.bases, strict=True)
    }

    def successor(buffer: int) -> int:
        if buffer not in following:
            following[buffer] = len(buffers)
            buffers.append(buffers[buffer])
            if buffer in inputs:
                held = weights if buffer in weights else tensors
                original, layers = traced.get(buffer, (held[buffer], 0))
                key = traced[following[buffer]] = original, layers + 1
                held[following[buffer]] = later.setdefault(key, dataclasses.replace(original, sources=()))
                inputs.add(following[buffer])
            outputs.update([following[buffer]] if buffer in outputs else [])
        return following[buffer]

    # Where the buffers of L1 and L2 are in the copy at hand.
    moved = {buffer: buffer for buffer in (*following, *following.values())}
    deep = launches[:rest]
    for shift in range(2, added + 1, 2):
        moved = {buffer: successor(successor(now)) for buffer, now in moved.items()}
        deep += [_moved(launch, moved, shift) for launch in launches[first:rest]]
    deep += [_moved(launch, moved, added) for launch in launches[rest:]]
    whole = dataclasses.replace(
        program, buffers=buffers, body=deep, inputs=frozenset(inputs), outputs=frozenset(outputs)
    )
    return event._replace(program=whole, weights=weights, tensors=tensors)


def _moved(launch: Launch, buffers: dict[int, int], layers: int) -> Launch:
    module = _LAYER.sub(lambda found: str(int(found[0]) + layers), launch.origin.module)
    bases = tuple((buffers.get(buffer, buffer), offset) for buffer, offset in launch.bases)
    return Launch(launch.origin._replace(module=module), bases, launch.body)
