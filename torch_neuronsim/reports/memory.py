"""What HBM holds while programs run. Weights and state stay throughout; other buffers come and go."""

import weakref
from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate

from ..compiler.plan import Role
from ..machine.program import Origin, Program
from ..reports.record import Tensor
from ..runtime import events

_SCRATCH = "scratch"
_spans: weakref.WeakKeyDictionary[Program, dict[int, list[int]]] = weakref.WeakKeyDictionary()


def footprint(heard: Iterable[events.Event]) -> dict[str, int]:
    """The most bytes of HBM that these runs hold at once, as weights, state, activations and scratch."""
    occupancy = Occupancy()
    for event in heard:
        if isinstance(event, events.ProgramRun) and not event.is_load:
            occupancy.add(event)
    return occupancy.bytes_at_peak()


class Occupancy:
    def __init__(self) -> None:
        self._resident: dict[Hashable, tuple[Role, events.ProgramRun, int]] = {}
        # Each program's latest run, and which of its buffers were resident.
        self._programs: dict[Program, tuple[events.ProgramRun, set[int]]] = {}

    def add(self, run: events.ProgramRun) -> None:
        latest, _ = self._programs.get(run.program, (None, None))
        if run is latest:
            return
        resident = self._resident
        for buffer, (role, identity) in run.inputs.items():
            if role is not Role.ACTIVATION and (identity not in resident or role is Role.STATE):
                resident[identity] = role, run, buffer
        self._programs[run.program] = run, {b for b, (_, key) in run.inputs.items() if key in resident}

    def levels(self, program: Program) -> list[tuple[int, int]]:
        """Bytes of activations and of scratch during each launch."""
        changes = {role: [0] * (len(program.launches) + 1) for role in (str(Role.ACTIVATION), _SCRATCH)}
        for buffer, role, first, last in self._passing(program):
            changes[role][first] += program.buffers[buffer].nbytes
            changes[role][last + 1] -= program.buffers[buffer].nbytes
        return list(zip(*map(accumulate, changes.values()), strict=True))[:-1]

    def bytes_at_peak(self) -> dict[str, int]:
        held = dict.fromkeys([*map(str, Role), _SCRATCH], 0)
        for role, run, buffer in self._at_peak():
            held[role] += run.program.buffers[buffer].nbytes
        return held

    def tensors_at_peak(self) -> list[Tensor]:
        """The largest first."""
        tensors = (_tensor(*each) for each in self._at_peak())
        return sorted((tensor for tensor in tensors if tensor.nbytes), key=lambda tensor: -tensor.nbytes)

    def _at_peak(self) -> Iterator[tuple[str, events.ProgramRun, int]]:
        yield from self._resident.values()
        moments = (
            (sum(level), program, launch)
            for program in self._programs
            for launch, level in enumerate(self.levels(program))
        )
        if peak := max(moments, key=lambda moment: moment[0], default=None):
            _, program, launch = peak
            for buffer, role, first, last in self._passing(program):
                if first <= launch <= last:
                    yield role, self._programs[program][0], buffer

    def _passing(self, program: Program) -> Iterator[tuple[int, str, int, int]]:
        """Each buffer that is not resident, with its role and the first and last launch that it lives through."""
        _, resident = self._programs[program]
        for buffer, (first, last) in _spans_of(program).items():
            is_input, is_output = buffer in program.inputs, buffer in program.outputs
            if first == last and not is_input and not is_output:
                yield buffer, _SCRATCH, first, last
            elif buffer not in resident:
                end = len(program.launches) - 1
                yield buffer, Role.ACTIVATION, 0 if is_input else first, end if is_output else last


def _spans_of(program: Program) -> dict[int, list[int]]:
    if program not in _spans:
        _spans[program] = program.buffer_spans()
    return _spans[program]


def _tensor(role: str, run: events.ProgramRun, number: int) -> Tensor:
    buffer, span = run.program.buffers[number], _spans_of(run.program).get(number)
    origin = run.program.launches[span[0]].origin if span else Origin("")
    shape = [buffer.size]
    if run.source and number < len(run.source[0].tensors):
        region, sizes = run.source
        shape = list(sizes.all(region.tensors[number].layout.shape))
    return Tensor(
        str(role), str(buffer.dtype), shape, buffer.nbytes, origin.kernel, origin.module, origin.line
    )
