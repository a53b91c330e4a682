"""How a graph is cut into stages for the device and the host, and the limits that a user may set on that."""

from collections.abc import Collection, Mapping
from typing import Protocol

from ..errors import OptionError


class Limits(Protocol):
    """The backend's options have these, and so has AWS's `PartitionerConfig`."""

    @property
    def model_support_percentage_threshold(self) -> float: ...

    @property
    def min_subgraph_size(self) -> int: ...

    @property
    def max_subgraph_count(self) -> int: ...


def first_stage(earliest: int, on_host: bool) -> int:
    """Stages alternate between device and host, and the odd ones are the host's."""
    return earliest + (earliest % 2 != on_host)


def listed(stages: Mapping[int, Collection[str]]) -> str:
    return ", ".join(f"{len(stages[n])} on the {'host' if n % 2 else 'device'}" for n in sorted(stages))


def check_limits(limits: Limits, stages: Mapping[int, Collection[str]], share: float) -> None:
    """`stages` has the names of each one's ops, and `share` is the fraction of ops that are supported."""
    on_host = ", ".join(sorted({op for stage, ops in stages.items() if stage % 2 for op in ops}))
    detail = f"Ops by subgraph: {listed(stages)}. On the host: {on_host or 'none'}"
    if share < (least := limits.model_support_percentage_threshold):
        miss = f"{share:.0%} of ops are supported; model_support_percentage_threshold is {least}"
    elif len(stages) > (most := limits.max_subgraph_count) > 0:
        miss = f"The graph has {len(stages)} subgraphs; max_subgraph_count is {most}"
    elif stages and (smallest := min(map(len, stages.values()))) < (least := limits.min_subgraph_size):
        miss = f"A subgraph has {smallest} ops; min_subgraph_size is {least}"
    else:
        return
    raise OptionError(f"{miss}. {detail}. Rewrite those, or relax the limit.")
