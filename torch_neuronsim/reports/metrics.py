"""A profile under the names of AWS's `neuron-profile`, for the metrics that mean the same here."""

from collections import Counter

from ..simulator.timing.work import ENGINES, Work
from .record import Ledger, Timeline


def metrics(ledger: Ledger, timeline: Timeline) -> dict[str, float]:
    """As in AWS's JSON, times are in seconds, and a `_percent` is a fraction from 0 to 1."""
    total_ps = ledger.device_ps
    work = Work.total(launch.work.times(times) for launch, times in ledger.launches())
    counts = _instruction_counts(ledger.repeats(), timeline)
    found: dict[str, float] = {"total_time": total_ps * 1e-12}
    for engine in ENGINES:
        unit, active_ps = (
            engine if engine == "dma" else f"{engine}_engine",
            work.active_ps[engine] / ledger.cores,
        )
        found[f"{unit}_active_time"] = active_ps * 1e-12
        found[f"{unit}_active_time_percent"] = _ratio(active_ps, total_ps)
        found["dma_transfer_count" if engine == "dma" else f"{unit}_instruction_count"] = counts[engine]
    flops_per_s, bytes_per_s = next(((x.flops_per_s, x.bytes_per_s) for x in ledger.chips), (0, 0))
    intensity, ridge = _ratio(work.matmul_flops, work.hbm_bytes), _ratio(flops_per_s, bytes_per_s)
    return found | {
        "matmul_instruction_count": counts["nc_matmul"],
        "activate_instruction_count": counts["activation"],
        "model_flops": work.matmul_flops,
        "hbm_read_bytes": work.hbm_read_bytes,
        "hbm_write_bytes": work.hbm_write_bytes,
        "mm_arithmetic_intensity": intensity,
        "peak_flops_bandwidth_ratio": ridge,
        "mfu_estimated_percent": _ratio(work.matmul_flops, flops_per_s * found["total_time"]),
        "mfu_max_achievable_estimated_percent": min(1.0, _ratio(intensity, ridge)),
        "mbu_estimated_percent": _ratio(work.hbm_bytes, bytes_per_s * found["total_time"]),
    }


def _instruction_counts(repeats: Counter[int], timeline: Timeline) -> Counter[str]:
    """By engine, and by name."""
    blocks: Counter[int] = Counter()
    for program, times in repeats.items():
        for call in timeline.calls[program]:
            blocks[timeline.takes[call.take].block] += times
    counts: Counter[str] = Counter()
    for block, times in blocks.items():
        for number, count in Counter(timeline.blocks[block]).items():
            instruction = timeline.instructions[number]
            counts[instruction.engine] += times * count
            counts[instruction.name] += times * count
    return counts


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
