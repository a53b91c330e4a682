"""Profiles: the time, traffic and memory of the programs that ran inside a block."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from ..compiler.plan import Role
from ..machine.program import Program
from ..machine.targets import Target
from ..runtime import events
from ..simulator.score import Usage
from ..simulator.timeline import Timing, play

_ENGINES = ("tensor", "vector", "scalar", "gpsimd", "dma")
_timings: weakref.WeakKeyDictionary[Program, Timing] = weakref.WeakKeyDictionary()


def _timing(program: Program, target: Target) -> Timing:
    if program not in _timings:
        _timings[program] = play(program, target)
    return _timings[program]


class Profile:
    """Timing is worked out when it is first asked for, so an open profile costs a run almost nothing."""

    def __init__(self, heard: Iterable[events.Event] = ()) -> None:
        self._runs: Counter[tuple[Program, Target]] = Counter()
        self._loads: dict[Hashable, tuple[Program, Target]] = {}
        self._transfer_ns = 0.0
        self._host_ops: Counter[str] = Counter()
        self._resident: dict[Hashable, tuple[Role, int]] = {}
        self._resident_buffers: dict[Program, set[int]] = {}
        for event in heard:
            self._hear(event)

    def _hear(self, event: events.Event) -> None:
        if isinstance(event, events.PlanRun):
            self._host_ops.update(fallback.op for fallback in event.plan.fallbacks)
            return
        program, target = event.program, event.target
        if event.is_load:
            self._loads[program, tuple(event.inputs.values())] = program, target
            return
        self._runs[program, target] += 1
        self._transfer_ns += event.transferred_bytes / target.host_bytes_per_ns
        for buffer, (role, identity) in event.inputs.items():
            if role is not Role.ACTIVATION and self._resident.get(identity, (None,))[0] is not Role.STATE:
                self._resident[identity] = role, program.buffers[buffer].nbytes
        self._resident_buffers[program] = {
            b for b, (_, identity) in event.inputs.items() if identity in self._resident
        }

    def summary(self) -> dict[str, Any]:
        """The figures, as a dict that `json.dumps` accepts. docs/profiles.md says what each means."""
        usage, device_ps, launch_ns, kernels = Usage(), 0, 0.0, 0
        for (program, target), times in self._runs.items():
            timing = _timing(program, target)
            usage.add(timing.usage, times)
            device_ps += times * timing.device_ps
            launch_ns += times * target.launch_ns
            kernels += times * len(program.launches)
        hbm, cores = self._hbm_at_peak(), max((target.cores for _, target in self._runs), default=1)
        return {
            "device_time_s": device_ps * 1e-12,
            "latency_s": device_ps * 1e-12 + (launch_ns + self._transfer_ns) * 1e-9,
            "load_time_s": sum(_timing(*load).device_ps for load in self._loads.values()) * 1e-12,
            "instructions": usage.instructions,
            "kernels": kernels,
            "matmul_flops": usage.matmul_flops,
            "engine_active_s": {engine: usage.active_ps[engine] * 1e-12 / cores for engine in _ENGINES},
            "hbm_read_bytes": usage.hbm_read_bytes,
            "hbm_write_bytes": usage.hbm_write_bytes,
            "peak_hbm_bytes": sum(hbm.values()),
            "hbm_bytes": hbm,
            "peak_sbuf_bytes": usage.peak_sbuf_bytes,
            "fits": all(sum(hbm.values()) <= target.rank_hbm_bytes for _, target in self._runs),
            "host_ops": dict(self._host_ops),
        }

    def _hbm_at_peak(self) -> dict[str, int]:
        held = {str(Role.WEIGHT): 0, str(Role.STATE): 0}
        for role, nbytes in self._resident.values():
            held[role] += nbytes
        peaks = (_peak(program, resident) for program, resident in self._resident_buffers.items())
        activations, scratch = max(peaks, key=sum, default=(0, 0))
        return held | {str(Role.ACTIVATION): activations, "scratch": scratch}

    def __str__(self) -> str:
        summary = self.summary()
        device_s = summary["device_time_s"]
        use = (f"{name} {busy / (device_s or 1):.0%}" for name, busy in summary["engine_active_s"].items())
        parts = ", ".join(f"{name} {_mib(nbytes)}" for name, nbytes in summary["hbm_bytes"].items() if nbytes)
        names = (
            f"{t.name}{'' if t.calibrated else ' (uncalibrated)'}"
            for t in dict.fromkeys(t for _, t in self._runs)
        )
        rows = {
            "target": ", ".join(names) or "nothing ran on a device",
            "predicted latency": f"{summary['latency_s'] * 1e3:.3f} ms ({device_s * 1e3:.3f} ms on the core)",
            "engine use": ", ".join(use),
            "executed": f"{summary['instructions']:,} instructions in {summary['kernels']:,} kernels",
            "HBM traffic": f"{_mib(summary['hbm_read_bytes'])} read, {_mib(summary['hbm_write_bytes'])} written",
            "peak HBM": f"{_mib(summary['peak_hbm_bytes'])} ({parts}): {'fits' if summary['fits'] else 'does not fit'}",
            "peak SBUF": _mib(summary["peak_sbuf_bytes"]),
            "host ops": ", ".join(f"{op} x{count}" for op, count in summary["host_ops"].items()) or "none",
        }
        return "\n".join(f"{name:18} {text}" for name, text in rows.items())

    __repr__ = __str__


def _mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"


def _peak(program: Program, resident: set[int]) -> tuple[int, int]:
    """Bytes of activations, and of kernels' scratch, at the launch where their sum is greatest."""
    count = len(program.launches)
    changes, scratch = [0] * (count + 1), [0] * count
    for buffer, (first, last) in program.buffer_spans().items():
        nbytes = program.buffers[buffer].nbytes
        if first == last and buffer not in program.inputs and buffer not in program.outputs:
            scratch[first] += nbytes
        elif buffer not in resident:
            changes[0 if buffer in program.inputs else first] += nbytes
            changes[count if buffer in program.outputs else last + 1] -= nbytes
    return max(zip(accumulate(changes), scratch, strict=False), key=sum, default=(0, 0))


@contextmanager
def profile() -> Iterator[Profile]:
    """Record every simulated run inside the block."""
    recorded = Profile()
    with events.listening(recorded._hear):
        yield recorded
