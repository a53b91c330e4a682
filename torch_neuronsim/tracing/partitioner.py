"""`PartitionerConfig`: lets a trace leave operators on the CPU, within limits."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..aot import listing
from ..aot.captured import Captured
from ..compiler.limits import check_limits, first_stage
from ..errors import OptionError, suggest
from ..options import Options
from .analysis import Use, find_uses, supported_share

logger = logging.getLogger("Neuron")

_KEYS = {
    "trace_kwargs": ("compiler_args", "compiler_workdir", "inline_weights_to_neff", "cpu_backend"),
    "analyze_parameters": ("compiler_workdir", "additional_ignored_ops", "max_workers"),
}


class PartitionerConfig:
    """The limits count operators as `analyze` does. They are checks: a miss is a ValueError."""

    def __init__(
        self,
        *,
        trace_kwargs: Mapping[str, Any] | None = None,
        model_support_percentage_threshold: float = 0.5,
        min_subgraph_size: int = -1,
        max_subgraph_count: int = -1,
        ops_to_partition: Collection[str] | None = None,
        analyze_parameters: Mapping[str, Any] | None = None,
        min_operator_percentage_threshold: float | None = None,
    ) -> None:
        if min_operator_percentage_threshold is not None:
            model_support_percentage_threshold = min_operator_percentage_threshold
        self.trace_kwargs, self.analyze_parameters = trace_kwargs, analyze_parameters
        self.model_support_percentage_threshold = model_support_percentage_threshold
        self.min_subgraph_size, self.max_subgraph_count = min_subgraph_size, max_subgraph_count
        self.ops_to_partition = ops_to_partition
        for name, known in _KEYS.items():
            for key in (getattr(self, name) or {}).keys() - set(known):
                raise OptionError(f"{name} cannot hold {key!r}. {suggest(key, known)}")
        # The backend has options of the same names and ranges.
        Options(**{name: value for name, value in vars(self).items() if name not in _KEYS})


def check_partitions(config: PartitionerConfig, captured: Captured, options: Options) -> None:
    parameters = config.analyze_parameters or {}
    uses = find_uses(captured, dataclasses.replace(options, dump_dir=parameters.get("compiler_workdir")))
    ignored = parameters.get("additional_ignored_ops") or ()
    share = supported_share([use for use in uses if use.name not in ignored])
    parts = _partitions(captured, uses, options)
    logger.info("%.2f%% of the operators are supported, and make %d partitions", 100 * share, len(parts))
    for number, (stage, names) in enumerate(parts.items(), 1):
        logger.info("Partition %d runs on %s: %s", number, "CPU" if stage % 2 else "Neuron", ", ".join(names))
    check_limits(config, parts, share)


def _partitions(captured: Captured, uses: Sequence[Use], options: Options) -> dict[int, list[str]]:
    """The operators of each stage, as the model called them and before any is decomposed."""
    by_row, stages, parts = {use.row: use for use in uses}, dict[int, int](), defaultdict(list)
    for number, call in listing.calls(captured.graph).items():
        stage = max((stages.get(source, 0) for source in call.rows_read()), default=0)
        if use := by_row.get(number):
            stage = first_stage(stage, on_host=bool(use.refusal or options.sends_to_host(use.name)))
            parts[stage].append(use.name)
        stages[number] = stage
    return dict(sorted(parts.items()))
