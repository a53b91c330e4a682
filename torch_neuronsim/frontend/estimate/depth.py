"""Spares an estimate the tracing of layers that repeat others. Where anything is in doubt, all are traced."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...compiler.toolchain import Toolchain
from ...extensions.toolchain import load_toolchain
from ...options import Options
from ...runtime.events import Event
from .deepen import Deepener, IrregularError, has_host_ops_in_layers
from .layers import Layer, representatives
from .survey import Seam

# How many seams on either side a layer must have in common with its representative. Fusion seldom reaches the second.
_REACHES = (1, 2)


class Traced(NamedTuple):
    """The logs of a copy of the model, and the layers that it had."""

    logs: list[list[Event]]
    layers: Sequence[Layer]


def at_full_depth(
    layers: Sequence[Layer],
    seams: Sequence[Seam],
    trace_without: Callable[[set[int]], Traced | None],
    options: Mapping[str, Any],
    train: bool = False,
) -> list[list[Event]] | None:
    """The logs that the whole model would give, or None if it has to be traced whole."""
    toolchain = load_toolchain(Options.parse(options))
    for reach in () if _sees_whole_graphs(toolchain) else _REACHES:
        chosen = representatives(seams, reach, train)
        omitted = set(range(len(layers))) - set(chosen)
        traced = trace_without(omitted) if omitted else None
        if traced is None or any(map(has_host_ops_in_layers, traced.logs)):
            break
        paths, traced_paths = ([layer.paths for layer in each] for each in (layers, traced.layers))
        with contextlib.suppress(IrregularError):
            return list(map(Deepener(chosen, paths, traced_paths, toolchain), traced.logs))
    return None


def _sees_whole_graphs(toolchain: Toolchain) -> bool:
    """Whether an option or a vendor's pass may count the layers, or tell one from another."""
    options = toolchain.options
    limits = options.min_subgraph_size, options.max_subgraph_count, options.model_support_percentage_threshold
    has_vendors = any(
        each.plugin for passes in (toolchain.graph_passes, toolchain.program_passes) for each in passes
    )
    return has_vendors or max(limits) > 0 or bool(options.keep_float32 or options.dump_dir)
