"""Runs a load program so that its results always reflect the live weights.

An edit through `.data` leaves no trace on a tensor, so nothing is trusted to be unchanged. A result that
is a mere copy is read from the live weight through an alias, and is never stored. The others are made
again whenever a hash of the weights' contents changes.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch
import xxhash

from ..machine import fabric
from ..machine.isa.dma import DmaCopy
from ..machine.memory import Argument
from ..machine.program import Call, Launch, Program, buffers_named
from ..machine.targets import Target
from ..simulator.execute.alias import Alias
from .device import core_for


class Loaded(NamedTuple):
    """A result of the load program. With an alias, `flat` is the weight that it is a copy of."""

    flat: torch.Tensor
    alias: Alias | None = None


class Loader:
    def __init__(self, program: Program, target: Target) -> None:
        self._target = target
        uses = Counter(buffer for launch in program.launches for buffer in set(buffers_named(launch)))
        self._copies: dict[int, tuple[int, Alias]] = {}
        computed = []
        for launch in program.body:
            copy = _as_copy(launch, target) if isinstance(launch, Launch) else None
            if copy and copy[0] in program.outputs and uses[copy[0]] == 1 and copy[1] in program.inputs:
                self._copies[copy[0]] = copy[1:]
            else:
                computed.append(launch)
        self._rest = Program(program.buffers, computed, program.inputs, program.outputs - self._copies.keys())
        self._hashed = sorted(program.inputs & self._rest.buffer_spans.keys())
        self._latest: dict[int, tuple[bytes, dict[int, Loaded]]] = {}  # by rank

    def load(self, weights: dict[int, torch.Tensor]) -> dict[int, Loaded]:
        digest = xxhash.xxh3_128()
        for buffer in self._hashed:
            digest.update(weights[buffer].view(torch.uint8).numpy().data)
        rank = fabric.current().rank
        latest = self._latest.get(rank)
        if latest is None or latest[0] != digest.digest():
            sizes = {buffer: self._rest.buffers[buffer] for buffer in self._rest.outputs}
            results = {
                b: torch.empty(size, dtype=dtype.storage, device="cpu") for b, (dtype, size) in sizes.items()
            }
            core_for(self._target).run(self._rest, weights | results)
            latest = self._latest[rank] = (
                digest.digest(),
                {buffer: Loaded(flat) for buffer, flat in results.items()},
            )
        return latest[1] | {
            buffer: Loaded(weights[source], alias) for buffer, (source, alias) in self._copies.items()
        }


def _as_copy(launch: Launch, target: Target) -> tuple[int, int, Alias] | None:
    """The buffer written, the buffer read and their alias, if the launch is one DMA that keeps the bits."""
    call, *others = launch.body.steps
    if others or not isinstance(call, Call) or call.shifts or len(call.block.instructions) > 1:
        return None
    bases: Any = launch.bases
    (copy,) = call.block.instructions
    if not isinstance(copy, DmaCopy) or copy.moved(target) is None:
        return None
    dst, src = copy.dst.storage, copy.src.storage
    if not (
        isinstance(dst, Argument)
        and isinstance(src, Argument)
        and (alias := Alias.of_copy(copy.dst, copy.src))
    ):
        return None
    (written, start), (read, source_start) = bases[dst.position], bases[src.position]
    return written, read, Alias(alias.offset + start, alias.source_offset + source_start, alias.axes)
